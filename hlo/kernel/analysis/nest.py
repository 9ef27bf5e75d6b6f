"""Orders a kernel's nodes into loops, given the axes that are looped over.

Each value is computed in the outermost scope that has its axes. Axis ops that do not need each other share a
loop, and so does an online sum with its maximum. A value that two loops need is computed in both.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hlo.indexing import Var
from hlo.ir import post_order
from hlo.kernel.analysis.structure import online_sums
from hlo.kernel.ir import AxisOp, Kernel, Node, Reduce, Store


@dataclass(eq=False)
class Loop:
    """Where one of `axis_ops` stands in `body`, it takes in that trip's values. It is whole after the loop."""

    axis: Var
    axis_ops: list[AxisOp]
    online: dict[Node, Reduce]  # the sums here that read a running maximum, which is here too
    body: list[Node | Loop]


def nest(kernel: Kernel, looped: Collection[Var]) -> list[Node | Loop]:
    """The statements of one CTA. In each scope the stores come last."""
    planner = _Planner([axis for axis in kernel.axes if axis in looped], online_sums(kernel) if looped else {})
    return planner.scope(kernel.stores, frozenset(), set(), ())


@dataclass
class _Planner:
    looped: list[Var]
    online: dict[Node, Reduce]

    def scope(
        self, targets: Sequence[Node], opened: frozenset[Var], done: set[Node], accumulating: Collection[Node]
    ) -> list[Node | Loop]:
        closed = [axis for axis in self.looped if axis not in opened]
        plain: dict[int, list[Node]] = {}
        tasks: dict[tuple[int, Var], list[Node]] = {}
        rounds: dict[Node, int] = {}  # for each axis op that gets a loop in this scope, which round it is in
        waits: dict[Node, frozenset[Node]] = {}  # the nearest such axis ops that a node needs
        for node in post_order(targets, lambda node: (source for source in node.inputs if source not in done)):
            needs = frozenset[Node]().union(*[waits[source] for source in node.inputs if source in waits])
            start = max((rounds[need] + 1 for need in needs), default=0)
            missing = next((axis for axis in closed if axis in node.axes), None)
            if isinstance(node, AxisOp) and node.axis in self.looped and not missing and node not in accumulating:
                row_max = self.online.get(node)
                if row_max in needs and all(need is row_max or rounds[need] < rounds[row_max] for need in needs):
                    start = rounds[row_max]
                rounds[node], needs = start, frozenset((node,))
                tasks.setdefault((start, node.axis), []).append(node)
            elif missing is None:
                plain.setdefault(start, []).append(node)
            elif isinstance(node, Store):
                tasks.setdefault((start, missing), []).append(node)
            if needs:
                waits[node] = needs
        statements: list[Node | Loop] = []
        for number in sorted({*plain, *(number for number, _ in tasks)}):
            statements += plain.get(number, ())
            done.update(plain.get(number, ()))
            statements += [self._loop(axis, nodes, opened, done) for (at, axis), nodes in tasks.items() if at == number]
        return sorted(statements, key=lambda statement: isinstance(statement, Store))

    def _loop(self, axis: Var, nodes: list[Node], opened: frozenset[Var], done: set[Node]) -> Loop:
        axis_ops = [node for node in nodes if isinstance(node, AxisOp)]
        online = {node: self.online[node] for node in nodes if self.online.get(node) in axis_ops}
        body = self.scope(nodes, opened | {axis}, {node for node in done if axis not in node.axes}, axis_ops)
        done.update(axis_ops)
        return Loop(axis, axis_ops, online, body)
