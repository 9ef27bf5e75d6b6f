"""Splits a counted loop into a loop over chunks of trips and a loop over the trips of one chunk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hlo.builder import Builder
from hlo.dtypes import S32, S64
from hlo.ir import Computation, Instruction
from hlo.kernel.loops.state import Induction
from hlo.passes.loops.motion import Invariants
from hlo.passes.loops.state import Loop
from hlo.passes.loops.trip_count import set_trip_count
from hlo.passes.simplify.match import splat_value


class Walk(NamedTuple):
    first: int
    step: int


def row_walk(loop: Loop, induction: Induction, row: Instruction) -> Walk | None:
    """The rows that a dynamic slice or update takes, if trips take neighbouring rows that exist."""
    position, offset, sign = row.operands[1 if row.opcode == "dynamic-slice" else 2], 0, 1
    while position.opcode in ("add", "subtract"):
        left, right = map(splat_value, position.operands)
        flip = -1 if position.opcode == "subtract" else 1
        if right is not None:
            position, offset = position.operands[0], offset + sign * flip * int(right)
        elif left is not None:
            position, offset, sign = position.operands[1], offset + sign * int(left), sign * flip
        else:
            return None
    first, step = offset + sign * induction.start, sign * induction.step
    if (
        loop.slot_of.get(position) is not loop.slots[induction.slot]
        or position.dtype not in (S32, S64)
        or abs(step) != 1
    ):
        return None
    ends = (first, first + step * (induction.trips - 1))
    return Walk(first, step) if min(ends) >= 0 and max(ends) < row.operands[0].dims[0] else None


class Chunk:
    """Splits the loop. `loop` is then the inner one, of `length` trips, with the old body and the same slots."""

    def __init__(self, whole: Loop, induction: Induction, length: int) -> None:
        self.loop, self.length = _nested(whole, induction, length), length
        outside, counter = self.loop.outside, self.loop.slots[induction.slot].initial
        start = outside.splat_like(counter, induction.start)
        self._done = outside.op("subtract", *((counter, start) if induction.step > 0 else (start, counter)))
        self._trip = _count_trips(self.loop, induction, length)

    def starts(self, walk: Walk, rank: int) -> list[Instruction]:
        """Where the chunk's rows start in a stack for the whole loop."""
        build, done = self.loop.outside, self._done
        if walk.step > 0:
            lowest = build.op("add", build.splat_like(done, walk.first), done)
        else:
            lowest = build.op("subtract", build.splat_like(done, walk.first - self.length + 1), done)
        return [lowest, *(build.splat_like(done, 0) for _ in range(rank - 1))]

    def window(self, stack: Instruction, walk: Walk) -> Instruction:
        starts, sizes = self.starts(walk, stack.shape.rank), (self.length, *stack.dims[1:])
        return self.loop.outside.op("dynamic-slice", stack, *starts, dynamic_slice_sizes=sizes)

    def place(self, step: int, rank: int) -> list[Instruction]:
        """Where a trip's row starts among those of the chunk."""
        build, trip = Builder(self.loop.body, self.loop.instruction.metadata), self._trip
        row = trip if step > 0 else build.op("subtract", build.splat_like(trip, self.length - 1), trip)
        return [row, *(build.splat_like(trip, 0) for _ in range(rank - 1))]


def chunk_loop(loop: Loop, induction: Induction, walks: Mapping[Instruction, Walk], length: int) -> Loop:
    """The inner loop, of `length` trips. Each slice with a `row_walk` now reads from the rows of its own chunk."""
    chunk = Chunk(loop, induction, length)
    invariants = Invariants(chunk.loop, chunk.loop.body)
    for row, walk in walks.items():
        window = chunk.window(invariants.outside(row.operands[0]), walk)
        row.set_operands([chunk.loop.carry(window, chunk.loop.body), *chunk.place(walk.step, row.shape.rank)])
    return chunk.loop


def _nested(loop: Loop, induction: Induction, length: int) -> Loop:
    """Give the loop a new body, which runs the old one in a loop and moves the counter on by `length` trips."""
    outer, body = loop.instruction, Computation(f"{loop.body.name}.chunk")
    build = Builder(body, outer.metadata)
    state = body.add_parameter(outer.shape, "state")
    values = [build.element(state, number) for number in range(len(loop.slots))]
    inner = body.add(outer.clone([build.op("tuple", *values)]))
    for number, slot in enumerate(loop.slots):
        if number == induction.slot:
            values[number] = build.op("add", values[number], build.splat_like(values[number], length * induction.step))
        elif not slot.is_invariant:
            values[number] = build.element(inner, number)
    body.root = build.op("tuple", *values)
    outer.attributes |= {"body": body, "condition": loop.condition.clone()}
    set_trip_count(outer, induction.trips // length)
    return Loop(body, inner)


def _count_trips(loop: Loop, induction: Induction, length: int) -> Instruction:
    """Make the counter run from 0 to `length`, with its old value worked out from that, and return it."""
    slot, inside, test = loop.slots[induction.slot], Builder(loop.body), Builder(loop.condition)
    old_readers = [reader for reader, computation in slot.readers.items() if computation is loop.body]
    base = loop.carry(slot.initial, loop.body)
    trip = loop.read(slot, loop.body)
    old = inside.op("add" if induction.step > 0 else "subtract", base, trip)
    for reader in old_readers:
        loop.replace_inside(loop.body, reader, old)
    slot.initial, slot.next = loop.outside.splat_like(trip, 0), inside.op("add", trip, inside.splat_like(trip, 1))
    loop.condition.root = test.compare("LT", loop.read(slot, loop.condition), test.splat_like(trip, length))
    set_trip_count(loop.instruction, length)
    return trip
