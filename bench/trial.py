"""One workload, measured in two steps: `prepare` compiles, and `measure` needs the machine to itself."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from bench import accuracy, extra, suite, workloads
from bench.estimates import estimate_us
from bench.processes import Job
from bench.timing import Contender, microseconds
from hlo import hlo_jit
from hlo.backends.runtime.activity import compiling
from hlo.backends.runtime.program import launches
from hlo.frontends.report.analysis import Analysis

OURS, JAX = "hlo_jit", "jax.jit"


@dataclass(frozen=True)
class Plan:
    """What to measure."""

    options: dict[str, Any]  # for `hlo_jit`
    small: bool
    peers: bool
    check: bool
    torch_modes: tuple[str, ...]
    profile: bool
    overlap: bool  # compile the peers while we compile, unless first calls are what is judged
    warm: bool = False  # use the disk cache even where first calls are what is judged
    hlo_folder: Path | None = None  # for the optimised modules


@dataclass
class Row:
    name: str
    failure: str | None = None
    device: str = ""
    times_us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    accurate: bool | None = None
    compile_seconds: dict[str, float] = field(default_factory=dict)  # of the first call, with tracing
    compile_limit: float | None = None
    phases: dict[str, float] = field(default_factory=dict)  # of ours
    slowest_builds: dict[str, float] = field(default_factory=dict)
    hosted: list[str] = field(default_factory=list)
    temp_bytes: dict[str, int] = field(default_factory=dict)
    kernels: int | None = None
    speedup: float | None = None
    speedup_is_from_record: bool = False  # `jax.jit` was not run, so its time is the one in targets.tsv
    target: float | None = None
    floor_us: float | None = None
    device_us: float | None = None
    profile: list[dict[str, Any]] = field(default_factory=list)


def job(name: str, plan: Plan) -> Job[Row]:
    return Job(name, partial(Trial, name, plan), Row, is_cold=name in suite.FIRST_CALLS and not plan.warm)


class Trial:
    def __init__(self, name: str, plan: Plan) -> None:
        self._plan = plan
        self._workload = workload = suite.EVERY[name](not plan.small)
        self._on_gpu = jax.default_backend() == "gpu"
        donated = (0,) if workload.carries else ()
        self._functions: dict[str, Any] = {OURS: hlo_jit(workload.fn, donate_argnums=donated, **plan.options)}
        if plan.peers or plan.check:
            self._functions[JAX] = jax.jit(workload.fn, donate_argnums=donated)
        if plan.peers and self._on_gpu and name in extra.CUDNN_PEERS:
            self._functions["cudnn"] = jax.jit(extra.CUDNN_PEERS[name])
        self._torch: dict[str, Contender] = {}
        self._row = Row(name, device=jax.devices()[0].device_kind)

    def prepare(self) -> None:
        row, plan = self._row, self._plan
        began = time.perf_counter()
        jax.jit(self._workload.fn).trace(*self._workload.args)  # JAX keeps the trace, so each side is charged for it
        self._tracing = time.perf_counter() - began
        with ThreadPoolExecutor() as pool:
            overlaps = plan.overlap and row.name not in suite.FIRST_CALLS
            start = pool.submit if overlaps else lambda task: _finished(pool.submit(task))
            # The reference changes globals while it is traced, so that is done before any thread starts.
            tasks = list(map(start, self._check_compilers())) if plan.check and overlaps else []
            tasks += [start(partial(self._compile_peer, name)) for name in self._functions if name != OURS]
            self._first_call(OURS)
            if plan.check and not overlaps:
                tasks += map(pool.submit, self._check_compilers())
            self._survey()
            for task in tasks:
                task.result()
        if row.name in suite.FIRST_CALLS and JAX in row.compile_seconds:
            row.compile_limit = suite.first_call_limit(row.compile_seconds[JAX], self._on_gpu)
        if plan.torch_modes:
            self._torch = _torch_contenders(row.name, plan.torch_modes)

    def _first_call(self, name: str) -> None:
        args, began = self._fresh_arguments(), time.perf_counter()
        with compiling() if name == OURS else nullcontext() as activity:  # one for all its parts
            jax.block_until_ready(self._functions[name](*args))
        if activity:
            activity.lap("running")
            self._row.phases = {"tracing": self._tracing, **activity.time.phases}
            self._row.slowest_builds = dict(Counter(activity.time.kernels).most_common(3))
        self._row.compile_seconds[name] = self._tracing + time.perf_counter() - began

    def _compile_peer(self, name: str) -> None:
        self._first_call(name)
        compiled = self._functions[name].lower(*self._workload.args).compile()  # from JAX's cache
        self._row.temp_bytes[name] = compiled.memory_analysis().temp_size_in_bytes

    def _survey(self) -> None:
        row, survey = self._row, self._functions[OURS].lower(*self._workload.args).survey()
        self._executables = [part.compile() for part in survey.parts]
        self._is_whole = survey.is_whole
        row.hosted = sorted({op.name for op in survey.hosted})
        if programs := [executable.program for executable in self._executables if executable.program]:
            row.kernels = sum(1 for program in programs for _ in launches(program.steps))
            row.temp_bytes[OURS] = max(program.arena_bytes for program in programs)
        if folder := self._plan.hlo_folder:
            folder.mkdir(parents=True, exist_ok=True)
            for number, executable in enumerate(self._executables):
                (folder / f"{row.name}-{number}.hlo").write_text(executable.text, "utf-8")

    def measure(self) -> Row:
        row, plan = self._row, self._plan
        if plan.check:
            exact = self._reference(*self._workload.args)
            for name, function in self._functions.items():
                row.errors[name] = accuracy.error(function(*self._fresh_arguments()), exact)
            row.accurate = workloads.accurate(row.errors[OURS], row.errors[JAX])
            del exact
        names = (name for name in self._functions if plan.peers or name == OURS)
        row.times_us = microseconds({name: self._contender(name) for name in names} | self._torch)
        baseline = row.times_us.get(JAX)
        if not plan.small:
            result = self._functions[OURS](*self._fresh_arguments())
            row.target, row.floor_us, recorded = suite.goal(row.name, self._workload, result, self._on_gpu)
            row.speedup_is_from_record = baseline is None and recorded is not None
            baseline = baseline or recorded
        row.speedup = baseline and baseline / row.times_us[OURS]
        if plan.profile:
            self._profile()
        return row

    def _check_compilers(self) -> list[Callable[[], Any]]:
        compile_reference, exact = accuracy.compiler_of_reference(self._row.name, not self._plan.small, self._workload)
        result = self._functions[JAX].eval_shape(*self._workload.args)
        return [
            lambda: setattr(self, "_reference", compile_reference()),
            lambda: accuracy.compile_comparisons(result, exact),
        ]

    _reference: Callable[..., Any]

    def _fresh_arguments(self) -> tuple[Any, ...]:
        state, *rest = self._workload.args
        return jax.block_until_ready(jax.tree.map(jnp.copy, state) if self._workload.carries else state), *rest

    def _contender(self, name: str) -> Contender:
        function, args = self._functions[name], self._fresh_arguments()
        if not self._workload.carries:
            return Contender(lambda: function(*args), jax.block_until_ready)
        state, *rest = args

        def step() -> Any:
            nonlocal state
            result = function(state, *rest)
            state = result[0]
            return result

        return Contender(step, jax.block_until_ready)

    def _profile(self) -> None:
        if not self._is_whole:
            return  # the inputs of its parts are not known
        analysis = Analysis(self._executables[0], list)
        analysis.profile(self._functions[OURS].lower(*self._workload.args).inputs())
        self._row.device_us = 1e6 * (analysis.seconds or 0)
        self._row.profile = [
            {
                "name": kernel.name,
                "instruction": fusion.name,
                "us": 1e6 * (kernel.seconds or 0) * kernel.calls,
                "roofline_us": 1e6 * kernel.floor_seconds * kernel.calls,
                "calls": kernel.calls,
                "kind": kernel.kind,
                "estimate_us": estimate_us(fusion, analysis.executable.options),
            }
            for kernel, fusion in zip(analysis.kernels, analysis.fusions, strict=True)
        ]


def _finished(future: Any) -> Any:
    future.result()
    return future


def _torch_contenders(name: str, modes: Sequence[str]) -> dict[str, Contender]:
    import torch

    from bench.workloads_torch import TWINS

    if name not in TWINS:
        return {}
    contenders = {}
    for mode in modes:
        call = TWINS[name](lambda fn, mode=mode: fn if mode == "eager" else torch.compile(fn, mode=mode))
        for _ in range(3):  # compiles, and records graphs
            call()
        contenders[f"torch {mode}"] = Contender(call, lambda _: torch.cuda.synchronize())
    torch.cuda.empty_cache()
    return contenders
