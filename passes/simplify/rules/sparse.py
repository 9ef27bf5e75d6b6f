"""Arrays that are mostly one value. Gradients of indexing and slicing make them."""

import math

import numpy as np

from hlo import dtypes
from hlo.attributes import SliceDim
from hlo.builder import Builder
from hlo.dtypes import S64
from hlo.ir import Computation, Instruction
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.passes.simplify.match import (
    Broadcast,
    as_broadcast,
    either_order,
    iota_dimension,
    is_positive_zero,
    scalar_source,
    spread,
)
from hlo.passes.simplify.ranges import dtype_range
from hlo.passes.simplify.rewriter import RuleSet
from hlo.passes.simplify.rules.reductions import is_plain_sum

RULES = RuleSet()


@RULES.exact("scatter")
def scatter_to_one_hot(root: Instruction, build: Builder) -> Instruction | None:
    """A scatter into a splat, with one index for each row -> select(iota == index, update, splat)."""
    if root.shape.is_tuple or scalar_source(root.operands[0]) is None or _is_term_of_state(root, build.computation):
        return None
    target, indices, updates = root.operands
    combiner = root.attributes["to_apply"]
    opcode = combiner_opcode(combiner)
    rows = _rows(root)
    if rows is None or (opcode is None and combiner.root is not combiner.parameters[1]):
        return None
    places = _update_places(root, rows)
    indexed = {n: d for n, d in enumerate(root.attributes["scatter_dims_to_operand_dims"]) if d not in places.values()}
    if any(size != 1 for d, size in enumerate(updates.dims) if d not in places):
        return None  # several updates for one row, or a window that is not a whole dimension
    if any(size != 1 for d, size in enumerate(root.dims) if d not in (*places.values(), *indexed.values())):
        return None
    if any(root.dims[d] - 1 > dtype_range(indices.dtype)[1] for d in indexed.values()):
        return None

    hit = build.splat(True, dtypes.PRED, root.dims)
    for component, dimension in indexed.items():
        index = _lay_over(build, _component(build, root, component), rows, root.dims)
        hit = build.op("and", hit, build.compare("EQ", build.iota(root.dims, dimension, indices.dtype), index))
    value = _lay_over(build, updates, places, root.dims)
    return build.op("select", hit, build.op(opcode, target, value) if opcode else value, target)


def _is_term_of_state(x: Instruction, computation: Computation) -> bool:
    """Whether it is only summed into a result of a loop's body or a branch, which a scatter can do in place."""
    if len(computation.parameters) != 1 or not computation.parameters[0].shape.is_tuple:
        return False
    while len(x.users) == 1:
        (user,) = x.users
        if user is computation.root:
            return True
        if user.opcode == "tuple":  # the result of a call that was inlined, which has yet to be taken apart
            place = user.operands.index(x)
            user = next((reader for reader in user.users if reader.attributes.get("index") == place), user)
        if user.opcode not in ("add", "reshape", "get-tuple-element"):
            break
        x = user
    return False


@RULES.exact("scatter")
def scatter_of_one_known_window(root: Instruction, build: Builder) -> Instruction | None:
    """A scatter of one window at a constant place, as `x.at[1:-1].set(y)` gives -> dynamic-update-slice."""
    if root.shape.is_tuple or root.attributes.get("input_batching_dims"):
        return None
    (target, indices, update), combiner = root.operands, root.attributes["to_apply"]
    indexed, inserted = root.attributes["scatter_dims_to_operand_dims"], root.attributes.get("inserted_window_dims", ())
    source = scalar_source(indices) or indices
    opcode = combiner_opcode(combiner)
    is_plain = opcode is not None or combiner.root is combiner.parameters[1]
    if source.opcode != "constant" or indices.shape.size != len(indexed) or not is_plain or not update.shape.size:
        return None
    places = dict(zip(indexed, np.broadcast_to(source.attributes["literal"].value, indices.dims).ravel().tolist()))
    window = iter(update.dims[dim] for dim in root.attributes.get("update_window_dims", ()))
    sizes = [1 if dim in inserted else next(window) for dim in range(target.shape.rank)]
    ranges = tuple(SliceDim(places.get(dim, 0), places.get(dim, 0) + size) for dim, size in enumerate(sizes))
    if any(part.start < 0 or part.limit > whole for part, whole in zip(ranges, target.dims)):
        return None
    update = build.reshape(update, sizes)
    update = build.op(opcode, build.op("slice", target, slice=ranges), update) if opcode else update
    return build.op("dynamic-update-slice", target, update, *(build.constant(part.start, S64) for part in ranges))


def _rows(scatter: Instruction) -> dict[int, int] | None:
    """The dimensions of the indices that run along a dimension of the target, unless some others are not of size 1."""
    attributes, indices = scatter.attributes, scatter.operands[1]
    vector_dim = attributes["index_vector_dim"]
    rows = dict(zip(attributes.get("scatter_indices_batching_dims", ()), attributes.get("input_batching_dims", ())))
    # x[arange(n), labels] spells its rows as an iota among the indices.
    indexed = attributes["scatter_dims_to_operand_dims"]
    is_stacked = indices.opcode == "concatenate" and indices.attributes["dimensions"] == (vector_dim,)
    if is_stacked and len(indices.operands) == len(indexed):
        for part, dimension in zip(indices.operands, indexed):
            along = iota_dimension(part)
            if along is None or along == vector_dim or along in rows or part.dims[along] != scatter.dims[dimension]:
                continue
            if (
                dimension in attributes.get("inserted_window_dims", ())
                and part.dims[along] <= dtype_range(part.dtype)[1]
            ):
                rows[along] = dimension
    others = (size for d, size in enumerate(indices.dims) if d != vector_dim and d not in rows)
    return rows if math.prod(others) == 1 else None


