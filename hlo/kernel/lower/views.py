"""Lowering of the ops that only move data."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import lru_cache

from hlo.indexing import ZERO, Expr, Index, address, delinearize, linearize
from hlo.ir import Instruction
from hlo.kernel.ir import Guard, Node
from hlo.kernel.lower.graph import tighten
from hlo.kernel.lower.region import Lowering, Request, Rule, Steps
from hlo.shape import Shape

ONE_TO_ONE = frozenset({"reshape", "transpose", "bitcast", "copy", "reverse"})
STATIC_VIEWS = ONE_TO_ONE | {"broadcast", "slice"}


def index_at(offset: Expr, shape: Shape) -> Index:
    """The logical index of the element at an offset in memory."""
    order = shape.layout[::-1]
    physical = dict(zip(order, delinearize(offset, [shape.dims[dim] for dim in order])))
    return tuple(physical[dim] for dim in range(shape.rank))


def operand_index(view: Instruction, index: Index) -> Index:
    """The element of its operand that a static view has at `index`."""
    operand, attributes = view.operands[0].shape, view.attributes
    match view.opcode:
        case "broadcast":
            pairs = zip(attributes.get("dimensions", ()), operand.dims)
            return tuple(index[dim] if size > 1 else ZERO for dim, size in pairs)
        case "reshape":
            return _reshaped(index, view.dims, operand.dims)
        case "transpose":
            return tuple(map(dict(zip(attributes["dimensions"], index)).__getitem__, range(len(index))))
        case "bitcast":
            return index_at(address(index, view.shape.strides), operand)
        case "reverse":
            flipped = attributes["dimensions"]
            return tuple(view.dims[dim] - 1 - expr if dim in flipped else expr for dim, expr in enumerate(index))
        case "slice":
            parts = zip(index, attributes["slice"])
            return tuple([(x if part.stride == 1 else x * part.stride) + part.start for x, part in parts])
    return index


def result_index(view: Instruction, index: Index) -> Index:
    """Where a one-to-one view puts its operand's element `index`."""
    operand = view.operands[0].shape
    match view.opcode:
        case "reshape":
            return _reshaped(index, operand.dims, view.dims)
        case "transpose":
            return tuple(index[dim] for dim in view.attributes["dimensions"])
        case "bitcast":
            return index_at(address(index, operand.strides), view.shape)
    return operand_index(view, index)


def _reshaped(index: Index, old: Sequence[int], new: Sequence[int]) -> Index:
    """Regroups each run of dimensions by itself, so that the runs stay independent even when out of range."""
    result: list[Expr] = []
    for start, end, sizes in _runs(tuple(old), tuple(new)):
        if len(sizes) == end - start == 1:
            result.append(index[start])
        else:
            result += delinearize(linearize(index[start:end], old[start:end]), sizes)
    return tuple(result)


@lru_cache(maxsize=4096)
def _runs(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[int, int, tuple[int, ...]]]:
    """The bounds of each run of old dimensions, and the new sizes that it has."""
    runs = []
    end = stop = 0
    while stop < len(new):
        start, first, old_size, new_size = end, stop, 1, new[stop]
        stop += 1
        while old_size != new_size:
            if old_size < new_size:
                old_size, end = old_size * old[end], end + 1
            else:
                new_size, stop = new_size * new[stop], stop + 1
        runs.append((start, end, new[first:stop]))
    return runs


def unpadded(position: Expr, size: int, low: int, step: int) -> tuple[Expr, Guard]:
    """The source index of a position in a padded dimension whose elements are `step` apart, and where it has one."""
    shifted = position - low
    return shifted // step, (shifted, (size - 1) * step - shifted, (shifted % step) * -1)


def guarded(lowering: Lowering, request: Request, inside: Guard, outside: Node) -> Steps:
    """The requested value where `inside` holds, and `outside` elsewhere."""
    inside = tighten(inside)
    if any(expr.high < 0 for expr in inside):
        return outside
    value = yield request._replace(guard=tighten(request.guard + inside))
    return lowering.graph.where(inside, value, outside)


def clamped_starts(
    lowering: Lowering, starts: Sequence[Instruction], whole: Sequence[int], part: Sequence[int]
) -> Generator[Request, Node, Index]:
    index = []
    for start, size, length in zip(starts, whole, part, strict=True):
        index.append(
            ZERO if size == length else lowering.graph.clamped_index((yield Request(start, (), ())), 0, size - length)
        )
    return tuple(index)


