"""The HTML report: a fixed page and script, and the program's facts as JSON. The script shows them only as text."""

import base64
import hashlib
import json
import linecache
import os
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from hlo.frontends.report.analysis import Analysis, Kernel, Lifetime
from hlo.frontends.report.graph import Node, computations_that_run, nodes_of, summary, takes_time
from hlo.frontends.report.tables import Table, total_seconds
from hlo.frontends.report.units import bytes_text, count_text, seconds_text, shape_text, source_text, sources_text
from hlo.ir import Frame, Instruction, post_order
from hlo.text.printer import Printer

_CONTEXT_LINES = 2


def page(headline: str, analyses: Sequence[Analysis], findings: Sequence[Table]) -> str:
    facts = _Facts()
    parts = [facts.part(analysis) for analysis in analyses]
    data = {
        "title": analyses[0].executable.module.name if analyses else "report",
        "headline": headline,
        "findings": [table._asdict() for table in findings],
        "parts": parts,
        "codes": list(facts.codes),
        "files": facts.files,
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


class _Facts:
    """Kernels' code and the user's source are shared between parts, and stored once."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self.files: dict[str, dict[int, str]] = {}

    def part(self, analysis: Analysis) -> dict[str, Any]:
        module = analysis.executable.module
        printer = Printer(module.computations(), None)
        kernels = [self._kernel(*pair, printer) for pair in zip(analysis.kernels, analysis.fusions)]
        # Of a fusion's kernels, the one with the most work stands for it in the graph and the timeline.
        by_work = sorted(range(len(kernels)), key=lambda number: analysis.kernels[number].floor_seconds)
        main_kernel = {analysis.fusions[number]: number for number in by_work}
        return {
            "measured": analysis.seconds is not None,
            "kernels": [kernel | {"main": main_kernel[fusion]} for kernel, fusion in zip(kernels, analysis.fusions)],
            "graphs": [
                {"name": computation.name, "nodes": _graph(nodes_of(computation), main_kernel)}
                for computation in computations_that_run(module)
            ],
            "passes": [change._asdict() | {"time": seconds_text(change.seconds)} for change in analysis.history()],
            "steps": [
                {"name": step.name, "kernel": main_kernel.get(step), "bytes": live, "size": bytes_text(live)}
                for step, live in zip(analysis.steps, analysis.timeline)
            ],
            "buffers": list(map(_lifetime, analysis.lifetimes)),
        }

    def _kernel(self, kernel: Kernel, fusion: Instruction, printer: Printer) -> dict[str, Any]:
        bodies = post_order(fusion.callees(), lambda body: (c for i in body.instructions for c in i.callees()))
        hlo: list[tuple[str, str | None]] = []
        for body in reversed(bodies):
            lines = [(f"  {line}", _key(member.metadata.source)) for member, line in printer.lines(body).items()]
            hlo += [(f"%{printer.names[body]} {{", None), *lines, ("}", None)]
        for frame in kernel.sources:
            self._read_source(frame)
        figures = {
            "calls": (kernel.calls, str(kernel.calls)),
            "bytes": (kernel.bytes, bytes_text(kernel.bytes)),
            "flops": (kernel.flops, count_text(kernel.flops)),
            "time": (total_seconds(kernel), seconds_text(total_seconds(kernel))),
            "roofline": (kernel.roofline or 0, f"{kernel.roofline:.0%}" if kernel.roofline else ""),
        }
        return {
            "name": kernel.name,
            "kind": kernel.kind,
            "where": sources_text(kernel.sources),
            "line": sources_text(kernel.sources[:1]),
            "result": f"%{fusion.name} = {shape_text(fusion.shape)}",
            "figures": figures,
            "sources": [(frame.file, frame.line) for frame in kernel.sources],
            "hlo": hlo,
            "code": self.codes.setdefault(kernel.code, len(self.codes)),
        }

    def _read_source(self, frame: Frame) -> None:
        """A module can name any file, so only Python files and a notebook's cells are read."""
        known = self.files.setdefault(frame.file, {})
        if frame.file in linecache.cache or (frame.file.endswith(".py") and os.path.isfile(frame.file)):
            for number in range(frame.line - _CONTEXT_LINES, frame.line + _CONTEXT_LINES + 1):
                if line := linecache.getline(frame.file, number):
                    known[number] = line.rstrip()


def _key(source: Frame | None) -> str | None:
    return f"{source.file}:{source.line}" if source else None


def _graph(nodes: Sequence[Node], main_kernel: dict[Instruction, int]) -> list[dict[str, Any]]:
    drawn = [node for node in nodes if takes_time(node.instruction)]
    numbers = {node.instruction: number for number, node in enumerate(drawn)}
    return [
        {
            "name": instruction.name,
            "ops": summary(instruction),
            "shape": shape_text(instruction.shape),
            "kernel": main_kernel.get(instruction),
            "inputs": [numbers[maker] for maker in inputs if maker in numbers],
        }
        for instruction, inputs in drawn
    ]


def _lifetime(lifetime: Lifetime) -> dict[str, Any]:
    value, start, end, is_temporary = lifetime
    cells = (bytes_text(value.bytes), value.shape, value.name, source_text(value.source))
    return {"span": (start, end), "bytes": value.bytes, "temporary": is_temporary, "cells": cells}
