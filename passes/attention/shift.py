"""Removes the gradient of a softmax's maximum, where the source did not stop it.

That gradient goes to the scores that equal the maximum. Scores that another kernel recomputes may differ in their last
bit, so that none does. But a softmax does not change when its row is shifted, so the gradient is zero.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hlo.ir import Computation, Instruction
from hlo.passes.attention.region import MOVES, Scores, constant_of, is_sum, source_of


class _Monomial(NamedTuple):
    scale: float
    powers: Counter[Instruction]

    def times(self, other: _Monomial, power: int = 1) -> _Monomial:
        powers = Counter(self.powers)
        powers.update({op: exponent * power for op, exponent in other.powers.items()})
        return _Monomial(self.scale * other.scale**power, Counter({op: n for op, n in powers.items() if n}))


def comparisons_with_peak(scores: Scores) -> list[Instruction]:
    return [
        op
        for op, index in scores.index.items()
        if op.opcode == "compare" and any(source_of(scores, o, index)[0] is scores.peak for o in op.operands)
    ]


def drop_shift_gradient(computation: Computation, scores: Scores) -> bool:
    """Drop each term of a sum that is `(x == max(x)) * g / count` with a `g` that is provably zero."""
    marks, dropped = comparisons_with_peak(scores), False
    for op in [op for op in scores.index if op.opcode in ("add", "subtract") and marks]:
        for side in (1, 0) if op.opcode == "add" else (1,):
            powers = _monomial(op.operands[side]).powers if op in computation.instructions else {}
            if any(mark in powers for mark in marks) and any(n > 0 and _cancels(scores, g) for g, n in powers.items()):
                computation.replace(op, op.operands[1 - side])
                dropped = True
    return dropped


def _cancels(scores: Scores, total: Instruction) -> bool:
    """Whether `total` is a row's sum of `(x + y * sum(z)) * weight`, where `x * weight = -y * z * sum(weight)`."""
    if not _is_row_sum(scores, total):
        return False
    weight = _monomial(scores.weight)
    factors = _monomial(total.operands[0]).times(weight, -1).powers
    added = next(iter(factors), None)
    if added is None or factors != {added: 1} or added.opcode not in ("add", "subtract"):
        return False
    first, second = map(_monomial, added.operands)
    sign = 1 if added.opcode == "add" else -1
    totals = [op for op in scores.sinks() if _is_row_sum(scores, op) and _monomial(op.operands[0]) == weight]
    for x, row in ((first, second), (second, first)):
        for inner in (op for op, n in row.powers.items() if n == 1 and _is_row_sum(scores, op)):
            y = row.times(_monomial(inner), -1)
            other = y.times(_monomial(inner.operands[0]))
            ratios = (x.times(weight).times(other.times(_monomial(weights)), -1) for weights in totals)
            if set(y.powers) <= set(totals) and any(ratio == (-sign, {}) for ratio in ratios):
                return True
    return False


def _is_row_sum(scores: Scores, op: Instruction) -> bool:
    return scores.is_row_reduction(op) and is_sum(op)


def _monomial(op: Instruction, depth: int = 12) -> _Monomial:
    """`op` as a product of powers, through moves, broadcasts and conversions to floats."""
    if value := constant_of(op):
        return _Monomial(value, Counter())
    is_same = op.opcode in MOVES or op.opcode == "broadcast" or (op.opcode == "convert" and op.dtype.is_float)
    negates = op.opcode == "negate" or (op.opcode == "subtract" and constant_of(op.operands[0]) == 0)
    if depth and (is_same or negates):
        inner = _monomial(op.operands[-1], depth - 1)
        return inner if is_same else inner._replace(scale=-inner.scale)
    if depth and op.opcode in ("multiply", "divide") and op.dtype.is_float:
        left, right = (_monomial(operand, depth - 1) for operand in op.operands)
        return left.times(right, 1 if op.opcode == "multiply" else -1)
    return _Monomial(1.0, Counter([op]))
