"""Pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hlo.attributes import WindowDim
from hlo.builder import combiner
from hlo.dtypes import PRED
from hlo.frontends.torch.rules.indexing import put_along
from hlo.frontends.torch.rules.reductions import identity
from hlo.frontends.torch.rules.table import Result, aten, cast, permuted, rule, untransposed, widened
from hlo.frontends.torch.tensors import inverse
from hlo.passes.expand.expression import Expr, index_type, make_tuple, scalar_computation, where
from hlo.passes.expand.select_and_scatter import MOST_OVERLAPPING_WINDOWS, spread

Figures = Sequence[int]


class _Pool(NamedTuple):
    """The window over the last dimensions of an array, which are the spatial ones."""

    window: list[WindowDim]

    @staticmethod
    def of(rank: int, before: Figures, after: Figures, *settings: Figures) -> _Pool:
        """`settings` are the sizes, strides, padding and dilations. The stated result says how its size was rounded."""
        sizes, strides, padding, dilations = (list(each) * (rank if len(each) == 1 else 1) for each in settings)
        window = []
        for extent, count, size, stride, pad, dilation in zip(
            before[-rank:], after[-rank:], sizes, strides or sizes, padding, dilations
        ):
            high = max((count - 1) * stride + (size - 1) * dilation + 1 - extent - pad, 0)
            window.append(WindowDim(size, stride, pad, high, 1, dilation))
        return _Pool(window)

    def over(self, order: Figures) -> tuple[WindowDim, ...]:
        """The window of every dimension, for an array that `order` transposes into PyTorch's."""
        whole = [WindowDim(1)] * (len(order) - len(self.window)) + self.window
        return tuple(whole[dim] for dim in inverse(order))

    def reduce(self, x: Expr, opcode: str) -> Expr:
        source, order = untransposed(x)
        start, combine = x.scalar(identity(opcode, x.dtype)), combiner(opcode, x.dtype)
        return source.apply("reduce-window", start, window=self.over(order), to_apply=combine).transpose(order)

    def positions(self, source: Expr, order: Figures) -> Expr:
        """Each element's place in its plane."""
        spatial = order[-len(self.window) :]
        dtype = index_type(math.prod(source.dims[dim] for dim in spatial) + 1)
        first, *others = spatial
        return reduce(
            lambda at, dim: at * source.dims[dim] + source.positions(dim, dtype), others, source.positions(first, dtype)
        )


def _max_pool(rank: int, out: Result, x: Expr, *settings: Any) -> list[Expr]:
    def choose(x: Expr, i: Expr, y: Expr, j: Expr) -> Expr:
        """The first of equal numbers wins, but the last NaN."""
        keeps = where(x.differs(x), y.equals(y) | (i > j), (x > y) | (x.equals(y) & (i < j)))
        return make_tuple([where(keeps, x, y), where(keeps, i, j)])

    pool, (source, order) = _Pool.of(rank, x.dims, out.dims, *settings[:4]), untransposed(x)
    positions = pool.positions(source, order)
    starts = x.scalar(identity("maximum", x.dtype)), positions.scalar(math.prod(x.dims[-rank:]))
    chooser = scalar_computation("choose", [x.dtype, positions.dtype] * 2, choose)
    found = source.apply("reduce-window", positions, *starts, window=pool.over(order), to_apply=chooser)
    return [pool.reduce(x, "maximum"), found.element(1).transpose(order)]


