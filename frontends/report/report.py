"""`Report`, the one model behind what `hlo.explain` returns, what it prints and its page."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from hlo.backends.compile import options_for
from hlo.backends.runtime.activity import CompileTime, compiling
from hlo.backends.runtime.executable import Executable, Source
from hlo.backends.triton.targets import gpu_of
from hlo.evaluate import Array
from hlo.files import write_atomically
from hlo.frontends.report import tables
from hlo.frontends.report.analysis import Analysis, Site
from hlo.frontends.report.history import PassChange, PassHistory
from hlo.frontends.report.kernels import Kernel, merged
from hlo.frontends.report.memory import Timeline, Value
from hlo.frontends.report.notes import Note, notes_on
from hlo.frontends.report.origins import read_sources
from hlo.frontends.report.page import page
from hlo.frontends.report.surroundings import Surroundings
from hlo.ir import Alias, Frame, Module
from hlo.passes import pipeline
from hlo.passes.options import Options

_LARGEST_VALUES = 8


class Part(Protocol):
    """A module that a front end compiles. Most functions are one part."""

    @property
    def text(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def options(self) -> Options: ...
    @property
    def aliases(self) -> tuple[Alias, ...]: ...
    def compile(self) -> Executable: ...


class HostedOp(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def source(self) -> Frame | None: ...


class Observed(NamedTuple):
    """What a front end saw in a real call, by the number of each part."""

    arguments: Mapping[int, Sequence[Array]]  # of its first run. A part without any is timed on random ones
    runs: Mapping[int, int] | None = None
    seconds: float | None = None  # of the whole call, if more runs in it than the parts


class Report:
    """What the compiler made of a function. Print it, show it in a notebook, or save it as a page."""

    def __init__(
        self,
        analyses: Sequence[Analysis],
        hosted: Sequence[HostedOp] = (),
        surroundings: Module | None = None,
        observed: Observed | None = None,
        compile_time: CompileTime | None = None,
    ) -> None:
        spent = compile_time or CompileTime()
        self.compile_seconds: dict[str, float] = dict(Counter(spent.phases).most_common())
        self.build_seconds: dict[str, float] = dict(Counter(spent.kernels).most_common())
        self._analyses = list(analyses)
        self._around = Surroundings(surroundings, analyses) if surroundings else None
        foreseen = self._around.runs if self._around else dict.fromkeys(range(len(analyses)), 1)
        counted = observed.runs if observed and observed.runs is not None else foreseen
        runs = [counted.get(number, 0) for number in range(len(analyses))]

        repeats: dict[Hashable, list[Site]] = {}
        for analysis, count in zip(analyses, runs):
            for site in analysis.sites:
                kernel = replace(site.kernel, calls=site.kernel.calls * count)
                repeats.setdefault(site.identity, []).append(site._replace(kernel=kernel))
        self._sites = list(repeats.values())  # of each kernel
        self.kernels: list[Kernel] = [merged([site.kernel for site in sites]) for sites in self._sites]
        self._sources = read_sources(frame for kernel in self.kernels for frame in kernel.sources)

        self.hosted: list[HostedOp] = list(hosted)
        self.temp_bytes: int = max(
            (each.temp_bytes for each in ([self._around] if self._around else analyses)), default=0
        )
        self.seconds: float | None = None
        self.hosted_seconds: float | None = None  # the part of `seconds` that is spent outside our programs
        if observed:
            ours = sum((analysis.seconds or 0) * count for analysis, count in zip(analyses, runs))
            self.seconds = ours if observed.seconds is None else observed.seconds
            self.hosted_seconds = max(self.seconds - ours, 0)

    @cached_property
    def _timeline(self) -> Timeline:
        if self._around:
            return self._around.timeline
        timeline = Timeline()
        for analysis in self._analyses:
            timeline.append(analysis.timeline.steps, analysis.timeline.lifetimes)
        return timeline

    @property
    def peak_bytes(self) -> int:
        """The most memory that is live at once, with arguments and results."""
        return self._timeline.peak_bytes

    @property
    def largest_values(self) -> list[Value]:
        """The largest of the values that are live at the peak."""
        return self._timeline.live_at_peak()[:_LARGEST_VALUES]

    @cached_property
    def notes(self) -> list[Note]:
        """Why an attention was not recognised, and why each large intermediate goes through memory."""
        return [note for analysis in self._analyses for note in notes_on(analysis.executable)]

    def to_html(self) -> str:
        """One page that works offline. It holds the lines of source around each line that a kernel came from."""
        return page(self, self._headline(), self._analyses, self._sites, self._timeline, self._sources)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        data = self.to_html().encode(errors="replace")
        write_atomically(path, data)

    def _headline(self) -> str:
        return tables.headline(self, dict.fromkeys(_machine(analysis.executable) for analysis in self._analyses))

    def __repr__(self) -> str:
        return "\n\n".join([self._headline(), *(table.text() for table in tables.everything(self))])

    def _repr_html_(self) -> str:
        return tables.notebook_html(self._headline(), tables.everything(self))


def build_report(
    parts: Sequence[Part],
    hosted: Sequence[HostedOp] = (),
    surroundings: Module | None = None,
    observe: Callable[[], Observed] | None = None,
) -> Report:
    """The parts run one after another, unless `surroundings` calls them. With `observe`, they are profiled."""
    with compiling() as activity:
        executables = [part.compile() for part in parts]
        for executable in executables if observe else ():
            executable.build()
    analyses = [Analysis(executable, partial(_history, part)) for executable, part in zip(executables, parts)]
    if observe is None:
        return Report(analyses, hosted, surroundings, compile_time=activity.time)
    for analysis in analyses:
        analysis.require_profilable()
    observed = observe()
    for number, analysis in enumerate(analyses):
        if observed.runs is None or observed.runs.get(number):  # a loop may never end on made-up values
            analysis.profile(observed.arguments.get(number))
    return Report(analyses, hosted, surroundings, observed, activity.time)


def _machine(executable: Executable) -> str:
    if executable.backend != "triton":
        return executable.backend
    return f"triton on sm_{gpu_of(executable.options).architecture}"


def _history(part: Part) -> list[PassChange]:
    module = Source(part.text, part.aliases).module()
    history = PassHistory(module)
    optimize = pipeline.simplify if part.backend == "xla" else pipeline.optimize
    optimize(module, options_for(part.backend, part.options), partial(history.record, module))
    return history.changes
