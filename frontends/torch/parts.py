"""One part of a graph, which is compiled when it is first called, and again for each new set of sizes."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from hlo.backends.compile import compile_text, host_backend, resolve_backend
from hlo.backends.runtime.executable import Executable
from hlo.backends.triton.targets import gpu_target
from hlo.errors import ArgumentError, NanError
from hlo.frontends.nan_search import find_nan
from hlo.frontends.settings import Settings
from hlo.frontends.torch.hosted import is_size_arithmetic
from hlo.frontends.torch.launch import Launch
from hlo.frontends.torch.lowering import Interface, lower
from hlo.frontends.torch.nodes import frames_of, is_static, is_view, tensors_of, value_of
from hlo.frontends.torch.rules.table import Switches
from hlo.ir import Alias, Metadata
from hlo.passes.options import Options
from hlo.text.parser import parse

_logger = logging.getLogger("hlo")


@dataclass(frozen=True)
class TorchSettings(Settings):
    max_sizes: int = 8  # how many sets of sizes one graph is compiled for

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.max_sizes, int) or self.max_sizes < 1:
            raise ArgumentError(f"max_sizes must be a whole number, and at least 1; got {self.max_sizes!r}")


class RecompileWarning(UserWarning):
    """One graph has been compiled for as many sizes as it will be."""


@dataclass(frozen=True)
class Lowered:
    """A part as HLO, ready to compile."""

    text: str
    backend: str
    options: Options
    aliases: tuple[Alias, ...]
    interface: Interface

    def compile(self) -> Executable:
        return compile_text(self.text, self.backend, self.options, self.aliases)


def current_switches() -> Switches:
    precision_of = torch._C._get_fp32_precision_getter
    return Switches(
        precision_of("cuda", "matmul") == "tf32",
        precision_of("cuda", "conv") == "tf32",
        torch._C._get_deterministic_algorithms(),
    )


def backend_for(backend: str, device: torch.device) -> str:
    if backend != "auto":
        return resolve_backend(backend)
    return host_backend() if device.type == "cpu" else "triton"


class Part:
    """Call it with a list of the graph's arguments."""

    def __init__(
        self, graph: fx.GraphModule, name: str, device: torch.device, settings: TorchSettings, doubted: Sequence[int]
    ) -> None:
        """The `doubted` arguments come from ops whose fake implementations may have misstated them."""
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._doubted = [(number, placeholders[number]) for number in doubted if is_static(placeholders[number])]
        self.graph, self.name, self.device, self.settings = graph, name, device, settings
        nodes = [node for node in graph.graph.nodes if node.op != "output"]
        self.is_static = all(map(is_static, nodes))
        self.computes = not all(node.op == "placeholder" or is_view(node) or is_size_arithmetic(node) for node in nodes)
        self.launches: dict[Hashable, Launch] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        for number, node in self._doubted:
            _require_as_traced(arguments[number], node)
        switches = current_switches()
        key = switches if self.is_static else (switches, *map(_signature, arguments))
        call = self.launches.get(key)
        if call is None:
            if not self.is_static and (not self.computes or len(self.launches) >= self.settings.max_sizes):
                return self.in_pytorch(arguments)
            with self._lock:
                call = self.launches[key] = self.launches.get(key) or self._compile(arguments)
        return call(arguments)

    def in_pytorch(self, arguments: Sequence[Any]) -> Sequence[Any]:
        with torch.no_grad():
            return self.graph(*arguments)  # type: ignore[no-any-return]

    def lower(self, arguments: Sequence[Any] = ()) -> Lowered:
        """A part of static sizes needs no arguments."""
        switches, settings = current_switches(), self.settings
        graph = self.graph if self.is_static else _specialized(self.graph, arguments)
        backend = backend_for(settings.backend, self.device)
        module, interface = lower(graph, self.name, backend.startswith("triton"), switches)
        options = replace(settings.options, numerics="strict") if switches.deterministic else settings.options
        if self.device.type == "cuda" and backend == "triton":
            options = replace(options, target=gpu_target(self.device.index))
        aliases, module.aliases = () if settings.debug_nans else module.aliases, ()
        return Lowered(str(module), backend, options, aliases, interface)

    def _compile(self, arguments: Sequence[Any]) -> Launch:
        if not self.is_static:
            self._announce(arguments)
        lowered = self.lower(arguments)
        launch = Launch(lowered.compile(), lowered.interface, self.device, self.foreign_arguments())
        if self.settings.debug_nans:
            launch.watcher = partial(_check_for_nans, self.name, lowered.text, launch)
        return launch

    def foreign_arguments(self) -> list[int]:
        placeholders = enumerate(self.graph.graph.find_nodes(op="placeholder"))
        return [number for number, node in placeholders if any(x.device != self.device for x in tensors_of(node))]

    def _announce(self, arguments: Sequence[Any]) -> None:
        nodes = zip(self.graph.graph.find_nodes(op="placeholder"), arguments)
        sizes = ", ".join(str(list(x.shape) if isinstance(x, Tensor) else x) for n, x in nodes if not is_static(n))
        _logger.info("compiling %s for the sizes %.200s", self.name, sizes)
        if len(self.launches) + 1 == self.settings.max_sizes:
            warnings.warn(
                f"{self.name} has been compiled for {self.settings.max_sizes} sets of sizes, the last being "
                f"{sizes:.200}; PyTorch runs any others uncompiled. Pad a changing shape, pass a changing number as a "
                'tensor, or raise the option "max_sizes".',
                RecompileWarning,
                stacklevel=2,
            )


def _require_as_traced(x: Tensor, node: fx.Node) -> None:
    traced = value_of(node)
    if traced is not None and (x.shape != traced.shape or x.dtype != traced.dtype or x.device != traced.device):
        source = Metadata(frames=frames_of(node)).source
        got, stated = (f"{y.dtype}{list(y.shape)} on {y.device}" for y in (x, traced))
        where = f" (from {source.file}:{source.line})" if source else ""
        raise ArgumentError(f"{node.name}{where} returned {got}, but its fake implementation states {stated}")


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride()
    return repr(argument)  # which tells 0.0 from -0.0, and is equal for NaNs


def _specialized(graph: fx.GraphModule, arguments: Sequence[Any]) -> fx.GraphModule:
    """The graph for these arguments' sizes, with every number that follows from them written in."""
    static, given = fx.Graph(), iter(arguments)
    copies: dict[fx.Node, Any] = {}
    values: dict[fx.Node, Any] = {}
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        for node in graph.graph.nodes:
            if node.op == "placeholder":
                value = next(given)
                values[node] = mode.from_tensor(value) if isinstance(value, Tensor) else value
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
            elif node.op == "get_attr":
                values[node] = mode.from_tensor(fx.graph_module._get_attr(graph, node.target))
            if not is_size_arithmetic(node):
                copy = static.node_copy(node, copies.__getitem__)
                copy.meta["val"] = values.get(node)
            copies[node] = values[node] if isinstance(values.get(node), int | float) else copy
    return fx._lazy_graph_module._LazyGraphModule(graph, static)


def _check_for_nans(name: str, text: str, launch: Launch, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    found = [x.isnan().any() for x in results if x.is_floating_point() or x.is_complex()]
    if found and torch.stack(found).any():
        cause = find_nan(parse(text), launch.as_numpy(inputs))
        unknown = 'it comes from reordered or fused arithmetic, as no single op makes one. Try numerics="strict"'
        raise NanError(f"{name} returned a NaN: {cause or unknown}")
