"""An ATen graph as a sequence of compiled parts and hosted ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from hlo.errors import UnsupportedError
from hlo.frontends.torch.freeing import freeing_point
from hlo.frontends.torch.hosted import describe, find_hosted
from hlo.frontends.torch.launch import with_strides
from hlo.frontends.torch.nodes import frames_of, is_static, value_of
from hlo.frontends.torch.parts import Part, TorchSettings
from hlo.frontends.torch.splitting import Group, split
from hlo.frontends.torch.tensors import TensorType
from hlo.ir import Metadata


class _Step(NamedTuple):
    """Values live in numbered slots, which are emptied after their last use."""

    run: Callable[[list[Any]], Sequence[Any]]
    inputs: list[int]
    outputs: list[int]
    unsure: list[tuple[int, TensorType]]  # outputs whose strides PyTorch chooses at run time
    dead: list[int]


class CompiledGraph:
    """Takes a list of arguments, and empties it so that each can be freed early.

    `is_guarded` says that Dynamo has checked their strides, as it has for all but a backward graph.
    """

    def __init__(self, graph: fx.GraphModule, name: str, settings: TorchSettings, is_guarded: bool) -> None:
        self._boxed_call = True  # on the instance, as PyTorch's wrappers copy only its own attributes
        hosted = find_hosted(graph.graph)
        self.hosted = describe(hosted)
        if settings.fullgraph and self.hosted:
            listed = "".join(f"\n  {op}" for op in self.hosted)
            raise UnsupportedError(f"{name} has the option fullgraph, but these ops need PyTorch:{listed}")
        self.parts: list[Part] = []
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._slots = {node: number for number, node in enumerate(placeholders)}
        self._trusted = set(placeholders)
        self._unguarded = [] if is_guarded else self._static_tensors(placeholders)
        updates = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self._updated = {self._slots.get(node.args[0]) for node in updates}
        cut = None if is_guarded else freeing_point(graph.graph)
        self.steps = [self._step(graph, step, name, settings) for step in split(graph.graph, hosted, cut)]
        outputs = graph.graph.output_node().args[0]
        literals = [output for output in outputs if not isinstance(output, fx.Node)]
        self._rest = [None] * (len(self._slots) - len(placeholders)) + literals
        spare = iter(range(len(self._slots), len(self._slots) + len(literals)))
        self._outputs = [self._slots[output] if isinstance(output, fx.Node) else next(spare) for output in outputs]
        needed = set(self._outputs)
        for step in reversed(self.steps):
            step.dead.extend(slot for slot in (*step.inputs, *step.outputs) if slot not in needed)
            needed.update(step.inputs)

    def _step(self, graph: fx.GraphModule, step: Group | fx.Node, name: str, settings: TorchSettings) -> _Step:
        run: Callable[[list[Any]], Sequence[Any]]
        if isinstance(step, Group):
            doubted = [number for number, node in enumerate(step.inputs) if node not in self._trusted]
            run = part = Part(step.as_graph(graph), name, step.device, settings, doubted)
            self._trusted.update(step.outputs if part.is_static else ())
            self.parts.append(part)
            inputs, outputs, is_sure = list(step.inputs), list(step.outputs), part.is_static
        else:
            run, inputs, outputs, is_sure = partial(_run_hosted, graph, step), step.all_input_nodes, [step], False
        numbers = [self._slots.setdefault(node, len(self._slots)) for node in outputs]
        return _Step(
            run, [self._slots[node] for node in inputs], numbers, [] if is_sure else self._static_tensors(outputs), []
        )

    def _static_tensors(self, nodes: Sequence[fx.Node]) -> list[tuple[int, TensorType]]:
        tensors = (node for node in nodes if isinstance(value_of(node), Tensor) and is_static(node))
        return [(self._slots[n], TensorType.of(value_of(n))) for n in tensors if value_of(n).layout == torch.strided]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = arguments + self._rest
        arguments.clear()
        stand_ins = []
        for slot, held in self._unguarded:
            if (given := values[slot]) is not None and given.stride() != held.strides:
                values[slot] = with_strides(given, held)
                stand_ins += [(given, values[slot])] if slot in self._updated else []
        given = None  # so that it can be freed early
        for run, inputs, outputs, unsure, dead in self.steps:
            for slot, value in zip(outputs, run([values[slot] for slot in inputs])):
                values[slot] = value
            for slot, held in unsure:
                values[slot] = _as_traced(values[slot], held)
            for slot in dead:
                values[slot] = None
        for given, stand_in in stand_ins:
            given.copy_(stand_in)
        return [values[slot] for slot in self._outputs]


def _as_traced(x: Tensor | None, held: TensorType) -> Tensor | None:
    if x is None or (x.shape, x.dtype) != (held.sizes, held.dtype):
        return x  # a part refuses it
    return with_strides(x, held)


def _run_hosted(graph: fx.GraphModule, node: fx.Node, inputs: list[Any]) -> list[Any]:
    if node.op == "get_attr":
        return [fx.graph_module._get_attr(graph, node.target)]
    args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, inputs)).__getitem__)
    try:
        return [node.target(*args, **kwargs)]
    except Exception as error:
        if source := Metadata(frames=frames_of(node)).source:
            error.add_note(f"in {node.target}, from {source.file}:{source.line}")
        raise
