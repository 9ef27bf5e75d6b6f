"""Loads and stores of tiles, by pointers or through tensor maps."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hlo.backends.triton.emit import assembly
from hlo.backends.triton.emit.writer import Axes, Cursor, Value, Writer
from hlo.backends.triton.schedule.plan import SECTOR_BYTES
from hlo.backends.triton.schedule.tensor_maps import memory_order, tensor_map
from hlo.indexing import ZERO, Expr, Var
from hlo.kernel.analysis.accesses import first_step, only_feeds_tf32, packing, traffic, unmasked
from hlo.kernel.ir import Dot, Indirect, Load, Store, axes_of

_LARGER_THAN_CACHE = 64 << 20  # bytes
_ATOMICS = {"add": "add", "maximum": "max", "minimum": "min", "and": "and", "or": "or", "xor": "xor"}


def load(writer: Writer, node: Load) -> Value:
    if (packed := packing(node)) and (words := _load_words(writer, node, *packed)):
        return words
    tile = _load(writer, node)
    if node not in writer.schedule.in_registers:
        return tile
    dot = next(dot for dot in writer.kernel.axis_ops if node in map(unmasked, dot.inputs))
    axes = (*(axis for axis in tile.axes if axis != dot.axis), dot.axis)
    return Value(writer.assign(assembly.in_registers(writer.assign(writer.broadcast(tile, axes)), node.dtype)), axes)


def _load_words(writer: Writer, node: Load, axis: Var, count: int) -> Value | None:
    """Reads each word once, in vectors, and repeats it in the registers of the thread that read it."""
    block = writer.schedule.block(axis)
    if block < count or (start := writer.cursors[axis].position - writer.lanes[axis].expr) % count != ZERO:
        return None
    axes = (*(other for other in writer.tile_axes(node.axes) if other != axis), axis)
    if writer.lanes[axis] in start.variables:
        return None
    with writer.narrowed(axis, 0, block // count):
        position = start + writer.lanes[axis].expr * count
        writer.cursors[axis] = Cursor(position, axis.size - count - position)
        pointer, mask = _pointer(writer, node, axes, [], whole=True)
        if not writer.kernel.dots:
            # One word to a thread, which is as many elements as it has of other arrays. If this understated the
            # contiguity instead of the alignment, Triton 3.6 would spread a warp across the rows.
            pointer = _unaligned(pointer, node)
        once = ', eviction_policy="evict_first"' if node in writer.schedule.early else ""
        tile = writer.assign(f"tl.load({pointer.text}{f', mask={mask}, other=0' if mask else ''}{once})")
    for _ in range(count.bit_length() - 1):
        tile = writer.assign(f"tl.interleave({tile}, {tile})")
    return Value(tile, axes)


def _load(writer: Writer, node: Load) -> Value:
    feeds_dot = any(isinstance(dot, Dot) and node in map(unmasked, dot.inputs) for dot in writer.kernel.axis_ops)
    order = writer.tile_axes(node.axes)
    if feeds_dot:  # the matrix units take either order from shared memory, so keep the one in memory
        order = memory_order(node, writer.schedule)
        if writer.schedule.tma and (mapped := _mapped(writer, node)):
            tile = f"{mapped.descriptor}.load({mapped.origin})"
            return Value(
                writer.assign(tile if len(mapped.block) == 2 else f"{tile}.reshape({writer.shape(order)})"), order
            )
    schedule = writer.schedule
    whole = schedule.whole_tiles and bool(order) and not node.axes <= {*schedule.grid}
    pointer, mask = _pointer(writer, node, tuple(schedule.blocks) if whole else order, [], whole=whole)
    masked = f", mask={mask}, other={'0.0' if node.dtype.is_float else '0'}" if mask else ""
    if node in writer.rereads and not feeds_dot:  # keep a long row in the cache until its last pass
        masked += f', eviction_policy="evict_{"last" if writer.later_reads[node] > 0 else "first"}"'
    once = ', eviction_policy="evict_first"' if node in writer.schedule.early else ""
    return Value(writer.assign(f"tl.load({pointer.text}{masked}{once})"), pointer.axes)


def store(writer: Writer, node: Store) -> None:
    split = writer.kernel.split
    own = node.axes | {split.part} if split and split.axis in node.axes else node.axes
    lanes = dict.fromkeys(writer.lanes.values(), ZERO)
    only_first = [
        writer.cursors[axis].position.substitute(lanes) * -1 for axis in writer.schedule.grid if axis not in own
    ]
    if writer.schedule.tma_results and not (only_first or node.atomic) and (mapped := _mapped(writer, node)):
        tile = writer.broadcast(writer.values[node.value], memory_order(node, writer.schedule))
        writer.line(f"{mapped.descriptor}.store({mapped.origin}, tl.reshape({tile}, {list(mapped.block)}))")
        return
    pointer, mask = _pointer(writer, node, writer.tile_axes(node.axes), only_first, whole=True)
    value = writer.broadcast(writer.values[node.value], pointer.axes)
    arguments = f"{pointer.text}, {value}" + (f", mask={mask}" if mask else "")
    if writer.rereads and not node.atomic and traffic(node) > _LARGER_THAN_CACHE:
        arguments += ', eviction_policy="evict_first"'
    writer.line(
        f'tl.atomic_{_ATOMICS[node.atomic]}({arguments}, sem="relaxed")' if node.atomic else f"tl.store({arguments})"
    )


def _pointer(
    writer: Writer, node: Load | Store, order: Axes, extra: list[Expr], *, whole: bool = False
) -> tuple[Value, str | None]:
    """A tile of pointers, and the mask that goes with it."""
    offset = writer.index(writer.here(node.address))
    mask = writer.holds([*map(writer.here, node.guard), *writer.margins(node.axes), *extra])
    axes = tuple(axis for axis in order if whole or axis in offset.axes or (mask and axis in mask.axes))
    pointer = Value(f"{writer.argument(node.buffer)} + {writer.broadcast(offset, axes)}", axes)
    if along := _hidden_fast_axis(node, offset.axes):
        # Triton spreads a warp along the most contiguous axis. Without alignment, it reads no vectors on that claim.
        runs = [1 + (axis == along) for axis in axes]
        pointer = _unaligned(Value(f"tl.max_contiguous({pointer.text}, {runs})", axes), node)
    elif writer.schedule.is_scalar and axes:
        pointer = _unaligned(pointer, node)
    return pointer, writer.aligned(mask, axes) if mask else None


def _unaligned(pointer: Value, node: Load | Store) -> Value:
    """Triton then gives a thread one element at a time."""
    return Value(f"tl.multiple_of({pointer.text}, {[node.dtype.itemsize] * len(pointer.axes)})", pointer.axes)


def _hidden_fast_axis(node: Load | Store, axes: Axes) -> Var | None:
    """The axis of a tile along which elements share sectors, if Triton sees no contiguity and would pick any."""
    if len(axes) < 2 or packing(node) or any(_is_plainly_contiguous(node, axis) for axis in axes):
        return None
    at_random = axes_of(variable.expr for variable in node.address.variables if isinstance(variable, Indirect))
    steps = {axis: abs(first_step(node, axis)) * node.dtype.itemsize for axis in axes if axis not in at_random}
    return min((axis for axis, step in steps.items() if 0 < step < SECTOR_BYTES), key=steps.__getitem__, default=None)


def _is_plainly_contiguous(node: Load | Store, axis: Var) -> bool:
    if (stride := node.address.stride(axis)) is not None:
        return stride == 1
    digits = (x for x in node.address.divisions() if axis in x.base.variables and not any(x.base.divisions()))
    return first_step(node, axis) == 1 and all(x.divisor % 2 == x.base.offset % 2 == 0 for x in digits)


class _Mapped(NamedTuple):
    descriptor: str
    origin: str
    block: tuple[int, ...]


def _mapped(writer: Writer, node: Load | Store) -> _Mapped | None:
    """The current tile as the copy engine sees it, if it can."""
    found = tensor_map(node, writer.schedule)
    if found is None:
        return None
    tensor, atoms = found
    if isinstance(node, Load) and only_feeds_tf32(writer.kernel, node):
        tensor = replace(tensor, rounds=True)
        writer.rounded.add(node)
    lanes = dict.fromkeys(writer.lanes.values(), ZERO)
    origin = (writer.index(writer.here(atom.expr).substitute(lanes)).text for atom in atoms)
    return _Mapped(writer.argument(node.buffer, tensor), f"[{', '.join(origin)}]", tensor.block)
