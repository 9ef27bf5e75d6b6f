"""Runs a `Program` of Triton kernels on the CPU, with the kernels and the buffer plan that a GPU would get.

The arena and the results start poisoned, and every access is checked against the argument that its pointer came from.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlo.backends.runtime.buffers import Bytes, Layout, aligned_empty, parameter_bytes
from hlo.backends.runtime.program import Conditional, Launch, Place, Program, Step, TritonCode, While
from hlo.backends.triton.interpreter.language import Interpreter
from hlo.backends.triton.interpreter.memory import Memory, Span
from hlo.errors import InternalError

POISON = 0xFF  # NaN in every float type, and -1 in every signed integer


def interpret(program: Program, arrays: Sequence[NDArray[Any]]) -> list[Bytes]:
    """The bytes of each result, from each parameter's elements in physical order. It changes no argument."""
    machine = _Machine(program, parameter_bytes(program, arrays))
    with Interpreter.active() as interpreter:
        machine.run(program.steps, interpreter)
    return [machine.bytes_at(Place("result", number)).copy() for number in range(len(program.result_bytes))]


class _Machine:
    """All of a run's buffers, in one block."""

    def __init__(self, program: Program, parameters: list[Bytes]) -> None:
        layout = Layout(program)
        places = [
            *(("parameter", number) for number in range(len(program.parameter_bytes))),
            *(("result", number) for number in range(len(program.result_bytes))),
            ("arena", 0),
            ("constants", 0),
        ]
        sizes = (*program.parameter_bytes, *program.result_bytes, program.arena_bytes, len(program.constants))
        self._buffers = dict(zip(places, zip((*layout.offsets, layout.size), sizes)))
        donated = {("parameter", parameter) for parameter, _ in program.aliases}
        self._writable = {place for place in places if place[0] in ("result", "arena")} | donated
        self._block = aligned_empty(layout.size + len(program.constants) + -len(program.constants) % 8)
        self._block[:] = POISON
        self.bytes_at(Place("constants", 0))[:] = np.frombuffer(program.constants, np.uint8)
        for number, data in enumerate(parameters):
            self.bytes_at(Place("parameter", number))[:] = data

    def bytes_at(self, place: Place) -> Bytes:
        start, size = self._buffers[place.space, place.number]
        return self._block[start + place.offset : start + size]

    def run(self, steps: Sequence[Step], interpreter: Interpreter) -> None:
        for step in steps:
            match step:
                case Launch():
                    self._launch(step, interpreter)
                case While(trip_count=int(trips)):
                    for _ in range(trips):
                        self.run(step.body, interpreter)
                case While():
                    self.run(step.condition, interpreter)
                    while self.bytes_at(step.predicate)[0]:
                        self.run((*step.body, *step.condition), interpreter)
                case Conditional():
                    selector = self.bytes_at(step.selector)
                    index = int(selector[0] == 0) if step.is_pred else int(selector[:4].view(np.uint32)[0])
                    self.run(step.branches[min(index, len(step.branches) - 1)], interpreter)

    def _launch(self, launch: Launch, interpreter: Interpreter) -> None:
        assert isinstance(launch.code, TritonCode)
        try:
            spans = [self._span(launch, number) for number in range(len(launch.arguments))]
            interpreter.launch(launch.code, Memory(self._block, spans))
        except InternalError as error:
            raise InternalError(f"in the kernel {launch.code.name} for {launch.instruction}: {error}") from error

    def _span(self, launch: Launch, number: int) -> Span:
        place, written = launch.arguments[number], launch.code.arguments[number].written
        start, room = self._buffers[place.space, place.number]
        size = launch.sizes[number] if launch.sizes else room - place.offset
        if place.offset % 16 or not 0 <= place.offset <= room - size:
            raise InternalError(f"argument {number}, {size} bytes at {place}, is misaligned or outside its buffer")
        if written and (place.space, place.number) not in self._writable:
            raise InternalError(f"argument {number} is written, but {place} is read-only")
        return Span(start + place.offset, size, written)
