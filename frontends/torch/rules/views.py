"""Ops that make arrays from nothing, or only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hlo import dtypes
from hlo.attributes import PadDim
from hlo.frontends.torch.rules.table import (
    Result,
    Value,
    aten,
    axis,
    cast,
    expanded,
    permuted,
    prims,
    rule,
    untransposed,
)
from hlo.frontends.torch.tensors import inverse
from hlo.passes.expand.expression import Expr, concatenate, index_type, stack, where


@rule(aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default, complex=True)
def _same(out: Result, x: Expr, *_: Any) -> Expr:
    return x


@rule(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, complex=True)
def _empty(out: Result, *_: Any) -> Expr:
    return out.full(0)


@rule(aten.full.default, aten.full_like.default, aten.fill.Scalar, complex=True)
def _full(out: Result, like: Any, value: Value, *_: Any) -> Expr:
    return out.full(value)


@rule(aten.scalar_tensor.default, complex=True)
def _scalar(out: Result, value: Value, *_: Any) -> Expr:
    return out.full(value)


@rule(aten.arange.start_step)
def _arange(out: Result, start: float, end: float, step: float, *_: Any) -> Expr:
    if isinstance(start, int) and isinstance(step, int):
        dtype = index_type(abs(start) + abs(step) * out.dims[0])
    elif out.dtype.is_integer:
        dtype, start, step = dtypes.S64, int(start), int(step)
    else:
        dtype = dtypes.F64
    values = out.iota(out.dims, 0, dtype)
    values = values if step == 1 else values * step
    return values + start if start else values


@rule(prims.iota.default)
def _iota(out: Result, length: int, start: int, step: int, *_: Any) -> Expr:
    return _arange(out, start, start + length * step, step)


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, complex=True)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, complex=True)
def _reshape(out: Result, x: Expr, *_: Any) -> Expr:
    if [size for size in x.dims if size != 1] == [size for size in out.dims if size != 1]:
        if x.instruction.opcode != "transpose":
            return x.reshape(out.dims)
        # Dimensions of size 1 are added or dropped under the transpose, which then stays in sight.
        source, order = untransposed(x)
        places = iter(place for place, size in zip(order, x.dims) if size != 1)
        long = [dim for dim, size in enumerate(out.dims) if size != 1]
        ranked = iter(dim for _, dim in sorted(zip(places, long)))
        major_first = [dim if size == 1 else next(ranked) for dim, size in enumerate(out.dims)]
        return source.reshape([out.dims[dim] for dim in major_first]).transpose(inverse(major_first))
    return x.reshape(out.dims)


@rule(aten.permute.default, complex=True)
def _permute(out: Result, x: Expr, dims: Sequence[int]) -> Expr:
    return permuted(x, [axis(x, dim) for dim in dims])


@rule(aten.expand.default, complex=True)
def _expand(out: Result, x: Expr, *_: Any) -> Expr:
    return expanded(x, out.dims)


@rule(prims.broadcast_in_dim.default, complex=True)
def _broadcast_in_dim(out: Result, x: Expr, sizes: Sequence[int], dims: Sequence[int]) -> Expr:
    placed = dict(zip(dims, x.dims))
    return expanded(x.reshape([placed.get(dim, 1) for dim in range(len(sizes))]), out.dims)


@rule(aten.repeat.default, complex=True)
def _repeat(out: Result, x: Expr, counts: Sequence[int]) -> Expr:
    sizes = (1,) * (len(counts) - x.rank) + x.dims
    spaced = x.reshape([extent for size in sizes for extent in (1, size)])
    return expanded(spaced, [extent for pair in zip(counts, sizes) for extent in pair]).reshape(out.dims)


def sliced(x: Expr, dim: int, start: int, count: int, step: int = 1) -> Expr:
    if count == x.dims[dim]:
        return x
    source, order = untransposed(x)
    limit = start + (count - 1) * step + 1 if count else start
    return Expr(x.builder, x.builder.slice_in_dim(source.instruction, order[dim], start, limit, step)).transpose(order)


@rule(aten.slice.Tensor, complex=True)
def _slice(out: Result, x: Expr, dim: int, start: int | None, end: int | None, step: int) -> Expr:
    return sliced(x, dim, slice(start, end).indices(x.dims[dim])[0], out.dims[dim], step)


@rule(aten.select.int, complex=True)
def _select(out: Result, x: Expr, dim: int, index: int) -> Expr:
    return _reshape(out, sliced(x, dim, index % x.dims[dim], 1))


@rule(aten.split_with_sizes.default, complex=True)
def _split(out: Result, x: Expr, sizes: Sequence[int], dim: int) -> list[Expr]:
    return [sliced(x, dim, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@rule(aten.cat.default, complex=True)
def _concatenate(out: Result, tensors: Sequence[Expr], dim: int) -> Expr:
    parts = [cast(x, out.dtype) for x in tensors if math.prod(x.dims)]
    order = untransposed(parts[0])[1]
    return concatenate([permuted(x, inverse(order)) for x in parts], order[dim]).transpose(order)


@rule(aten.flip.default, prims.rev.default, complex=True)
def _flip(out: Result, x: Expr, dims: Sequence[int]) -> Expr:
    return x.apply("reverse", dimensions=tuple(sorted(axis(x, dim) for dim in dims))) if x.rank else x


def padded(x: Expr, fill: Expr, padding: dict[int, PadDim]) -> Expr:
    source, order = untransposed(x)
    edges = tuple(padding.get(dim, PadDim(0, 0)) for dim in inverse(order))
    return source.apply("pad", fill, padding=edges).transpose(order)


@rule(aten.constant_pad_nd.default)
def _pad(out: Result, x: Expr, edges: Sequence[int], fill: Value) -> Expr:
    padding = {x.rank - 1 - number: PadDim(*pair) for number, pair in enumerate(zip(edges[::2], edges[1::2]))}
    return padded(x, out.constant(fill), padding)


@rule(aten.slice_scatter.default)
def _slice_scatter(out: Result, x: Expr, update: Expr, dim: int, start: int | None, end: int | None, step: int) -> Expr:
    dim, update = axis(x, dim), cast(update, out.dtype)
    places = range(x.dims[dim])[start:end:step]
    if len(places) in (0, x.dims[dim]):
        return expanded(update, x.dims) if places else x
    update = expanded(update, (*x.dims[:dim], len(places), *x.dims[dim + 1 :]))
    padding = {dim: PadDim(places[0], x.dims[dim] - 1 - places[-1], step - 1)}
    if _is_zero(x):  # the gradient of a slice
        return padded(update, out.constant(0), padding)
    if step == 1:
        starts = [out.constant(places[0] if d == dim else 0, index_type(x.dims[dim])) for d in range(x.rank)]
        return x.apply("dynamic-update-slice", update, *starts)
    is_updated = padded(out.full(True, dtypes.PRED, update.dims), out.constant(False, dtypes.PRED), padding)
    return where(is_updated, padded(update, out.constant(0), padding), x)


def _is_zero(x: Expr) -> bool:
    source = x.instruction.operands[0] if x.instruction.opcode == "broadcast" else x.instruction
    return source.opcode == "constant" and not any(source.attributes["literal"].value.tobytes())


@rule(aten.select_scatter.default)
def _select_scatter(out: Result, x: Expr, update: Expr, dim: int, index: int) -> Expr:
    dim, index = axis(x, dim), index % x.dims[dim]
    update = expanded(update, x.dims[:dim] + x.dims[dim + 1 :]).repeat(dim, 1)
    return _slice_scatter(out, x, update, dim, index, index + 1, 1)


@rule(aten.diagonal.default)
def _diagonal(out: Result, x: Expr, offset: int, first: int, second: int) -> Expr:
    first, second = axis(x, first), axis(x, second)
    others, columns = [dim for dim in range(x.rank) if dim not in (first, second)], x.dims[second]
    flat = permuted(x, [*others, first, second]).reshape([*out.dims[:-1], x.dims[first] * columns])
    return sliced(flat, flat.rank - 1, offset if offset >= 0 else -offset * columns, out.dims[-1], columns + 1)


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(out: Result, x: Expr, update: Expr, offset: int, first: int, second: int) -> Expr:
    first, second = axis(x, first), axis(x, second)
    order = [*(dim for dim in range(x.rank) if dim not in (first, second)), first, second]
    planes, columns = permuted(x, order), x.dims[second]
    flat, start = planes.reshape([*planes.dims[:-2], x.dims[first] * columns]), max(offset, -offset * columns)
    updated = _slice_scatter(out, flat, update, -1, start, start + update.dims[-1] * (columns + 1), columns + 1)
    return updated.reshape(planes.dims).transpose(inverse(order))


@rule(aten.view.dtype, complex=True, when=lambda x, dtype: x.is_complex() == dtype.is_complex is False)
def _reinterpret(out: Result, x: Expr, dtype: Any) -> Expr:
    source, target = (dtypes.U8 if kind is dtypes.PRED else kind for kind in (x.dtype, out.dtype))
    x = x.convert(source)
    if source.bits == target.bits:
        return x.bitcast_convert(target)
    if source.bits < target.bits:
        x, dims = x.reshape([*out.dims, target.bits // source.bits]), out.dims
    else:
        dims = (*x.dims, source.bits // target.bits)
    shape = out.full(0, target, dims).instruction.shape
    return x.apply("bitcast-convert", shape=shape).reshape(out.dims)


@rule(aten.view_as_real.default, complex=True)
def _view_as_real(out: Result, x: Expr) -> Expr:
    return stack([x.apply("real"), x.apply("imag")], -1)


@rule(aten.view_as_complex.default, complex=True)
def _view_as_complex(out: Result, x: Expr) -> Expr:
    return x.at(-1, 0).apply("complex", x.at(-1, 1))


@rule(aten.complex.default, complex=True)
def _complex(out: Result, real: Expr, imaginary: Expr) -> Expr:
    return expanded(real, out.dims).apply("complex", expanded(imaginary, out.dims))
