"""Elementwise ops, with PyTorch's type promotion."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from hlo.dtypes import PRED, DType
from hlo.frontends.torch.rules.table import (
    Result,
    Value,
    approximately,
    aten,
    cast,
    expanded,
    in_memory_order,
    is_narrow,
    math_type,
    prims,
    rule,
)
from hlo.frontends.torch.tensors import HLO_TYPES, TORCH_TYPES
from hlo.passes.expand.expression import Expr, where

Formula = Callable[..., Expr]


def elementwise(out: Result, formula: Formula, *operands: Value, dtype: DType | None = None) -> Expr:
    """The formula of operands that are converted to `dtype`, by default the result's, and broadcast."""
    return in_memory_order(formula, *(expanded(out.operand(x, dtype), out.dims) for x in operands))


def in_math_type(out: Result, formula: Formula, *operands: Value) -> Expr:
    """For a formula of several steps, which PyTorch rounds once. A scalar keeps its precision."""
    promoted = [cast(x, out.dtype) if isinstance(x, Expr) and x.rank else x for x in operands]
    return elementwise(out, formula, *promoted, dtype=math_type(out.dtype))


def _arithmetic(out: Result, formula: Formula, *operands: Value) -> Expr:
    """For one HLO op. It stays in a 16-bit type if that holds its operands, so that no rounding is forced."""

    def fits(x: Value) -> bool:
        if isinstance(x, Expr):
            return bool(x.rank) or x.dtype is out.dtype
        with np.errstate(over="ignore"):
            return bool(float(np.asarray(x).astype(out.dtype.numpy)) == x)

    stays = not is_narrow(out.dtype) or (out.dtype.bits == 16 and all(map(fits, operands)))
    return (elementwise if stays else in_math_type)(out, formula, *operands)


def _opcode(name: str) -> Formula:
    return lambda x, *others: x.apply(name, *others)


def _overloads(*packets: Any) -> list[Any]:
    names = ("default", "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar")
    return [getattr(packet, name) for packet in packets for name in names if name in packet.overloads()]


def _add_rows(table: dict[Any, Formula], apply: Callable[..., Expr], complex: bool = False) -> None:
    for packet, formula in table.items():
        lower = partial(lambda formula, out, *operands: apply(out, formula, *operands), formula)
        rule(*_overloads(packet), complex=complex)(lower)


_SAME_NAME = ("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cosh", "erf", "exp2", "log", "log2", "rsqrt", "sinh")
_ONE_OP = {
    **{name: name for name in (*_SAME_NAME, "sqrt", "tan", "tanh", "maximum", "minimum")},
    "cos": "cosine",
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "sigmoid": "logistic",
    "sin": "sine",
    "bitwise_and": "and",
    "bitwise_not": "not",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shift-left",
    "__lshift__": "shift-left",
}


