"""Which values are in memory at each step of a program, inside its loops and branches too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from hlo.frontends.report.graph import bodies_of, takes_time
from hlo.frontends.report.origins import source_of, value_name
from hlo.frontends.report.units import shape_text
from hlo.ir import Computation, Frame, Instruction, Module
from hlo.passes.memory import aliasing
from hlo.passes.memory.buffers import Buffer, BufferAssignment


@dataclass(frozen=True)
class Value:
    """An array in memory, or the working space of a kernel."""

    name: str
    shape: str
    bytes: int
    source: Frame | None


class Lifetime(NamedTuple):
    value: Value
    start: int
    end: int  # the last step at which it is live
    is_temporary: bool
    space: str  # where it lies. A temporary may borrow the memory of a result that is not yet written


class Step(NamedTuple):
    instruction: Instruction
    inside: tuple[Instruction, ...]  # the loops and conditionals around it, outermost first


@dataclass
class Timeline:
    """A loop's body comes once, and the branches of a conditional come one after the other."""

    steps: list[Step] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)

    def append(self, steps: Iterable[Step], lifetimes: Iterable[Lifetime]) -> None:
        """Add what runs next, whose lifetimes count from its own first step."""
        shift = len(self.steps)
        self.steps += steps
        self.lifetimes += (each._replace(start=each.start + shift, end=each.end + shift) for each in lifetimes)

    @cached_property
    def live_bytes(self) -> list[int]:
        return bytes_at_each_step(self.lifetimes, len(self.steps))

    @property
    def peak_bytes(self) -> int:
        return max(self.live_bytes, default=0)

    def live_at_peak(self) -> list[Value]:
        """Largest first."""
        peak = self.live_bytes.index(self.peak_bytes) if self.steps else 0
        live = (each.value for each in self.lifetimes if each.start <= peak <= each.end)
        return sorted(live, key=lambda value: -value.bytes)


def bytes_at_each_step(lifetimes: Iterable[Lifetime], steps: int) -> list[int]:
    changes = [0] * (steps + 1)
    for each in lifetimes:
        changes[each.start] += each.value.bytes
        changes[each.end + 1] -= each.value.bytes
    return list(accumulate(changes[:-1]))


def timeline_of(module: Module, assignment: BufferAssignment | None) -> Timeline:
    """Without an assignment it has steps, and no values."""
    schedule = _Schedule(module.entry)
    timeline = Timeline(schedule.steps or [Step(module.entry.root, ())])
    last, constants = len(timeline.steps) - 1, set()
    for computation, buffers in assignment.buffers.items() if assignment else ():
        order, caller = list(computation.instructions), schedule.callers.get(computation)
        for buffer in buffers:
            if buffer.place.space == "constants":  # they are pooled, and held for the whole run
                if buffer.place not in constants:
                    timeline.lifetimes += _occupants(buffer, schedule, last)
                constants.add(buffer.place)
            elif assignment and _takes_memory(buffer, caller, assignment):
                is_held = caller is None and (buffer.place.space == "parameter" or buffer.end >= len(order))
                end = last if is_held else schedule.ends[order[min(buffer.end, len(order) - 1)]]
                timeline.lifetimes += _occupants(buffer, schedule, end)
    return timeline


class _Schedule:
    """The first and last step of each instruction. One that takes no time ends just before it starts."""

    def __init__(self, entry: Computation) -> None:
        self.steps: list[Step] = []
        self.starts: dict[Instruction, int] = {}
        self.ends: dict[Instruction, int] = {}
        self.callers: dict[Computation, Instruction] = {}
        self._add(entry, ())

    def _add(self, computation: Computation, inside: tuple[Instruction, ...]) -> None:
        for instruction in computation.instructions:
            self.starts[instruction] = len(self.steps)
            for body in bodies_of(instruction):
                self.callers[body] = instruction
                self._add(body, (*inside, instruction))
            if takes_time(instruction) and self.starts[instruction] == len(self.steps):
                self.steps.append(Step(instruction, inside))
            self.ends[instruction] = len(self.steps) - 1


def _takes_memory(buffer: Buffer, caller: Instruction | None, assignment: BufferAssignment) -> bool:
    """A loop's working space is counted as the values in it, and its state is counted by its caller."""
    if not buffer.values and bodies_of(buffer.instruction):
        return False
    if caller is None:
        return True
    space = assignment.scratch.get(caller)
    if space is None or not buffer.is_temporary or buffer.place[:2] != space.place[:2]:
        return False
    return 0 <= buffer.place.offset - space.place.offset < space.nbytes


def _occupants(buffer: Buffer, schedule: _Schedule, end: int) -> Iterator[Lifetime]:
    """Each value of a buffer lasts until the next one overwrites it."""
    occupants = [(held.instruction, _value(held)) for held in buffer.values]
    if not occupants:
        occupants = [(buffer.instruction, Value("working space", "", buffer.nbytes, source_of(buffer.instruction)))]
    for maker, value in reversed(occupants):
        start = 0 if maker.opcode in ("parameter", "constant") else schedule.starts[maker]
        if start <= end:
            yield Lifetime(value, start, end, buffer.is_temporary, buffer.place.space)
        end = start - 1


def _value(held: aliasing.Value) -> Value:
    maker = held.instruction
    name = value_name(maker, held.number) + "".join(f"[{n}]" for n in held.index if maker.opcode == "parameter")
    return Value(name, shape_text(held.shape), held.nbytes, source_of(maker, held.number))
