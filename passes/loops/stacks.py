"""The arrays that a counted loop fills one row on each trip, such as a scan's outputs. They need no clearing first."""

from hlo import marks
from hlo.ir import Instruction, Module
from hlo.passes.loops.chunking import row_walk
from hlo.passes.loops.state import Loop, Slot, loops
from hlo.passes.loops.trip_count import induction_variable
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value

_SMALLEST = 1 << 20  # bytes; smaller arrays are cleared together, in one launch


def filled_stacks(loop: Loop) -> dict[Slot, Instruction]:
    """The slots of which the loop writes every row and reads none, each with its update."""
    induction, found = induction_variable(loop.instruction), {}
    for slot in loop.slots:
        update = slot.next
        if induction is None or update is None or update.opcode != "dynamic-update-slice":
            continue
        target, row = update.operands[:2]
        is_private = list(slot.readers) == [target] and len(target.users) == len(update.users) == 1
        is_filled = row.dims[:1] == (1,) and update.dims == (induction.trips, *row.dims[1:])
        if is_private and is_filled and row_walk(loop, induction, update):
            found[slot] = update
    return found


def mark_unread_fills(module: Module, options: Options) -> bool:
    """Ensures that only the fills that a loop wholly overwrites are marked. The input's own marks are not trusted."""
    stale = [op for c in module.computations() for op in c.instructions if marks.UNREAD.is_on(op)]
    for op in stale:
        marks.UNREAD.clear(op)
    changed = bool(stale)
    for loop in loops(module):
        large = [slot for slot in filled_stacks(loop) if slot.initial.shape.nbytes >= _SMALLEST]
        cleared = [s for s in large if splat_value(s.initial) is not None and options.allows("unread_fill", s.initial)]
        for slot in cleared:
            slot.initial = loop.outside.splat_like(slot.initial, splat_value(slot.initial))
            marks.UNREAD.set(slot.initial)
        if cleared:
            loop.commit()
            changed = True
    return changed


def is_unread(fusion: Instruction) -> bool:
    """Whether the fusion's result needs its memory and no values."""
    return marks.UNREAD.is_on(fusion.attributes["calls"].root)
