"""What `--stage` can show."""

from collections.abc import Callable

from hlo.backends.plan import buffer_assignment
from hlo.backends.runtime.executable import Executable
from hlo.backends.runtime.program import Code, TritonCode
from hlo.backends.triton.targets import gpu_of
from hlo.frontends.opt.job import Job
from hlo.frontends.report import Report
from hlo.frontends.report.analysis import Analysis
from hlo.frontends.report.graph import to_dot
from hlo.frontends.report.history import PassHistory
from hlo.passes import pipeline


def _input(job: Job) -> str:
    """The module as it was read."""
    return job.print(job.module)


def _simplified(job: Job) -> str:
    """HLO after inlining, simplification and the loop passes."""
    return job.print(job.transform(pipeline.simplify))


def _core(job: Job) -> str:
    """HLO in only the ops that kernels take directly, before fusion."""
    return job.print(job.transform(pipeline.to_core))


def _hlo(job: Job) -> str:
    """HLO after every pass: fused, laid out and scheduled."""
    return job.print(job.transform())


def _buffer_assignment(job: Job) -> str:
    """Where each value lies in memory, and for how long."""
    executable = job.compile(job.backend())
    return str(buffer_assignment(executable)).rstrip() + "\n"


def _triton(job: Job) -> str:
    """The Triton source of each kernel."""
    return "\n\n".join(code.source for code in _codes(job, "gpu"))


def _ptx(job: Job) -> str:
    """The PTX that Triton makes of each kernel."""
    from hlo.backends.triton.toolchain.build import build

    executable = job.compile(job.backend("gpu"))
    codes = [code for code in _distinct_codes(executable) if isinstance(code, TritonCode)]
    return "\n".join(binary.ptx for binary in build(codes, gpu_of(executable.options).architecture))


def _c(job: Job) -> str:
    """The C source of each kernel for the CPU."""
    return "\n\n".join(code.source for code in _codes(job, "cpu"))


def _codes(job: Job, platform: str) -> list[Code]:
    return _distinct_codes(job.compile(job.backend(platform)))


def _distinct_codes(executable: Executable) -> list[Code]:
    return executable.program.codes if executable.program else []


def _report(job: Job) -> str:
    """What `hlo.explain` prints: kernels, memory, and what was not fused."""
    return f"{_build_report(job)}\n"


def _html(job: Job) -> str:
    """The report as one page, with the graph, the passes and a memory timeline."""
    return _build_report(job).to_html()


def _build_report(job: Job) -> Report:
    history = PassHistory(job.module)
    executable = job.compile(job.backend(), watcher=history.record if job.flags.stage == "html" else None)
    return Report([Analysis(executable, lambda: history.changes)])


def _dot(job: Job) -> str:
    """The optimised module as a Graphviz graph."""
    return to_dot(job.transform())


STAGES: dict[str, Callable[[Job], str]] = {
    "input": _input,
    "simplified": _simplified,
    "core": _core,
    "hlo": _hlo,
    "buffer-assignment": _buffer_assignment,
    "triton": _triton,
    "ptx": _ptx,
    "c": _c,
    "report": _report,
    "html": _html,
    "dot": _dot,
}
