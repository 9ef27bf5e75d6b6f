"""Splits a counted loop into a loop over chunks of trips and a loop over the trips of one chunk."""

from __future__ import annotations

from collections.abc import Mapping

from hlo.builder import Builder
from hlo.dtypes import S32, S64
from hlo.ir import Computation, Instruction
from hlo.kernel.loops.state import Induction
from hlo.passes.loops.motion import Invariants
from hlo.passes.loops.state import Loop
from hlo.passes.loops.trip_count import set_trip_count
from hlo.passes.simplify.match import splat_value


def row_walk(loop: Loop, induction: Induction, row: Instruction) -> tuple[int, int] | None:
    """The first row that a dynamic slice or update takes and its step, if trips take neighbouring rows that exist."""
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
    return (first, step) if min(ends) >= 0 and max(ends) < row.operands[0].dims[0] else None


def chunk_loop(loop: Loop, induction: Induction, walks: Mapping[Instruction, tuple[int, int]], length: int) -> Loop:
    """The inner loop, of `length` trips. Each slice with a `row_walk` now reads from the rows of its own chunk."""
    inner = _nested(loop, induction, length)
    outside, inside = inner.outside, Builder(inner.body, loop.instruction.metadata)
    counter = inner.slots[induction.slot].initial
    start = outside.splat_like(counter, induction.start)
    done = outside.op("subtract", *((counter, start) if induction.step > 0 else (start, counter)))
    trip = _count_trips(inner, induction, length)
    invariants = Invariants(inner, inner.body)
    for row, (first, step) in walks.items():
        if step > 0:
            lowest, position = outside.op("add", outside.splat_like(done, first), done), trip
        else:
            lowest = outside.op("subtract", outside.splat_like(done, first - length + 1), done)
            position = inside.op("subtract", inside.splat_like(trip, length - 1), trip)
        rest = row.dims[1:]
        stack, zeros = invariants.outside(row.operands[0]), [outside.splat_like(done, 0) for _ in rest]
        window = outside.op("dynamic-slice", stack, lowest, *zeros, dynamic_slice_sizes=(length, *rest))
        row.set_operands([inner.carry(window, inner.body), position, *(inside.splat_like(trip, 0) for _ in rest)])
    return inner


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
