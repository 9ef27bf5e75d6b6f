"""Removes loops that do not repeat, and state that need not be carried."""

from hlo.builder import Builder
from hlo.ir import Instruction, Module, post_order
from hlo.passes.loops.state import Loop, Slot, loops, pure_instructions
from hlo.passes.loops.trip_count import induction_variable, step_of, trip_count
from hlo.passes.options import Options
from hlo.passes.simplify.match import splat_value
from hlo.passes.simplify.ranges import dtype_range
from hlo.passes.simplify.rewriter import substitute


def simplify_loops(module: Module, options: Options) -> bool:
    """Ensures that no loop is known to run less than twice, and that each slot of state is needed and distinct."""
    changed = False
    for parent, instruction in pure_instructions(module, "while"):
        trips = trip_count(instruction)
        if trips in (0, 1) and options.allows("remove_trivial_loop", instruction):
            (state,) = instruction.operands
            substitute(parent, instruction, parent.inline(instruction.attributes["body"], [state]) if trips else state)
            changed = True
    for loop in loops(module):
        changed |= _merge_counters(loop, options)
    for loop in loops(module):
        changed |= _prune_state(loop, options)
    return changed


def _merge_counters(loop: Loop, options: Options) -> bool:
    """`fori_loop` keeps its index beside the counter. The counter's range is known, so it needs no clamping."""
    induction, changed = induction_variable(loop.instruction), False
    if induction is None:
        return False
    counter = loop.slots[induction.slot]
    low, high = dtype_range(counter.initial.dtype)
    for number, slot in enumerate(loop.slots):
        start = splat_value(slot.initial) if slot.initial.shape == counter.initial.shape else None
        if slot is counter or slot.next is None or start is None or not low <= start - induction.start <= high:
            continue
        is_in_step = step_of(loop.instruction, slot.next, number) == induction.step
        if is_in_step and options.allows("merge_counters", slot.next):
            for reader, computation in slot.readers.items():
                build = Builder(computation, reader.metadata)
                offset = build.splat_like(reader, int(start) - induction.start)
                loop.replace_inside(computation, reader, build.op("add", loop.read(counter, computation), offset))
            changed = True
    if changed:
        loop.commit()
    return changed


def _prune_state(loop: Loop, options: Options) -> bool:
    live = _live_slots(loop)
    first_with_value: dict[Instruction, Slot] = {}
    same_as = {s: first_with_value.setdefault(s.initial, s) for s in loop.slots if s.is_invariant and s in live}
    kept = [slot for slot in loop.slots if slot in live and same_as.get(slot, slot) is slot]
    is_read_after = any(slot.is_invariant and slot.results for slot in kept)
    if (kept == loop.slots and not is_read_after) or not options.allows("remove_dead_state", loop.instruction):
        return False
    for slot, first in same_as.items():
        first.readers |= slot.readers
    loop.slots = kept
    loop.commit()
    return True


def _live_slots(loop: Loop) -> set[Slot]:
    """Those that the condition or a result depends on. A slot that only feeds itself is dead."""

    def inputs(node: Instruction | Slot) -> tuple[Instruction | Slot, ...]:
        if isinstance(node, Slot):
            return () if node.next is None else (node.next,)
        return (loop.slot_of[node],) if node in loop.slot_of else node.operands

    results = [slot for slot in loop.slots if not slot.is_invariant and (loop.escapes or slot.results)]
    roots: list[Instruction | Slot] = [loop.condition.root, *results]
    return {node for node in post_order(roots, inputs) if isinstance(node, Slot)}
