"""The kernels of a compiled program: what each one moves, computes and takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from hlo.backends.runtime.program import FunctionCode, Launch, Place
from hlo.frontends.report.origins import scopes_of, sources_of
from hlo.frontends.report.work import Arithmetic, arithmetic_of, bytes_read, bytes_written, kind_of
from hlo.ir import Frame, Instruction
from hlo.passes.fusion.kinds import kernel_name
from hlo.passes.memory.buffers import BufferAssignment
from hlo.passes.target import Target
from hlo.routines import is_routine, routine_name


@dataclass(frozen=True)
class Kernel:
    """A kernel, with all its repeats in a model's layers and in loops. The figures are for one call of it."""

    name: str  # as profilers show it
    kind: str
    sources: tuple[Frame, ...]  # the user's lines, those with the most arithmetic first
    bytes: int  # that it must read and write
    flops: int
    floor_seconds: float  # what those take at the machine's peak rates
    calls: int = 1  # in one run. Unless the program is profiled, a loop of unknown length counts once
    seconds: float | None = None  # measured, if the program is profiled
    code: str = field(default="", repr=False)  # the generated source
    scopes: tuple[str, ...] = ()  # the named scopes that it is called in

    @property
    def total_seconds(self) -> float:
        """Of all its calls in one run: measured, or else the floor."""
        return self.calls * (self.floor_seconds if self.seconds is None else self.seconds)

    @property
    def roofline(self) -> float | None:
        """The share of the machine's peak that it reached."""
        return self.floor_seconds / self.seconds if self.seconds else None


def merged(repeats: Sequence[Kernel]) -> Kernel:
    """One entry for several launches of a kernel."""
    first, calls = repeats[0], sum(kernel.calls for kernel in repeats)
    seconds = None if first.seconds is None else sum(kernel.total_seconds for kernel in repeats) / max(calls, 1)
    scopes = dict.fromkeys(scope for kernel in repeats for scope in kernel.scopes)
    return replace(first, calls=calls, seconds=seconds, scopes=tuple(scopes))


def whole_kernel(fusion: Instruction, function: str, target: Target) -> Kernel:
    """The fusion as if it were one launch. `function` is the name that begins the scope of each of its ops."""
    moved, arithmetic = sum(bytes_read(fusion)) + sum(bytes_written(fusion)), arithmetic_of(fusion, target)
    scopes = scopes_of(fusion, function)[:1]
    name = routine_name(fusion) if is_routine(fusion) else kernel_name(fusion)
    kernel = Kernel(name, kind_of(fusion), sources_of(fusion), 0, 0, 0.0, scopes=scopes)
    return _with_work(kernel, moved, arithmetic, target)


def main_launch(launches: Sequence[Launch]) -> Launch:
    """The one that does a fusion's own work. The names of those that prepare for it or finish it have a suffix."""
    working = [launch for launch in launches if any(argument.written for argument in launch.code.arguments)]
    return min(
        working or launches, key=lambda launch: (not isinstance(launch.code, FunctionCode), len(launch.code.name))
    )


def split_kernel(
    whole: Kernel, fusion: Instruction, launches: Sequence[Launch], assignment: BufferAssignment, target: Target
) -> Iterator[Kernel]:
    """The fusion's work, shared out among its launches."""
    main = main_launch(launches)
    late = [number for number, place in enumerate(assignment.places(fusion)) if place in launches[-1].arguments]
    body, epilogue = arithmetic_of(fusion, target, late)
    for number, (launch, moved) in enumerate(zip(launches, _bytes_moved(fusion, launches, assignment))):
        arithmetic = [body] * (launch is main) + [epilogue] * (launch is launches[-1])
        kind = whole.kind if launch is main else "copy" if number < launches.index(main) else "reduction"
        kernel = replace(whole, name=launch.code.name, kind=kind, code=launch.code.source)
        yield _with_work(kernel, moved if len(launches) > 1 else whole.bytes, arithmetic, target)


def _with_work(kernel: Kernel, moved: int, arithmetic: Sequence[Arithmetic], target: Target) -> Kernel:
    floor = max(sum(part.seconds for part in arithmetic), moved / target.bytes_per_second)
    return replace(kernel, bytes=moved, flops=sum(part.flops for part in arithmetic), floor_seconds=floor)


def _bytes_moved(fusion: Instruction, launches: Sequence[Launch], assignment: BufferAssignment) -> Iterator[int]:
    """For each launch: its share of the fusion's operands and results, and of the scratch that they hand on."""
    results = dict(zip(assignment.places(fusion), bytes_written(fusion)))
    operands = {
        place: count
        for operand, count in zip(fusion.operands, bytes_read(fusion))
        for place in assignment.places(operand)
    }
    handed_on = _handed_on(launches, {*results, *operands})
    for launch in launches:
        uses = {(place, argument.written) for place, argument in zip(launch.arguments, launch.code.arguments)}
        yield sum(
            (operands if place in operands and not written else results).get(place, handed_on.get(place, 0))
            for place, written in uses
        )


def _handed_on(launches: Sequence[Launch], arrays: set[Place]) -> dict[Place, int]:
    """The size of each piece of scratch memory that a launch only reads. Any other is one launch's working space."""
    sizes = {p: size for launch in launches for p, size in zip(launch.arguments, launch.sizes) if p not in arrays}
    for place, following in pairwise(sorted(sizes)):  # a launch is given the scratch from its piece to the very end
        if place[:2] == following[:2]:
            sizes[place] = min(sizes[place], following.offset - place.offset)
    read = {p for each in launches for p, argument in zip(each.arguments, each.code.arguments) if not argument.written}
    return {place: size for place, size in sizes.items() if place in read}
