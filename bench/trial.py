"""One workload, measured in two steps: `prepare` compiles, and `measure` needs the machine to itself."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from bench import accuracy, extra, suite, workloads
from bench.timing import SLOW_SECONDS, Contender, microseconds
from hlo import hlo_jit
from hlo.backends.runtime import launcher
from hlo.backends.runtime.executable import to_physical
from hlo.backends.runtime.program import launches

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
    overlap: bool  # compile the peers while we compile


@dataclass
class Row:
    name: str
    failure: str | None = None
    device: str = ""
    times_us: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    accurate: bool | None = None
    compile_seconds: dict[str, float] = field(default_factory=dict)
    temp_bytes: dict[str, int] = field(default_factory=dict)
    kernels: int | None = None
    speedup: float | None = None
    speedup_is_from_record: bool = False  # `jax.jit` was not run, so its time is the one in targets.tsv
    target: float | None = None
    floor_us: float | None = None
    device_us: float | None = None
    profile: list[dict[str, Any]] = field(default_factory=list)


class Trial:
    def __init__(self, name: str, plan: Plan) -> None:
        self._plan = plan
        self._workload = workload = suite.BUILDERS[name](not plan.small)
        self._on_gpu = jax.default_backend() == "gpu"
        donated = (0,) if workload.carries else ()
        self._functions: dict[str, Any] = {OURS: hlo_jit(workload.fn, donate_argnums=donated, **plan.options)}
        if plan.peers or plan.check:
            # A function of its own, so that neither side finds the other's trace in JAX's cache.
            self._functions[JAX] = jax.jit(lambda *args: workload.fn(*args), donate_argnums=donated)
        if plan.peers and self._on_gpu and name in extra.CUDNN_PEERS:
            self._functions["cudnn"] = jax.jit(extra.CUDNN_PEERS[name])
        self._torch: dict[str, Contender] = {}
        self._row = Row(name, device=jax.devices()[0].device_kind)

    def prepare(self) -> None:
        row, args = self._row, self._fresh_arguments()
        with ThreadPoolExecutor() as pool:
            start = pool.submit if self._plan.overlap else lambda task: _finished(pool.submit(task))
            tasks = [start(self._peer_compiler(name)) for name in self._functions if name != OURS]
            if self._plan.check:
                tasks += map(start, self._check_compilers())
            began = time.perf_counter()
            jax.block_until_ready(self._functions[OURS](*args))
            row.compile_seconds[OURS] = time.perf_counter() - began
            for task in tasks:
                task.result()

        (part,) = self._functions[OURS].lower(*self._workload.args).survey().parts
        self._executable = part.compile()
        if program := self._executable.program:
            row.kernels, row.temp_bytes[OURS] = sum(1 for _ in launches(program.steps)), program.arena_bytes
        if self._plan.torch_modes:
            self._torch = _torch_contenders(row.name, self._plan.torch_modes)

    def measure(self) -> Row:
        row, plan = self._row, self._plan
        if plan.check:
            exact = self._reference(*self._workload.args)
            for name, function in self._functions.items():
                args, began = self._fresh_arguments(), time.perf_counter()
                result = jax.block_until_ready(function(*args))
                if (seconds := time.perf_counter() - began) >= SLOW_SECONDS:
                    row.times_us[name] = 1e6 * seconds
                row.errors[name] = accuracy.error(result, exact)
            row.accurate = workloads.accurate(row.errors[OURS], row.errors[JAX])
            del exact, args, result
        names = (name for name in self._functions if (plan.peers or name == OURS) and name not in row.times_us)
        row.times_us |= microseconds({name: self._contender(name) for name in names} | self._torch)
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

    def _peer_compiler(self, name: str) -> Callable[[], None]:
        """Traces now, as the reference changes globals while it is traced. The rest may run in a thread."""
        began = time.perf_counter()
        lowered = self._functions[name].lower(*self._workload.args)
        tracing = time.perf_counter() - began

        def compile_peer() -> None:
            began = time.perf_counter()
            compiled = lowered.compile()
            self._row.compile_seconds[name] = tracing + time.perf_counter() - began
            self._row.temp_bytes[name] = compiled.memory_analysis().temp_size_in_bytes

        return compile_peer

    def _check_compilers(self) -> list[Callable[[], Any]]:
        compile_reference, exact = accuracy.compiler_of_reference(self._row.name, self._workload)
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
        executable = self._executable
        if executable.program is None:
            raise ValueError(f"the {executable.backend} back end has no kernels to profile")
        inputs = self._functions[OURS].lower(*self._workload.args).inputs()
        arrays = [to_physical(*pair) for pair in zip(inputs, executable.signature.parameters, strict=True)]
        profile = launcher.profile(executable.program, arrays)
        self._row.device_us = 1e6 * profile.seconds
        self._row.profile = [
            {"name": kernel.name, "instruction": kernel.instruction, "us": 1e6 * kernel.seconds, "calls": kernel.calls}
            for kernel in profile.kernels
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
