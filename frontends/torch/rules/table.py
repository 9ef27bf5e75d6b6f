"""What a rule is, and the helpers that rules share.

A rule takes a `Result` and then every argument of its op, in the schema's order and with defaults filled in. Tensors
arrive as expressions. What it returns is converted to the result's type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from hlo import dtypes, marks
from hlo.builder import Builder
from hlo.dtypes import DType
from hlo.frontends.torch.tensors import inverse
from hlo.passes.expand.expression import Expr

aten, prims = torch.ops.aten, torch.ops.prims

Value: TypeAlias = "Expr | complex"  # a tensor or a Python number
Function = TypeVar("Function", bound=Callable[..., Any])


class Switches(NamedTuple):
    """PyTorch's global settings that change what an op computes."""

    tf32_products: bool = False
    tf32_convolutions: bool = False
    deterministic: bool = False


@dataclass(frozen=True)
class Result:
    """The type and sizes that PyTorch states for an op's first result, and the means to build it."""

    builder: Builder
    dtype: DType
    dims: tuple[int, ...]
    switches: Switches
    on_gpu: bool

    def constant(self, value: Any, dtype: DType | None = None) -> Expr:
        with np.errstate(over="ignore", invalid="ignore"):
            return Expr(self.builder, self.builder.constant(value, dtype or self.dtype))

    def full(self, value: Any, dtype: DType | None = None, dims: Sequence[int] | None = None) -> Expr:
        return self.constant(value, dtype).broadcast(self.dims if dims is None else dims, ())

    def iota(self, dims: Sequence[int], dimension: int, dtype: DType = dtypes.S32) -> Expr:
        return Expr(self.builder, self.builder.iota(dims, dimension, dtype))

    def operand(self, value: Value, dtype: DType | None = None) -> Expr:
        dtype = dtype or self.dtype
        return cast(value, dtype) if isinstance(value, Expr) else self.constant(value, dtype)


class Rule(NamedTuple):
    lower: Callable[..., Any]
    accepts: Callable[..., bool] | None  # given the op's arguments, with fake tensors
    takes_complex: bool


RULES: dict[Any, Rule] = {}


def rule(*ops: Any, when: Callable[..., bool] | None = None, complex: bool = False) -> Callable[[Function], Function]:
    def register(lower: Function) -> Function:
        RULES.update(dict.fromkeys(ops, Rule(lower, when, complex)))
        return lower

    return register


def cast(x: Expr, dtype: DType) -> Expr:
    """PyTorch's conversion, in which a float wraps around on its way to a narrow integer."""
    if x.dtype is dtype:
        return x

    def converted(x: Expr) -> Expr:
        if dtype is dtypes.PRED:
            return x.differs(0)
        if x.dtype.is_complex and not dtype.is_complex:
            x = x.apply("real")
        if x.dtype.is_float and dtype.is_integer and dtype.bits < 32:
            x = x.convert(dtypes.S32)
        return x.convert(dtype)

    return in_memory_order(converted, x)


def approximately(opcode: str, x: Expr, rounded_to: DType) -> Expr:
    """One step of a formula. If that ends in 16 bits, the hardware's approximation is good enough."""
    y = x.apply(opcode)
    if is_narrow(rounded_to):
        marks.APPROXIMATE.set(y.instruction)
    return y


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def math_type(dtype: DType) -> DType:
    """The type in which PyTorch computes a result of type `dtype`."""
    return dtypes.F32 if is_narrow(dtype) else dtype


def widened(x: Expr) -> Expr:
    return cast(x, math_type(x.dtype))


def expanded(x: Expr, dims: Sequence[int]) -> Expr:
    """NumPy's broadcasting."""
    if x.dims == tuple(dims):
        return x
    kept = [dim for dim in range(len(dims) - x.rank, len(dims)) if x.dims[dim - len(dims)] == dims[dim] != 1]
    return x.reshape([dims[dim] for dim in kept]).broadcast(dims, kept)


def permuted(x: Expr, permutation: Sequence[int]) -> Expr:
    """A transpose, merged with the one that `x` may be."""
    source, order = untransposed(x)
    return source.transpose([order[dim] for dim in permutation])


def untransposed(x: Expr) -> tuple[Expr, list[int]]:
    """The array that `x` is a transpose of, and which of its dimensions each of those of `x` is."""
    if x.instruction.opcode != "transpose":
        return x, list(range(x.rank))
    return Expr(x.builder, x.instruction.operands[0]), list(x.instruction.attributes["dimensions"])


def in_memory_order(formula: Callable[..., Expr], *operands: Expr) -> Expr:
    """An elementwise formula, with its operands' transpose moved after it.

    PyTorch names the dimensions of a channels-last image in another order than they have in memory. This way a whole
    network is computed in memory order, and the transposes meet and cancel.
    """
    leader = next((x for x in operands if x.instruction.opcode != "broadcast"), operands[0])
    order = untransposed(leader)[1]
    if order == sorted(order):
        return formula(*operands)
    return formula(*(permuted(x, inverse(order)) for x in operands)).transpose(order)


def axis(x: Expr, dim: int) -> int:
    return dim % max(x.rank, 1)


def at_least_1d(x: Expr) -> Expr:
    return x if x.rank else x.reshape([1])
