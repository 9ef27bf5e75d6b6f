"""The HTML report: a fixed page and script, and the program's facts as JSON. The script shows them only as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from hlo.frontends.report import tables
from hlo.frontends.report.analysis import Analysis, Site
from hlo.frontends.report.graph import Node, computations_that_run, nodes_of, summary, takes_time
from hlo.frontends.report.kernels import Kernel
from hlo.frontends.report.memory import Lifetime, Step, Timeline
from hlo.frontends.report.units import bytes_text, seconds_text, shape_text, source_text, sources_text
from hlo.ir import Frame, Instruction, post_order
from hlo.text.printer import Printer

if TYPE_CHECKING:
    from hlo.frontends.report.report import Report


def page(
    report: Report,
    headline: str,
    analyses: Sequence[Analysis],
    sites: Sequence[Sequence[Site]],
    timeline: Timeline,
    sources: Mapping[str, Mapping[int, str]],
) -> str:
    """`sites` has the launches of each of the report's kernels. The page numbers those as the printed table does."""
    order = tables.slowest_first(report.kernels)
    mains = {site.fusion: rank for rank, number in enumerate(order) for site in sites[number] if site.is_main}
    titles = [f"part {number}: " if len(analyses) > 1 else "" for number in range(1, len(analyses) + 1)]
    printer = Printer([body for each in analyses for body in each.executable.module.computations()], None)
    data = {
        "title": analyses[0].executable.module.name if analyses else "report",
        "headline": headline,
        "table": tables.kernel_table(report)._asdict(),
        "kernels": [_kernel(report.kernels[n], n, sites[n][0].fusion, mains, printer) for n in order],
        "graphs": [
            {"name": f"{title}%{computation.name}", "nodes": _graph(nodes_of(computation), mains)}
            for title, analysis in zip(titles, analyses)
            for computation in computations_that_run(analysis.executable.module)
        ],
        "passes": [
            change._asdict() | {"name": title + change.name, "time": seconds_text(change.seconds)}
            for title, analysis in zip(titles, analyses)
            for change in analysis.history()
        ],
        "steps": [_step(step, live, mains) for step, live in zip(timeline.steps, timeline.live_bytes)],
        "buffers": [_lifetime(each) for each in sorted(timeline.lifetimes, key=lambda each: -each.value.bytes)],
        "findings": [table._asdict() for table in tables.findings(report)],
        "files": sources,
    }
    html, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no string can end the element
    )


def _kernel(
    kernel: Kernel, order: int, fusion: Instruction, mains: Mapping[Instruction, int], printer: Printer
) -> dict[str, Any]:
    bodies = post_order(fusion.callees(), lambda body: (c for i in body.instructions for c in i.callees()))
    hlo: list[tuple[str, str | None]] = []
    for body in reversed(bodies):
        lines = [(f"  {line}", _key(member.metadata.source)) for member, line in printer.lines(body).items()]
        hlo += [(f"%{printer.names[body]} {{", None), *lines, ("}", None)]
    figures = {"calls": kernel.calls, "bytes": kernel.bytes, "FLOPs": kernel.flops, "roofline": kernel.roofline or 0}
    return {
        "name": kernel.name,
        "kind": kernel.kind,
        "order": order,
        "main": mains[fusion],
        "line": sources_text(kernel.sources[:1]),
        "result": f"%{fusion.name} = {shape_text(fusion.shape)}",
        "figures": figures | dict.fromkeys(("time", "floor"), kernel.total_seconds),  # to sort by
        "sources": [(frame.file, frame.line) for frame in kernel.sources],
        "scopes": kernel.scopes,
        "hlo": hlo,
        "code": kernel.code,
    }


def _key(source: Frame | None) -> str | None:
    return f"{source.file}:{source.line}" if source else None


def _graph(nodes: Sequence[Node], mains: Mapping[Instruction, int]) -> list[dict[str, Any]]:
    drawn = [node for node in nodes if takes_time(node.instruction)]
    numbers = {node.instruction: number for number, node in enumerate(drawn)}
    return [
        {
            "name": instruction.name,
            "ops": summary(instruction),
            "shape": shape_text(instruction.shape),
            "kernel": mains.get(instruction),
            "inputs": [numbers[maker] for maker in inputs if maker in numbers],
        }
        for instruction, inputs in drawn
    ]


def _step(step: Step, live: int, mains: Mapping[Instruction, int]) -> dict[str, Any]:
    around = [
        f"{'loop' if op.opcode == 'while' else 'branch'} {source_text(op.metadata.source) or '%' + op.name}"
        for op in step.inside
    ]
    name, kernel = step.instruction.name, mains.get(step.instruction)
    return {"name": name, "kernel": kernel, "inside": around, "bytes": live, "size": bytes_text(live)}


def _lifetime(lifetime: Lifetime) -> dict[str, Any]:
    value, span = lifetime.value, (lifetime.start, lifetime.end)
    return {"span": span, "bytes": value.bytes, "temporary": lifetime.is_temporary, "cells": tables.value_row(value)}
