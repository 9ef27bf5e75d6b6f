"""Chooses a kernel's axes, and the index at which it computes each root.

One instruction, the hero, defines the axes. Its index then spreads through the region in both directions, along
the ops that keep every element reached exactly once. The index that an instruction gets so is its home.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hlo.indexing import ZERO, Expr, Index, delinearize, linearize
from hlo.ir import Instruction
from hlo.kernel.analysis.structure import LEAST_REDUCED_RUN
from hlo.kernel.ir import Refusal, axes_of
from hlo.kernel.lower import ordered, products, reductions, updates, views
from hlo.kernel.lower.region import Lowering, Region
from hlo.ops import ELEMENTWISE

Homes = Iterator[tuple[Instruction, Index]]
_HEROES_TRIED = 3
_SHALLOW = 512  # terms; a deeper product takes longer to compute than to store and read back


def dims_of(instruction: Instruction) -> tuple[int, ...]:
    return (instruction.shape.elements[0] if instruction.shape.is_tuple else instruction.shape).dims


def _keeps_index(op: Instruction) -> bool:
    """Whether the result has the index of the operands."""
    return op.opcode in ELEMENTWISE or op.opcode == "get-tuple-element" or ordered.ordered_dimension(op) is not None


def written(root: Instruction) -> Instruction:
    """The instruction whose elements a root's stores run over."""
    update = updates.update_of(root)
    return updates.new_values(update[0])[0] if update else root


def spread_over(lowering: Lowering, dims: Sequence[int], groups: Sequence[Sequence[int]]) -> Index:
    """An index with one new axis for each group of dimensions."""
    index = [ZERO] * len(dims)
    for group in groups:
        sizes = [dims[dim] for dim in group]
        for dim, expr in zip(group, delinearize(lowering.new_axis(math.prod(sizes)), sizes)):
            index[dim] = expr
    return tuple(index)


def _reduce_over(lowering: Lowering, op: Instruction, dims: Sequence[int]) -> None:
    lowering.inner[op] = delinearize(lowering.new_axis(math.prod(dims), bound=True), dims)


def _seed_reduce(lowering: Lowering, op: Instruction) -> Homes:
    """Both axes walk their dimensions in the order in which an array like the operand lies in memory."""
    dims, reduced = op.operands[0].dims, sorted(op.attributes["dimensions"])
    alike = (shape for shape in lowering.region.inputs.values() if shape.dims == dims)
    order = next((shape.layout[::-1] for shape in alike), range(len(dims)))
    kept = [dim for dim in range(len(dims)) if dim not in reduced]
    index = spread_over(lowering, dims_of(op), [[kept.index(dim) for dim in order if dim in kept]])
    walked = [dim for dim in order if dim in reduced]
    _reduce_over(lowering, op, [dims[dim] for dim in walked])
    lowering.inner[op] = tuple(lowering.inner[op][walked.index(dim)] for dim in reduced)
    yield op, index


def _seed_dot(lowering: Lowering, dot: Instruction, *, batch_apart: bool = False) -> Homes:
    batch, rows, _ = map(len, products.dot_dims(dot, 0))
    groups = [range(batch), range(batch, batch + rows), range(batch + rows, dot.shape.rank)]
    # Heads that share their keys in this product may each have their own in another.
    others = (op for op in lowering.region.members if op.opcode == "dot")
    if dot in _fed_by_dots(lowering.region) and max(map(_batch_size, others)) > _batch_size(dot):
        groups[1:] = [range(dim, dim + 1) for dim in range(batch, dot.shape.rank)]
    if batch_apart:
        groups[:1] = [range(dim, dim + 1) for dim in range(batch)]
    index = spread_over(lowering, dot.dims, groups)
    _reduce_over(lowering, dot, products.contracted_dims(dot))
    yield dot, index


def _batch_size(dot: Instruction) -> int:
    return math.prod(dot.dims[: len(products.dot_dims(dot, 0)[0])])


def _seed_convolution(lowering: Lowering, op: Instruction) -> Homes:
    labels, groups = op.attributes["dim_labels"], products.group_count(op)
    pairs = zip((labels.input_batch, *labels.input_spatial), (labels.output_batch, *labels.output_spatial))
    index = list(spread_over(lowering, op.dims, [[dim for _, dim in sorted(pairs)]]))  # in the image's own order
    per_group = op.dims[labels.output_feature] // groups
    index[labels.output_feature] = lowering.new_axis(groups) * per_group + lowering.new_axis(per_group)
    _reduce_over(lowering, op, products.window_and_features(op))
    yield op, tuple(index)


