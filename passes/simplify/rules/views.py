"""Ops that only move elements: those that move nothing vanish, and chains of them merge."""

from hlo.attributes import PadDim, SliceDim
from hlo.builder import Builder
from hlo.dtypes import PRED
from hlo.ir import Instruction
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.simplify.match import splat_value
from hlo.passes.simplify.rewriter import RuleSet, layout_matters

RULES = RuleSet()


@RULES.exact("copy")
def copy_of_value(root: Instruction, build: Builder) -> Instruction | None:
    """copy(x) -> x. Copy insertion later adds the copies that buffers need."""
    return None if layout_matters(root, root.operands[0]) else root.operands[0]


@RULES.exact("reshape", "slice", "dynamic-slice")
def view_of_whole(root: Instruction, build: Builder) -> Instruction | None:
    """A reshape or slice that keeps the shape -> its operand."""
    return root.operands[0] if root.operands[0].dims == root.dims else None


@RULES.exact("reshape")
def reshape_of_reshape(root: Instruction, build: Builder) -> Instruction | None:
    """reshape(reshape(x)) -> reshape(x)"""
    (x,) = root.operands
    return build.reshape(x.operands[0], root.dims) if x.opcode == "reshape" else None


@RULES.exact(*(opcode for opcode in sorted(ELEMENTWISE) if OPS[opcode].arity == 2))
def elementwise_of_reshapes(root: Instruction, build: Builder) -> Instruction | None:
    """f(reshape(x), reshape(y)) -> reshape(f(x, y)), where x and y have one shape."""
    if any(operand.opcode != "reshape" for operand in root.operands):
        return None
    x, y = (operand.operands[0] for operand in root.operands)
    return build.reshape(build.op(root.opcode, x, y, **root.attributes), root.dims) if x.dims == y.dims else None


@RULES.exact("transpose")
def transpose_in_order(root: Instruction, build: Builder) -> Instruction | None:
    """A transpose that moves only dimensions of size 1 -> reshape."""
    (x,) = root.operands
    order = [dimension for dimension in root.attributes["dimensions"] if x.dims[dimension] != 1]
    return build.reshape(x, root.dims) if order == sorted(order) else None


@RULES.exact("transpose")
def transpose_of_transpose(root: Instruction, build: Builder) -> Instruction | None:
    """transpose(transpose(x)) -> transpose(x)"""
    (x,) = root.operands
    if x.opcode != "transpose":
        return None
    return build.transpose(x.operands[0], (x.attributes["dimensions"][d] for d in root.attributes["dimensions"]))


@RULES.exact("reverse")
def reverse_of_reverse(root: Instruction, build: Builder) -> Instruction | None:
    """Reversing a dimension twice, or one of size 1, does nothing."""
    (x,) = root.operands
    flipped = set(root.attributes["dimensions"])
    if x.opcode == "reverse":
        flipped ^= set(x.attributes["dimensions"])
        x = x.operands[0]
    dimensions = tuple(sorted(dimension for dimension in flipped if x.dims[dimension] != 1))
    if not dimensions:
        return x
    unchanged = x is root.operands[0] and dimensions == root.attributes["dimensions"]
    return None if unchanged else build.op("reverse", x, dimensions=dimensions)


def _last(window: SliceDim) -> int:
    """The last position that a slice with some elements takes."""
    return range(*window)[-1]


@RULES.exact("slice")
def slice_of_slice(root: Instruction, build: Builder) -> Instruction | None:
    """x[a:b][c:d] -> x[a + c:a + d], with strides."""
    (x,) = root.operands
    if x.opcode != "slice" or not root.shape.size:
        return None
    taken = (range(*a)[b.start : b.limit : b.stride] for a, b in zip(x.attributes["slice"], root.attributes["slice"]))
    return build.op("slice", x.operands[0], slice=tuple(SliceDim(r.start, r[-1] + 1, r.step) for r in taken))


@RULES.exact("slice")
def slice_of_concatenate(root: Instruction, build: Builder) -> Instruction | None:
    """A slice that lies within one part of a concatenation -> a slice of that part."""
    (x,) = root.operands
    if x.opcode != "concatenate" or not root.shape.size:
        return None
    (dimension,) = x.attributes["dimensions"]
    windows = list(root.attributes["slice"])
    first, last = windows[dimension].start, _last(windows[dimension])
    for part in x.operands:
        if first >= 0 and last < part.dims[dimension]:
            windows[dimension] = SliceDim(first, last + 1, windows[dimension].stride)
            return build.op("slice", part, slice=tuple(windows))
        first, last = first - part.dims[dimension], last - part.dims[dimension]
    return None


@RULES.exact("slice")
def slice_of_pad(root: Instruction, build: Builder) -> Instruction | None:
    """A slice that takes none of the padding -> a slice of what was padded."""
    (x,) = root.operands
    if x.opcode != "pad" or not root.shape.size:
        return None
    windows = []
    for window, pad, size in zip(root.attributes["slice"], x.attributes["padding"], x.operands[0].dims):
        first, last = window.start - pad.low, _last(window) - pad.low
        if pad.interior or first < 0 or last >= size:
            return None
        windows.append(SliceDim(first, last + 1, window.stride))
    return build.op("slice", x.operands[0], slice=tuple(windows))


