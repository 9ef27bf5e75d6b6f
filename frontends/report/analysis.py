"""The facts of a report, worked out for one executable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from hlo.backends.interface import load_native, platform_of
from hlo.backends.plan import buffer_assignment
from hlo.backends.runtime.executable import Executable, to_physical
from hlo.backends.runtime.program import Launch, launches
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.frontends.random_inputs import random_inputs
from hlo.frontends.report.graph import computations_that_run
from hlo.frontends.report.history import PassChange
from hlo.frontends.report.kernels import Kernel, main_launch, split_kernel, whole_kernel
from hlo.frontends.report.memory import Timeline, Value, timeline_of
from hlo.frontends.report.origins import source_of, value_name
from hlo.frontends.report.units import shape_text
from hlo.ir import Computation, Instruction
from hlo.passes.loops.trip_count import trip_count
from hlo.passes.memory.buffers import BufferAssignment, assign_buffers
from hlo.passes.simplify.structure import kernel_key
from hlo.routines import is_routine


class Site(NamedTuple):
    """One place in the program where a kernel is launched."""

    kernel: Kernel  # with the calls that are made here
    fusion: Instruction
    is_main: bool  # whether it stands for the fusion, if that takes several launches
    identity: Hashable  # equal for the repeats of one kernel
    launch: Launch | None = None


class Analysis:
    """`history` compiles again to see what each pass changes, so it is called only when that is wanted."""

    def __init__(self, executable: Executable, history: Callable[[], list[PassChange]] = list) -> None:
        self.executable = executable
        self.history = history
        self.seconds: float | None = None  # of one run
        self.sites = [site for fusion, calls, own in self._fusions() for site in self._sites(fusion, calls, own)]

    @property
    def kernels(self) -> list[Kernel]:
        return [site.kernel for site in self.sites]

    @property
    def fusions(self) -> list[Instruction]:
        """Of each kernel."""
        return [site.fusion for site in self.sites]

    def _fusions(self) -> list[tuple[Instruction, int, list[Launch]]]:
        """Each that runs, with its calls in one run and its launches."""
        calls, program = _calls_in_one_run(computations_that_run(self.executable.module)), self.executable.program
        if program is None:  # The interpreter runs each fusion as one step.
            return [(fusion, count, []) for fusion, count in calls.items()]
        by_name, grouped = {fusion.name: fusion for fusion in calls}, dict[Instruction, list[Launch]]()
        for launch in dict.fromkeys(launches(program.steps)):  # a small loop's body is written several times
            grouped.setdefault(by_name[launch.instruction], []).append(launch)
        return [(fusion, calls[fusion], own) for fusion, own in grouped.items()]

    def _sites(self, fusion: Instruction, calls: int, own: list[Launch]) -> list[Site]:
        target = self.executable.options.target
        whole = replace(whole_kernel(fusion, self.executable.module.name, target), calls=calls)
        if not own or not self._assignment:
            return [Site(whole, fusion, True, (kernel_key(fusion), whole.sources))]
        identity, main = (*(launch.code for launch in own), whole.sources, whole.bytes), main_launch(own)
        return [
            Site(kernel, fusion, launch is main, (identity, number), launch)
            for number, (launch, kernel) in enumerate(
                zip(own, split_kernel(whole, fusion, own, self._assignment, target))
            )
        ]

    def require_profilable(self) -> None:
        if self.executable.program is None or not platform_of(self.executable.backend):
            raise ArgumentError(f"profile=True needs the triton or the cpu back end, not {self.executable.backend}")

    def profile(self, arguments: Sequence[Array] | None = None) -> None:
        """Time the kernels on these arguments, or else on random ones."""
        from hlo.backends.runtime.launcher import profile

        self.require_profilable()
        program, shapes = self.executable.program, self.executable.signature.parameters
        assert program
        arrays = random_inputs(shapes, 0) if arguments is None else arguments
        stored = [to_physical(*pair) for pair in zip(arrays, shapes, strict=True)]
        measured = profile(program, stored, partial(load_native, self.executable.backend))
        self.seconds = measured.seconds
        totals: dict[Launch | None, tuple[int, float]] = {}
        for launch, time in zip(launches(program.steps), measured.kernels, strict=True):
            calls, seconds = totals.get(launch, (0, 0.0))
            totals[launch] = calls + time.calls, seconds + time.seconds
        for number, site in enumerate(self.sites):
            calls, seconds = totals[site.launch]
            self.sites[number] = site._replace(
                kernel=replace(site.kernel, calls=calls, seconds=seconds / max(calls, 1))
            )

    @cached_property
    def temp_bytes(self) -> int:
        if self.executable.program is not None:
            return self.executable.program.arena_bytes
        return self._assignment.arena_bytes if self._assignment else 0

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.executable.module, self._assignment)

    @cached_property
    def results(self) -> list[Value]:
        shapes, makers = self.executable.signature.results, self.executable.module.entry.results
        if len(makers) != len(shapes):  # the root gives a whole tuple
            origins = [(makers[0], number) for number in range(len(shapes))]
        else:
            is_element = [maker.opcode == "get-tuple-element" for maker in makers]
            origins = [(m.operands[0], m.attributes["index"]) if e else (m, 0) for m, e in zip(makers, is_element)]
        return [
            Value(value_name(*origin), shape_text(shape), shape.nbytes, source_of(*origin))
            for shape, origin in zip(shapes, origins)
        ]

    @cached_property
    def _assignment(self) -> BufferAssignment | None:
        """There is none for XLA, which plans its own memory."""
        executable = self.executable
        if executable.program is not None:
            return buffer_assignment(executable)
        return assign_buffers(executable.module) if executable.backend == "interpreter" else None


def _calls_in_one_run(computations: Sequence[Computation]) -> dict[Instruction, int]:
    """For each fusion. `computations` has callers first."""
    runs, calls = {computations[0]: 1}, {}
    for computation in computations:
        for instruction in computation.instructions:
            if instruction.opcode == "fusion" or is_routine(instruction):
                calls[instruction] = runs[computation]
                continue
            trips = trip_count(instruction) if instruction.opcode == "while" else None
            runs.update(dict.fromkeys(instruction.callees(), runs[computation] * (1 if trips is None else trips)))
    return calls
