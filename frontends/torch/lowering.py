"""From an ATen graph of static sizes, all of whose ops have rules, to an HLO module and the way to call it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from hlo.attributes import SliceDim
from hlo.builder import Builder
from hlo.errors import HloError, InternalError
from hlo.frontends.torch.nodes import arguments_of, base_of, frames_of, tensors_of, value_of
from hlo.frontends.torch.rules import RULES, Result
from hlo.frontends.torch.rules.indexing import strided, strided_update
from hlo.frontends.torch.rules.table import Switches, cast, expanded, permuted
from hlo.frontends.torch.tensors import HLO_TYPES, TensorType, inverse, window_of
from hlo.ir import Alias, Computation, Metadata, Module
from hlo.passes.expand.expression import Expr
from hlo.shape import array

aten = torch.ops.aten

ADDRESSING = (aten.as_strided.default, aten.as_strided_scatter.default)  # they see memory, so the table has no row


class Parameter(NamedTuple):
    """The argument that one of the module's parameters is, and the strides that it is read with."""

    argument: int
    type: TensorType
    is_copied: bool = False  # its own strides are no slice of any array


class Output(NamedTuple):
    """One of the graph's outputs: a tensor among the arguments and then the results, or a view of it."""

    source: int
    view: TensorType | None = None  # its offset counts from the source's


class Interface(NamedTuple):
    parameters: tuple[Parameter, ...]
    results: tuple[TensorType, ...]
    updates: tuple[tuple[int, int], ...]  # (result, argument): the result is that argument's new value
    outputs: tuple[Output | None, ...]


def lower(graph: fx.GraphModule, name: str, on_gpu: bool, switches: Switches) -> tuple[Module, Interface]:
    """The graph returns a flat sequence. It changes an argument only by a `copy_` to it."""
    lowering = _Lowering(graph, name, on_gpu, switches)
    for node in graph.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            lowering.add(node)
    return lowering.finish()


