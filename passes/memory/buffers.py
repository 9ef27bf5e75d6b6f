"""Buffer assignment: a place for every value of a scheduled module.

Each computation is planned alone, with places relative to its own parameters, results and arena. Its arena is then one
block of its caller's, live while the loop or conditional runs, just as a fusion's scratch is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from hlo.alignment import aligned
from hlo.attributes import Literal
from hlo.errors import InternalError
from hlo.ir import Computation, Instruction, Module
from hlo.passes.context import Context
from hlo.passes.memory.aliasing import Flow, Tree, Value, analyze, leaves
from hlo.passes.memory.arena import Block, place_blocks
from hlo.passes.memory.place import Place
from hlo.shape import Shape

_ARENA = Place("arena", 0)


@dataclass(eq=False)
class Buffer:
    """Memory that holds `values` one after another, or the working space of `instruction` if there are none."""

    instruction: Instruction  # the first to write it
    values: list[Value]
    nbytes: int
    start: int  # a position in its computation's schedule
    end: int  # the last position at which it is live
    place: Place = _ARENA
    is_temporary: bool = True  # as opposed to a parameter, a result or a constant


@dataclass(eq=False)
class BufferAssignment:
    module: Module
    arena_bytes: int = 0
    aliases: list[tuple[int, int]] = field(default_factory=list)  # donated (parameter, result) pairs, in flat numbers
    buffers: dict[Computation, list[Buffer]] = field(default_factory=dict)  # callers first
    constants: dict[tuple[Literal, Shape], int] = field(default_factory=dict)  # their offsets
    constant_bytes: int = 0
    scratch: dict[Instruction, Buffer] = field(default_factory=dict)
    values: dict[Instruction, Tree] = field(default_factory=dict)
    value_places: dict[Value, Place] = field(default_factory=dict)

    def places(self, instruction: Instruction) -> list[Place]:
        """Where each array of the instruction's result lies. The place of an empty array means nothing."""
        return [self.value_places.get(value, _ARENA) for value in leaves(self.values[instruction])]

    def live_ranges(self) -> list[Buffer]:
        """The entry's buffers. Whatever a loop or a conditional needs inside counts as its working space."""
        return self.buffers[self.module.entry]

    def __str__(self) -> str:
        lines = [
            f"BufferAssignment {self.module.name}: arena {self.arena_bytes}, constants {self.constant_bytes} bytes"
        ]
        for computation, buffers in self.buffers.items():
            lines += ["", f"{computation.name}:"]
            for buffer in buffers:
                held = ", ".join(f"{value} {value.shape}" for value in buffer.values)
                held = held or f"working space of %{buffer.instruction.name}"
                lines.append(f"  {buffer.place}: {buffer.nbytes} bytes, live {buffer.start}-{buffer.end}: {held}")
        return "\n".join(lines) + "\n"


def assign_buffers(
    module: Module, scratch_bytes: Mapping[Instruction, int] | None = None, context: Context | None = None
) -> BufferAssignment:
    """Needs copy insertion and scheduling. A donated parameter is given the place of the result that it becomes."""
    if not module.is_scheduled:
        raise InternalError("buffer assignment needs a scheduled module")
    entry = analyze(module, context or Context())
    assignment = BufferAssignment(module)
    flows = list(entry.walk())
    plans: dict[Flow, list[Buffer]] = {}
    arena_bytes: dict[Flow, int] = {}
    for flow in reversed(flows):
        working = {i: max(arena_bytes[inner] for inner in inners) for i, inners in flow.nested.items()}
        plans[flow], arena_bytes[flow] = _plan(flow, working, scratch_bytes or {})
    assignment.arena_bytes = arena_bytes[entry]

    numbers = {parameter: number for number, parameter in enumerate(entry.parameters)}
    assignment.aliases = sorted((numbers[home], result) for result, home in entry.homes.items() if home.nbytes)
    parameters = [Place("parameter", number) for number in range(len(entry.parameters))]
    for parameter, result in assignment.aliases:
        parameters[parameter] = Place("result", result)
    results = [Place("result", number) for number in range(len(entry.results))]
    _settle(assignment, entry, plans, {"parameter": parameters, "result": results, "arena": [_ARENA]})
    return assignment


def _settle(
    assignment: BufferAssignment, flow: Flow, plans: dict[Flow, list[Buffer]], bases: dict[str, list[Place]]
) -> None:
    """Turn the relative places of a computation, and of those inside it, into real ones."""
    assignment.values.update(flow.values)
    assignment.buffers[flow.computation] = plans[flow]
    for buffer in plans[flow]:
        space, number, offset = buffer.place
        buffer.place = _pool(assignment, buffer) if space == "constants" else bases[space][number].plus(offset)
        assignment.value_places.update(dict.fromkeys(buffer.values, buffer.place))
        if not buffer.values:
            assignment.scratch[buffer.instruction] = buffer
    for caller, inners in flow.nested.items():
        arena = assignment.scratch[caller].place if caller in assignment.scratch else _ARENA
        operands = caller.operands * 2 if caller.opcode == "while" else caller.operands[1:]
        for inner, operand in zip(inners, operands):
            places = {"parameter": assignment.places(operand), "result": assignment.places(caller), "arena": [arena]}
            _settle(assignment, inner, plans, places)


