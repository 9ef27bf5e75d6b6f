"""The trips that a loop makes along its axis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlo.backends.triton.emit.writer import Cursor, Writer
from hlo.backends.triton.schedule.plan import VECTOR_BYTES, large_accesses
from hlo.indexing import ZERO, Expr, Var
from hlo.kernel.analysis.nest import Loop
from hlo.kernel.ir import Indirect, Node

FIRST = ""  # the header of a trip on tiles that have been read already


class Trips(NamedTuple):
    """One `for` statement. A loop may take several, all with the same body."""

    header: str
    cursor: Cursor
    known: tuple[tuple[Node, bool], ...] = ()  # conditions whose value is the same on all of these trips
    first_line: str = ""  # defines what the cursor needs besides the counter


def cursor(writer: Writer, axis: Var, block_number: Expr) -> Cursor:
    split = writer.kernel.split
    position = block_number * writer.schedule.block(axis) + lane(writer, axis)
    if split and axis == split.axis:
        position += writer.cursors[split.part].position * split.length
    return Cursor(position, axis.size - 1 - position)


def lane(writer: Writer, axis: Var) -> Expr:
    return writer.lanes[axis].expr if axis in writer.lanes else ZERO


def extent(writer: Writer, axis: Var) -> int:
    """How much of the axis one CTA covers."""
    split = writer.kernel.split
    return split.length if split and axis == split.axis else axis.size


def header(writer: Writer, counter: Var, start: object, stop: object, stages: int | None = None) -> str:
    has_dot = bool(writer.kernel.dots)
    if stages is None and not has_dot and writer.schedule.num_stages > 1:
        stages = writer.schedule.num_stages  # by itself, Triton prefetches only for dots
    options = f", num_stages={stages}" if stages else ""
    options += f", loop_unroll_factor={writer.schedule.unrolled}" if writer.schedule.unrolled > 1 else ""
    return f"for {counter} in {'tl.' * bool(options)}range({start}, {stop}{options}):"


def all_trips(writer: Writer, loop: Loop) -> Iterator[Trips]:
    axis, block = loop.axis, writer.schedule.block(loop.axis)
    if any(load in loop.body for load in writer.first_tiles):
        counter = Var(writer.fresh("trip"), 0, -(-extent(writer, axis) // block) - 1)
        yield Trips(FIRST, cursor(writer, axis, ZERO))
        yield Trips(header(writer, counter, 1, counter.size), cursor(writer, axis, counter.expr))
        return
    if (misaligned := _misaligned_row(writer, axis)) is None:
        count = -(-extent(writer, axis) // block)
        counter = Var(writer.fresh("trip"), 0, count - 1)
        yield Trips(header(writer, counter, 0, count), cursor(writer, axis, counter.expr))
        return
    # Whole blocks start at the row's first aligned element, so they need no mask and are read in vectors.
    start, width = misaligned
    whole = (axis.size - width + 1) // block
    counter = Var(writer.fresh("trip"), 0, whole - 1)
    position = (start + (width - 1)) // width * width - start + counter.expr * block + lane(writer, axis)
    yield Trips(header(writer, counter, 0, whole), Cursor(position))
    # What is left is the row's tail, and round the end, its head.
    left = axis.size - whole * block
    counter = Var(writer.fresh("trip"), 0, -(-left // block) - 1)
    step = counter.expr * block + lane(writer, axis)
    position = ((start * -1) % width + whole * block + step) % axis.size
    yield Trips(header(writer, counter, 0, counter.size, stages=1), Cursor(position, left - 1 - step))


def _misaligned_row(writer: Writer, axis: Var) -> tuple[Expr, int] | None:
    """For a CTA that walks one long contiguous row, where that starts if it is not aligned, and the alignment."""
    accesses = [access for access in large_accesses(writer.kernel) if axis in access.axes]
    is_plain = extent(writer, axis) == axis.size >= 2 * writer.schedule.block(axis) >= 2 * VECTOR_BYTES
    if not (accesses and is_plain and list(writer.schedule.blocks) == [axis]):
        return None
    address, width = accesses[0].address, VECTOR_BYTES // min(access.dtype.itemsize for access in accesses)
    others = address.variables - {axis}
    if address.stride(axis) != 1 or any(isinstance(v, Indirect) or v not in writer.cursors for v in others):
        return None
    start = writer.here(address.substitute({axis: ZERO}))
    return None if start % width == ZERO and axis.size % width == 0 else (start, width)
