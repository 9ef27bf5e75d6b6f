"""Broadcasts move down the graph and merge, so that each op runs on as few elements as it can."""

import math

from hlo.attributes import SliceDim
from hlo.builder import Builder
from hlo.ir import Instruction
from hlo.ops import ELEMENTWISE
from hlo.passes.simplify.match import Broadcast, as_broadcast, scalar_source, spread
from hlo.passes.simplify.rewriter import RuleSet
from hlo.shape import array

RULES = RuleSet()


@RULES.exact("broadcast")
def broadcast_of_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """broadcast(broadcast(x)) -> broadcast(x)"""
    inner = as_broadcast(root.operands[0])
    if inner is None:
        return None
    return spread(build, inner.source, root.dims, [root.attributes["dimensions"][d] for d in inner.dimensions])


@RULES.exact("broadcast")
def canonical_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """The part of a broadcast that only permutes or adds dimensions of size 1 -> transpose or reshape."""
    (x,), dimensions = root.operands, root.attributes["dimensions"]
    if list(dimensions) == sorted(dimensions) and not x.shape.size == root.shape.size != 0:
        return None
    return spread(build, x, root.dims, dimensions)


@RULES.exact("iota")
def iota_of_one_dimension(root: Instruction, build: Builder) -> Instruction | None:
    """An iota of many dimensions -> the broadcast of an iota of one; an iota of one value -> 0."""
    dimension = root.attributes["iota_dimension"]
    if root.dims[dimension] == 1:
        return build.splat_like(root, 0)
    if root.shape.rank == 1:
        return None
    return spread(build, build.iota([root.dims[dimension]], 0, root.dtype), root.dims, [dimension])


@RULES.exact(*sorted(ELEMENTWISE))
def elementwise_of_broadcasts(root: Instruction, build: Builder) -> Instruction | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), over the dimensions along which either varies."""
    views = []
    for operand in root.operands:
        view = as_broadcast(operand) if operand.shape.dims else Broadcast(operand, ())
        if view is None:
            return None
        views.append(view)
    varying = sorted({dimension for view in views for dimension in view.dimensions})
    changes_width = root.opcode == "bitcast-convert" and root.operands[0].dims != root.dims
    if len(varying) == root.shape.rank or changes_width:
        return None
    dims = [root.dims[dimension] for dimension in varying]
    operands = [spread(build, view.source, dims, [varying.index(d) for d in view.dimensions]) for view in views]
    small = build.op(root.opcode, *operands, shape=array(root.dtype, dims), **root.attributes)
    return spread(build, small, root.dims, varying)


@RULES.exact("reshape")
def reshape_of_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """reshape(broadcast(x)) -> broadcast(x), if the reshape neither splits nor merges a dimension of x."""
    (x,) = root.operands
    if x.opcode != "broadcast" or not x.shape.size:
        return None
    # A dimension survives if it keeps its size and the number of elements before it.
    places = {(math.prod(root.dims[:d]), size): d for d, size in enumerate(root.dims)}
    kept = [(math.prod(x.dims[:d]), x.dims[d]) for d in x.attributes["dimensions"] if x.dims[d] != 1]
    if not all(place in places for place in kept):
        return None
    squeezed = build.reshape(x.operands[0], [size for _, size in kept])
    return spread(build, squeezed, root.dims, [places[place] for place in kept])


@RULES.exact("transpose")
def transpose_of_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """transpose(broadcast(x)) -> broadcast(transpose(x))"""
    view = as_broadcast(root.operands[0])
    if view is None or view.source.shape.rank == root.shape.rank:
        return None
    return spread(build, view.source, root.dims, [root.attributes["dimensions"].index(d) for d in view.dimensions])


@RULES.exact("slice", "reverse", "dynamic-slice")
def window_of_broadcast(root: Instruction, build: Builder) -> Instruction | None:
    """slice(broadcast(x)) -> broadcast(slice(x)), and the same for a reverse and a dynamic slice."""
    view = as_broadcast(root.operands[0])
    if view is None:
        return None
    x, dimensions = view
    if root.opcode == "slice":
        ranges: tuple[SliceDim, ...] = root.attributes["slice"]
        x = build.op("slice", x, slice=tuple(ranges[d] for d in dimensions))
    elif root.opcode == "reverse":
        flipped = root.attributes["dimensions"]
        x = build.op("reverse", x, dimensions=tuple(n for n, d in enumerate(dimensions) if d in flipped))
    elif dimensions:
        starts = (root.operands[1 + d] for d in dimensions)
        x = build.op("dynamic-slice", x, *starts, dynamic_slice_sizes=tuple(root.dims[d] for d in dimensions))
    return spread(build, x, root.dims, dimensions)


@RULES.exact("gather", "pad", "concatenate", "dynamic-update-slice")
def rearranged_splat(root: Instruction, build: Builder) -> Instruction | None:
    """An op that only moves copies of one scalar about -> broadcast(scalar)."""
    if root.opcode == "gather" and not root.operands[0].shape.size:
        return None  # it gives zeros
    count = {"gather": 1, "dynamic-update-slice": 2}.get(root.opcode)
    source = scalar_source(root.operands[0])
    if source is None or any(scalar_source(data) is not source for data in root.operands[1:count]):
        return None
    return spread(build, source, root.dims, ())
