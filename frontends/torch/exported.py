"""`torch.export` programs: compiled by `hlo.compile`, saved with their weights, and read by `hlo.load`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from hlo.backends.compile import from_bytes
from hlo.backends.runtime import cache, serialize
from hlo.errors import ArgumentError, UnsupportedError
from hlo.files import write_atomically
from hlo.frontends.torch.attention import whole_attention
from hlo.frontends.torch.decompositions import decompositions
from hlo.frontends.torch.graphs import CompiledGraph
from hlo.frontends.torch.hosted import find_hosted
from hlo.frontends.torch.launch import Launch, with_strides
from hlo.frontends.torch.lowering import Interface, Output, Parameter
from hlo.frontends.torch.nodes import is_static, tensors_of, value_of
from hlo.frontends.torch.parts import Part, TorchSettings, backend_for
from hlo.frontends.torch.randomness import share_seeds
from hlo.frontends.torch.tensors import TensorType

aten = torch.ops.aten

_NAME = "exported"
_KEYWORDS = pytree.SequenceKey(1)  # the start of a path that PyTorch prints as a name


def _user_arguments(structure: pytree.TreeSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    order = structure.child(1).context
    leaves, given = pytree.tree_flatten((args, {name: kwargs[name] for name in order if name in kwargs} | kwargs))
    if given != structure:
        raise ArgumentError(f"the program takes arguments like {pytree.treespec_pprint(structure)}")
    return leaves  # type: ignore[no-any-return]


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{value.dtype}{list(value.shape)} on {value.device.type}"


class CompiledProgram:
    """Call it as the exported module was called. It computes no gradients, and shares the program's weights."""

    def __init__(self, program: torch.export.ExportedProgram, settings: TorchSettings) -> None:
        table = decompositions() | {aten.scaled_dot_product_attention.default: whole_attention}
        self._program = program = program.run_decompositions(table)
        self._settings, self._graph = settings, _with_updates_in_place(program)
        held = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        self._state = [held[spec.target] for spec in specs if spec.kind != InputKind.USER_INPUT]
        self._inputs = program.graph.find_nodes(op="placeholder")[len(self._state) :]
        self._compiled = CompiledGraph(self._graph, _NAME, settings, is_guarded=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = _user_arguments(self._program.call_spec.in_spec, args, kwargs)
        for node, leaf in zip(self._inputs, leaves):
            stated = value_of(node)
            is_like = isinstance(leaf, Tensor) and isinstance(stated, Tensor)
            if is_like and (leaf.dtype, leaf.device) != (stated.dtype, stated.device):
                raise ArgumentError(f"{node.name} must be {_describe(stated)}, but it is {_describe(leaf)}")
        named = [((_KEYWORDS, pytree.MappingKey(node.name)), leaf) for node, leaf in zip(self._inputs, leaves)]
        try:
            torch._export.utils._check_input_constraints_for_graph(self._inputs, named, self._program.range_constraints)
        except RuntimeError as error:
            raise ArgumentError(str(error)) from None
        with torch.no_grad():
            return pytree.tree_unflatten(self._compiled([*self._state, *leaves]), self._program.call_spec.out_spec)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `hlo.load`, atomically. It holds the weights and buffers as they are now."""
        part = self._as_one_part()
        lowered = part.lower()
        state = [
            TensorType.of(value_of(node)) for node in self._graph.graph.find_nodes(op="placeholder")[: len(self._state)]
        ]
        interface = {
            "framework": "torch",
            "backend": self._settings.backend,
            "device": part.device.type,
            "structures": [pytree.treespec_dumps(spec) for spec in self._program.call_spec],
            "arguments": [(node.name, _describe(value_of(node))) for node in self._inputs],
            "state": [_encoded(held) for held in state],
            "inputs": [_encoded(TensorType.of(x[0])) if (x := tensors_of(node)) else None for node in self._inputs],
            "parameters": [(p.argument, _encoded(p.type), p.is_copied) for p in lowered.interface.parameters],
            "results": [_encoded(held) for held in lowered.interface.results],
            "updates": lowered.interface.updates,
            "outputs": [o and (o.source, o.view and _encoded(o.view)) for o in lowered.interface.outputs],
        }
        weights = [x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() for x in self._state]
        write_atomically(path, serialize.to_bytes(lowered.compile(), interface=cache.pack(interface, *weights)))

    def _as_one_part(self) -> Part:
        graph = self._graph.graph
        devices = {x.device for node in graph.nodes for x in tensors_of(node)}
        if hosted := find_hosted(graph):
            listed = "".join(f"\n  {op}" for op in self._compiled.hosted or [node.target for node in hosted])
            raise UnsupportedError(f"the program cannot be saved, as these ops need PyTorch:{listed}")
        returns_tensors = all(x is None or isinstance(x, fx.Node) for x in graph.output_node().args[0])
        if not (all(is_static(node) for node in graph.nodes if node.users) and len(devices) == 1 and returns_tensors):
            raise UnsupportedError(
                "only a program that has static sizes, one device and tensors as results can be saved"
            )
        part = Part(self._graph, _NAME, devices.pop(), self._settings, doubted=())
        part.is_static = True  # an argument that is a Python number has been written into the graph
        return part


def _with_updates_in_place(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """The program's graph returns the new values of what it changes. Ours copies them in, as AOTAutograd's do."""
    graph, signature = fx.Graph(), program.graph_signature
    results = graph.graph_copy(program.graph, {})
    placeholders = graph.find_nodes(op="placeholder")
    named = {spec.target or spec.arg.name: node for spec, node in zip(signature.input_specs, placeholders)}
    outputs = []
    for spec, result in zip(signature.output_specs, results):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        else:
            update = graph.call_function(aten.copy_.default, (named[spec.target], result))
            update.meta = {**result.meta, "val": value_of(named[spec.target])}
    graph.output(outputs)
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)  # the arguments are checked, and all else follows from them
    share_seeds(graph)
    return fx.GraphModule(program.graph_module, graph)


def _encoded(held: TensorType) -> list[Any]:
    return [str(held.dtype).removeprefix("torch."), *held[1:]]


def _decoded(held: Sequence[Any]) -> TensorType:
    return TensorType(getattr(torch, held[0]), tuple(held[1]), tuple(held[2]), held[3])


def load(data: bytes, backend: str | None) -> Callable[..., Any]:
    """The program in a file that `save` wrote. Its weights go to the current device of the kind that they were on."""
    saved, weights = cache.unpack(serialize.read_interface(data))
    if saved["device"] == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("the program was exported for CUDA tensors, and PyTorch finds no GPU")
    device = torch.empty(0, device=saved["device"]).device
    interface = Interface(
        tuple(Parameter(number, _decoded(held), is_copied) for number, held, is_copied in saved["parameters"]),
        tuple(map(_decoded, saved["results"])),
        tuple(map(tuple, saved["updates"])),
        tuple(output and Output(output[0], output[1] and _decoded(output[1])) for output in saved["outputs"]),
    )
    launch = Launch(from_bytes(data, backend_for(backend or saved["backend"], device)), interface, device)
    state = [_tensor(blob, _decoded(held), device) for blob, held in zip(weights, saved["state"])]
    inputs = [held and _decoded(held) for held in saved["inputs"]]
    takes, gives = map(pytree.treespec_loads, saved["structures"])

    def loaded(*args: Any, **kwargs: Any) -> Any:
        leaves = _user_arguments(takes, args, kwargs)
        for leaf, (name, stated) in zip(leaves, saved["arguments"]):
            if _describe(leaf) != stated or (isinstance(leaf, Tensor) and leaf.device != device):
                raise ArgumentError(f"{name} must be {stated}, but it is {_describe(leaf)}")
        with torch.no_grad():
            arguments = [*state, *(with_strides(x, held) if held else x for x, held in zip(leaves, inputs))]
            outputs = launch(arguments)
            for _, number in interface.updates:
                if number >= len(state) and arguments[number] is not leaves[number - len(state)]:
                    leaves[number - len(state)].copy_(arguments[number])
        return pytree.tree_unflatten(outputs, gives)

    return loaded


def _tensor(data: bytes, held: TensorType, device: torch.device) -> Tensor:
    values = torch.frombuffer(bytearray(data), dtype=held.dtype) if data else torch.empty(0, dtype=held.dtype)
    return with_strides(values.view(held.sizes).to(device, copy=True), held)