def index_vector(batch: Sequence[Expr], indices: Instruction, vector_dim: int, component: int) -> Index:
    """Where a gather or scatter finds one component of the start index for a batch position."""
    if vector_dim == indices.shape.rank:
        return tuple(batch)
    return (*batch[:vector_dim], ZERO + component, *batch[vector_dim:])


def _static_view(lowering: Lowering, view: Instruction, index: Index, guard: Guard) -> Steps:
    source = operand_index(view, index)
    bounds = zip(source, view.operands[0].shape.dims)
    if guard and view.opcode == "broadcast" and all(expr.low >= 0 and expr.high < size for expr, size in bounds):
        guard = ()  # the index is safe anyway, and the value is shared more widely without it
    return (yield Request(view.operands[0], source, guard))


def _pad(lowering: Lowering, pad: Instruction, index: Index, guard: Guard) -> Steps:
    operand, fill = pad.operands
    dims = zip(index, operand.dims, pad.attributes["padding"])
    sources = [unpadded(expr, size, padding.low, padding.interior + 1) for expr, size, padding in dims]
    request = Request(operand, tuple(source for source, _ in sources), guard)
    inside = tuple(expr for _, conditions in sources for expr in conditions)
    return (yield from guarded(lowering, request, inside, (yield Request(fill, (), ()))))


def _concatenate(lowering: Lowering, joined: Instruction, index: Index, guard: Guard) -> Steps:
    (dim,) = joined.attributes["dimensions"]
    result, start = None, 0
    for operand in joined.operands:
        source, conditions = unpadded(index[dim], operand.dims[dim], start, 1)
        start += operand.dims[dim]
        if operand.dims[dim] and all(expr.high >= 0 for expr in conditions):
            value = yield Request(operand, (*index[:dim], source, *index[dim + 1 :]), tighten(guard + conditions))
            result = value if result is None else lowering.graph.where(tighten(conditions[:1]), value, result)
    return result or lowering.graph.constant(0, joined.dtype)


def _dynamic_slice(lowering: Lowering, part: Instruction, index: Index, guard: Guard) -> Steps:
    operand, *starts = part.operands
    origin = yield from clamped_starts(lowering, starts, operand.dims, part.dims)
    return (yield Request(operand, tuple(expr + start for expr, start in zip(index, origin)), guard))


def _dynamic_update_slice(lowering: Lowering, updated: Instruction, index: Index, guard: Guard) -> Steps:
    """As a value, for a consumer in the same kernel. As a root it is an update in place."""
    target, update, *starts = updated.operands
    origin = yield from clamped_starts(lowering, starts, target.dims, update.dims)
    source = tuple(expr - start for expr, start in zip(index, origin))
    inside = tuple(side for expr, size in zip(source, update.dims) for side in (expr, size - 1 - expr))
    source = tuple(expr if size > 1 else ZERO for expr, size in zip(source, update.dims))
    return (yield from guarded(lowering, Request(update, source, guard), inside, (yield Request(target, index, guard))))


def _gather(lowering: Lowering, gather: Instruction, index: Index, guard: Guard) -> Steps:
    (operand, indices), attributes = gather.operands, gather.attributes
    offset_dims, vector_dim = attributes.get("offset_dims", ()), attributes["index_vector_dim"]
    batching = attributes.get("operand_batching_dims", ())
    dropped = (*attributes.get("collapsed_slice_dims", ()), *batching)
    batch = [expr for dim, expr in enumerate(index) if dim not in offset_dims]
    offsets = iter(index[dim] for dim in offset_dims)
    source = [ZERO if dim in dropped else next(offsets) for dim in range(operand.shape.rank)]
    for dim, indices_dim in zip(batching, attributes.get("start_indices_batching_dims", ())):
        source[dim] = batch[indices_dim - (indices_dim > vector_dim)]
    for component, dim in enumerate(attributes.get("start_index_map", ())):
        if slack := operand.dims[dim] - max(attributes["slice_sizes"][dim], 1):
            start = yield Request(indices, index_vector(batch, indices, vector_dim, component), guard)
            source[dim] += lowering.graph.clamped_index(start, 0, slack)
    return (yield Request(operand, tuple(source), guard))


RULES: dict[str, Rule] = dict.fromkeys(sorted(STATIC_VIEWS), _static_view) | {
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
}