@RULES.exact("pad")
def pad_that_only_crops(root: Instruction, build: Builder) -> Instruction | None:
    """A pad that adds no element -> slice."""
    x = root.operands[0]
    padding: tuple[PadDim, ...] = root.attributes["padding"]
    if any(pad.low > 0 or pad.high > 0 or pad.interior for pad in padding):
        return None
    return build.op("slice", x, slice=tuple(SliceDim(-pad.low, size + pad.high) for pad, size in zip(padding, x.dims)))


_MAX_FLATTENED_PARTS = 64  # a chain of concatenations would otherwise take quadratic time


@RULES.exact("concatenate")
def flatten_concatenate(root: Instruction, build: Builder) -> Instruction | None:
    """concatenate(concatenate(a, b), empty, c) -> concatenate(a, b, c), and concatenate(a) -> a"""
    dimensions = root.attributes["dimensions"]
    parts: list[Instruction] = []
    for part in root.operands:
        nested = part.opcode == "concatenate" and part.attributes["dimensions"] == dimensions
        if nested and len(part.users) == 1 and len(parts) + len(part.operands) < _MAX_FLATTENED_PARTS:
            parts += part.operands
        elif part.dims[dimensions[0]]:
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    return build.op("concatenate", *parts, dimensions=dimensions) if parts and tuple(parts) != root.operands else None


@RULES.exact("concatenate")
def concatenate_of_neighbours(root: Instruction, build: Builder) -> Instruction | None:
    """concatenate(x[a:b], x[b:c]) -> x[a:c]"""
    first = root.operands[0]
    if any(part.opcode != "slice" or part.operands != first.operands for part in root.operands):
        return None
    (dimension,) = root.attributes["dimensions"]
    windows = list(first.attributes["slice"])
    start = end = windows[dimension].start
    for part in root.operands:
        windows[dimension] = SliceDim(end, end + part.dims[dimension])
        if part.attributes["slice"] != tuple(windows):
            return None
        end += part.dims[dimension]
    windows[dimension] = SliceDim(start, end)
    return build.op("slice", first.operands[0], slice=tuple(windows))


@RULES.exact("dynamic-slice")
def dynamic_slice_at_constants(root: Instruction, build: Builder) -> Instruction | None:
    """A dynamic slice whose starts are known -> slice, with the starts clamped into bounds."""
    x, *starts = root.operands
    windows = []
    for start, size, whole in zip(starts, root.dims, x.dims):
        value = 0 if size == whole else splat_value(start)
        if value is None:
            return None
        first = min(max(int(value), 0), whole - size)
        windows.append(SliceDim(first, first + size))
    return build.op("slice", x, slice=tuple(windows))


@RULES.exact("dynamic-update-slice")
def update_of_whole(root: Instruction, build: Builder) -> Instruction | None:
    """An update as large as its target -> the update."""
    return root.operands[1] if root.operands[1].dims == root.dims else None


@RULES.exact("dynamic-update-slice")
def update_of_most(root: Instruction, build: Builder) -> Instruction | None:
    """An update of most of its target, at a known place -> a select, which fuses and needs no copy of the target."""
    target, update, *starts = root.operands
    values = [splat_value(start) for start in starts]
    if 2 * update.shape.size <= target.shape.size or None in values:
        return None
    slacks = [whole - size for whole, size in zip(target.dims, update.dims)]
    lows = [min(max(int(value or 0), 0), slack) for value, slack in zip(values, slacks)]
    padding = tuple(PadDim(low, slack - low) for low, slack in zip(lows, slacks))
    inside = build.op("pad", build.splat(True, PRED, update.dims), build.constant(False, PRED), padding=padding)
    return build.op("select", inside, build.op("pad", update, build.constant(0, root.dtype), padding=padding), target)


@RULES.exact("dynamic-slice")
def dynamic_slice_of_update(root: Instruction, build: Builder) -> Instruction | None:
    """Reading back exactly what was just written -> the update."""
    x = root.operands[0]
    if x.opcode == "dynamic-update-slice" and x.operands[1].dims == root.dims and x.operands[2:] == root.operands[1:]:
        return x.operands[1]
    return None


@RULES.exact("gather")
def gather_of_one_window(root: Instruction, build: Builder) -> Instruction | None:
    """A gather with one index -> dynamic-slice, which clamps its starts in the same way."""
    x, indices = root.operands
    indexed, sizes = root.attributes["start_index_map"], root.attributes["slice_sizes"]
    if indices.shape.size != len(indexed) or not indexed or 0 in sizes:
        return None
    vector = build.reshape(indices, [len(indexed)])
    starts = [build.constant(0, indices.dtype)] * x.shape.rank
    for component, dimension in enumerate(indexed):
        starts[dimension] = build.reshape(build.slice_in_dim(vector, 0, component, component + 1), ())
    return build.reshape(build.op("dynamic-slice", x, *starts, dynamic_slice_sizes=sizes), root.dims)