class _Lowering:
    def __init__(self, graph: fx.GraphModule, name: str, on_gpu: bool, switches: Switches) -> None:
        self.graph, self.switches, self.on_gpu = graph, switches, on_gpu
        self.computation = Computation(name)
        self.builder = Builder(self.computation)
        self.arguments = {node: number for number, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        self.storages = Counter(x.untyped_storage()._cdata for node in self.arguments for x in tensors_of(node))
        self.values: dict[fx.Node, Any] = {}
        self.parameters: dict[fx.Node, Parameter] = {}
        self.updates: dict[fx.Node, Expr] = {}

    def value(self, node: fx.Node) -> Any:
        if node not in self.values:
            self.values[node] = self._argument(node)
        return self.values[node]

    def add(self, node: fx.Node) -> None:
        origin = node.meta.get("original_aten", node.target)
        self.builder.metadata = Metadata(str(origin), frames=frames_of(node))
        try:
            self.values[node] = self._lowered(node)
        except (HloError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            source = self.builder.metadata.source
            where = f" (from {source.file}:{source.line})" if source else ""
            raise InternalError(f"cannot compile {node.target}{where}: {error}") from error

    def _lowered(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(node.target)(self.graph))
        if node.target is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        stated, tensors = value_of(node), tensors_of(node)
        if not any(tensor.numel() for tensor in tensors):
            zeros = [None if x is None else self._result(x).full(0) for x in _as_list(stated)]
            return zeros if isinstance(stated, Sequence) else zeros[0]
        out = self._result(tensors[0])
        if node.target is aten.copy_.default:
            self.updates[node.args[0]] = expanded(out.operand(fx.map_arg(node.args[1], self.value)), out.dims)
            return self.updates[node.args[0]]
        if node.target in ADDRESSING:
            return self._addressed(out, node)
        made = RULES[node.target].lower(out, *fx.map_arg(arguments_of(node), self.value))
        checked = [_as_stated(x, tensor) for x, tensor in zip(_as_list(made), _as_list(stated), strict=True)]
        return checked if isinstance(stated, Sequence) else checked[0]

    def _result(self, tensor: torch.Tensor) -> Result:
        return Result(self.builder, HLO_TYPES[tensor.dtype], TensorType.of(tensor).sizes, self.switches, self.on_gpu)

    def _constant(self, tensor: torch.Tensor) -> Expr:
        dtype = HLO_TYPES[tensor.dtype]
        with unset_fake_temporarily():
            data = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return self._result(tensor).constant(data.view(dtype.numpy).reshape(tensor.shape))

    def _addressed(self, out: Result, node: fx.Node) -> Expr:
        source, *arguments = arguments_of(node)
        is_view = node.target is aten.as_strided.default
        base = base_of(source) if is_view else source
        held, (strides, offset) = TensorType.of(value_of(base)), arguments[-2:]
        offset = (value_of(source).storage_offset() if offset is None else offset) - held.offset
        in_order = permuted(self.value(base), held.order)
        memory = in_order.reshape([held.size])
        if is_view:
            return strided(out, memory, strides, offset)
        updated = strided_update(out, memory, self.value(arguments[0]), strides, offset)
        return updated.reshape(in_order.dims).transpose(inverse(held.order))

    def _argument(self, node: fx.Node) -> Expr:
        """Only the arguments that are read become parameters."""
        held = TensorType.of(value_of(node))
        if not held.size:
            return self._result(value_of(node)).full(0)
        window = None if held.is_dense else window_of(held)
        is_copied = not (window or held.is_dense)
        held = held.packed() if is_copied else held
        self.parameters[node] = Parameter(self.arguments[node], held, is_copied)
        dims = window.dims if window else [held.sizes[dim] for dim in held.order]
        x = Expr(self.builder, self.computation.add_parameter(array(HLO_TYPES[held.dtype], dims), node.name))
        x.instruction.metadata = Metadata(node.meta.get("source_name", node.name))
        if window is None:
            return x.transpose(inverse(held.order))
        sizes = [held.sizes[dim] for dim in window.sources]
        x = x.apply("slice", slice=tuple(SliceDim(at, at + size) for at, size in zip(window.starts, [*sizes, 1])))
        return x.reshape(sizes).transpose(inverse(window.sources)).broadcast(held.sizes, sorted(window.sources))

    def finish(self) -> tuple[Module, Interface]:
        results: list[tuple[Expr, TensorType]] = []
        updates, aliases = [], []
        for node, value in self.updates.items():
            held = TensorType.of(value_of(node))
            updates.append((len(results), self.arguments[node]))
            if held.is_dense and not self._shares_memory(node):
                self.value(node)
                aliases.append(Alias((len(results),), list(self.parameters).index(node)))
            results.append((value, held))
        outputs = self._outputs(results)
        stored = [permuted(value, held.order).instruction for value, held in results]
        self.computation.root = self.builder.op("tuple", *stored)
        for instruction in list(self.computation.instructions):
            self.computation.remove_if_dead(instruction)
        module = Module(self.computation.name, self.computation, self.computation.root.shape, tuple(aliases))
        types = tuple(held for _, held in results)
        return module, Interface(tuple(self.parameters.values()), types, tuple(updates), tuple(outputs))

    def _shares_memory(self, node: fx.Node) -> bool:
        """Whether another argument might be read through, while this one is overwritten."""
        return bool(self.storages[value_of(node).untyped_storage()._cdata] > 1)

    def _outputs(self, results: list[tuple[Expr, TensorType]]) -> list[Output | None]:
        """Outputs share memory with each other, and with arguments, just where PyTorch's would."""
        nodes = self.graph.graph.output_node().args[0]
        sharers = Counter(base_of(node) for node in dict.fromkeys(nodes) if node is not None)
        numbers = dict(self.arguments)

        def output(node: fx.Node) -> Output:
            base = base_of(node)
            held, whole = TensorType.of(value_of(node)), TensorType.of(value_of(base))
            if base not in self.arguments and sharers[base] == 1 and held.is_dense and held.size == whole.size:
                base, whole = node, held
            if base not in numbers:
                numbers[base] = len(self.arguments) + len(results)
                results.append((self.value(base), whole))
            return Output(numbers[base], None if node is base else held._replace(offset=held.offset - whole.offset))

        return [None if node is None else output(node) for node in nodes]


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else [value]


def _as_stated(x: Expr | None, tensor: torch.Tensor | None) -> Expr | None:
    if x is None or tensor is None:
        return None
    if x.dims != tuple(tensor.shape):
        raise InternalError(f"its result has the sizes {list(x.dims)}, where PyTorch states {list(tensor.shape)}")
    return cast(x, HLO_TYPES[tensor.dtype])
