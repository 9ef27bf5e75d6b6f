"""Orders a kernel's nodes into loops, given the axes that are looped over.

Each value is computed in the outermost scope that has its axes. Axis ops that do not need each other share a
loop, and so does an online sum with its maximum. A value that two loops need is computed in both.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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


def nest_of(targets: Sequence[Node], looped: list[Var], done: set[Node]) -> list[Node | Loop]:
    """The statements for what `targets` need besides `done`, which gains all that can be read afterwards."""
    return _Planner(looped, {}).scope(targets, frozenset(), done, ())


def rounds(
    nodes: Iterable[Node], takes_loop: Callable[[AxisOp], bool], online: Mapping[Node, Reduce]
) -> dict[Node, int]:
    """The first round of loops in which each node can be computed. `nodes` come after their inputs.

    An axis op that takes a loop is whole only in the next round, but an online sum can join its maximum.
    """
    starts: dict[Node, int] = {}
    waits: dict[Node, frozenset[Node]] = {}  # the nearest axis ops with loops of their own that a node needs
    for node in nodes:
        needs = frozenset[Node]().union(*[waits[source] for source in node.inputs if source in waits])
        starts[node] = max((starts[need] + 1 for need in needs), default=0)
        if isinstance(node, AxisOp) and takes_loop(node):
            row_max = online.get(node)
            if row_max in needs and all(need is row_max or starts[need] < starts[row_max] for need in needs):
                starts[node] = starts[row_max]
            needs = frozenset((node,))
        if needs:
            waits[node] = needs
    return starts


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

        def missing(node: Node) -> Var | None:
            return next((axis for axis in closed if axis in node.axes), None)

        def takes_loop(node: AxisOp) -> bool:
            return node.axis in self.looped and not missing(node) and node not in accumulating

        nodes = post_order(targets, lambda node: (source for source in node.inputs if source not in done))
        for node, start in rounds(nodes, takes_loop, self.online).items():
            axis = missing(node)
            if isinstance(node, AxisOp) and takes_loop(node):
                tasks.setdefault((start, node.axis), []).append(node)
            elif axis is None:
                plain.setdefault(start, []).append(node)
            elif isinstance(node, Store):
                tasks.setdefault((start, axis), []).append(node)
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