def _pool(assignment: BufferAssignment, buffer: Buffer) -> Place:
    key = buffer.instruction.attributes["literal"], buffer.instruction.shape
    if key not in assignment.constants:
        assignment.constants[key] = assignment.constant_bytes
        assignment.constant_bytes += aligned(buffer.nbytes)
    return Place("constants", 0, assignment.constants[key])


def _plan(
    flow: Flow, working: Mapping[Instruction, int], scratch_bytes: Mapping[Instruction, int]
) -> tuple[list[Buffer], int]:
    """A computation's buffers with relative places, and the size of its arena."""
    chains = _chains(flow)
    for number, parameter in enumerate(flow.parameters):
        if parameter.nbytes:
            chains[parameter].place, chains[parameter].is_temporary = Place("parameter", number), False
    earliest: dict[Buffer, int] = {}  # for a new result, the first step at which its memory is free
    for number, result in enumerate(() if flow.is_condition else flow.results):
        if result.nbytes and (buffer := chains[result.origin]).is_temporary:
            buffer.place, buffer.is_temporary = Place("result", number), False
            earliest[buffer] = chains[flow.homes[number]].end + 1 if number in flow.homes else 0

    spaces = [working.get(instruction) or scratch_bytes.get(instruction, 0) for instruction in flow.order]
    buffers = _merge_at_peaks(flow, list(chains.values()), earliest, spaces)
    buffers += [Buffer(flow.order[step], [], nbytes, step, step) for step, nbytes in enumerate(spaces) if nbytes]
    temporaries = [buffer for buffer in buffers if buffer.is_temporary]
    lenders = [buffer for buffer, first in earliest.items() if first < buffer.start]
    slots, arena_bytes = place_blocks(
        [Block(buffer.nbytes, buffer.start, buffer.end) for buffer in temporaries],
        [Block(buffer.nbytes, earliest[buffer], buffer.start - 1) for buffer in lenders],
    )
    for buffer, (loan, offset) in zip(temporaries, slots):
        buffer.place = (_ARENA if loan is None else lenders[loan].place).plus(offset)
    return sorted(buffers, key=lambda buffer: buffer.start), arena_bytes


def _chains(flow: Flow) -> dict[Value, Buffer]:
    """One buffer for each chain of values that are not empty, by the chain's start."""
    steps = {instruction: step for step, instruction in enumerate(flow.order)}
    chains: dict[Value, Buffer] = {}
    for instruction, values in flow.defined.items():
        step = 0 if instruction.opcode == "parameter" else steps[instruction]
        for value in values:
            if not value.nbytes:
                continue
            if value.origin is value:
                chains[value] = Buffer(instruction, [], value.nbytes, step, step)
                if instruction.opcode == "constant":
                    chains[value].place, chains[value].is_temporary = Place("constants", 0), False
            buffer = chains[value.origin]
            buffer.values.append(value)
            buffer.end = max(buffer.end, step, *map(steps.__getitem__, value.readers))
    for result in flow.results:
        if result.nbytes:
            chains[result.origin].end = len(steps)
    return chains


def _merge_at_peaks(flow: Flow, buffers: list[Buffer], earliest: dict[Buffer, int], spaces: list[int]) -> list[Buffer]:
    """Let a result overwrite an operand of its size that dies there. `spaces` has each step's working space.

    Asking a kernel whether it allows that is slow, so only steps that could lower the peak are asked.
    """
    dying: dict[tuple[int, int], list[Buffer]] = {}
    changes = [0] * (len(flow.order) + 2)
    own = [buffer for buffer in buffers if buffer.is_temporary or buffer in earliest]
    for buffer in own:
        changes[buffer.start] += buffer.nbytes
        changes[buffer.end + 1] -= buffer.nbytes
        if buffer.is_temporary and buffer.start < buffer.end:
            dying.setdefault((buffer.end, buffer.nbytes), []).append(buffer)
    live = list(accumulate(changes))
    at_best = list(live)
    for buffer in own:
        if (buffer.start, buffer.nbytes) in dying:
            at_best[buffer.start] -= buffer.nbytes
    floor = max(at_best)

    merged: set[Buffer] = set()
    for buffer in own:
        is_peak = live[buffer.start] + spaces[buffer.start] > floor
        candidates = dying.get((buffer.start, buffer.nbytes), []) if is_peak else []
        for old in candidates[:4]:
            if old.start >= earliest.get(buffer, 0) and flow.can_write_over(old.values[-1], buffer.values[0]):
                old.values += buffer.values
                buffer.instruction, buffer.values, buffer.start = old.instruction, old.values, old.start
                candidates.remove(old)
                merged.add(old)
                break
    return [buffer for buffer in buffers if buffer not in merged]
