"""Attention and its gradient, written so that the attention pass keeps their scores out of memory.

Queries have the dimensions (batch, key heads, group, rows, features), and scores have keys in place of features.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from hlo.backends.triton.targets import default_target
from hlo.dtypes import PRED
from hlo.evaluate import evaluate_instruction
from hlo.frontends.torch.attention import attention, attention_backward, scale_of
from hlo.frontends.torch.randomness import threshold_for
from hlo.frontends.torch.rules.products import dot
from hlo.frontends.torch.rules.random import random_words
from hlo.frontends.torch.rules.table import Result, approximately, cast, expanded, is_narrow, math_type, rule, widened
from hlo.ir import Computation, Instruction, post_order
from hlo.passes.attention.cost import Proposal
from hlo.passes.expand.expression import Expr, where

_LARGEST_KNOWN_MASK = 1 << 27  # elements; a larger one would take seconds to look at


class _KnownMask(NamedTuple):
    hides_nothing: bool
    is_causal: bool
    has_empty_rows: bool


def _known_mask(mask: Expr) -> _KnownMask | None:
    """The facts of a mask that depends on no argument."""
    steps = post_order([mask.instruction], lambda op: op.operands)
    if any(op.opcode == "parameter" or (op.dims and op.shape.size > _LARGEST_KNOWN_MASK) for op in steps):
        return None
    numbers = {op: number for number, op in enumerate(steps)}
    return _evaluated(_Recipe(tuple(_key(op, numbers) for op in steps), steps))


def _key(op: Instruction, numbers: dict[Instruction, int]) -> Hashable:
    """Rules name each computation after all that it does."""
    attributes = (
        (key, value.name if isinstance(value, Computation) else value) for key, value in op.attributes.items()
    )
    return op.opcode, op.shape, tuple(numbers[operand] for operand in op.operands), tuple(attributes)


@dataclass(frozen=True)
class _Recipe:
    """Equal for the masks of a model's layers, which are then evaluated once."""

    key: Hashable
    steps: list[Instruction] = field(compare=False)


@lru_cache(maxsize=2)
def _evaluated(recipe: _Recipe) -> _KnownMask:
    values: dict[Instruction, Any] = {}
    for op in recipe.steps:
        values[op] = evaluate_instruction(op, [values[operand] for operand in op.operands])
    mask = values[op]
    is_open, is_closed = (mask, ~mask) if op.dtype is PRED else (mask == 0, mask == -math.inf)
    is_causal = np.where(np.tri(mask.shape[2], mask.shape[3], dtype=np.bool_), is_open, is_closed).all()
    return _KnownMask(bool(is_open.all()), bool(is_causal), bool(is_closed.all(-1).any()))


@dataclass
class _Attention:
    out: Result
    query: Expr
    key: Expr
    value: Expr
    mask: Expr | None
    seed: Expr | None
    dropout: float
    causal: bool
    stated_scale: float | None

    has_empty_rows: bool = True  # as far as is known
    stays_wide: bool = False  # scores are not rounded to 16 bits on their way into a product

    def __post_init__(self) -> None:
        """Under compilation, transformers builds a mask even where it is known to be causal or to hide nothing."""
        known = _known_mask(self.mask) if self.mask else None
        if known is not None:
            self.has_empty_rows = known.has_empty_rows
            if known.hides_nothing or (known.is_causal and self.mask and self.mask.dims[2:] == self.dims[-2:]):
                self.mask, self.causal = None, not known.hides_nothing

    @property
    def scale(self) -> float:
        return scale_of(self.stated_scale, self.query.dims[3])

    @cached_property
    def rows(self) -> tuple[int, ...]:
        """The dimensions of one value for each row. A group of one head is left out."""
        batch, heads, rows, _ = self.query.dims
        group = heads // self.key.dims[1]
        return (batch, heads, rows) if group == 1 else (batch, self.key.dims[1], group, rows)

    @property
    def dims(self) -> tuple[int, ...]:
        return (*self.rows, self.key.dims[2])

    def grouped(self, x: Expr) -> Expr:
        """With its heads split into groups. It may have one head, which all share."""
        return x.reshape([x.dims[0], *(self.rows[1:-1] if x.dims[1] > 1 else [1] * (len(self.rows) - 2)), *x.dims[2:]])

    def for_each_key(self, x: Expr) -> Expr:
        return x.broadcast(self.dims, range(len(self.rows)))

    def against(self, rows: Expr, keys: Expr) -> Expr:
        return dot(self.out, rows, keys, 2, ([rows.rank - 1], [3]), math_type(rows.dtype))

    def along_keys(self, scores: Expr, keys: Expr) -> Expr:
        return self._weighted(scores, keys, ([scores.rank - 1], [2]))

    def along_rows(self, scores: Expr, rows: Expr) -> Expr:
        summed = range(2, len(self.rows))
        return self._weighted(scores, rows, (summed, summed))

    def _weighted(self, scores: Expr, x: Expr, summed: tuple[Sequence[int], Sequence[int]]) -> Expr:
        x = widened(x) if self.stays_wide else x
        return dot(self.out, scores.convert(x.dtype), x, 2, summed, scores.dtype, exact=self.stays_wide)

    def scores(self, mask: Expr | None, unit: float = 1.0) -> Expr:
        scores = self.against(self.grouped(self.query), self.key) * (self.scale * unit)
        if mask is not None and mask.dtype is PRED:
            scores = where(expanded(self.grouped(mask), self.dims), scores, -math.inf)
        elif mask is not None:
            scores = scores + expanded(self.grouped(mask), self.dims).convert(scores.dtype)
        return where(scores.positions(-2) >= scores.positions(-1), scores, -math.inf) if self.causal else scores

    @cached_property
    def keeps(self) -> Expr | None:
        return (
            None if self.seed is None else random_words(self.out, self.seed, self.dims) >= threshold_for(self.dropout)
        )

    def dropped(self, x: Expr) -> Expr:
        return x if self.keeps is None else where(self.keeps, x * (1 / (1 - self.dropout)), 0)

    def softmax(self, mask: Expr | None) -> tuple[Expr, Expr, Expr]:
        """The weights, and the maximum and total of each row."""
        scores = self.scores(mask)
        shift = scores.reduce("maximum", -math.inf, [-1])
        powers = (scores - self.for_each_key(shift)).apply("exponential")
        total = powers.reduce("add", 0, [-1])
        return powers / self.for_each_key(total), shift, total

    def empty_rows(self) -> Expr | None:
        """Which rows the mask leaves no key. PyTorch gives them zeros, where a softmax gives NaN."""
        if self.mask is None or not self.has_empty_rows:
            return None
        return (~self.mask if self.mask.dtype is PRED else self.mask.equals(-math.inf)).reduce("and", True, [-1])

    def zeroed(self, x: Expr) -> Expr:
        """`x`, which has the rows' dimensions first, with zeros in the empty rows."""
        if (is_empty := self.empty_rows()) is None:
            return x
        return where(expanded(self.grouped(is_empty), self.rows).broadcast(x.dims, range(len(self.rows))), 0, x)


