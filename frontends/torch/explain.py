"""`hlo.explain` for a PyTorch module or function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hlo.backends.triton.targets import target_named
from hlo.errors import ArgumentError
from hlo.evaluate import Array
from hlo.frontends.report import Report, build_report
from hlo.frontends.report.report import Observed
from hlo.frontends.torch.backend import capture, settings_from
from hlo.frontends.torch.graphs import CompiledGraph
from hlo.frontends.torch.launch import Launch
from hlo.frontends.torch.parts import Lowered, Part


def explain(fn: Any, *, profile: bool = False, target: str | None = None, **options: Any) -> Callable[..., Report]:
    """Only a run finds the graphs between Dynamo's breaks, so PyTorch runs them once, uncompiled."""
    gpu = None if target is None else target_named(target)
    if gpu and (profile or options.get("backend", "auto") not in ("auto", "triton")):
        raise ArgumentError("target compiles for a GPU that may not be here, so it takes no profile or other back end")
    settings = settings_from(None, options | ({"backend": "triton"} if gpu else {}))
    fn = getattr(fn, "_orig_mod", None) or getattr(fn, "_torchdynamo_orig_callable", fn)

    def report(*args: Any, **kwargs: Any) -> Report:
        survey = _Survey(profile)
        with _isolated(fn, (args, kwargs)):
            torch.compile(fn, backend=partial(capture, settings=settings, observe=survey.add), dynamic=False)(
                *args, **kwargs
            )
        lowered = survey.finish()
        parts = [replace(part, options=replace(part.options, target=gpu)) if gpu else part for part in lowered]
        hosted = [op for graph in survey.graphs for op in graph.hosted]
        return build_report(parts, hosted, None, partial(Observed, survey.arguments) if profile else None)

    return report


class _Survey:
    def __init__(self, keeps_arguments: bool) -> None:
        self.graphs: list[CompiledGraph] = []
        self.arguments: dict[int, Sequence[Array]] = {}
        self._keeps_arguments = keeps_arguments
        self._lowered: dict[Part, Lowered] = {}

    def add(self, graph: CompiledGraph) -> None:
        self.graphs.append(graph)
        graph.steps = [s._replace(run=partial(self._run, s.run)) if isinstance(s.run, Part) else s for s in graph.steps]

    def _run(self, part: Part, arguments: Sequence[Any]) -> Sequence[Any]:
        if part.computes and part not in self._lowered:
            lowered = part.lower(arguments)
            if self._keeps_arguments:
                launch = Launch(lowered.compile(), lowered.interface, part.device, part.foreign_arguments())
                self.arguments[len(self._lowered)] = [x.copy() for x in launch.as_numpy(launch.inputs(arguments))]
            self._lowered[part] = lowered
        return part.in_pytorch(arguments)

    def finish(self) -> list[Lowered]:
        """The parts that ran, and then those of the backward pass."""
        waiting = [part for graph in reversed(self.graphs) for part in graph.parts if part not in self._lowered]
        return [*self._lowered.values(), *(part.lower() for part in waiting if part.computes and part.is_static)]


@contextmanager
def _isolated(fn: Any, arguments: Any) -> Iterator[None]:
    """Leaves the arguments, a module's buffers and the random state as they were.

    Each report is one more entry in Dynamo's cache, and must not be refused for that.
    """
    buffers = list(fn.buffers()) if isinstance(fn, torch.nn.Module) else []
    tensors = [x for x in (*buffers, *tree_leaves(arguments)) if isinstance(x, torch.Tensor)]
    saved = [(x, x._version, x.detach().clone()) for x in tensors if not x.is_inference()]
    try:
        with (
            torch.random.fork_rng(devices=sorted({x.device.index for x in tensors if x.is_cuda})),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit),
        ):
            yield
    finally:
        for x, version, before in saved:
            if x._version != version:
                x.detach().copy_(before)
