"""Rewrites what is summed from attention scores, so that each sum takes one pass over them.

The forward product is normalised after its sum. The gradient's sum over each row, of `dot(dy, v) * weights`, is
the sum of `dy * y`, which needs no scores at all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlo.builder import Builder
from hlo.dtypes import F16, F32, PRED
from hlo.indexing import Expr, Index, Var
from hlo.ir import Computation, Instruction
from hlo.kernel.lower.products import SIDES, dot_dims, dot_operand_index, is_fast
from hlo.passes.attention.region import (
    MOVES,
    Placed,
    Scores,
    constant_of,
    digit_stride,
    is_moderate,
    is_sum,
    source_of,
    unmoved,
    variables_of,
)
from hlo.passes.attention.softmax import Softmax
from hlo.passes.attention.widen import unwidened
from hlo.shape import array

_FEATURE = Var("feature", 0, 1 << 30).expr


class Factor(NamedTuple):
    op: Instruction
    at: Index
    side: int | None = None  # for a select of zero, whose condition `op` is, the operand that it keeps


@dataclass(frozen=True)
class Product:
    """`core * rows * scale`. The core is the product of `factors`, where a select of zero counts as one."""

    core: Instruction | None
    factors: tuple[Factor, ...] = ()
    rows: tuple[Placed, ...] = ()
    scale: float = 1.0


class Sum(NamedTuple):
    """A dot or a reduction of the scores, and the value after it that its kernel stores."""

    op: Instruction
    stored: Instruction


@dataclass(frozen=True)
class _Forward:
    product: Product
    values: Placed
    result: Placed


class ScoreSums:
    """`rewrite` sorts the sums of the scores by the kind of kernel that each will be."""

    def __init__(
        self, computation: Computation, scores: Scores, follows_row_max: Callable[[Instruction], bool]
    ) -> None:
        self.computation, self.scores, self.follows_row_max = computation, scores, follows_row_max
        self.row_max = scores.row_max if isinstance(scores, Softmax) else None
        self.weight = scores.weight if isinstance(scores, Softmax) else None
        self.build = Builder(computation)
        self.online: list[Sum] = []  # results that can be summed beside the running maximum
        self.along_keys: list[Sum] = []
        self.along_rows: list[Sum] = []
        self.reductions: list[Sum] = []
        self.totals: list[Instruction] = []  # the sums of the weights
        self._forward: list[_Forward] = []

    def rewrite(self) -> None:
        consumers = self.scores.consumers()
        sums = [op for op in consumers if op.opcode == "reduce" and op is not self.row_max]
        self.totals = [op for op in sums if unmoved(op.operands[0]) is self.weight and is_sum(op)]
        for dot in (op for op in consumers if op.opcode == "dot"):
            self._dot(dot)
        for reduce in sums:
            if reduce not in self.totals and not (is_sum(reduce) and self._from_forward(reduce)):
                self.reductions.append(Sum(reduce, reduce))

    def _dot(self, dot: Instruction) -> None:
        scores, build, side = self.scores, self.build, self.scores.side(dot)
        assert side is not None
        build.metadata = dot.metadata
        batch, free, summed = scores.parts(dot, side)
        operand, given = dot.operands[side], dot.operands[1 - side]
        is_exact = not is_fast(dot)
        other = given if is_exact or not self.weight else unwidened(given)
        along_keys = scores.key in variables_of(summed)
        product = self._factor(operand, scores.index[operand], rows=True) if along_keys else None
        width = [_FEATURE] * len(dot_dims(dot, 1 - side)[1])
        index = (*batch, *(width + free if side else free + width))
        has_plain_rows = product is not None and None not in map(digit_stride, batch + free)
        is_online = bool(has_plain_rows and product and not self.online and self._is_online(product))
        is_online = is_online and not self.follows_row_max(given)
        if not (product and (is_online or (has_plain_rows and not self.weight))):
            product = self._factor(operand, scores.index[operand], rows=False)
        takes_other_type = operand.dtype.is_float and other.dtype.is_float and other.dtype.bits > 8
        dtype = other.dtype if takes_other_type else operand.dtype
        if dtype is F16 and not self._is_at_most_one(product):  # f16 has the range only for what the program puts in it
            dtype, other = operand.dtype, given
            if dtype is F16:
                product, is_online = Product(operand), False
        assert product.core
        pair = build.convert(product.core, dtype), other
        scores.index[pair[0]] = scores.index[operand]
        raw, result = self._summed(dot, *(pair[::-1] if side else pair), summed if not along_keys else [])
        is_whole = result is raw
        for factor in product.rows:
            result = build.op("multiply", result, self._aligned(factor, dot.dims, index))
        if product.rows and any(factor.side for factor in product.factors):
            zero = build.splat_like(raw, 0)  # a row that is selected away is zero, even if its total is NaN
            result = build.op("select", build.compare("EQ", raw, zero), zero, result)
        result = build.convert(self._times(result, product.scale), dot.dtype)
        self.computation.replace_uses(dot, result)
        steps = self._finishing(result, may_scale=not is_online) if is_whole else [raw]
        if is_whole and not any(step.opcode in MOVES for step in steps):
            steps += self._in_order_of_values(dot, side, steps[-1])
        (self.online if is_online else self.along_keys if along_keys else self.along_rows).append(Sum(raw, steps[-1]))
        # A result that is stored with fewer bits than its terms have would pass that rounding on to the gradient.
        if is_online and len(width) == 1 and steps[-1].dtype in (F32, dtype):
            values = unwidened(other), dot_operand_index(dot, 1 - side, index, tuple(summed))
            self._forward.append(_Forward(product, values, (self._undone(steps), index)))

    def _finishing(self, op: Instruction, *, may_scale: bool) -> list[Instruction]:
        """`op`, then the moves, roundings and scalings that alone read it, so that it is stored as it is needed."""
        steps = [op]
        while len(op.users) == 1 and op is not self.computation.root:
            (user,) = op.users
            scales = may_scale and user.opcode == "multiply" and constant_of(user.operands[1]) is not None
            if not (user.opcode in MOVES or scales or _rounds_to_16_bits(user)):
                break
            steps.append(op := user)
        return steps

    def _in_order_of_values(self, dot: Instruction, side: int, result: Instruction) -> list[Instruction]:
        """Store `result` with its dimensions in the other operand's order, which the next product will read best."""
        (batch, width, summed), rows = dot_dims(dot, 1 - side), len(dot_dims(dot, side)[1])
        own = [min(summed)] * rows
        places = [*batch, *([*width, *own] if side else [*own, *width])]
        order = sorted(range(len(places)), key=places.__getitem__)
        if order == sorted(order) or result is self.computation.root:
            return []
        users, stored = list(result.users), self.build.transpose(result, order)
        restored = self.build.transpose(stored, map(order.index, range(len(order))))
        for user in users:
            user.set_operands(restored if operand is result else operand for operand in user.operands)
        return [stored]

    def _undone(self, steps: Sequence[Instruction]) -> Instruction:
        """The last step, moved back to the dimensions of the first."""
        op = steps[-1]
        for step in reversed(steps[1:]):
            order = step.attributes.get("dimensions", ())
            op = self.build.transpose(op, map(order.index, range(len(order))))
            op = self.build.reshape(op, step.operands[0].dims)
        return op

    def _summed(
        self, dot: Instruction, left: Instruction, right: Instruction, summed: Sequence[Expr]
    ) -> tuple[Instruction, Instruction]:
        """The dot in f32, and its result. Heads that share keys are summed afterwards, to keep its axis plain."""
        attributes = {key: value for key, value in dot.attributes.items() if key != "algorithm" or left.dtype is F32}
        sizes = [expr.high + 1 for expr in summed]
        apart = [number for number in range(len(sizes)) if number != sizes.index(max(sizes))]
        if dot.shape.size * math.prod(sizes[number] for number in apart) > 4 * min(left.shape.size, right.shape.size):
            apart = []
        rank = len(dot_dims(dot, 0)[0])
        for side, name in enumerate(SIDES) if apart else ():
            batch, _, contracting = dot_dims(dot, side)
            attributes[f"{name}_batch_dims"] = (*batch, *(contracting[number] for number in apart))
            attributes[f"{name}_contracting_dims"] = (contracting[sizes.index(max(sizes))],)
        dims = (*dot.dims[:rank], *(sizes[number] for number in apart), *dot.dims[rank:])
        result = self.build.op("dot", left, right, shape=array(F32, dims), **attributes)
        return result, self.build.reduce("add", result, 0, range(rank, rank + len(apart))) if apart else result

    def _is_online(self, product: Product) -> bool:
        reads = [factor.op for factor in product.factors]
        if self.weight is None or self.weight not in reads:
            return False
        reads.remove(self.weight)
        if any(self.follows_row_max(op) for op in reads):
            return False
        return all(self._is_inverse_total(op) or not self.follows_row_max(op) for op, _ in product.rows)

    def _is_at_most_one(self, product: Product) -> bool:
        """Whether the core is made of nothing but the weight and masks."""
        return all(factor.op is self.weight or _is_mask(factor.op) for factor in product.factors)

    def _is_inverse_total(self, op: Instruction) -> bool:
        if op.opcode != "divide" or constant_of(op.operands[0]) != 1:
            return False
        op = op.operands[1]
        while op.opcode == "convert" or op.opcode in MOVES:
            op = op.operands[0]
        return op in self.totals

    def _from_forward(self, reduce: Instruction) -> bool:
        """Replace the sum over keys of `dot(dy, v) * f` by that over features of `dy * dot(f, v)`, if it is known."""
        scores, build = self.scores, self.build
        build.metadata = reduce.metadata
        product = self._factor(reduce.operands[0], scores.index[reduce.operands[0]], rows=True)
        kept = scores.kept(reduce)
        for forward in self._forward:
            extra = list((Counter(product.factors) - Counter(forward.product.factors)).elements())
            if len(extra) != 1 or len(product.factors) != len(forward.product.factors) + 1:
                continue
            dot, (y, y_index) = extra[0].op, forward.result
            if dot not in scores.index or dot.opcode != "dot" or len(dot_dims(dot, 0)[2]) != 1:
                continue
            sides = [
                (unwidened(o), dot_operand_index(dot, n, scores.index[dot], (_FEATURE,)))
                for n, o in enumerate(dot.operands)
            ]
            if forward.values not in sides or not all(self._is_inverse_total(op) for op, _ in forward.product.rows):
                continue
            dy, dy_index = sides[1 - sides.index(forward.values)]
            rows = [expr for expr in dy_index if expr != _FEATURE]
            if (
                dy.shape.size != y.shape.size
                or None in map(digit_stride, (*rows, *kept))
                or scores.key in variables_of(rows)
            ):
                continue
            terms = build.op(
                "multiply", build.convert(dy, F32), build.convert(self._aligned((y, y_index), dy.dims, dy_index), F32)
            )
            total = build.reduce("add", terms, 0, [dy_index.index(_FEATURE)])
            total = self._aligned((total, tuple(rows)), reduce.dims, kept)
            for opcode, factors in (("divide", forward.product.rows), ("multiply", product.rows)):
                for factor in factors:
                    total = build.op(opcode, total, self._aligned(factor, reduce.dims, kept))
            self.computation.replace_uses(reduce, self._times(total, product.scale / forward.product.scale))
            return True
        return False

    def _factor(self, op: Instruction, index: Index, *, rows: bool) -> Product:
        """`op` with its constant factors, and perhaps those that depend only on the row, taken out."""
        scores = self.scores
        if op not in scores.index:
            if (value := constant_of(op)) is not None and is_moderate(value):
                return Product(None, scale=value)
            source, at = source_of(scores, op, index)
            is_row = source.shape.size == scores.row.size and scores.key not in variables_of(at)
            if rows and is_row and None not in map(digit_stride, at):
                return Product(None, rows=((source, at),))
        elif op.opcode in MOVES or (_rounds_to_16_bits(op) and op.operands[0].dtype is F32):
            inner = self._factor(op.operands[0], scores.index[op.operands[0]], rows=rows)
            assert inner.core
            return inner if op.opcode == "convert" else replace(inner, core=self._like(op, inner.core))
        elif op.opcode == "multiply" and op.dtype is F32:
            a, b = (self._factor(operand, index, rows=rows) for operand in op.operands)
            core = self._like(op, a.core, b.core) if a.core and b.core else a.core or b.core
            return Product(core, a.factors + b.factors, a.rows + b.rows, a.scale * b.scale)
        elif op.opcode == "select" and op.dtype is F32:
            for side in (1, 2):
                if constant_of(op.operands[3 - side]) == 0 and op.operands[side] in scores.index:
                    inner, operands = self._factor(op.operands[side], index, rows=rows), list(op.operands)
                    assert inner.core
                    operands[side] = inner.core
                    factors = (*inner.factors, Factor(operands[0], index, side))
                    return replace(inner, core=self._like(op, *operands), factors=factors)
        return Product(op, (Factor(op, index),))

    def _like(self, op: Instruction, *operands: Instruction) -> Instruction:
        if operands == op.operands:
            return op
        copy = self.computation.add(op.clone(operands))
        copy.shape = op.shape.with_dtype(operands[-1].dtype)
        self.scores.index[copy] = self.scores.index[op]
        return copy

    def _times(self, op: Instruction, scale: float) -> Instruction:
        return op if scale == 1 else self.build.op("multiply", op, self.build.splat_like(op, scale))

    def _aligned(self, placed: Placed, dims: Sequence[int], index: Index) -> Instruction:
        """An array over rows, and perhaps features, moved and broadcast to the dimensions that `index` describes."""
        build, (op, own) = self.build, placed

        def order(exprs: Index) -> list[int]:
            wanted = [dim for dim, expr in enumerate(exprs) if expr != _FEATURE or _FEATURE in own]
            return sorted(wanted, key=lambda dim: 0 if exprs[dim] == _FEATURE else -(digit_stride(exprs[dim]) or 1))

        target = order(index)
        op = build.reshape(build.transpose(op, order(own)), [dims[dim] for dim in target])
        return build.broadcast(build.transpose(op, [target.index(dim) for dim in sorted(target)]), dims, sorted(target))


def _rounds_to_16_bits(op: Instruction) -> bool:
    return op.opcode == "convert" and op.dtype.is_float and op.dtype.bits == 16


def _is_mask(op: Instruction) -> bool:
    while op.dtype is not PRED and (op.opcode in MOVES or op.opcode in ("broadcast", "convert")):
        op = op.operands[0]
    return op.dtype is PRED
