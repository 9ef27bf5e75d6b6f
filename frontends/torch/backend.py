"""`torch.compile(model, backend="hlo")`. Dynamo captures a graph, and AOTAutograd makes ATen graphs of both passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from hlo.backends.runtime.launcher import library
from hlo.errors import ArgumentError
from hlo.frontends.torch.attention import keeping_attention_whole
from hlo.frontends.torch.decompositions import decompositions
from hlo.frontends.torch.graphs import CompiledGraph
from hlo.frontends.torch.nodes import frames_of
from hlo.frontends.torch.parts import TorchSettings
from hlo.frontends.torch.randomness import share_seeds
from hlo.frontends.torch.saving import partition
from hlo.frontends.torch.unused_results import BackwardGraph, omitting_zeros

# Every call is one CUDA graph in any case.
_MODES = {"reduce-overhead": "default", "max-autotune-no-cudagraphs": "max-autotune", "lite": "fast-compile"}


def settings_from(mode: str | None, options: Mapping[str, Any] | None) -> TorchSettings:
    given: dict[str, Any] = {"mode": mode or "default", **(options or {})}
    names = [field.name for field in dataclasses.fields(TorchSettings)]
    if unknown := [name for name in given if name not in names]:
        raise ArgumentError(f"the hlo back end has no option {unknown[0]!r}; its options are {', '.join(names)}")
    given["mode"] = _MODES.get(given["mode"], given["mode"])
    return TorchSettings(**given)


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point that Dynamo calls."""
    settings = settings_from(mode, options)
    if settings.backend in ("auto", "triton") and any(getattr(example, "is_cuda", False) for example in examples):
        library.start_building("cuda")  # while AOTAutograd traces
    return capture(graph, examples, settings, lambda compiled: None)


def capture(
    graph: fx.GraphModule, examples: Sequence[Any], settings: TorchSettings, observe: Callable[[CompiledGraph], None]
) -> Callable[..., Any]:
    """`observe` sees each graph before its first call."""
    name = _name_of(graph)
    backwards: list[fx.GraphModule] = []

    def compiled(aten_graph: fx.GraphModule, title: str, is_guarded: bool) -> CompiledGraph:
        made = CompiledGraph(aten_graph, title, settings, is_guarded)
        observe(made)
        return made

    def inference(aten_graph: fx.GraphModule, examples: Any) -> CompiledGraph:
        share_seeds(aten_graph.graph)
        return compiled(aten_graph, name, True)

    def partitioned(joint: fx.GraphModule, examples: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, backward = partition(joint, examples, **options)
        backwards.append(backward)
        return forward, backward

    backend = aot_autograd(
        inference_compiler=inference,
        fw_compiler=lambda forward, _: compiled(forward, name, True),
        bw_compiler=lambda backward, _: BackwardGraph(backward, lambda x: compiled(x, f"{name}_backward", False)),
        partition_fn=partitioned,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with keeping_attention_whole(), torch._functorch.config.patch(enable_autograd_cache=False):
        forward: Callable[..., Any] = backend(graph, examples)
    return omitting_zeros(forward, backwards[-1]) if backwards else forward


def _name_of(graph: fx.GraphModule) -> str:
    frames = next(filter(None, map(frames_of, graph.graph.nodes)), ())
    return (
        frames[-1].function
        if frames and frames[-1].function.isidentifier() and frames[-1].function.isascii()
        else "graph"
    )
