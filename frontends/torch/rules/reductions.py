"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from hlo import dtypes
from hlo.attributes import WindowDim
from hlo.builder import combiner
from hlo.dtypes import PRED, DType
from hlo.frontends.torch.rules.indexing import take_along
from hlo.frontends.torch.rules.table import (
    Result,
    at_least_1d,
    aten,
    axis,
    cast,
    is_narrow,
    math_type,
    prims,
    rule,
    untransposed,
    widened,
)
from hlo.frontends.torch.tensors import inverse
from hlo.passes.expand.expression import Expr, index_type, make_tuple, scalar_computation, where
from hlo.passes.expand.sort_keys import Encoding
from hlo.passes.simplify.ranges import dtype_range

Dims = Sequence[int] | int | None

_LONGEST_RESIDENT_ROW = 1 << 14  # a kernel keeps no more elements of one reduction on chip for a second pass


def identity(opcode: str, dtype: DType) -> float:
    if opcode in ("add", "or", "multiply", "and"):
        return int(opcode in ("multiply", "and"))
    least, greatest = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype is PRED else dtype_range(dtype)
    return least if opcode == "maximum" else greatest


def _axes(x: Expr, dims: Dims) -> list[int]:
    """To PyTorch, no dimensions mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(axis(x, dim) for dim in dims) if dims and x.rank else list(range(x.rank))


def reduced(x: Expr, opcode: str, axes: Sequence[int]) -> Expr:
    source, order = untransposed(x)
    total = source.reduce(opcode, identity(opcode, x.dtype), sorted(order[dim] for dim in axes))
    kept = [place for dim, place in enumerate(order) if dim not in axes]
    return total.transpose([sorted(kept).index(place) for place in kept])


def _reduce(opcode: str, out: Result, x: Expr, dims: Dims = None, *_: Any) -> Expr:
    x = cast(x, out.dtype)
    x = widened(x) if opcode in ("add", "multiply") else x
    return reduced(x, opcode, _axes(x, dims)).reshape(out.dims)


rule(aten.sum.dim_IntList, prims.sum.default)(partial(_reduce, "add"))
rule(aten.prod.dim_int, prims.prod.default)(partial(_reduce, "multiply"))
rule(aten.prod.default)(lambda out, x, dtype: _reduce("multiply", out, x))
rule(aten.amax.default, aten.max.default, prims.amax.default)(partial(_reduce, "maximum"))
rule(aten.amin.default, aten.min.default, prims.amin.default)(partial(_reduce, "minimum"))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(out: Result, x: Expr, dims: Dims = None, *_: Any) -> Expr:
    axes = [] if isinstance(dims, Sequence) and not dims else _axes(x, dims)
    return reduced(cast(x, PRED), "or", axes).reshape(out.dims)


@rule(aten.mean.dim)
def _mean(out: Result, x: Expr, dims: Dims = None, *_: Any) -> Expr:
    axes = _axes(x, dims)
    total = reduced(cast(x, math_type(out.dtype)), "add", axes)
    return (total / math.prod(x.dims[dim] for dim in axes)).reshape(out.dims)


rule(aten.mean.default)(lambda out, x, dtype: _mean(out, x))


@rule(aten.var_mean.correction)
def _variance_and_mean(out: Result, x: Expr, dims: Dims, correction: float | None, *_: Any) -> list[Expr]:
    axes = _axes(x, dims)
    source, order = untransposed(widened(x))
    summed, kept = sorted(order[dim] for dim in axes), [place for dim, place in enumerate(order) if dim not in axes]
    count = math.prod(x.dims[dim] for dim in axes)

    def centred(centre: Expr) -> Expr:
        return source - centre.broadcast(source.dims, sorted(kept))

    if count > _LONGEST_RESIDENT_ROW and _has_16_bits(source):
        # One pass over memory. A shift by one of the elements leaves the difference far more bits than they have.
        shift = source
        for dim in reversed(summed):
            shift = shift.at(dim, 0)
        shift = where(shift.apply("is-finite"), shift, 0)
        rest = centred(shift)
        total = rest.reduce("add", 0, summed)
        mean, squares = (
            shift + total / count,
            ((rest * rest).reduce("add", 0, summed) - total * total / count).maximum(0),
        )
    else:
        mean = source.reduce("add", 0, summed) / count
        rest = centred(mean)
        squares = (rest * rest).reduce("add", 0, summed)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    return [y.transpose([sorted(kept).index(place) for place in kept]).reshape(out.dims) for y in (variance, mean)]


def _has_16_bits(x: Expr) -> bool:
    return x.instruction.opcode == "convert" and is_narrow(x.instruction.operands[0].dtype)


@rule(aten.var.correction, prims.var.default)
def _variance(out: Result, x: Expr, dims: Dims, correction: float | None, *_: Any) -> Expr:
    return _variance_and_mean(out, x, dims, correction)[0]


def with_first_extreme(opcode: str, dtype: DType, position_type: DType) -> Any:
    """A combiner of (value, position). A NaN beats every number, and of equals the first wins."""

    def choose(x: Expr, i: Expr, y: Expr, j: Expr) -> Expr:
        beats, ties = x > y if opcode == "maximum" else x < y, x.equals(y)
        if dtype.is_float:
            beats, ties = beats | (x.differs(x) & y.equals(y)), ties | (x.differs(x) & y.differs(y))
        keeps = beats | (ties & (i < j))
        return make_tuple([where(keeps, x, y), where(keeps, i, j)])

    return scalar_computation(f"first_{opcode}", [dtype, position_type] * 2, choose)


def _extreme(opcode: str, out: Result, x: Expr, dim: int | None, *_: Any) -> list[Expr]:
    x = x.reshape([math.prod(x.dims)]) if dim is None else at_least_1d(x)
    dim = axis(x, dim or 0)
    positions = x.positions(dim, index_type(x.dims[dim] + 1))
    starts = x.scalar(identity(opcode, x.dtype)), positions.scalar(x.dims[dim])
    choose = with_first_extreme(opcode, x.dtype, positions.dtype)
    found = x.apply("reduce", positions, *starts, dimensions=(dim,), to_apply=choose)
    return [part.reshape(out.dims) for part in found.elements()]


rule(aten.max.dim)(partial(_extreme, "maximum"))
rule(aten.min.dim)(partial(_extreme, "minimum"))
rule(aten.argmax.default)(lambda *arguments: _extreme("maximum", *arguments)[1])
rule(aten.argmin.default)(lambda *arguments: _extreme("minimum", *arguments)[1])


def running(x: Expr, opcode: str, dim: int) -> Expr:
    window = tuple(WindowDim(size, 1, size - 1) if d == dim else WindowDim(1) for d, size in enumerate(x.dims))
    start = x.scalar(identity(opcode, x.dtype))
    return x.apply("reduce-window", start, window=window, to_apply=combiner(opcode, x.dtype))


def _cumulative(opcode: str, out: Result, x: Expr, dim: int, *_: Any) -> Expr:
    return running(widened(cast(x, out.dtype)), opcode, axis(x, dim)) if x.rank else x


rule(aten.cumsum.default)(partial(_cumulative, "add"))
rule(aten.cumprod.default)(partial(_cumulative, "multiply"))


def sorting_order(keys: Expr, dim: int) -> Expr:
    """The positions along `dim` that put integer keys in a stable, rising order."""
    positions = keys.positions(dim, index_type(keys.dims[dim]))
    types = [keys.dtype, keys.dtype, positions.dtype, positions.dtype]
    is_less = scalar_computation("is_less", types, lambda x, y, i, j: x < y)
    return keys.apply("sort", positions, dimensions=(dim,), is_stable=True, to_apply=is_less).element(1)


@rule(aten.sort.default)
def _sort(out: Result, x: Expr, dim: int, descending: bool) -> list[Expr]:
    x = at_least_1d(x)
    order = sorting_order(Encoding(total=False, descending=descending).encode(x), axis(x, dim))
    return [y.reshape(out.dims) for y in (take_along(x, axis(x, dim), order), order)]


rule(aten.sort.stable)(lambda out, x, stable, dim, descending: _sort(out, x, dim, descending))


@rule(aten.topk.default)
def _top_k(out: Result, x: Expr, k: int, dim: int, largest: bool, *_: Any) -> list[Expr]:
    x = at_least_1d(x)
    order = [*(d for d in range(x.rank) if d != axis(x, dim)), axis(x, dim)]
    rows = x.transpose(order)
    keys = Encoding(total=False, descending=not largest).encode(rows)
    keys = keys.convert(dtypes.S32) if keys.dtype.bits < 16 else keys
    positions = keys.apply("topk", k=k, largest=True).element(1)
    values = take_along(rows, x.rank - 1, positions)
    return [y.transpose(inverse(order)).reshape(out.dims) for y in (values, positions)]