def _max_pool_backward(rank: int, out: Result, grad: Expr, x: Expr, *settings: Any) -> Expr:
    pool, chosen = _Pool.of(rank, x.dims, grad.dims, *settings[:4]), settings[-1]
    grad, order = untransposed(widened(grad))
    window = pool.over(order)
    overlaps = [-(-dim.size // dim.stride) for dim in window]
    if any(dim.window_dilation > 1 for dim in window) or math.prod(overlaps) > MOST_OVERLAPPING_WINDOWS:
        grad, chosen = (
            y.reshape([*y.dims[:-rank], math.prod(y.dims[-rank:])]) for y in (grad.transpose(order), chosen)
        )
        zeros = out.full(0, grad.dtype, [*x.dims[:-rank], math.prod(x.dims[-rank:])])
        return put_along(zeros, -1, chosen, grad, "add").reshape(x.dims)
    total = out.full(0, grad.dtype, [x.dims[dim] for dim in inverse(order)])
    positions = pool.positions(total, order)
    chosen = permuted(cast(chosen, positions.dtype), inverse(order))
    for lags in itertools.product(*map(range, overlaps)):
        was_chosen = spread(chosen, -1, window, lags, total.dims).equals(positions)
        total = total + where(was_chosen, spread(grad, 0, window, lags, total.dims), 0)
    return total.transpose(order)


def _averaged(
    out: Result, totals: Expr, pool: _Pool, extents: Figures, with_padding: bool, divisor: int | None
) -> Expr:
    """Divides by the size of each window. What rounding up has added to the padding never counts."""
    source, order = untransposed(totals)
    if divisor:
        return (source / divisor).transpose(order)
    counts = source.like(1)
    for dim, extent, window in zip(order[-len(pool.window) :], extents[-len(pool.window) :], pool.window):
        margin = window.pad_low if with_padding else 0
        starts = np.arange(source.dims[dim]) * window.stride - window.pad_low
        sizes = np.minimum(starts + window.size, extent + margin) - np.maximum(starts, -margin)
        counts = counts * out.constant(sizes, source.dtype).broadcast(source.dims, [dim])
    return (source / counts).transpose(order)


def _average_pool(rank: int, out: Result, x: Expr, *settings: Any) -> Expr:
    pool = _Pool.of(rank, x.dims, out.dims, *settings[:3], [1])
    return _averaged(out, pool.reduce(widened(x), "add"), pool, x.dims, *settings[4:])


def _average_pool_backward(rank: int, out: Result, grad: Expr, x: Expr, *settings: Any) -> Expr:
    pool = _Pool.of(rank, x.dims, grad.dims, *settings[:3], [1])
    shares = _averaged(out, widened(grad), pool, x.dims, *settings[4:])
    window = [
        WindowDim(
            dim.size, 1, dim.size - 1 - dim.pad_low, size + dim.pad_low - (count - 1) * dim.stride - 1, dim.stride
        )
        for dim, size, count in zip(pool.window, x.dims[-rank:], grad.dims[-rank:])
    ]
    return _Pool(window).reduce(shares, "add")


def _adaptive(rank: int, is_backward: bool, out: Result, x: Expr, *_: Any) -> Expr:
    """One dimension at a time, each result is the sum of the elements whose window it is, or that are in its own."""
    x, order = untransposed(widened(x))
    for dim, size in zip(order[-rank:], out.dims[-rank:]):
        extent, count = (size, x.dims[dim]) if is_backward else (x.dims[dim], size)
        before, after = x.dims[:dim], x.dims[dim + 1 :]
        if extent % count == 0:
            step = extent // count
            if is_backward:
                x = (x / step).repeat(dim + 1, step).reshape([*before, extent, *after])
            else:
                x = x.reshape([*before, count, step, *after]).reduce("add", 0, [dim + 1]) / step
            continue
        windows, places = np.ogrid[:count, :extent]
        is_inside = (windows * extent // count <= places) & (places < -(-(windows + 1) * extent // count))
        lengths = out.constant(is_inside.sum(1), x.dtype)
        pairs = (x / lengths.broadcast(x.dims, [dim])).repeat(dim + 1, extent) if is_backward else x.repeat(dim, count)
        terms = where(out.constant(is_inside, PRED).broadcast(pairs.dims, [dim, dim + 1]), pairs, 0)
        x = terms.reduce("add", 0, [dim if is_backward else dim + 1])
        x = x if is_backward else x / lengths.broadcast(x.dims, [dim])
    return x.transpose(order)


for _rank in (2, 3):
    _rules: dict[str, Callable[..., Any]] = {
        "max_pool{}d_with_indices": partial(_max_pool, _rank),
        "max_pool{}d_with_indices_backward": partial(_max_pool_backward, _rank),
        "avg_pool{}d": partial(_average_pool, _rank),
        "avg_pool{}d_backward": partial(_average_pool_backward, _rank),
        "_adaptive_avg_pool{}d": partial(_adaptive, _rank, False),
        "_adaptive_avg_pool{}d_backward": partial(_adaptive, _rank, True),
    }
    for _name, _lower in _rules.items():
        rule(getattr(aten, _name.format(_rank)).default)(_lower)
