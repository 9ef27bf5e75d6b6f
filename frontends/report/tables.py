"""A report as tables, which print as text and as HTML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from hlo.frontends.report.kernels import Kernel
from hlo.frontends.report.memory import Value
from hlo.frontends.report.units import (
    bytes_text,
    count_text,
    plural,
    scopes_text,
    seconds_text,
    source_text,
    sources_text,
)

if TYPE_CHECKING:
    from hlo.frontends.report.report import Report

_FIGURES = ("calls", "count", "bytes", "FLOPs", "floor", "time", "roofline")  # columns that are set to the right
_PHASES_SHOWN, _BUILDS_SHOWN = 6, 3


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
        plural(sum(kernel.calls for kernel in report.kernels), "call"),
        f"{bytes_text(report.temp_bytes)} of temporaries",
        f"{bytes_text(report.peak_bytes)} live at the peak",
    ]
    if report.hosted:
        facts.append(plural(len(report.hosted), "hosted op"))
    if report.seconds is not None:
        facts.append(f"{seconds_text(report.seconds)} a run")
    if report.hosted_seconds:
        facts.append(f"of which {seconds_text(report.hosted_seconds)} in hosted ops and the runtime around them")
    return ", ".join(facts)


def notebook_html(title: str, tables: Iterable[Table]) -> str:
    boxes = (f'<div style="max-height:32em;overflow:auto">{table.html()}</div>' for table in tables)
    return f"<div><p><b>{escape(title)}</b></p>{''.join(boxes)}</div>"


def everything(report: Report) -> list[Table]:
    return [kernel_table(report)] * bool(report.kernels) + findings(report)


def findings(report: Report) -> list[Table]:
    """Every table but that of the kernels."""
    values = list(map(value_row, report.largest_values))
    notes = [
        (bytes_text(n.bytes), str(count), n.subject, source_text(n.source), sources_text(n.readers), n.reason)
        for n, count in Counter(report.notes).items()
    ]
    hosted = [(op.name, op.kind, str(count), source_text(op.source)) for op, count in Counter(report.hosted).items()]
    tables = [
        Table("Largest values at the peak", ("bytes", "shape", "value", "source"), values),
        Table("Not fused", ("bytes", "count", "what", "source", "read at", "why"), notes),
        Table("Hosted ops, which JAX's runtime runs", ("op", "kind", "count", "source"), hosted),
        _compile_time_table(report),
    ]
    return [table for table in tables if table.rows]


def _compile_time_table(report: Report) -> Table:
    phases = list(report.compile_seconds.items())
    rows = phases[:_PHASES_SHOWN]
    rows += [("the rest", sum(seconds for _, seconds in phases[_PHASES_SHOWN:]))] * (len(phases) > _PHASES_SHOWN)
    rows += [(f"to build {name}", seconds) for name, seconds in report.build_seconds.items()][:_BUILDS_SHOWN]
    title = f"Compile time, {seconds_text(sum(report.compile_seconds.values()))} (kernels are built side by side)"
    return Table(title, ("time", "what"), [(seconds_text(seconds), what) for what, seconds in rows])


def value_row(value: Value) -> tuple[str, ...]:
    return bytes_text(value.bytes), value.shape, value.name, source_text(value.source)


def slowest_first(kernels: Sequence[Kernel]) -> list[int]:
    return sorted(range(len(kernels)), key=lambda number: -kernels[number].total_seconds)


def kernel_table(report: Report) -> Table:
    kernels, is_profiled = [report.kernels[n] for n in slowest_first(report.kernels)], report.seconds is not None
    columns = {
        "kernel": [kernel.name for kernel in kernels],
        "kind": [kernel.kind for kernel in kernels],
        "calls": [str(kernel.calls) for kernel in kernels],
        "bytes": [bytes_text(kernel.bytes) for kernel in kernels],
        "FLOPs": [count_text(kernel.flops) for kernel in kernels],
        "time" if is_profiled else "floor": [seconds_text(kernel.total_seconds) for kernel in kernels],
    }
    if is_profiled:
        columns["roofline"] = [f"{kernel.roofline:.0%}" if kernel.roofline else "-" for kernel in kernels]
    if any(kernel.scopes for kernel in kernels):
        columns["scope"] = [scopes_text(kernel.scopes) for kernel in kernels]
    columns["source"] = [sources_text(kernel.sources) for kernel in kernels]
    meaning = "time is measured over" if is_profiled else "floor is the time at peak rates for"
    title = f"Kernels, slowest first (bytes and FLOPs are for one call; {meaning} all calls)"
    return Table(title, list(columns), list(zip(*columns.values())))
