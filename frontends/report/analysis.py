"""The facts of a report, worked out for one executable."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from hlo.backends.interface import load_native, platform_of
from hlo.backends.plan import buffer_assignment
from hlo.backends.runtime.executable import Executable, to_physical
from hlo.backends.runtime.program import Launch, launches
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.frontends.random_inputs import random_inputs
from hlo.frontends.report.graph import computations_that_run, takes_time
from hlo.frontends.report.history import PassChange
from hlo.frontends.report.units import shape_text
from hlo.frontends.report.work import kind_of, source_of, sources_of, work_of
from hlo.ir import Computation, Frame, Instruction
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.memory import aliasing
from hlo.passes.memory.buffers import BufferAssignment, assign_buffers
from hlo.passes.target import Target


@dataclass(frozen=True)
class Kernel:
    """One launch in the program. The figures are for one call of it."""

    name: str  # as profilers show it
    kind: str
    sources: tuple[Frame, ...]  # the user's lines, those with the most arithmetic first
    bytes: int  # that it must read and write
    flops: int
    floor_seconds: float  # what those take at the machine's peak rates
    calls: int = 1  # in one run. Unless the program is profiled, a loop of unknown length counts once
    seconds: float | None = None  # measured, if the program is profiled
    code: str = field(default="", repr=False)  # the generated source

    @property
    def roofline(self) -> float | None:
        """The share of the machine's peak that it reached."""
        return self.floor_seconds / self.seconds if self.seconds else None


@dataclass(frozen=True)
class Value:
    """An array in memory, or the working space of a loop or a kernel."""

    name: str
    shape: str
    bytes: int
    source: Frame | None


class Lifetime(NamedTuple):
    value: Value
    start: int
    end: int  # the last step at which it is live
    is_temporary: bool


