"""How much a kernel has to keep while its threads exchange values."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hlo.kernel.ir import AxisOp, Compute, Load, Node, Store


def held_at_axis_ops(nodes: Iterable[Node], size: Callable[[Node], float]) -> float:
    """The greatest total size of the values that are made before an axis op and read after it.

    Elementwise ops pass each element on by itself, but an axis op waits for whole tiles. `nodes` follow their inputs.
    """
    order = sorted(nodes, key=lambda node: isinstance(node, Store))
    last_reader = {source: node for node in order for source in node.inputs}
    live: dict[Node, float] = {}
    most = 0.0
    for node in order:
        for source in node.inputs:
            if last_reader[source] is node:
                live.pop(source, None)
        if isinstance(node, AxisOp):
            most = max(most, sum(live.values()))
        if node in last_reader and isinstance(node, Compute | Load | AxisOp):
            live[node] = size(node)
    return most
