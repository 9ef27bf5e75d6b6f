"""Gathers and scatters. An index out of range reads the nearest element, and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from hlo.builder import combiner
from hlo.dtypes import PRED, S32, S64, DType
from hlo.frontends.torch.rules.table import (
    Result,
    Value,
    at_least_1d,
    aten,
    axis,
    cast,
    expanded,
    math_type,
    permuted,
    rule,
    widened,
)
from hlo.frontends.torch.rules.views import sliced
from hlo.frontends.torch.tensors import inverse
from hlo.ir import Computation
from hlo.passes.expand.expression import Expr, index_type, scalar_computation, stack, where
from hlo.passes.simplify.ranges import dtype_range

Indices = Sequence[Expr | None]

_COMBINERS = {"sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply"}
_COMBINERS |= {"amax": "maximum", "amin": "minimum"}


def _combine(opcode: str | None, dtype: DType) -> Computation:
    return combiner(opcode, dtype) if opcode else scalar_computation("replace", [dtype] * 2, lambda old, new: new)


def _gather(x: Expr, axes: Sequence[int], indices: Sequence[Expr], first: int) -> Expr:
    """`indices`, all of one shape, pick along `axes`. Their dimensions start at `first` in the result."""
    rank = indices[0].rank
    return x.apply(
        "gather",
        indices[0] if len(indices) == 1 else stack(indices, -1),
        offset_dims=tuple(d for d in range(x.rank - len(axes) + rank) if not first <= d < first + rank),
        collapsed_slice_dims=tuple(axes),
        start_index_map=tuple(axes),
        index_vector_dim=rank,
        slice_sizes=tuple(1 if dim in axes else size for dim, size in enumerate(x.dims)),
    )


def scatter(
    x: Expr, axes: Sequence[int], indices: Sequence[Expr], first: int, values: Expr, opcode: str | None
) -> Expr:
    """Writes or combines `values` into the elements that `_gather` would read."""
    rank = indices[0].rank
    return x.apply(
        "scatter",
        indices[0] if len(indices) == 1 else stack(indices, -1),
        values,
        update_window_dims=tuple(d for d in range(values.rank) if not first <= d < first + rank),
        inserted_window_dims=tuple(axes),
        scatter_dims_to_operand_dims=tuple(axes),
        index_vector_dim=rank,
        to_apply=_combine(opcode, x.dtype),
    )


def take(x: Expr, dim: int, index: Expr) -> Expr:
    return _gather(x, [dim], [index], dim)


@rule(aten.embedding.default)
def _embedding(out: Result, table: Expr, index: Expr, *_: Any) -> Expr:
    return take(table, 0, index)


@rule(aten.index_select.default)
def _index_select(out: Result, x: Expr, dim: int, index: Expr) -> Expr:
    return take(at_least_1d(x), axis(x, dim), at_least_1d(index)).reshape(out.dims)


def _advanced(x: Expr, indices: Indices) -> tuple[list[int], list[Expr], int]:
    """NumPy's advanced indexing, as the arguments of `_gather`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims = torch.broadcast_shapes(*(index.dims for index in given.values()))
    dtype = S64 if any(index.dtype is S64 for index in given.values()) else S32
    same_type = {dim: index.convert(dtype) for dim, index in given.items()}
    wrapped = [expanded(where(index < 0, index + x.dims[dim], index), dims) for dim, index in same_type.items()]
    axes = list(given)
    return axes, wrapped, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _are_integers(indices: Sequence[Any]) -> bool:
    """A mask selects a number of elements that depends on its values."""
    given = [index for index in indices if index is not None]
    return bool(given) and all(index.dtype not in (torch.bool, torch.uint8) for index in given)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, when=lambda x, indices: _are_integers(indices))
def _index(out: Result, x: Expr, indices: Indices) -> Expr:
    axes, wrapped, first = _advanced(x, indices)
    return _gather(x, axes, wrapped, first)


def _can_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> bool:
    is_one_value = all(isinstance(size, int) and size == 1 for size in values.shape)
    return _are_integers(indices) or (is_one_value and sum(index is not None for index in indices) == 1)


@rule(aten.index_put.default, aten._unsafe_index_put.default, when=_can_put)
def _index_put(out: Result, x: Expr, indices: Indices, values: Expr, accumulate: bool) -> Expr:
    values = cast(values, x.dtype)
    dim, mask = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    if mask.dtype.kind in ("pred", "unsigned"):
        value = x.like(values.reshape([]))
        return where(
            cast(mask, PRED).broadcast(x.dims, range(dim, dim + mask.rank)), x + value if accumulate else value, x
        )
    axes, wrapped, first = _advanced(x, indices)
    dims = [size for dim, size in enumerate(x.dims) if dim not in axes]
    dims[first:first] = wrapped[0].dims
    values = expanded(values.reshape(values.dims[max(values.rank - len(dims), 0) :]), dims)
    if accumulate:
        return scatter(widened(x), axes, wrapped, first, widened(values), "add")
    return scatter(x, axes, wrapped, first, values, None)


