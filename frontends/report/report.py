"""`Report`, which `hlo.explain` returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from hlo.backends.compile import options_for
from hlo.backends.runtime.executable import Source
from hlo.evaluate import Array
from hlo.files import write_atomically
from hlo.frontends.report import tables
from hlo.frontends.report.analysis import Analysis, Kernel, Value
from hlo.frontends.report.history import PassChange, PassHistory
from hlo.frontends.report.notes import Note, notes_on
from hlo.frontends.report.page import page
from hlo.passes import pipeline

if TYPE_CHECKING:  # These import JAX, which `hlo-opt` does without.
    from hlo.frontends.jax.hosted import Hosted
    from hlo.frontends.jax.primitive import Part

_LARGEST_VALUES = 8


class Report:
    """What the compiler made of a function. Print it, show it in a notebook, or save it as a page."""

    def __init__(self, analyses: Sequence[Analysis], hosted: Sequence[Hosted] = ()) -> None:
        self._analyses = list(analyses)  # Hosted ops cut a function into parts, which run one after another.
        self.kernels: list[Kernel] = [kernel for analysis in analyses for kernel in analysis.kernels]
        self.hosted: list[Hosted] = list(hosted)
        self.temp_bytes: int = max((analysis.temp_bytes for analysis in analyses), default=0)
        times = [analysis.seconds for analysis in analyses if analysis.seconds is not None]
        self.seconds: float | None = sum(times) if times else None

    @property
    def peak_bytes(self) -> int:
        """The most memory that is live at once, with arguments and results."""
        return max((max(analysis.timeline) for analysis in self._analyses), default=0)

    @property
    def largest_values(self) -> list[Value]:
        """The largest of the values that are live at the peak."""
        fullest = max(self._analyses, key=lambda analysis: max(analysis.timeline), default=None)
        return fullest.live_at_peak()[:_LARGEST_VALUES] if fullest else []

    @cached_property
    def notes(self) -> list[Note]:
        """Why an attention was not recognised, and why each large intermediate goes through memory."""
        return [note for analysis in self._analyses for note in notes_on(analysis.executable)]

    def to_html(self) -> str:
        """One page that works offline. It holds the lines of source around each line that a kernel came from."""
        return page(self._headline(), self._analyses, tables.findings(self))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        data = self.to_html().encode(errors="replace")
        write_atomically(path, data)

    def _headline(self) -> str:
        return tables.headline(self, dict.fromkeys(analysis.executable.backend for analysis in self._analyses))

    def __repr__(self) -> str:
        return "\n\n".join([self._headline(), *(table.text() for table in tables.everything(self))])

    def _repr_html_(self) -> str:
        return tables.notebook_html(self._headline(), tables.everything(self))


def build_report(
    parts: Sequence[Part], hosted: Sequence[Hosted], profile: bool = False, arguments: Sequence[Array] | None = None
) -> Report:
    """A profile runs on `arguments`, which are those of the only part, or else on random ones."""
    analyses = [Analysis(part.compile(), partial(_history, part)) for part in parts]
    for analysis in analyses if profile else ():
        analysis.profile(arguments)
    return Report(analyses, hosted)


def _history(part: Part) -> list[PassChange]:
    module = Source(part.text, part.aliases).module()
    history = PassHistory(module)
    optimize = pipeline.simplify if part.backend == "xla" else pipeline.optimize
    optimize(module, options_for(part.backend, part.options), partial(history.record, module))
    return history.changes
