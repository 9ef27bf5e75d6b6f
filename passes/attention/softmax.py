"""Finds a softmax whose scores come from a product."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlo import marks
from hlo.dtypes import F64
from hlo.indexing import Var, delinearize
from hlo.ir import Instruction, post_order
from hlo.kernel.ir import Refusal
from hlo.kernel.lower.products import contracted_dims
from hlo.kernel.lower.reductions import reduced_dims, reduced_operand_index, simple_combiner
from hlo.passes.attention.region import MOVES, Scores, comes_from_a_dot, source_of, spread

_WIDEST_HEAD = 512  # that a schedule serves


@dataclass(kw_only=True)
class Softmax(Scores):
    row_max: Instruction  # the maximum of each row
    weight: Instruction  # exp(scores - row maximum)


def weight_of(row_max: Instruction) -> Instruction | None:
    """`exp(x - row_max)`, if `row_max` is the maximum of `x` along some dimensions."""
    if (
        row_max.opcode != "reduce"
        or row_max.shape.is_tuple
        or simple_combiner(row_max.attributes["to_apply"]) != "maximum"
    ):
        return None
    moved = post_order(row_max.operands[:1], lambda op: (user for user in op.users if user.opcode in MOVES))
    for shifted in (user for op in moved for user in op.users):
        if shifted.opcode == "subtract" and shifted.operands[0] in moved:
            source = shifted.operands[1]
            while source.opcode in MOVES or source.opcode == "broadcast":
                source = source.operands[0]
            if source is row_max:
                return next((user for user in shifted.users if user.opcode == "exponential"), None)
    return None


def find(row_max: Instruction, weight: Instruction) -> Softmax | None:
    """The scores around a softmax. None if they come from no dot; `Refusal` if they do, but cannot be fused."""
    logits = row_max.operands[0]
    keys = logits.shape.size // row_max.shape.size
    scores = Softmax(Var("row", 0, row_max.shape.size - 1), Var("key", 0, keys - 1), row_max=row_max, weight=weight)
    if not comes_from_a_dot(logits, set()) or keys == 1:
        return None
    rows, columns = delinearize(scores.row.expr, row_max.dims), delinearize(scores.key.expr, reduced_dims(row_max))
    spread(scores, logits, reduced_operand_index(row_max, rows, columns))
    if not scores.has_tiles():
        return None
    if any(math.prod(contracted_dims(op)) > _WIDEST_HEAD for op in scores.index if op.opcode == "dot"):
        if not is_divided(scores):
            return None
        raise Refusal(f"its heads are wider than {_WIDEST_HEAD}")
    if any(op.dtype is F64 or op.dtype.is_complex for op in scores.index):
        raise Refusal("its scores are wider than f32")
    shifted = weight.operands[0] if weight.operands[0].opcode == "subtract" else weight.operands[0].operands[0]
    if source_of(scores, shifted.operands[1], scores.index[shifted]) != (row_max, rows):
        raise Refusal("its maximum is subtracted along other dimensions than it was taken along")
    return scores


def is_divided(scores: Softmax) -> bool:
    """By its total, unlike a classifier's loss. Widening marks the weight, and turns divisions into products."""
    return marks.APPROXIMATE.is_on(scores.weight) or any(op.opcode == "divide" for op in scores.index)
