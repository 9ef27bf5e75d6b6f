"""One model under each contender: its first call, error, peak memory and time."""

import copy
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from bench.processes import Job, lock
from bench.pytorch.models import MODELS
from bench.timing import Contender, microseconds
from hlo.frontends.torch.backend import compile_graph

OURS, EAGER, INDUCTOR, GRAPHS = "hlo", "eager", "inductor", "reduce-overhead"
_WARM_UP_CALLS = 4  # `reduce-overhead` records its CUDA graphs in the second and third
_PROFILED_CALLS = 3


@dataclass(frozen=True)
class Plan:
    options: dict[str, Any]
    peers: tuple[str, ...]
    small: bool
    check: bool
    profile: bool
    warm: bool


@dataclass
class Row:
    name: str
    device: str = ""
    failure: str | None = None
    times_us: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # against a run in f32, or in f64 if the model is in f32
    peak_bytes: dict[str, int] = field(default_factory=dict)
    profile: list[tuple[str, float, int]] = field(default_factory=list)  # a kernel, its µs and its calls


def job(name: str, plan: Plan) -> Job[Row]:
    return Job(name, partial(Trial, name, plan), Row, is_cold=not plan.warm)


class Trial:
    def __init__(self, name: str, plan: Plan) -> None:
        self.plan, self.on_gpu = plan, torch.cuda.is_available()
        self.module, self.step = MODELS[name](not plan.small, "cuda" if self.on_gpu else "cpu")
        self.row = Row(name, torch.cuda.get_device_name() if self.on_gpu else "CPU")
        self.contenders: dict[str, Contender] = {}

    def prepare(self) -> None:
        with lock("reference"):  # one at a time, as each can take a quarter of a GPU's memory
            wanted = self._reference() if self.plan.check else None
            self._release()
        _start_tracing("cuda" if self.on_gpu else "cpu")
        for who in (OURS, *(peer for peer in self.plan.peers if self.on_gpu or peer != GRAPHS)):
            self.contenders[who] = Contender(partial(self.step, self._wrapped(who)), lambda _: self._wait())
            self._prepare(who, self.contenders[who], wanted)
            self._release()

    def measure(self) -> Row:
        self.row.times_us = microseconds(self.contenders)
        if self.plan.profile and self.on_gpu:
            self.row.profile = _profile(self.contenders[OURS])
        self._release()
        return self.row

    def _release(self) -> None:
        self.module.zero_grad()
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _wrapped(self, who: str) -> Any:
        if who == OURS:
            return torch.compile(self.module, backend=compile_graph, options=self.plan.options)
        return self.module if who == EAGER else torch.compile(self.module, mode=None if who == INDUCTOR else who)

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _prepare(self, who: str, contender: Contender, wanted: list[torch.Tensor] | None) -> None:
        start = time.perf_counter()
        result = contender.call()
        self._wait()
        self.row.first_call_seconds[who] = time.perf_counter() - start
        if wanted is not None:
            pairs = zip(_outcome(self.module, result), wanted, strict=True)
            self.row.errors[who] = max(float((got - want).norm() / want.norm()) for got, want in pairs)
        del result
        self._release()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(_WARM_UP_CALLS):
            contender.call()
        if self.on_gpu and who != GRAPHS:  # whose pool is not counted
            self.row.peak_bytes[who] = torch.cuda.max_memory_allocated()

    def _reference(self) -> list[torch.Tensor]:
        dtype = torch.float64 if self.plan.small else torch.float32
        wide = copy.deepcopy(self.module).to(dtype)

        def widen(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, {name: x.to(dtype) if x.is_floating_point() else x for name, x in kwargs.items()}

        wide.register_forward_pre_hook(widen, with_kwargs=True)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return _outcome(wide, self.step(wide))


def _start_tracing(device: str) -> None:
    """Dynamo and AOTAutograd take seconds to start, which would all fall on the first contender."""
    torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.ones(2, device=device, requires_grad=True))


def _outcome(module: Any, result: torch.Tensor) -> list[torch.Tensor]:
    """The result, and all gradients as one array. They wait on the host, so as not to count towards the peak."""
    gradients = [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]
    return [x.to("cpu", torch.float32, copy=True) for x in (result, *([torch.cat(gradients)] if gradients else ()))]


def _profile(contender: Contender) -> list[tuple[str, float, int]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        contender.wait([contender.call() for _ in range(_PROFILED_CALLS)])
    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] = times.get(event.name, 0) + event.device_time / _PROFILED_CALLS
            calls[event.name] += 1
    return [
        (name, times[name], calls[name] // _PROFILED_CALLS) for name in sorted(times, key=lambda name: -times[name])
    ]
