"""A loop's tuple of state as separate slots, which a pass can add to and drop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from hlo.builder import Builder
from hlo.ir import Computation, Instruction, Module, has_side_effect
from hlo.passes.simplify.dead_code import remove_unused
from hlo.shape import tuple_of


@dataclass(eq=False)
class Slot:
    initial: Instruction  # outside the loop
    next: Instruction | None  # in the body; None if the slot keeps its value
    readers: dict[Instruction, Computation] = field(default_factory=dict)  # in the body and the condition
    results: list[Instruction] = field(default_factory=list)  # the readers after the loop

    @property
    def is_invariant(self) -> bool:
        return self.next is None


class Loop:
    """Edit `slots` and the two computations, then `commit`. A dropped slot must have no readers that are used."""

    def __init__(self, parent: Computation, instruction: Instruction) -> None:
        self.parent = parent
        self.instruction = instruction
        self.body: Computation = instruction.attributes["body"]
        self.condition: Computation = instruction.attributes["condition"]
        self.outside = Builder(parent, instruction.metadata)
        self.slots = [Slot(*pair) for pair in zip(instruction.operands[0].operands, self.body.root.operands)]
        self.slot_of: dict[Instruction, Slot] = {}
        for computation in (self.body, self.condition):
            for reader in computation.parameters[0].users:
                slot = self.slot_of[reader] = self.slots[reader.attributes["index"]]
                slot.readers[reader] = computation
                if slot.next is reader:
                    slot.next = None
        for user in instruction.users:
            if user.opcode == "get-tuple-element":
                self.slots[user.attributes["index"]].results.append(user)
        self.escapes = parent.root is instruction or any(u.opcode != "get-tuple-element" for u in instruction.users)
        self._original_slots = list(self.slots)

    def carry(self, value: Instruction, computation: Computation) -> Instruction:
        """Pass a value from outside into the body or the condition."""
        slot = Slot(value, None)
        self.slots.append(slot)
        return self.read(slot, computation)

    def add(self, slot: Slot) -> Instruction:
        """Carry more state. Returns its value after the loop."""
        self.slots.append(slot)
        slot.results.append(self.outside.op("get-tuple-element", self.instruction, shape=slot.initial.shape, index=-1))
        return slot.results[-1]

    def read(self, slot: Slot, computation: Computation) -> Instruction:
        build = Builder(computation, self.instruction.metadata)
        reader = build.op("get-tuple-element", computation.parameters[0], shape=slot.initial.shape, index=-1)
        slot.readers[reader] = computation
        self.slot_of[reader] = slot
        return reader

    def replace_inside(self, computation: Computation, old: Instruction, new: Instruction) -> None:
        """Make everything in the loop that uses `old` use `new`."""
        if self.body.root in old.users:
            for slot in self.slots:
                if slot.next is old:
                    slot.next = new
        computation.replace_uses(old, new)

    def commit(self) -> None:
        """Write the slots back. After the loop, one that was dropped or is invariant reads as its initial value."""
        old_root = self.body.root
        following = [slot.next or self.read(slot, self.body) for slot in self.slots]
        self.body.root = Builder(self.body, old_root.metadata).op("tuple", *following)
        self.body.remove_if_dead(old_root)
        shape = tuple_of(value.shape for value in following)
        for index, slot in enumerate(self.slots):
            for reader in slot.readers:
                reader.attributes["index"] = index
        for computation in (self.body, self.condition):
            computation.parameters[0].shape = shape
            remove_unused(computation)
        start = self.outside.op("tuple", *(slot.initial for slot in self.slots))
        self._replace_loop(self.outside.op("while", start, shape=shape, **self.instruction.attributes))

    def _replace_loop(self, new: Instruction) -> None:
        new.name = self.instruction.name
        changing = {slot: index for index, slot in enumerate(self.slots) if not slot.is_invariant}
        finals = {}
        for slot in dict.fromkeys([*self._original_slots, *(slot for slot in self.slots if slot.results)]):
            finals[slot] = self.outside.element(new, changing[slot]) if slot in changing else slot.initial
            for result in slot.results:
                self.parent.replace_uses(result, finals[slot])
        whole = self.outside.op("tuple", *(finals[slot] for slot in self._original_slots))
        self.parent.replace_uses(self.instruction, whole)
        for unused in (self.instruction, *whole.users, whole, new):
            self.parent.remove_if_dead(unused)


def pure_instructions(module: Module, opcode: str) -> Iterator[tuple[Computation, Instruction]]:
    """Those with this opcode and no side effect, inner ones first. The caller may change the module."""
    for computation in module.computations():
        for instruction in [found for found in computation.instructions if found.opcode == opcode]:
            if instruction in computation.instructions and not has_side_effect(instruction):
                yield computation, instruction


def loops(module: Module) -> Iterator[Loop]:
    return filter(None, (as_loop(*found) for found in pure_instructions(module, "while")))


def as_loop(parent: Computation, instruction: Instruction) -> Loop | None:
    """If it builds its state with `tuple` and reads it only by element, as all loops that JAX writes do."""
    body, condition = instruction.attributes["body"], instruction.attributes["condition"]
    readers = (*body.parameters[0].users, *condition.parameters[0].users)
    is_built = instruction.operands[0].opcode == body.root.opcode == "tuple"
    return Loop(parent, instruction) if is_built and all(x.opcode == "get-tuple-element" for x in readers) else None
