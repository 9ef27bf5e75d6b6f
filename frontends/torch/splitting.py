"""Cuts an ATen graph at its hosted ops into parts, each of which is compiled for one device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from hlo.frontends.torch.hosted import is_size_arithmetic
from hlo.frontends.torch.nodes import base_of, is_view, tensors_of
from hlo.ir import post_order

aten = torch.ops.aten


@dataclass(eq=False)
class Group:
    """The nodes of one part. A node that costs nothing to compute again may be in several."""

    device: torch.device
    nodes: dict[fx.Node, None] = field(default_factory=dict)
    inputs: dict[fx.Node, None] = field(default_factory=dict)
    outputs: dict[fx.Node, None] = field(default_factory=dict)

    def as_graph(self, owner: fx.GraphModule) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs])
        return fx._lazy_graph_module._LazyGraphModule(owner, graph)


def split(graph: fx.Graph, hosted: Collection[fx.Node], cut: fx.Node | None = None) -> list[Group | fx.Node]:
    """The parts, and the nodes that PyTorch runs between them, in order. A new part also begins at `cut`."""
    splitter = _Splitter(hosted)
    for node in graph.nodes:
        if node is cut:
            splitter.close_all()
        splitter.add(node)
    return splitter.steps


class _Splitter:
    """Each device has one open part, which takes every node until something needs one of its values."""

    def __init__(self, hosted: Collection[fx.Node]) -> None:
        self.hosted = hosted
        self.steps: list[Group | fx.Node] = []
        self._open: dict[torch.device, Group] = {}
        self._owners: dict[fx.Node, Group] = {}
        self._free: set[fx.Node] = set()
        self._constant: set[fx.Node] = set()
        self._evaluated: set[fx.Node] = set()

    def add(self, node: fx.Node) -> None:
        if node.op == "output":
            self._provide(node.all_input_nodes)
            self.close_all()
        elif node in self.hosted:
            self._provide(node.all_input_nodes)
            self._close([group for group in self._open.values() if _updates(group)])
            self.steps.append(node)
        elif node.op != "placeholder":
            if self._is_free(node):
                self._free.add(node)
            is_wanted = any(user.op == "output" or user in self.hosted for user in node.users)
            if not is_size_arithmetic(node) and (node not in self._free or is_wanted):
                self._place(node)

    def close_all(self) -> None:
        self._close(list(self._open.values()))

    def _is_free(self, node: fx.Node) -> bool:
        """Sizes, views and what depends on no tensor; and a CPU's scalars, which a GPU can then compute for itself."""
        sources = node.all_input_nodes
        if is_size_arithmetic(node) or self._constant.issuperset(sources):
            self._constant.add(node)
            return True
        if is_view(node):
            return True
        tensors = [x for source in (node, *sources) for x in tensors_of(source)]
        if not all(x.is_cpu and not x.dim() for x in tensors):
            return False
        return all(source in self._constant or self._is_unchanging(source) for source in sources)

    def _is_unchanging(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return not any(user.target is aten.copy_.default for user in node.users)
        return node in self._free and not is_view(node)

    def _place(self, node: fx.Node) -> None:
        device = tensors_of(node)[0].device
        group = self._open.setdefault(device, Group(device))
        if node.target is aten.copy_.default:
            others = (other for other in self._open.values() if other is not group)
            self._close([other for other in others if node.args[0] in map(base_of, other.inputs)])

        def missing(user: fx.Node) -> list[fx.Node]:
            is_computed = user is node or user in self._free
            sources = user.all_input_nodes if is_computed else ()
            return [source for source in sources if source not in group.nodes and source not in group.inputs]

        for needed in post_order([node], missing):
            if needed is node or needed in self._free:
                group.nodes[needed] = None
            else:
                self._provide([needed])
                group.inputs[needed] = None
        self._owners[node] = group

    def _provide(self, nodes: Sequence[fx.Node]) -> None:
        """Makes the values available to the next step."""
        for node in nodes:
            if group := self._owners.get(node):
                group.outputs[node] = None
                self._close([group] if self._open.get(group.device) is group else [])
            elif is_size_arithmetic(node) and node not in self._evaluated:
                self._evaluated.add(node)
                self._provide(node.all_input_nodes)
                self.steps.append(node)
            elif node in self._free and node not in self._evaluated:  # only its size is asked for
                self._place(node)
                self._provide([node])

    def _close(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self.steps.append(self._open.pop(group.device))


def _updates(group: Group) -> bool:
    return any(node.target is aten.copy_.default for node in group.nodes)