def _seed_scatter(lowering: Lowering, op: Instruction) -> Homes:
    update, window = updates.new_values(op)[0], op.attributes.get("update_window_dims", ())
    positions = [dim for dim in range(update.shape.rank) if dim not in window]
    yield update, spread_over(lowering, update.dims, [positions, window])


def _seed_ordered(lowering: Lowering, op: Instruction) -> Homes:
    dims, dimension = dims_of(op), ordered.ordered_dimension(op) or 0
    index = spread_over(lowering, dims, [range(dimension), [dimension], range(dimension + 1, len(dims))])
    lowering.bound += axes_of([index[dimension]])
    yield op, index


def is_hero(op: Instruction) -> bool:
    return op.opcode in SEEDS and (op.opcode != "reduce-window" or _keeps_index(op))


# In order of precedence.
SEEDS: dict[str, Callable[[Lowering, Instruction], Homes]] = {
    "convolution": _seed_convolution,
    "dot": _seed_dot,
    "sort": _seed_ordered,
    "reduce-window": _seed_ordered,
    "reduce": _seed_reduce,
    "scatter": _seed_scatter,
}


def place(region: Region) -> Lowering:
    """A lowering in which what every root writes has a home."""
    rank = {opcode: number for number, opcode in enumerate(SEEDS)}
    fed = _fed_by_dots(region)  # of two chained products, the later has the kernel's parallel axes
    heroes = sorted(filter(is_hero, region.members), key=lambda op: (rank[op.opcode], op not in fed, -_work(op)))
    for hero in heroes[:_HEROES_TRIED]:
        seeds = [SEEDS[hero.opcode]]
        if len(hero.attributes.get("lhs_batch_dims", ())) > 1 and any(op.opcode == "reduce" for op in heroes):
            seeds.append(partial(_seed_dot, batch_apart=True))  # for a sum over part of the batch
        for seed in seeds:
            lowering = Lowering(region)
            if _spread(lowering, seed(lowering, hero)):
                return lowering
            if cuts := _cuts_for_a_reduction(lowering, hero):
                lowering = Lowering(region, cuts=cuts)
                if _spread(lowering, seed(lowering, hero)):
                    return lowering
    # With no hero the largest root is walked in memory order. Where a hero is read only through slices, such as the
    # gates of an LSTM, the root's rows and columns serve as the hero's.
    lowering = Lowering(region)
    root, shape = max(zip(region.roots, region.results), key=lambda pair: written(pair[0]).shape.size)
    order = (shape if written(root) is root else written(root).shape).layout[::-1]
    # Whether a hero fits must not depend on layouts, which are chosen after fusion has accepted the kernel.
    rows, columns = sorted(order)[:-1], sorted(order)[-1:]
    index = spread_over(lowering, written(root).dims, [rows, columns] if heroes else [order])
    if _spread(lowering, iter([(written(root), index)])):
        return lowering
    raise Refusal("its results do not fit one iteration space")


def _cuts_for_a_reduction(lowering: Lowering, hero: Instruction) -> dict[int, int]:
    """Where to cut a dot's rows or columns so that runs of them can be reduced, as in pooling over each item's tokens.

    A tile then follows one run, which suits the matrix units less. That pays if a shallow product is never stored.
    """
    if hero.opcode != "dot" or math.prod(products.contracted_dims(hero)) > _SHALLOW:
        return {}
    if any(written(root).shape.size >= hero.shape.size for root in lowering.region.roots):
        return {}
    runs = (run for inner in lowering.partly_reduced for expr in inner for run in expr.divisions() if run.remainder)
    for run in (run for run in runs if run.divisor >= LEAST_REDUCED_RUN):
        for number, axis in enumerate(lowering.axes):
            if run.base.atom == axis and axis.size % run.divisor == 0:
                return {number: run.divisor}
    return {}


def _fed_by_dots(region: Region) -> set[Instruction]:
    fed: set[Instruction] = set()
    for op in region.members:
        if any(operand in fed or (operand.opcode == "dot" and operand in region.members) for operand in op.operands):
            fed.add(op)
    return fed


def _work(op: Instruction) -> int:
    return (
        math.prod(dims_of(op)) * math.prod(products.contracted_dims(op))
        if op.opcode == "dot"
        else op.operands[0].shape.size
    )