def cropped(x: Expr, dims: Sequence[int], but: int | None = None) -> Expr:
    for dim, size in enumerate(dims):
        x = x if dim == but else sliced(x, dim, 0, size)
    return x


def take_along(x: Expr, dim: int, index: Expr) -> Expr:
    others = tuple(d for d in range(x.rank) if d != dim)
    return cropped(x, index.dims, but=dim).apply(
        "gather",
        index,
        offset_dims=(),
        collapsed_slice_dims=(dim,),
        start_index_map=(dim,),
        operand_batching_dims=others,
        start_indices_batching_dims=others,
        index_vector_dim=index.rank,
        slice_sizes=(1,) * x.rank,
    )


@rule(aten.gather.default)
def _gather_along(out: Result, x: Expr, dim: int, index: Expr, *_: Any) -> Expr:
    return take_along(at_least_1d(x), axis(x, dim), at_least_1d(index)).reshape(out.dims)


def put_along(x: Expr, dim: int, index: Expr, values: Expr, opcode: str | None) -> Expr:
    if not math.prod(index.dims):
        return x
    dims, dim, x, index = x.dims, axis(x, dim), at_least_1d(x), at_least_1d(index)
    others = tuple(d for d in range(x.rank) if d != dim)
    part = cropped(x, index.dims, but=dim).apply(
        "scatter",
        index,
        cropped(values, index.dims) if values.rank else values.broadcast(index.dims, ()),
        update_window_dims=(),
        inserted_window_dims=(dim,),
        scatter_dims_to_operand_dims=(dim,),
        input_batching_dims=others,
        scatter_indices_batching_dims=others,
        index_vector_dim=index.rank,
        to_apply=_combine(opcode, x.dtype),
    )
    whole = part if part.dims == x.dims else x.apply("dynamic-update-slice", part, *[x.scalar(0, S32)] * x.rank)
    return whole.reshape(dims)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_along(out: Result, x: Expr, dim: int, index: Expr, values: Value, reduction: str | None = None) -> Expr:
    if reduction is None:
        return put_along(x, dim, index, out.operand(values), None)
    return put_along(widened(x), dim, index, widened(out.operand(values)), _COMBINERS[reduction])


rule(aten.scatter_add.default)(lambda out, *arguments: _scatter_along(out, *arguments, "add"))  # type: ignore[call-arg]


@rule(aten.scatter_reduce.two)
def _scatter_reduce(out: Result, x: Expr, dim: int, index: Expr, values: Expr, reduction: str, with_self: bool) -> Expr:
    opcode, dtype = _COMBINERS[reduction], math_type(out.dtype)
    start = widened(x)
    if not with_self:
        least, greatest = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype is PRED else dtype_range(dtype)
        neutral = {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[opcode]
        start = put_along(start, dim, index, start.scalar(neutral), None)
    total = put_along(start, dim, index, widened(values), opcode)
    if reduction != "mean":
        return total
    counts = put_along(out.full(with_self, dtype), dim, index, total.scalar(1), "add").maximum(1)
    return total / counts if dtype.is_float else total / counts - (total % counts < 0).convert(dtype)


def _addresses(out: Result, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Expr:
    dtype = index_type(offset + sum(size * stride for size, stride in zip(sizes, strides)))
    terms = (out.iota(sizes, dim, dtype) * stride for dim, stride in enumerate(strides))
    return sum(terms, out.full(offset, dtype, sizes))


@rule(aten.unfold.default)
def _unfold(out: Result, x: Expr, dim: int, size: int, step: int) -> Expr:
    if not x.rank:
        return x.reshape(out.dims)
    dim = axis(x, dim)
    windows = take(x, dim, _addresses(out, (out.dims[dim], size), (step, 1), 0))
    return permuted(windows, [*range(dim + 1), *range(dim + 2, x.rank + 1), dim + 1])


def strided(out: Result, memory: Expr, strides: Sequence[int], offset: int) -> Expr:
    """The result, as a view of a flat array."""
    order = sorted(range(len(out.dims)), key=lambda dim: -strides[dim])
    dims = [out.dims[dim] for dim in order]
    if all(size == 1 or strides[dim] == math.prod(dims[n + 1 :]) for n, (dim, size) in enumerate(zip(order, dims))):
        return sliced(memory, 0, offset, math.prod(dims)).reshape(dims).transpose(inverse(order))
    return take(memory, 0, _addresses(out, out.dims, strides, offset))


def strided_update(out: Result, memory: Expr, values: Expr, strides: Sequence[int], offset: int) -> Expr:
    return scatter(memory, [0], [_addresses(out, values.dims, strides, offset)], 0, cast(values, memory.dtype), None)
