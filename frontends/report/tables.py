"""A report as tables, which print as text and as HTML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from hlo.frontends.report.analysis import Kernel
from hlo.frontends.report.units import bytes_text, count_text, plural, seconds_text, source_text, sources_text

if TYPE_CHECKING:
    from hlo.frontends.report.report import Report

_FIGURES = ("calls", "count", "bytes", "FLOPs", "floor", "time", "roofline")  # columns that are set to the right


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        # A name from a module must not be able to steer the terminal.
        rows = [["".join(filter(str.isprintable, cell)) for cell in row] for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        formats = [f"{'>' if name in _FIGURES else '<'}{width}" for name, width in zip(self.columns, widths)]
        return "\n".join([self.title, *(f"  {'  '.join(map(format, row, formats))}".rstrip() for row in rows)])

    def html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            sides = ("right" if name in _FIGURES else "left" for name in self.columns)
            cells = (f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for side, cell in zip(sides, row))
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        head = line("th", self.columns)
        return f"<h4>{escape(self.title)}</h4><table><thead>{head}</thead><tbody>{body}</tbody></table>"


def headline(report: Report, backends: Iterable[str]) -> str:
    facts = [
        plural(len(report.kernels), "kernel") + "".join(f" for {backend}" for backend in backends),
        f"{bytes_text(report.temp_bytes)} of temporaries",
        f"{bytes_text(report.peak_bytes)} live at the peak",
    ]
    if report.hosted:
        facts.append(plural(len(report.hosted), "hosted op"))
    if report.seconds is not None:
        facts.append(f"{seconds_text(report.seconds)} a run")
    return ", ".join(facts)


def notebook_html(title: str, tables: Iterable[Table]) -> str:
    boxes = (f'<div style="max-height:32em;overflow:auto">{table.html()}</div>' for table in tables)
    return f"<div><p><b>{escape(title)}</b></p>{''.join(boxes)}</div>"


def everything(report: Report) -> list[Table]:
    return [_kernels(report.kernels, report.seconds is not None)] * bool(report.kernels) + findings(report)


def findings(report: Report) -> list[Table]:
    """Every table but that of the kernels."""
    values = [(bytes_text(v.bytes), v.shape, v.name, source_text(v.source)) for v in report.largest_values]
    notes = [
        (bytes_text(note.bytes), str(count), note.subject, source_text(note.source), note.reason)
        for note, count in Counter(report.notes).items()
    ]
    hosted = [(op.name, op.kind, source_text(op.source)) for op in report.hosted]
    tables = [
        Table("Largest values at the peak", ("bytes", "shape", "value", "source"), values),
        Table("Not fused", ("bytes", "count", "what", "source", "why"), notes),
        Table("Hosted ops, which JAX's runtime runs", ("op", "kind", "source"), hosted),
    ]
    return [table for table in tables if table.rows]


def total_seconds(kernel: Kernel) -> float:
    """Over one run: measured, or else the floor."""
    return kernel.calls * (kernel.floor_seconds if kernel.seconds is None else kernel.seconds)


def _kernels(kernels: Sequence[Kernel], is_profiled: bool) -> Table:
    """A kernel that a model's layers repeat takes one row."""
    groups: dict[Hashable, list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault((kernel.name, kernel.code, kernel.sources, kernel.bytes), []).append(kernel)
    rows = []
    for group in sorted(groups.values(), key=lambda group: -sum(map(total_seconds, group))):
        first, calls, seconds = group[0], sum(kernel.calls for kernel in group), sum(map(total_seconds, group))
        figures = [str(calls), bytes_text(first.bytes), count_text(first.flops), seconds_text(seconds)]
        if is_profiled:
            figures.append(f"{calls * first.floor_seconds / seconds:.0%}" if seconds else "-")
        rows.append((first.name, first.kind, *figures, sources_text(first.sources)))
    times = ("time", "roofline") if is_profiled else ("floor",)
    meaning = "time is measured over" if is_profiled else "floor is the time at peak rates for"
    title = f"Kernels, slowest first (bytes and FLOPs are for one call; {meaning} all calls)"
    return Table(title, ("kernel", "kind", "calls", "bytes", "FLOPs", *times, "source"), rows)
