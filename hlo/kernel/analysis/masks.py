"""Finds the masks under which a stretch of a loop adds nothing to its sums, so that it can be skipped.

We suppose that one comparison of indices fails, and follow what is then known through the loop's body. A NaN or an
infinity that could reach a sum only through a weight of exactly zero is not followed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hlo.dtypes import PRED
from hlo.indexing import Expr
from hlo.kernel.analysis.nest import Loop
from hlo.kernel.ir import AxisOp, Compute, Condition, Constant, Dot, Node, Reduce, Store, reachable

_LOW_FILL = -1e4  # a score that is replaced by this or less is meant to be masked
_LOW_BIAS = -1e8  # as is one that this is added to, for no real score is half as large

_COMPARISONS = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "GE": operator.ge,
    "GT": operator.gt,
    "LE": operator.le,
    "LT": operator.lt,
}
_FOLDS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "fma": lambda a, b, c: a * b + c,
}


class Mask(NamedTuple):
    condition: Condition
    live: bool  # the condition's value where the loop has work to do

    @property
    def margin(self) -> Expr:
        """At least zero where the loop has work to do."""
        return self.condition.expr if self.live else -1 - self.condition.expr


class Masks(NamedTuple):
    """Masked weights vanish only in rows whose maximum is well above the fill: each of `floors` must hold."""

    masks: list[Mask]
    floors: dict[Node, float]


class _Below(NamedTuple):
    """At most `bound`, less `shift` if there is one."""

    bound: float
    shift: Node | None = None


def find_masks(loop: Loop) -> Masks:
    found = Masks([], {})
    if any(isinstance(statement, (Loop, Store)) for statement in loop.body):
        return found
    nodes = reachable(loop.axis_ops)
    for node in loop.body:
        if isinstance(node, Condition) and _steps_by_one(node, loop):
            for live in (True, False):
                supposition = _Supposition(nodes, node, not live)
                if all(map(supposition.adds_nothing, loop.axis_ops)):
                    found.masks.append(Mask(node, live))
                    for shift, floor in supposition.floors.items():
                        found.floors[shift] = max(floor, found.floors.get(shift, -math.inf))
    return found


def _steps_by_one(condition: Condition, loop: Loop) -> bool:
    return condition.expr.stride(loop.axis) in (1, -1) and all(loop.axis not in node.axes for node in condition.inputs)


class _Supposition:
    def __init__(self, nodes: Iterable[Node], condition: Condition, value: bool) -> None:
        self.known: dict[Node, Any] = {condition: value}  # a number, or `_Below`
        self.floors: dict[Node, float] = {}
        for node in nodes:
            if isinstance(node, Constant):
                self.known[node] = node.value.item()
            elif isinstance(node, Compute) and (result := self._follow(node)) is not None:
                self.known[node] = result

    def adds_nothing(self, axis_op: AxisOp) -> bool:
        if isinstance(axis_op, Dot):
            return any(self.known.get(side) == 0 for side in axis_op.inputs)
        if not isinstance(axis_op, Reduce):
            return False
        if axis_op.combiner == "maximum" and (below := self._below(axis_op.operands[0])):
            return below.shift is None and self._needs(axis_op, below.bound)
        return axis_op.combiner == "add" and self.known.get(axis_op.operands[0]) == 0

    def _needs(self, shift: Node, bound: float) -> bool:
        self.floors[shift] = max(bound / 2, self.floors.get(shift, -math.inf))
        return True

    def _below(self, node: Node) -> _Below | None:
        value = self.known.get(node)
        if isinstance(value, float):
            return _Below(value) if value <= _LOW_FILL else None
        return value if isinstance(value, _Below) else None

    def _follow(self, node: Compute) -> Any:
        values = [self.known.get(operand) for operand in node.operands]
        is_exact = all(isinstance(value, (int, float)) for value in values)
        if node.opcode == "select":
            return None if values[0] is None else values[1 if values[0] else 2]
        if node.opcode in ("and", "or") and node.dtype is PRED and (node.opcode == "or") in values:
            return node.opcode == "or"
        if node.opcode in ("multiply", "negate", "convert") and 0 in values and node.dtype.is_float:
            return 0.0
        if is_exact and (node.dtype.is_float or node.dtype is PRED):
            return self._fold(node, values)
        return self._follow_low(node, values) if node.dtype.is_float else None

    def _fold(self, node: Compute, values: list[Any]) -> Any:
        if node.opcode == "compare" and not node.attribute("order"):
            return _COMPARISONS[node.attribute("direction")](*values)
        if node.opcode == "convert":
            return bool(values[0]) if node.dtype is PRED else float(values[0]) if node.dtype.bits > 8 else None
        is_logic = node.opcode in ("not", "and", "or")
        return _FOLDS[node.opcode](*values) if node.opcode in _FOLDS and is_logic == (node.dtype is PRED) else None

    def _follow_low(self, node: Compute, values: list[Any]) -> Any:
        first = self._below(node.operands[0])
        if node.opcode in ("add", "fma"):
            biases = map(self._below, node.operands if node.opcode == "add" else node.operands[2:])
            return next((_Below(b.bound / 2) for b in biases if b and not b.shift and b.bound <= _LOW_BIAS), None)
        if first is None:
            return None
        if node.opcode == "subtract" and first.shift is None:
            return first._replace(shift=node.operands[1])
        if node.opcode in ("exponential", "exp2"):
            return 0.0 if first.shift is None or self._needs(first.shift, first.bound) else None
        return first if node.opcode == "convert" and node.dtype.bits > 8 else None