def _spread(lowering: Lowering, seeds: Homes) -> bool:
    """Give out homes until every root has one. Steps that must choose an axis wait for those that need not."""
    region, homes = lowering.region, lowering.homes
    missing = dict.fromkeys(map(written, region.roots))
    certain, choosing = deque([seeds]), deque[Homes]()
    users: dict[Instruction, list[Instruction]] = {}
    for member in region.members:
        for operand in member.operands:
            users.setdefault(operand, []).append(member)
    while missing and (certain or choosing):
        for instruction, index in (certain or choosing).popleft():
            size = math.prod(dims_of(instruction))
            if instruction in homes or math.prod(axis.size for axis in axes_of(index)) != size:
                continue
            homes[instruction] = index
            missing.pop(instruction, None)
            if instruction in region.members:
                is_open = instruction.opcode in ("reduce", "dot") and instruction not in lowering.inner
                (choosing if is_open else certain).append(_to_operands(lowering, instruction, index))
            for user in users.get(instruction, ()) if size > 1 else ():
                steps = _to_user(lowering, user, instruction, index)
                (choosing if user.opcode in ("broadcast", "dot") else certain).append(steps)
    return all(_place_alongside(lowering, instruction) for instruction in missing)


def _place_alongside(lowering: Lowering, instruction: Instruction) -> bool:
    """Give a root that no path reaches the row-major order of a placed one of its size."""
    if instruction.shape.size == 1:
        lowering.homes[instruction] = (ZERO,) * instruction.shape.rank
        return True
    for other in map(written, lowering.region.roots):
        if other in lowering.homes and other.shape.size == instruction.shape.size:
            lowering.homes[instruction] = delinearize(linearize(lowering.homes[other], other.dims), instruction.dims)
            return True
    return False


def _to_operands(lowering: Lowering, op: Instruction, index: Index) -> Homes:
    if _keeps_index(op):
        yield from ((operand, index) for operand in op.operands if dims_of(operand) == dims_of(op))
    elif op.opcode in views.ONE_TO_ONE or op.opcode == "broadcast":
        yield op.operands[0], views.operand_index(op, index)
    elif op.opcode == "reduce":
        inner = lowering.inner[op] = reductions.inner_index(lowering, op, index, (), reductions.reduced_dims(op))
        source = reductions.reduced_operand_index(op, index, inner)
        yield from ((operand, source) for operand in op.operands[: len(op.operands) // 2])
    elif op.opcode == "dot":
        inner = lowering.inner[op] = reductions.inner_index(lowering, op, index, (), products.contracted_dims(op))
        yield from ((op.operands[side], products.dot_operand_index(op, side, index, inner)) for side in (0, 1))


def _to_user(lowering: Lowering, user: Instruction, operand: Instruction, index: Index) -> Homes:
    if user in lowering.homes:
        return
    if _keeps_index(user):
        yield user, index
    elif user.opcode in views.ONE_TO_ONE:
        yield user, views.result_index(user, index)
    elif user.opcode == "broadcast":
        known = {dim: at for dim, at, size in zip(user.attributes["dimensions"], index, operand.dims) if size > 1}
        yield user, _completed(lowering, user, known, index)
    elif user.opcode == "reduce":
        dims = sorted(user.attributes["dimensions"])
        kept = tuple(at for dim, at in enumerate(index) if dim not in dims)
        if _record_inner(lowering, user, kept, tuple(index[dim] for dim in dims)):
            yield user, kept
    elif user.opcode == "dot":
        side = user.operands.index(operand)
        batch, free, contracting = ([index[dim] for dim in dims] for dims in products.dot_dims(user, side))
        if _record_inner(lowering, user, (*batch, *free), tuple(contracting)):
            start = user.shape.rank - len(free) if side else len(batch)
            yield user, _completed(lowering, user, dict(enumerate(batch)) | dict(enumerate(free, start)), index)


def _record_inner(lowering: Lowering, op: Instruction, kept: Index, inner: Index) -> bool:
    """An op can reduce along axes of its operand's home only if it keeps no part of them."""
    if not axes_of(kept).isdisjoint(axes_of(inner)):
        lowering.partly_reduced.append(inner)
        return False
    lowering.inner[op] = inner
    lowering.bound += [axis for axis in reductions.axes_along(lowering, inner) if axis not in lowering.bound]
    return True


def _completed(lowering: Lowering, op: Instruction, known: dict[int, Expr], used: Index) -> Index:
    """An index of `op` whose unknown dimensions share one axis that `used` lacks."""
    dims = [dim for dim in range(op.shape.rank) if dim not in known]
    sizes = [op.dims[dim] for dim in dims]
    known = known | dict(zip(dims, delinearize(lowering.spare_axis(math.prod(sizes), used, bound=False), sizes)))
    return tuple(known[dim] for dim in range(op.shape.rank))