def _update_places(scatter: Instruction, rows: dict[int, int]) -> dict[int, int]:
    """The dimensions of the updates that run along the whole of a dimension of the target."""
    attributes, (_, indices, updates) = scatter.attributes, scatter.operands
    window = attributes.get("update_window_dims", ())
    index_dims = (d for d in range(indices.shape.rank) if d != attributes["index_vector_dim"])
    scatter_dims = (d for d in range(updates.shape.rank) if d not in window)
    places = {update: rows[index] for update, index in zip(scatter_dims, index_dims) if index in rows}
    absent = (*attributes.get("inserted_window_dims", ()), *attributes.get("input_batching_dims", ()))
    for update, target in zip(window, (d for d in range(scatter.shape.rank) if d not in absent)):
        if updates.dims[update] == scatter.dims[target] and target not in attributes["scatter_dims_to_operand_dims"]:
            places[update] = target
    return places


def _component(build: Builder, scatter: Instruction, number: int) -> Instruction:
    indices, vector_dim = scatter.operands[1], scatter.attributes["index_vector_dim"]
    return build.slice_in_dim(indices, vector_dim, number, number + 1) if vector_dim < indices.shape.rank else indices


def _lay_over(build: Builder, x: Instruction, places: dict[int, int], dims: tuple[int, ...]) -> Instruction:
    """Broadcast `x`, whose dimensions either have a place in the result or are of size 1."""
    kept = sorted(places)
    return spread(build, build.reshape(x, [x.dims[d] for d in kept]), dims, [places[d] for d in kept])


@RULES.exact("reduce")
def sum_of_one_hot(root: Instruction, build: Builder) -> Instruction | None:
    """sum(select(iota == index, v, 0)) along the iota -> select(0 <= index < n, v, 0) + 0"""
    x, reduced = root.operands[0], root.attributes["dimensions"]
    if x.opcode != "select" or len(reduced) != 1 or not is_plain_sum(root) or not is_positive_zero(x.operands[2]):
        return None
    (axis,) = reduced
    hit, places = as_broadcast(x.operands[0]) or Broadcast(x.operands[0], tuple(range(x.operands[0].shape.rank)))
    value = as_broadcast(x.operands[1])
    if value is None or axis in value.dimensions or hit.opcode != "compare" or hit.attributes["direction"] != "EQ":
        return None

    def without_axis(source: Instruction, dimensions: list[int]) -> Instruction:
        return spread(build, source, root.dims, [d - (d > axis) for d in dimensions])

    for iota, other in either_order(hit):
        along, index = iota_dimension(iota), as_broadcast(other)
        if along is None or places[along] != axis or index is None or along in index.dimensions:
            continue
        if not iota.dtype.is_integer or not 0 < x.dims[axis] <= dtype_range(iota.dtype)[1]:
            continue
        position = without_axis(index.source, [places[d] for d in index.dimensions])
        above = build.compare("GE", position, build.splat_like(position, 0))
        below = build.compare("LT", position, build.splat_like(position, x.dims[axis]))
        zero = build.splat_like(root, 0)
        chosen = without_axis(value.source, list(value.dimensions))
        return build.op("add", build.op("select", build.op("and", above, below), chosen, zero), zero)
    return None


_MAX_PADS = 16  # in one sum; more of them merge a few at a time


@RULES.exact("add")
def sum_of_adjacent_pads(root: Instruction, build: Builder) -> Instruction | None:
    """pad(a, 0) + pad(b, 0) -> pad(concatenate(a, b) + 0, 0), where b starts at the end of a."""
    pads = _padded_terms(root)
    if pads is None:
        return None
    padded = {d for pad in pads for d, edges in enumerate(pad.attributes["padding"]) if any(edges)}
    if len(padded) != 1:
        return None
    (axis,) = padded
    pads.sort(key=lambda pad: pad.attributes["padding"][axis].low)
    start = end = pads[0].attributes["padding"][axis].low
    for pad in pads:
        low, high, interior = pad.attributes["padding"][axis]
        if low != end or low < 0 or high < 0 or interior:
            return None
        end += pad.operands[0].dims[axis]
    joined = build.op("concatenate", *(_without_added_zero(pad.operands[0]) for pad in pads), dimensions=(axis,))
    joined = build.op("add", joined, build.splat_like(joined, 0))
    return build.pad_in_dim(joined, pads[0].operands[1], axis, start, root.dims[axis] - end)


def _padded_terms(total: Instruction) -> list[Instruction] | None:
    """The terms of a sum, if all are padded with zeros."""
    pads: list[Instruction] = []
    pending = list(total.operands)
    for _ in range(2 * _MAX_PADS):
        if not pending:
            return pads
        term = pending.pop()
        if term.opcode == "add":
            pending += term.operands
        elif term.opcode == "pad" and is_positive_zero(term.operands[1]):
            pads.append(term)
        else:
            break
    return None


def _without_added_zero(x: Instruction) -> Instruction:
    return x.operands[0] if x.opcode == "add" and is_positive_zero(x.operands[1]) else x
