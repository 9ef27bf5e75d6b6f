"""Makes kernel nodes: one of each, with index arithmetic folded into index expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from hlo import indexing
from hlo.dtypes import F32, PRED, S32, S64, U64, DType
from hlo.indexing import Expr, Var
from hlo.ir import post_order
from hlo.kernel.ir import (
    Buffer,
    Compute,
    Condition,
    Constant,
    Guard,
    IndexValue,
    Indirect,
    Load,
    Node,
    Reduce,
    Store,
    axes_of,
)

N = TypeVar("N", bound=Node)


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def index_type(low: int, high: int) -> DType:
    return S32 if low >= -(2**31) and high < 2**31 else S64


def tighten(guard: Iterable[Expr]) -> Guard:
    """Without repeats, and without the conditions that always hold."""
    return tuple(dict.fromkeys(expr for expr in guard if expr.low < 0))


def _lowest_terms(expr: Expr) -> Expr:
    """An expression with no common factor that is at least zero where this one is."""
    factor = math.gcd(*(coefficient for _, coefficient in expr.terms)) or 1
    return Expr(tuple((atom, coefficient // factor) for atom, coefficient in expr.terms), expr.offset // factor)


def _canonical(guard: Guard) -> Guard:
    """In lowest terms and in order, with only the tightest of bounds on the same sum."""
    loosest_first = sorted(map(_lowest_terms, tighten(guard)), key=lambda expr: -expr.offset)
    return tuple(sorted({expr.terms: expr for expr in loosest_first}.values(), key=str))


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self._indirect: dict[tuple[Node, int, int], Indirect] = {}

    @property
    def size(self) -> int:
        return len(self._nodes)

    def make(self, kind: type[N], *arguments: Any) -> N:
        key = (kind, *arguments)
        node: N | None = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = kind(*arguments)
        return node

    def constant(self, value: Any, dtype: DType) -> Node:
        with np.errstate(all="ignore"):
            return self.make(Constant, dtype, np.asarray(value).astype(dtype.numpy).tobytes())

    def index_value(self, expr: Expr, dtype: DType) -> Node:
        if not expr.terms:
            return self.constant(expr.offset, dtype)
        exact = S64 if dtype is S64 else index_type(expr.low, expr.high)
        return self.convert(self.make(IndexValue, exact, expr), dtype)

    def condition(self, expr: Expr) -> Node:
        if expr.low >= 0 or expr.high < 0:
            return self.constant(expr.low >= 0, PRED)
        return self.make(Condition, PRED, expr)

    def load(self, buffer: Buffer, address: Expr, guard: Guard) -> Node:
        if guard and address.low >= 0 and address.high < buffer.size:
            # The load is safe anyway, so keep only the conditions that do not widen it.
            own = axes_of([address])
            guard = tuple(expr for expr in guard if axes_of([expr]) <= own)
        return self.make(Load, buffer.dtype, buffer, address, guard)

    def compute(self, opcode: str, dtype: DType, *operands: Node, **attributes: Any) -> Node:
        folded = self._fold(opcode, dtype, operands, attributes) if not dtype.is_float or opcode == "select" else None
        return folded or self.make(
            Compute, dtype, opcode, operands, tuple(sorted(attributes.items())) if attributes else ()
        )

    def convert(self, node: Node, dtype: DType) -> Node:
        if node.dtype is dtype:
            return node
        if dtype is F32 and isinstance(node, Compute) and node.attribute("exact") and is_narrow(node.dtype):
            return self.make(Compute, F32, "convert", node.operands, node.attributes)  # it says that the value fits
        if isinstance(node, Constant) and is_narrow(node.dtype) and dtype is F32:
            return self.constant(node.value, dtype)
        if dtype.is_integer and isinstance(node, Compute) and as_index(node) is not None:
            return self.convert(node.operands[0], dtype)
        return self.make(Compute, dtype, "convert", (node,), ())

    def widen(self, node: Node) -> Node:
        if not is_narrow(node.dtype):
            return node
        if isinstance(node, Compute) and node.opcode == "convert" and _is_extreme_of(node.operands[0], node.dtype):
            return node.operands[0]
        return self.convert(node, F32)

    def where(self, guard: Guard, inside: Node, outside: Node) -> Node:
        """`inside` where the guard holds, and `outside` elsewhere."""
        is_zero = isinstance(outside, Constant) and not any(outside.bits)
        if not guard or (is_zero and isinstance(inside, Load) and set(guard) <= set(inside.guard)):
            return inside
        holds = self.condition(guard[0])
        for expr in guard[1:]:
            holds = self.compute("and", PRED, holds, self.condition(expr))
        return self.compute("select", inside.dtype, holds, inside, outside)

    def clamped_index(self, node: Node, low: int, high: int) -> Expr:
        """An integer value, clamped to a range that holds zero, as an index."""
        known = as_index(node)
        if known is not None and not known.terms:
            return indexing.constant(min(max(known.offset, low), high))
        if known is not None and low <= known.low and known.high <= high:
            return known
        limits = ml_dtypes.iinfo(node.dtype.numpy)
        low, high = max(low, int(limits.min)), min(high, int(limits.max))
        if low > limits.min:
            node = self.compute("maximum", node.dtype, node, self.constant(low, node.dtype))
        if high < limits.max:
            node = self.compute("minimum", node.dtype, node, self.constant(high, node.dtype))
        return self.indirect(self.convert(node, index_type(low, high)), low, high).expr

    def indirect(self, node: Node, low: int, high: int) -> Indirect:
        key = node, low, high
        if key not in self._indirect:
            self._indirect[key] = Indirect(f"at{len(self._indirect)}", low, high, node)
        return self._indirect[key]

    def _fold(self, opcode: str, dtype: DType, operands: tuple[Node, ...], attributes: dict[str, Any]) -> Node | None:
        """Keeps arithmetic on iotas as index expressions, so that range analysis can see through masks."""
        if opcode == "select" and isinstance(operands[0], Constant):
            return operands[1] if operands[0].value else operands[2]
        if opcode in ("and", "or") and dtype is PRED:
            for known, other in (operands, operands[::-1]):
                if isinstance(known, Constant):
                    return other if bool(known.value) == (opcode == "and") else known
        if opcode == "not" and isinstance(operands[0], Condition):
            return self.condition(-1 - operands[0].expr)
        if len(operands) != 2 or operands[0].dtype not in (S32, S64, U64):
            return None
        x, y = map(as_index, operands)
        if x is None or y is None:
            return None
        if opcode == "compare":
            margins = {"GE": x - y, "GT": x - y - 1, "LE": y - x, "LT": y - x - 1}
            margin = margins.get(attributes["direction"])
            return self.condition(margin) if margin and max(-margin.low, margin.high) < 2**31 else None
        result = _index_arithmetic(opcode, x, y)
        if (
            result is None
            or max(-result.low, result.high) >= 2 ** (dtype.bits - 2)
            or (dtype is U64 and result.low < 0)
        ):
            return None
        return self.index_value(result, dtype)

    def rebuild(
        self, roots: Iterable[Node], axes: Mapping[Var, Expr], replacements: Mapping[Node, Node] | None = None
    ) -> list[Node]:
        """Copies of `roots` in this graph, with expressions in place of free axes and some nodes replaced."""
        return self._copy(roots, axes, replacements, self.make)

    def specialise(
        self, roots: Iterable[Node], axes: Mapping[Var, Expr], replacements: Mapping[Node, Node] | None = None
    ) -> list[Node]:
        """Like `rebuild`, but what the new expressions decide is folded. An access that cannot happen becomes zero."""
        return self._copy(roots, axes, replacements, self._folded)

    def _folded(self, kind: type[Node], dtype: DType, *arguments: Any) -> Node:
        if kind is Condition:
            return self.condition(_lowest_terms(*arguments))
        if kind is IndexValue:
            return self.index_value(arguments[0], dtype)
        if kind is Compute:
            opcode, operands, attributes = arguments
            return self.compute(opcode, dtype, *operands, **dict(attributes))
        if kind in (Load, Store):
            buffer, address, guard, *rest = arguments
            if any(expr.high < 0 for expr in guard):
                return self.constant(0, dtype)
            return self.make(kind, dtype, buffer, address, _canonical(guard), *rest)
        return self.make(kind, dtype, *arguments)

    def _copy(
        self,
        roots: Iterable[Node],
        axes: Mapping[Var, Expr],
        replacements: Mapping[Node, Node] | None,
        make: Callable[..., Node],
    ) -> list[Node]:
        roots, values = list(roots), dict(axes)
        copies = dict(replacements or {})

        def copy(value: Any) -> Any:
            if isinstance(value, Expr):
                return value.substitute(values)
            if type(value) is tuple:
                return tuple(map(copy, value))
            return copies[value] if isinstance(value, Node) else value

        for node in post_order(roots, lambda node: () if node in copies else node.inputs):
            if node in copies:
                continue
            if isinstance(node, Compute):  # most are, and need none of what follows
                operands = tuple([copies[operand] for operand in node.operands])
                copies[node] = make(Compute, node.dtype, node.opcode, operands, node.attributes)
                continue
            for part in node.parts():
                for variable in sorted(part.variables, key=str) if node.inputs and isinstance(part, Expr) else ():
                    if isinstance(variable, Indirect):
                        values[variable] = self.indirect(copies[variable.node], variable.low, variable.high).expr
            copies[node] = make(type(node), *map(copy, node.arguments()))
        return [copies[root] for root in roots]


def as_index(node: Node) -> Expr | None:
    if isinstance(node, IndexValue):
        return node.expr
    if isinstance(node, Compute) and node.opcode == "convert" and node.dtype is U64:  # as random bits count positions
        source = node.operands[0]
        return source.expr if isinstance(source, IndexValue) and source.expr.low >= 0 else None
    return indexing.constant(int(node.value)) if isinstance(node, Constant) else None


def _is_extreme_of(node: Node, dtype: DType) -> bool:
    """Whether `node` is the f32 maximum or minimum of values of `dtype`, so that rounding it changes nothing."""
    if not (isinstance(node, Reduce) and node.combiner in ("maximum", "minimum") and node.dtype is F32):
        return False
    (value,) = node.operands
    return isinstance(value, Compute) and value.opcode == "convert" and value.operands[0].dtype is dtype


def _index_arithmetic(opcode: str, x: Expr, y: Expr) -> Expr | None:
    if opcode in ("add", "subtract"):
        return x + y if opcode == "add" else x - y
    if opcode == "multiply" and not (x.terms and y.terms):
        return y * x.offset if y.terms else x * y.offset
    if opcode in ("divide", "remainder") and not y.terms and y.offset > 0 and x.low >= 0:
        return x // y.offset if opcode == "divide" else x % y.offset
    if opcode == "shift-right-logical" and not y.terms and 0 <= y.offset < 64 and x.low >= 0:
        return x // (1 << y.offset)
    return None