class Analysis:
    """`history` compiles again to see what each pass changes, so it is called only when that is wanted."""

    def __init__(self, executable: Executable, history: Callable[[], list[PassChange]]) -> None:
        self.executable = executable
        self.history = history
        self.seconds: float | None = None
        self.kernels: list[Kernel] = []
        self.fusions: list[Instruction] = []  # of each kernel
        self._list_kernels()

    def _list_kernels(self) -> None:
        calls = _calls_in_one_run(computations_that_run(self.executable.module))
        program, target = self.executable.program, self.executable.options.target
        if program is None:  # The interpreter runs each fusion as one step.
            grouped: dict[Instruction, list[Launch]] = {fusion: [] for fusion in calls}
        else:
            by_name, grouped = {fusion.name: fusion for fusion in calls}, {}
            for launch in dict.fromkeys(launches(program.steps)):  # a small loop's body is written several times
                grouped.setdefault(by_name[launch.instruction], []).append(launch)
        for fusion, own in grouped.items():
            work = work_of(fusion, target)
            whole = Kernel(fusion.name, kind_of(fusion), sources_of(fusion), *work, calls[fusion])
            parts = list(_split(whole, own, target)) if own else [whole]
            self.kernels += parts
            self.fusions += [fusion] * len(parts)

    def profile(self, arguments: Sequence[Array] | None) -> None:
        from hlo.backends.runtime.launcher import profile

        executable, shapes = self.executable, self.executable.signature.parameters
        if executable.program is None or not platform_of(executable.backend):
            raise ArgumentError(f"profile=True needs the triton or the cpu back end, not {executable.backend}")
        arrays = random_inputs(shapes, 0) if arguments is None else arguments
        stored = [to_physical(*pair) for pair in zip(arrays, shapes, strict=True)]
        measured = profile(executable.program, stored, partial(load_native, executable.backend))
        self.seconds = measured.seconds
        totals: dict[Launch, tuple[int, float]] = {}
        for launch, time in zip(launches(executable.program.steps), measured.kernels, strict=True):
            calls, seconds = totals.get(launch, (0, 0.0))
            totals[launch] = calls + time.calls, seconds + time.seconds
        self.kernels = [
            replace(kernel, calls=calls, seconds=seconds / max(calls, 1))
            for kernel, (calls, seconds) in zip(self.kernels, totals.values(), strict=True)
        ]

    @cached_property
    def temp_bytes(self) -> int:
        if self.executable.program is not None:
            return self.executable.program.arena_bytes
        return self._assignment.arena_bytes if self._assignment else 0

    @cached_property
    def _assignment(self) -> BufferAssignment | None:
        """There is none for XLA, which plans its own memory."""
        executable = self.executable
        if executable.program is not None:
            return buffer_assignment(executable)
        return assign_buffers(executable.module) if executable.backend == "interpreter" else None

    @cached_property
    def steps(self) -> list[Instruction]:
        """The entry's schedule, without what only names values. Time is counted in these."""
        entry = self.executable.module.entry
        return [step for step in entry.instructions if takes_time(step)] or [entry.root]

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """Of the entry's values, largest first."""
        schedule = list(self.executable.module.entry.instructions)
        before = [0, *accumulate(map(takes_time, schedule))]
        starts = dict(zip(schedule, before))
        last, found = len(self.steps) - 1, []
        for buffer in self._assignment.live_ranges() if self._assignment else ():
            is_held = buffer.place.space in ("parameter", "constants")  # by the caller, for the whole run
            end = last if is_held else min(before[min(buffer.end + 1, len(schedule))] - 1, last)
            # Each value of a buffer lasts until the next one overwrites it.
            occupants: list[aliasing.Value | None] = [*buffer.values] or [None]
            for held in reversed(occupants):
                maker = held.instruction if held else buffer.instruction
                start = 0 if maker.opcode in ("parameter", "constant") else starts[maker]
                if start <= end:
                    found.append(Lifetime(_value(maker, held, buffer.nbytes), start, end, buffer.is_temporary))
                end = start - 1
        return sorted(found, key=lambda lifetime: -lifetime.value.bytes)

    @cached_property
    def timeline(self) -> list[int]:
        """The bytes that are live at each step."""
        changes = [0] * (len(self.steps) + 1)
        for value, start, end, _ in self.lifetimes:
            changes[start] += value.bytes
            changes[end + 1] -= value.bytes
        return list(accumulate(changes[:-1]))

    def live_at_peak(self) -> list[Value]:
        peak = self.timeline.index(max(self.timeline))
        return [value for value, start, end, _ in self.lifetimes if start <= peak <= end]


def _value(maker: Instruction, held: aliasing.Value | None, size: int) -> Value:
    if held is None:
        return Value(f"%{maker.name}", "working space", size, source_of(maker))
    name = f"argument {maker.attributes['number']}" if maker.opcode == "parameter" else str(held)
    return Value(name, shape_text(held.shape), size, source_of(maker, held.number))


def _calls_in_one_run(computations: Sequence[Computation]) -> dict[Instruction, int]:
    """For each fusion. `computations` has callers first."""
    runs, calls = {computations[0]: 1}, {}
    for computation in computations:
        for instruction in computation.instructions:
            if instruction.opcode == "fusion":
                calls[instruction] = runs[computation]
                continue
            trips = trip_count(instruction) if instruction.opcode == "while" else None
            runs.update(dict.fromkeys(instruction.callees(), runs[computation] * (1 if trips is None else trips)))
    return calls


def _split(whole: Kernel, own: Sequence[Launch], target: Target) -> Iterator[Kernel]:
    """Of a fusion's kernels, the one that is given the most memory does its work. The others only move theirs."""
    main = max(own, key=lambda launch: sum(launch.sizes))
    for launch in own:
        kernel, moved = replace(whole, name=launch.code.name, code=launch.code.source), sum(launch.sizes)
        if launch is not main:
            kernel = replace(kernel, bytes=moved, flops=0, floor_seconds=moved / target.bytes_per_second)
        yield kernel