@rule(attention)
def _forward(out: Result, *inputs: Any) -> list[Expr]:
    op = _Attention(out, *inputs)
    weights, shift, total = op.softmax(op.mask)
    result = op.zeroed(op.along_keys(op.dropped(weights), op.value).convert(out.dtype))
    return [result.reshape(out.dims), *(op.zeroed(x).reshape(out.dims[:3]) for x in (shift, total.apply("log")))]


@rule(attention_backward)
def _backward(out: Result, grad: Expr, result: Expr, shift: Expr, log_total: Expr, *inputs: Any) -> list[Expr | None]:
    op = _Attention(out, *inputs[:-1])
    op.stays_wide = is_narrow(result.dtype) and not out.on_gpu  # as eager's gradient may be in f32 throughout
    grad = op.grouped(cast(grad, op.query.dtype))
    sizes = math.prod(op.dims), math.prod(op.rows[2:]), op.key.dims[2], op.query.dtype.itemsize
    widths = op.query.dims[3], op.value.dims[3]
    if out.on_gpu and Proposal(*sizes, widths, (*widths, widths[0]), ops=20).is_faster(default_target()):
        weights = _saved_weights(op, shift.reshape(op.rows), log_total.reshape(op.rows))
    else:
        weights, grad = _recomputed_weights(op), op.zeroed(grad)
    of_weights = op.dropped(op.against(grad, op.value))
    if op.stays_wide:  # `result` was rounded
        mean = (weights * of_weights).reduce("add", 0, [-1])
    else:
        mean = (widened(grad) * widened(op.grouped(result))).reduce("add", 0, [-1])
    of_scores = weights * (of_weights - op.for_each_key(mean))
    return [
        (op.along_keys(of_scores, op.key) * op.scale).reshape(op.query.dims),
        op.along_rows(of_scores, op.grouped(op.query)) * op.scale,
        op.along_rows(op.dropped(weights), grad),
        _summed_to(of_scores, op.grouped(op.mask).dims).reshape(op.mask.dims) if op.mask and inputs[-1] else None,
    ]


def _saved_weights(op: _Attention, shift: Expr, log_total: Expr) -> Expr:
    """From the statistics of the forward pass, with no reduction."""
    if op.mask is None or op.mask.dtype is PRED:
        bits = 1 / math.log(2)
        return approximately(
            "exp2", op.scores(op.mask, bits) - op.for_each_key((shift + log_total) * bits), op.query.dtype
        )
    # Beside a huge fill, the total would be lost in a sum of the two statistics.
    return approximately(
        "exponential", op.scores(op.mask) - op.for_each_key(shift) - op.for_each_key(log_total), op.query.dtype
    )


def _recomputed_weights(op: _Attention) -> Expr:
    """A whole softmax, which is fused at any size. Empty rows are unmasked, as their NaN would reach every key."""
    mask, is_empty = op.mask, op.empty_rows()
    if mask is not None and is_empty is not None:
        mask = where(is_empty.broadcast(mask.dims, range(3)), mask.dtype is PRED, mask)
    return op.softmax(mask)[0]


def _summed_to(x: Expr, dims: Sequence[int]) -> Expr:
    return x.reduce("add", 0, [dim for dim, size in enumerate(dims) if size != x.dims[dim]])
