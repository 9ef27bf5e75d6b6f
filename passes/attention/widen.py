"""Rewrites the arithmetic on attention scores in f32, with the cheap forms of division and the exponential."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np

from hlo import marks
from hlo.builder import Builder
from hlo.dtypes import F32
from hlo.ir import Computation, Instruction, post_order
from hlo.kernel.lower.arithmetic import LN2
from hlo.kernel.lower.graph import is_narrow
from hlo.kernel.lower.reductions import simple_combiner
from hlo.passes.attention.region import MOVES, Scores, constant_of, is_moderate, unmoved
from hlo.passes.attention.softmax import Softmax

_LARGEST = float(np.finfo(np.float32).max)
_HUGE = _LARGEST / 256


def unwidened(op: Instruction) -> Instruction:
    """The 16-bit array that `op` is an exact f32 copy of, or `op`."""
    is_copy = op.opcode == "convert" and op.dtype is F32 and op.operands[0].dtype.bits == 16
    return op.operands[0] if is_copy and op.operands[0].dtype.is_float else op


def widen(computation: Computation, scores: Softmax) -> tuple[Instruction, Instruction]:
    """Replace the scores by equal ones in f32. Returns the new maximum and weight."""
    before = post_order([scores.row_max.operands[0]], lambda op: (o for o in op.operands if o in scores.index))
    return _Widener(computation, scores, set(before)).softmax(scores)


def widen_after(computation: Computation, scores: Scores, before: Collection[Instruction]) -> None:
    """The same for the scores other than those `before` any reduction of their rows, which stay as they are."""
    _Widener(computation, scores, before).finish({})


def _casts_back(convert: Instruction) -> bool:
    """Whether a convert reads what another has rounded to 16 bits."""
    op = unmoved(convert.operands[0])
    return op.opcode == "convert" and op.dtype.bits == 16


def _row_max_is_private(scores: Softmax) -> bool:
    """Whether only the weight reads the maximum, so that it may be in other units."""
    op = scores.weight.operands[0]
    while len(op.users) == 1 and op is not scores.row_max:
        op = op.operands[-1]
    return len(op.users) == 1 and constant_of(scores.row_max.operands[1]) == -math.inf


def _scaled_fill(fill: float, factor: float) -> float:
    """Finite fills stay finite and in their order, which is all that decides the weights of a row of nothing else."""
    if not _HUGE < abs(fill) <= _LARGEST:
        return fill * factor
    return math.copysign(float(np.interp(abs(fill), (_HUGE, _LARGEST), (_HUGE * factor, _LARGEST))), fill)


class _Widener:
    def __init__(self, computation: Computation, scores: Scores, before: Collection[Instruction]) -> None:
        self.computation, self.before = computation, before
        self.build, self.count = Builder(computation), len(computation.instructions)
        self.new: dict[Instruction, Instruction] = {}
        self.reciprocals: dict[Instruction, Instruction] = {}
        self.old = post_order(scores.index, lambda op: (o for o in op.operands if o in scores.index))
        self.reductions = [op for op in scores.consumers() if op.opcode == "reduce" and op.dtype.is_float]
        dots = [op for op in self.before if op.opcode == "dot"]
        # Rounding its operands to 16 bits has already cost each score more than the fast functions will.
        self.is_coarse = all(is_narrow(unwidened(operand).dtype) for dot in dots for operand in dot.operands)

    def softmax(self, scores: Softmax) -> tuple[Instruction, Instruction]:
        build, shifted = self.build, scores.weight.operands[0]
        for op in (op for op in self.old if op in self.before):
            self.new[op] = self._rewritten(op)
        build.metadata = scores.weight.metadata
        logits = self.new[scores.row_max.operands[0]]
        in_bits = self._scaled(logits, 1 / LN2) if _row_max_is_private(scores) else None
        logits = in_bits or logits
        row_max = self._reduce(scores.row_max, logits)
        kept = [dim for dim in range(logits.shape.rank) if dim not in row_max.attributes["dimensions"]]
        difference = build.op("subtract", logits, build.broadcast(row_max, logits.dims, kept))
        power = build.op("multiply", difference, build.splat_like(difference, LN2)) if in_bits else difference
        weight = build.op("exponential", power)
        marks.APPROXIMATE.set(weight)
        self.new[shifted], self.new[scores.weight] = difference, weight
        for move in post_order(shifted.operands[:1], lambda op: () if op in self.before else op.operands)[1:]:
            self.new |= {op: self._moved(move, self.new[op]) for op in (shifted, scores.weight)}
        self.finish({scores.row_max: row_max})
        return row_max, weight

    def finish(self, done: Mapping[Instruction, Instruction]) -> None:
        """Rewrites all else that follows a reduction, and puts the new instructions in place of the old."""
        build, changed = self.build, [op for op in self.old if op in self.new or op not in self.before]
        for op in (op for op in changed if op not in self.new):
            self.new[op] = self._rewritten(op)
        reductions = (op for op in self.reductions if op not in done and op.operands[0] in changed)
        replacements = {op: self.new[op] for op in changed} | {**done}
        replacements |= {op: self._reduce(op, self.new[op.operands[0]]) for op in reductions}
        for op, wide in replacements.items():
            build.metadata = op.metadata
            self.computation.replace_uses(op, build.convert(wide, op.dtype))
        added = islice(reversed(self.computation.instructions), len(self.computation.instructions) - self.count)
        for op in [*added, *replacements]:
            self.computation.remove_if_dead(op)

    def _moved(self, move: Instruction, op: Instruction) -> Instruction:
        return self.build.op(move.opcode, op, shape=move.shape.with_dtype(F32), **move.attributes)

    def _reduce(self, op: Instruction, values: Instruction) -> Instruction:
        self.build.metadata = op.metadata
        combiner = simple_combiner(op.attributes["to_apply"])
        assert combiner
        reduce = self.build.reduce(combiner, values, 0, op.attributes["dimensions"])
        placeholder = reduce.operands[1]
        reduce.set_operands((values, self._wide(op.operands[1])))
        self.computation.remove_if_dead(placeholder)
        return reduce

    def _wide(self, op: Instruction) -> Instruction:
        if op in self.new:
            return self.new[op]
        if is_narrow(op.dtype):
            value = constant_of(op)
            if value is not None:
                self.new[op] = self.build.splat(value, F32, op.dims)
            elif op.opcode == "broadcast":
                wide = self.build.convert(op.operands[0], F32)
                self.new[op] = self.build.broadcast(wide, op.dims, op.attributes["dimensions"])
            else:
                self.new[op] = self.build.convert(op, F32)
        return self.new.get(op, op)

    def _rewritten(self, op: Instruction) -> Instruction:
        build = self.build
        build.metadata = op.metadata
        shape = op.shape.with_dtype(F32) if is_narrow(op.dtype) else op.shape
        if op.opcode == "dot":
            return build.op("dot", *op.operands, shape=shape, **op.attributes)
        operands = [self._wide(operand) for operand in op.operands]
        if op.opcode in ("convert", "bitcast-convert"):
            source = op.operands[0].dtype
            if op.opcode == "convert" and op not in self.before and source.is_float and op.dtype.bits in (16, 32):
                # The weights are rounded as they enter a dot, or here if the program casts them down and back.
                value = build.convert(operands[0], source) if _casts_back(op) else operands[0]
                return build.convert(value, shape.dtype)
            narrow = operands[0] if op.opcode == "convert" else build.convert(operands[0], source)
            return build.convert(build.op(op.opcode, narrow, shape=op.shape), shape.dtype)
        if op.opcode in ("multiply", "divide") and op.dtype.is_float:
            factor = constant_of(op.operands[1])
            if factor is not None and is_moderate(factor):
                return self._times(operands[0], factor if op.opcode == "multiply" else 1 / factor)
            if op.opcode == "divide" and op not in self.before and op.operands[1].opcode == "broadcast":
                return build.op("multiply", operands[0], self._reciprocal(op.operands[1]))
        result = build.op(op.opcode, *operands, shape=shape, **op.attributes)
        if (op.opcode == "tanh" and self.is_coarse) or (op.opcode == "exponential" and op not in self.before):
            marks.APPROXIMATE.set(result)
        return result

    def _reciprocal(self, broadcast: Instruction) -> Instruction:
        """One division for each row, instead of one for each score."""
        build, source = self.build, broadcast.operands[0]
        if source not in self.reciprocals:
            self.reciprocals[source] = build.op("divide", build.splat(1, F32, source.dims), build.convert(source, F32))
        return build.broadcast(self.reciprocals[source], broadcast.dims, broadcast.attributes["dimensions"])

    def _times(self, op: Instruction, factor: float) -> Instruction:
        return self._scaled(op, factor, selects=False) or self.build.op(
            "multiply", op, self.build.splat_like(op, factor)
        )

    def _scaled(self, op: Instruction, factor: float, *, selects: bool = True) -> Instruction | None:
        """`op * factor` for nothing, where the factor can join another constant."""
        build = self.build
        if op.opcode == "multiply" and (own := constant_of(op.operands[1])) is not None and is_moderate(own * factor):
            return build.op("multiply", op.operands[0], build.splat_like(op, own * factor))
        if op.opcode in MOVES and (inner := self._scaled(op.operands[0], factor, selects=selects)):
            return self._moved(op, inner)
        for side in (1, 2) if op.opcode == "select" and selects else ():
            fill = constant_of(op.operands[3 - side])
            if fill is not None and (inner := self._scaled(op.operands[side], factor)):
                scaled = build.splat_like(op, _scaled_fill(fill, factor))
                return build.op("select", op.operands[0], *((inner, scaled) if side == 1 else (scaled, inner)))
        return None
