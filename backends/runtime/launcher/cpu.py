"""Describes a program of C kernels to cpu.cc."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from hlo.backends.runtime.launcher.wire import Writer
from hlo.backends.runtime.program import Code, Conditional, Launch, Place, Program, Step, While, launches

_LARGE = 4 << 20


class _Kind(IntEnum):
    LAUNCH = 0
    REPEAT = 1
    WHILE = 2
    IF = 3
    SWITCH = 4


def describe(program: Program, functions: Mapping[Code, int]) -> bytes:
    """`functions` holds the address of each kernel."""
    out = Writer(program)

    def write(kind: _Kind, function: int, count: int, places: Sequence[Place], *sequences: Sequence[Step]) -> None:
        out.word(kind, function, count)
        out.each(places, out.place)
        out.each(sequences, lambda steps: out.each(steps, write_step))

    def write_step(step: Step) -> None:
        match step:
            case Launch():
                write(_Kind.LAUNCH, functions[step.code], step.code.grid, step.arguments)
            case While(trip_count=int(trips)):
                write(_Kind.REPEAT, 0, trips, (), step.body)
            case While():
                write(_Kind.WHILE, 0, 0, [step.predicate], step.condition, step.body)
            case Conditional():
                write(_Kind.IF if step.is_pred else _Kind.SWITCH, 0, 0, [step.selector], *step.branches)

    def write_buffer(buffer: tuple[Place, int]) -> None:
        out.place(buffer[0])
        out.word(buffer[1])

    out.word(program.arena_bytes)
    out.each(_fresh_buffers(program), write_buffer)
    out.word(max((len(launch.arguments) for launch in launches(program.steps)), default=0))
    out.each(program.steps, write_step)
    return out.finish()


def _fresh_buffers(program: Program) -> list[tuple[Place, int]]:
    """The large results that are allocated for each run, with their sizes."""
    donated = {result for _, result in program.aliases}
    results = [(Place("result", n), size) for n, size in enumerate(program.result_bytes) if n not in donated]
    return [(place, size) for place, size in results if size >= _LARGE]
