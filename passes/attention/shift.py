"""Removes the gradient of a softmax's maximum, where the source did not stop it.

That gradient goes to the scores that equal the maximum. Scores that another kernel recomputes may differ in their last
bit, so that none does. But a softmax does not change when its row is shifted, so the gradient is zero.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hlo.indexing import Index
from hlo.ir import Computation, Instruction
from hlo.kernel.lower import views
from hlo.passes.attention.region import MOVES, Placed, constant_of, is_sum, source_of
from hlo.passes.attention.softmax import Softmax


class _Monomial(NamedTuple):
    scale: float
    powers: Counter[Placed]

    def times(self, other: _Monomial, power: int = 1) -> _Monomial:
        powers = Counter(self.powers)
        powers.update({op: exponent * power for op, exponent in other.powers.items()})
        return _Monomial(self.scale * other.scale**power, Counter({op: n for op, n in powers.items() if n}))


def comparisons_with_row_max(scores: Softmax) -> list[Instruction]:
    return [
        op
        for op, index in scores.index.items()
        if op.opcode == "compare" and any(source_of(scores, o, index)[0] is scores.row_max for o in op.operands)
    ]


def drop_shift_gradient(computation: Computation, scores: Softmax) -> bool:
    """Drop each term of a sum that is `(x == max(x)) * g / count` with a `g` that is provably zero."""
    marks, dropped = comparisons_with_row_max(scores), False
    for op in [op for op in scores.index if op.opcode in ("add", "subtract") and marks]:
        for side in (1, 0) if op.opcode == "add" else (1,):
            powers = _monomial(op.operands[side], scores.index[op]).powers if op in computation.instructions else {}
            is_marked = any(factor in marks for factor, _ in powers)
            if is_marked and any(n > 0 and _cancels(scores, g) for (g, _), n in powers.items()):
                computation.replace(op, op.operands[1 - side])
                dropped = True
    return dropped


def _cancels(scores: Softmax, total: Instruction) -> bool:
    """Whether `total` is a row's sum of `(x + y * sum(z)) * weight`, where `x * weight = -y * z * sum(weight)`."""
    if not _is_row_sum(scores, total):
        return False
    weight = _monomial(scores.weight, scores.index[scores.weight])
    factors = _term(scores, total).times(weight, -1).powers
    if list(factors.values()) != [1]:
        return False
    ((added, index),) = factors
    if added.opcode not in ("add", "subtract"):
        return False
    first, second = (_monomial(operand, index) for operand in added.operands)
    sign = 1 if added.opcode == "add" else -1
    # Only a sum that is read at its own row cancels.
    sums = [(op, scores.kept(op)) for op in scores.consumers() if _is_row_sum(scores, op)]
    totals = [(op, row) for op, row in sums if _term(scores, op) == weight]
    for x, product in ((first, second), (second, first)):
        for inner, row in (placed for placed in sums if product.powers[placed] == 1):
            y = product.times(_monomial(inner, row), -1)
            other = y.times(_term(scores, inner))
            ratios = (x.times(weight).times(other.times(_monomial(*weights)), -1) for weights in totals)
            if set(y.powers) <= set(totals) and any(ratio == (-sign, {}) for ratio in ratios):
                return True
    return False


def _is_row_sum(scores: Softmax, op: Instruction) -> bool:
    return scores.is_row_reduction(op) and is_sum(op)


def _term(scores: Softmax, row_sum: Instruction) -> _Monomial:
    return _monomial(row_sum.operands[0], scores.index[row_sum.operands[0]])


def _monomial(op: Instruction, index: Index, depth: int = 12) -> _Monomial:
    """`op` at `index` as a product of powers, through moves, broadcasts and conversions to floats."""
    if value := constant_of(op):
        return _Monomial(value, Counter())
    if depth and (op.opcode in MOVES or op.opcode == "broadcast"):
        return _monomial(op.operands[0], views.operand_index(op, index), depth - 1)
    converts = op.opcode == "convert" and op.dtype.is_float
    negates = op.opcode == "negate" or (op.opcode == "subtract" and constant_of(op.operands[0]) == 0)
    if depth and (converts or negates):
        inner = _monomial(op.operands[-1], index, depth - 1)
        return inner if converts else inner._replace(scale=-inner.scale)
    if depth and op.opcode in ("multiply", "divide") and op.dtype.is_float:
        left, right = (_monomial(operand, index, depth - 1) for operand in op.operands)
        return left.times(right, 1 if op.opcode == "multiply" else -1)
    return _Monomial(1.0, Counter([(op, index)]))
