"""Axes for the wide dimensions of an item's arrays, such as the features of a network, and moves between them.

A value is computed once, along the first axis of each size. A product then sums along the second, and a `Moved` node
hands it the same tile under that name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from hlo.dtypes import PRED, S32, integer
from hlo.indexing import Expr, Var
from hlo.kernel.ir import Indirect, Node, Refusal, axes_of
from hlo.kernel.loops.ir import MAX_RESIDENT, Moved
from hlo.kernel.lower.graph import Graph, tighten
from hlo.kernel.lower.reductions import fold
from hlo.kernel.lower.region import Request, Steps

WIDE = 9  # a shorter dimension is unrolled


@dataclass
class Tiles:
    axes: dict[Var, None] = field(default_factory=dict)

    def axis(self, size: int, taken: Collection[Var] = ()) -> Var:
        """The first of that size which is not taken."""
        axis = next(x for number in count() if (x := Var(f"w{size}_{number}", 0, size - 1)) not in taken)
        self.axes[axis] = None
        return axis

    def among(self, exprs: Iterable[Expr]) -> list[Var]:
        used = axes_of(exprs)
        return [axis for axis in self.axes if axis in used]

    def along_first_axis(self, graph: Graph, request: Request) -> Steps | None:
        """For a request along one axis that is not the first of its size, steps that answer it from the first."""
        exprs = (*request.position, *request.guard)
        found = self.among(exprs)
        if len(found) != 1 or found[0].size > MAX_RESIDENT or (first := self.axis(found[0].size)) == found[0]:
            return None
        if any(isinstance(x, Indirect) and found[0] in x.node.axes for expr in exprs for x in expr.variables):
            return None

        def steps() -> Steps:
            position, guard = (tuple(expr.substitute({found[0]: first.expr}) for expr in part) for part in request[1:])
            return self.moved(graph, (yield Request(request.instruction, position, guard)), {first: found[0].expr})

        return steps()

    def moved(self, graph: Graph, value: Node, positions: Mapping[Var, Expr]) -> Node:
        """`value` at these positions along its axes. One that is out of range gives any value."""
        moves = {axis: expr for axis, expr in positions.items() if axis in value.axes and expr != axis.expr}
        for axis in [axis for axis, expr in moves.items() if not self.among([expr])]:
            value = _element(graph, value, axis, moves.pop(axis))
        if not moves:
            return value
        kept = [axis for axis in self.axes if axis in value.axes and axis not in moves]
        new = [axis for expr in moves.values() for axis in self.among([expr])]
        node = graph.make(Moved, value.dtype, value, tuple(moves), tuple(moves.values()))
        if len(new) != len(moves) or len({*kept, *new}) < len(kept) + len(new) or not (node.is_free or len(new) == 1):
            raise Refusal("it reads an item's array in an order that registers cannot give")
        if value.dtype is PRED and not node.is_free:
            return graph.convert(self.moved(graph, graph.convert(value, S32), moves), PRED)
        return node


def _element(graph: Graph, value: Node, axis: Var, position: Expr) -> Node:
    """The bits at one position of the axis, as their sum with zeros."""
    dtype = value.dtype
    if dtype.is_float:
        value = graph.compute("bitcast-convert", integer(dtype.bits, signed=False), value)
    own = graph.where(tighten([axis.expr - position, position - axis.expr]), value, graph.constant(0, value.dtype))
    total = fold(graph, "or", own, [axis])
    return graph.compute("bitcast-convert", dtype, total) if dtype.is_float else total
