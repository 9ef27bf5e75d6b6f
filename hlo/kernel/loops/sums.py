"""Moves sums over the items out of a loop.

The gradient of a scan adds, on each trip, a sum over the batch to the gradient of each shared parameter. If nothing
else reads those totals, each item can keep its own part of them, and the parts are added up once at the end.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from hlo.indexing import Var
from hlo.kernel.ir import Compute, Constant, Node, Reduce, Refusal, reachable
from hlo.kernel.lower.graph import Graph


def reading(roots: Iterable[Node], sources: Iterable[Node], items: Var | None) -> set[Node]:
    """Of all that `roots` need: `sources`, each reduction over the items, and whatever reads one of those."""
    found = set(sources)
    for node in reachable(roots):
        if (isinstance(node, Reduce) and node.axis == items) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def first_item_only(graph: Graph, value: Node, items: Var) -> Node:
    return graph.where((items.expr * -1,), value, graph.constant(0, value.dtype))


def parts(graph: Graph, roots: list[Node], known: Mapping[Node, Node], items: Var) -> list[Node]:
    """For each root, a value whose sum over the items it is, given such values for the `known` nodes."""
    totals, found = reading(roots, known, items), dict(known)

    def part(node: Node) -> Node:
        return found[node] if node in totals else first_item_only(graph, node, items)

    for node in reachable(roots):
        if node not in totals or node in found:
            continue
        if isinstance(node, Reduce) and node.combiner == "add" and node.operands[0] not in totals:
            found[node] = node.operands[0]
        elif isinstance(node, Compute) and node.opcode == "fma" and totals.isdisjoint(node.operands[:2]):
            product = graph.compute("multiply", node.dtype, *node.operands[:2])
            found[node] = graph.compute("add", node.dtype, part(product), part(node.operands[2]))
        elif isinstance(node, Compute) and (linear := _linear_operands(node, totals)):
            operands = (part(x) if number in linear else x for number, x in enumerate(node.operands))
            found[node] = graph.compute(node.opcode, node.dtype, *operands)
        else:
            raise Refusal("a sum over the items is used for more than a running total")
    return [part(root) for root in roots]


def _linear_operands(node: Compute, totals: set[Node]) -> tuple[int, ...]:
    """The operands in which the op is linear, if they include every total. Only a finite factor keeps infinities."""
    opcode, operands = node.opcode, node.operands
    if opcode in ("add", "subtract", "negate"):
        return tuple(range(len(operands)))
    if opcode == "select":
        return (1, 2) if operands[0] not in totals else ()
    if opcode == "divide" and node.dtype.is_float and isinstance(divisor := operands[1], Constant):
        return (0,) if np.isfinite(divisor.value) and abs(divisor.value) >= 1 else ()
    if opcode in ("multiply", "fma"):
        for factor, other in ((0, 1), (1, 0)):
            constant = operands[factor]
            if isinstance(constant, Constant) and np.isfinite(constant.value):
                return (other, 2)
    return ()