def _rounding(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.dtype.is_float else x


def _truncate(x: Expr) -> Expr:
    return where(x < 0, x.apply("ceil"), x.apply("floor"))


def _shift_right(x: Expr, count: Expr) -> Expr:
    return x.apply("shift-right-arithmetic" if x.dtype.kind == "signed" else "shift-right-logical", count)


def _sign(x: Expr) -> Expr:
    """Unlike HLO's, it is 0 for a NaN and for -0."""
    return x if x.dtype is PRED else (x > 0).convert(x.dtype) - (x < 0).convert(x.dtype)


def _is_off_by_one(rest: Expr, y: Expr) -> Expr:
    """Whether a division that rounds towards zero, and leaves `rest`, differs from one that rounds down."""
    return rest.differs(0) & (rest < 0).differs(y < 0)


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = x % y
    return where(_is_off_by_one(rest, y), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    rest = x % y
    if not x.dtype.is_float:
        return x / y - _is_off_by_one(rest, y).convert(x.dtype)
    # The rounded quotient may reach an integer that the true one does not, so the remainder is taken off first.
    whole = ((x - rest) / y).apply("round-nearest-even") - _is_off_by_one(rest, y).convert(x.dtype)
    return where(y.equals(0), x / y, where(whole.equals(0), (x / y) * 0, whole))


_add_rows({getattr(aten, name): _opcode(opcode) for name, opcode in _ONE_OP.items()}, _arithmetic)
_add_rows({aten.mul: operator.mul, aten.div: operator.truediv, aten.neg: operator.neg}, _arithmetic, complex=True)
_add_rows(
    {
        aten.abs: lambda x: x if x.dtype.kind in ("pred", "unsigned") else abs(x),
        aten.atan: lambda x: x.apply("atan2", x.like(1)),
        aten.bitwise_right_shift: _shift_right,
        aten.__rshift__: _shift_right,
        aten.ceil: _rounding(_opcode("ceil")),
        aten.floor: _rounding(_opcode("floor")),
        aten.fmod: operator.mod,
        aten.reciprocal: lambda x: 1 / x,
        aten.relu: lambda x: x.maximum(0),
        aten.round: _rounding(_opcode("round-nearest-even")),
        aten.sign: _sign,
        aten.trunc: _rounding(_truncate),
    },
    _arithmetic,
)
_add_rows(
    {
        aten.floor_divide: _floor_divide,
        aten.log10: lambda x: x.apply("log") * (1 / math.log(10)),
        aten.remainder: _remainder,
        aten.sigmoid_backward: lambda grad, y: grad * (1 - y) * y,
        aten.tanh_backward: lambda grad, y: grad * (1 - y * y),
    },
    in_math_type,
)
_add_rows(
    {
        aten.logical_and: operator.and_,
        aten.logical_not: operator.invert,
        aten.logical_or: operator.or_,
        aten.logical_xor: operator.xor,
    },
    partial(elementwise, dtype=PRED),
)


def _common_type(x: Value, y: Value) -> DType:
    def stand_in(value: Value) -> Any:
        if not isinstance(value, Expr):
            return value
        return torch.empty([1] * min(value.rank, 1), dtype=TORCH_TYPES[value.dtype], device="meta")

    return HLO_TYPES[torch.result_type(stand_in(x), stand_in(y))]


_add_rows(
    {
        aten.eq: Expr.equals,
        aten.ne: Expr.differs,
        aten.lt: operator.lt,
        aten.le: operator.le,
        aten.gt: operator.gt,
        aten.ge: operator.ge,
    },
    lambda out, formula, x, y: elementwise(out, formula, x, y, dtype=_common_type(x, y)),
)
_add_rows(
    {aten.isnan: lambda x: x.differs(x), aten.isinf: lambda x: abs(x).equals(math.inf)},
    lambda out, formula, x: in_memory_order(formula, cast(x, math_type(x.dtype))) if x.dtype.is_float else out.full(0),
)


@rule(aten.add.Tensor, aten.add.Scalar, complex=True)
def _add(out: Result, x: Value, y: Value, alpha: Value) -> Expr:
    if alpha == 1:
        return _arithmetic(out, operator.add, x, y)
    return in_math_type(out, lambda x, y, alpha: x + y * alpha, x, y, alpha)


@rule(aten.sub.Tensor, aten.sub.Scalar, complex=True)
def _subtract(out: Result, x: Value, y: Value, alpha: Value) -> Expr:
    if alpha == 1:
        return _arithmetic(out, operator.sub, x, y)
    return in_math_type(out, lambda x, y, alpha: x - y * alpha, x, y, alpha)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(out: Result, x: Value, y: Value, rounding: str | None) -> Expr:
    if rounding == "floor":
        return in_math_type(out, _floor_divide, x, y)
    quotient = cast(_arithmetic(out, operator.truediv, x, y), out.dtype)
    return in_memory_order(_rounding(_truncate), quotient) if rounding else quotient


# PyTorch computes these powers by other means, whose results differ from `pow` at -0 and at negative infinity.
_POWERS: dict[complex, Formula] = {
    0.5: _opcode("sqrt"),
    -0.5: _opcode("rsqrt"),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _power(out: Result, x: Value, y: Value) -> Expr:
    if out.dtype is PRED:
        return elementwise(out, lambda x, y: x | ~y, x, y)
    if not isinstance(y, Expr) and y in _POWERS and out.dtype.is_float:
        return in_math_type(out, _POWERS[y], x)
    return _arithmetic(out, _opcode("power"), x, y)


@rule(aten.where.self, complex=True)
def _where(out: Result, condition: Expr, x: Value, y: Value) -> Expr:
    choices = [expanded(out.operand(choice), out.dims) for choice in (x, y)]
    return in_memory_order(lambda x, y, test: where(test, x, y), *choices, expanded(cast(condition, PRED), out.dims))


@rule(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def _clamp(out: Result, x: Expr, low: Value | None, high: Value | None) -> Expr:
    for bound, formula in ((low, Expr.maximum), (high, Expr.minimum)):
        x = x if bound is None else elementwise(out, formula, x, bound)
    return x


@rule(aten.threshold_backward.default)
def _threshold_backward(out: Result, grad: Expr, x: Expr, threshold: float) -> Expr:
    return _arithmetic(out, lambda grad, x, threshold: where(x <= threshold, 0, grad), grad, x, threshold)


@rule(aten._to_copy.default, prims.convert_element_type.default, complex=True)
def _convert(out: Result, x: Expr, *_: Any) -> Expr:
    return x


@rule(aten.copy.default, complex=True)
def _copy(out: Result, target: Expr, source: Value, *_: Any) -> Expr:
    return elementwise(out, lambda x: x, source)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(out: Result, x: Expr, approximation: str) -> Expr:
    if approximation == "tanh":
        return approximately("tanh", x * (x * x * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE), out.dtype) * 0.5 + 0.5
    return approximately("erf", x * math.sqrt(0.5), out.dtype) * 0.5 + 0.5


@rule(aten.gelu.default)
def _gelu(out: Result, x: Expr, approximation: str) -> Expr:
    return in_math_type(out, lambda x: x * _normal_cdf(out, x, approximation), x)


@rule(aten.gelu_backward.default)
def _gelu_backward(out: Result, grad: Expr, x: Expr, approximation: str) -> Expr:
    def formula(grad: Expr, x: Expr) -> Expr:
        cdf = _normal_cdf(out, x, approximation)
        if approximation == "tanh":
            density = cdf * (1 - cdf) * (x * x * (6 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE)
        else:
            density = approximately("exponential", x * x * -0.5, out.dtype) * (1 / math.sqrt(2 * math.pi))
        return grad * (cdf + x * density)

    return in_math_type(out, formula, grad, x)


@rule(aten.silu.default)
def _silu(out: Result, x: Expr) -> Expr:
    return in_math_type(out, lambda x: x * approximately("logistic", x, out.dtype), x)


@rule(aten.silu_backward.default)
def _silu_backward(out: Result, grad: Expr, x: Expr) -> Expr:
    def formula(grad: Expr, x: Expr) -> Expr:
        gate = approximately("logistic", x, out.dtype)
        return grad * gate * (1 + x * (1 - gate))

    return in_math_type(out, formula, grad, x)
