"""Spares the backward pass the gradients of results that the loss did not use.

A model often returns its logits beside its loss. Autograd would fill an array of that size with zeros, for a kernel to
read and add. We ask it for `None` instead, and compile the zeros in.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd
from torch._functorch.partitioners import _is_tangent

from hlo.frontends.torch.graphs import CompiledGraph
from hlo.frontends.torch.nodes import is_static, value_of


def _tangents(backward: fx.GraphModule) -> dict[int, fx.Node]:
    """The arguments that are gradients of results."""
    return {n: node for n, node in enumerate(backward.graph.find_nodes(op="placeholder")) if _is_tangent(node)}


def omitting_zeros(forward: Callable[..., Any], backward: fx.GraphModule) -> Callable[..., Any]:
    """`forward` is what AOTAutograd made, and `backward` the graph that it will compile for the gradients."""
    tangents = _tangents(backward).values()
    if len(tangents) < 2 or not all(map(is_static, tangents)):
        return forward

    @wraps(forward)
    def call(*arguments: Any) -> Any:
        results = forward(*arguments)
        for result in results:
            step = getattr(result, "grad_fn", None)
            if _runs(step, backward):
                step.register_prehook(_ask_for_none)  # type: ignore[union-attr]
                break
        return results

    return call


def _ask_for_none(gradients: Any) -> None:
    if not compiled_autograd.in_compiled_autograd_region:  # which copies the general graph into its own
        torch._C._current_autograd_node().set_materialize_grads(False)


def _runs(step: Any, backward: fx.GraphModule) -> bool:
    """Whether that step of autograd is this graph, on plain tensors. A subclass of tensor has no use for `None`."""
    function: Any = getattr(step, "_forward_cls", None)
    graph = getattr(getattr(function, "_lazy_backward_info", None), "bw_module", None)
    return graph is backward and function.maybe_subclass_metadata is None


class BackwardGraph:
    """Takes `None` for zeros. It is compiled for those that its first call lacks, and if need be once more for none."""

    def __init__(self, graph: fx.GraphModule, compiled: Callable[[fx.GraphModule], CompiledGraph]) -> None:
        self._boxed_call = True
        self._graph, self._compiled, self._tangents = graph, compiled, _tangents(graph)
        self._general = compiled(graph)
        self._zeros: frozenset[int] | None = None

    @cached_property
    def _with_zeros(self) -> CompiledGraph:
        return self._compiled(_zeroed(self._graph, self._zeros)) if self._zeros else self._general

    def __call__(self, arguments: list[Any]) -> list[Any]:
        missing = frozenset(number for number in self._tangents if arguments[number] is None)
        if self._zeros is None:
            self._zeros = missing
        graph, built_in = (self._with_zeros, self._zeros) if self._zeros <= missing else (self._general, frozenset())
        for number in missing - built_in:
            arguments[number] = _zeros_like(value_of(self._tangents[number]))
        return graph(arguments)


def _zeros_like(traced: Tensor) -> Tensor:
    return torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=traced.device).zero_()


def _zeroed(backward: fx.GraphModule, numbers: Collection[int]) -> fx.GraphModule:
    """The graph, in which those arguments are not read."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    placeholders = backward.graph.find_nodes(op="placeholder")
    copies |= {node: graph.node_copy(node) for node in placeholders}
    for node in (placeholders[number] for number in sorted(numbers)):
        traced = value_of(node)
        settings = {"dtype": traced.dtype, "device": traced.device}
        memory = graph.call_function(torch.ops.aten.empty_strided.default, (traced.shape, traced.stride()), settings)
        copies[node] = graph.call_function(torch.ops.aten.fill.Scalar, (memory, 0))
        memory.meta["val"] = copies[node].meta["val"] = traced
    graph.output(graph.graph_copy(backward.graph, copies))
    return fx._lazy_graph_module._LazyGraphModule(backward, graph)
