"""Matrix products, convolutions and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hlo import dtypes
from hlo.attributes import ConvolutionDims, PadDim, WindowDim
from hlo.dtypes import DType
from hlo.frontends.torch.rules.indexing import cropped
from hlo.frontends.torch.rules.reductions import reduced
from hlo.frontends.torch.rules.table import (
    Result,
    aten,
    cast,
    expanded,
    in_memory_order,
    math_type,
    permuted,
    rule,
    untransposed,
    widened,
)
from hlo.frontends.torch.rules.views import padded
from hlo.frontends.torch.tensors import inverse
from hlo.passes.expand.expression import Expr
from hlo.shape import array


def _precision(x: Expr, allows_tf32: bool) -> dict[str, Any]:
    return {"operand_precision": ("highest", "highest")} if x.dtype is dtypes.F32 and not allows_tf32 else {}


def dot(
    out: Result,
    x: Expr,
    y: Expr,
    batch: int,
    summed: tuple[Sequence[int], Sequence[int]],
    dtype: DType,
    exact: bool = False,
) -> Expr:
    """The first `batch` dimensions of both are the batch. If it is `exact`, no pass rounds an f32 operand."""
    free = [[size for dim, size in enumerate(z.dims) if dim >= batch and dim not in s] for z, s in zip((x, y), summed)]
    return x.apply(
        "dot",
        y,
        shape=array(dtype, (*x.dims[:batch], *free[0], *free[1])),
        lhs_batch_dims=tuple(range(batch)),
        rhs_batch_dims=tuple(range(batch)),
        lhs_contracting_dims=tuple(summed[0]),
        rhs_contracting_dims=tuple(summed[1]),
        **_precision(x, not exact and (out.switches.tf32_products or not out.on_gpu)),
    )


@rule(aten.mm.default, aten.bmm.default, aten._int_mm.default, aten.mm.dtype, aten.bmm.dtype)
def _matmul(out: Result, x: Expr, y: Expr, *_: Any) -> Expr:
    return dot(out, x, y, x.rank - 2, ([x.rank - 1], [x.rank - 2]), out.dtype)


@rule(aten.addmm.default, aten.baddbmm.default)
def _add_matmul(out: Result, addend: Expr, x: Expr, y: Expr, beta: float, alpha: float) -> Expr:
    if alpha == beta == 1:
        return _matmul(out, x, y) + expanded(cast(addend, out.dtype), out.dims)
    product = dot(out, x, y, x.rank - 2, ([x.rank - 1], [x.rank - 2]), math_type(out.dtype))
    product = product * alpha if alpha else product.like(0)
    return product + expanded(cast(addend, product.dtype), out.dims) * beta if beta else product


class _Layer(NamedTuple):
    """A convolution's settings, with one figure for each spatial dimension."""

    strides: Sequence[int]
    padding: Sequence[int]
    dilations: Sequence[int]
    groups: int

    @staticmethod
    def of(x: Expr, strides: Sequence[int], padding: Sequence[int], dilations: Sequence[int], groups: int) -> _Layer:
        each = [list(figures) * (x.rank - 2 if len(figures) == 1 else 1) for figures in (strides, padding, dilations)]
        return _Layer(each[0], each[1], each[2], groups)


def _channels_last(x: Expr) -> Expr:
    return permuted(x, [0, *range(2, x.rank), 1])


def _channels_first(x: Expr) -> Expr:
    return permuted(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def _convolve(
    out: Result, x: Expr, y: Expr, labels: ConvolutionDims, window: Sequence[WindowDim], **groups: int
) -> Expr:
    precision = _precision(x, out.switches.tf32_convolutions or not out.on_gpu)
    return x.apply("convolution", y, window=tuple(window), dim_labels=labels, **groups, **precision)


def _slide(out: Result, image: Expr, filters: Expr, window: Sequence[WindowDim], groups: int) -> Expr:
    """Images are channels-last inside, whatever their strides, as the matrix units sum along channels."""
    source, order = untransposed(filters)
    last, spatial = image.rank - 1, tuple(range(1, image.rank - 1))
    labels = ConvolutionDims(0, last, spatial, order[1], order[0], tuple(order[2:]), 0, last, spatial)
    return _channels_first(_convolve(out, _channels_last(image), source, labels, window, feature_group_count=groups))


def _forward(out: Result, image: Expr, filters: Expr, layer: _Layer) -> Expr:
    figures = zip(filters.dims[2:], layer.strides, layer.padding, layer.dilations)
    window = [WindowDim(size, stride, pad, pad, 1, dilation) for size, stride, pad, dilation in figures]
    return _slide(out, image, filters, window, layer.groups)


def _patches(out: Result, grad: Expr, filters: Expr, sizes: Sequence[int], layer: _Layer) -> Expr:
    """The image's gradient where windows do not overlap: one product gives each window's, with no zeros to multiply."""
    rank, counts = len(sizes), grad.dims[2:]
    out = replace(out, switches=out.switches._replace(tf32_products=out.switches.tf32_convolutions))
    each = dot(out, _channels_last(grad), _channels_last(filters), 0, ([rank + 1], [0]), grad.dtype)
    each = each.transpose([0, *(dim + step for dim in range(1, rank + 1) for step in (0, rank)), 2 * rank + 1])
    gaps = {2 * n + 2: PadDim(0, stride - each.dims[2 * n + 2]) for n, stride in enumerate(layer.strides)}
    extents = [count * stride for count, stride in zip(counts, layer.strides)]
    image = padded(each, each.scalar(0), gaps).reshape([grad.dims[0], *extents, filters.dims[1]])
    edges = {n + 1: PadDim(-pad, sizes[n] + pad - extents[n]) for n, pad in enumerate(layer.padding)}
    return _channels_first(padded(image, each.scalar(0), edges))


def _image_gradient(out: Result, grad: Expr, filters: Expr, sizes: Sequence[int], layer: _Layer) -> Expr:
    are_apart = all(taps <= stride for taps, stride in zip(filters.dims[2:], layer.strides))
    if are_apart and max(layer.strides) > 1 and max(layer.dilations) == layer.groups == 1:
        return _patches(out, grad, filters, sizes, layer)
    window = []
    for size, count, taps, stride, pad, dilation in zip(sizes, grad.dims[2:], filters.dims[2:], *layer[:3]):
        reach = (taps - 1) * dilation
        window.append(WindowDim(taps, 1, reach - pad, size + pad - (count - 1) * stride - 1, stride, dilation))
    outputs, inputs, *taps_each = filters.dims
    source, order = untransposed(filters)
    flipped = source.apply("reverse", dimensions=tuple(sorted(order[2:]))).transpose(order)
    if layer.groups == 1:
        transposed = permuted(flipped, [1, 0, *range(2, filters.rank)])
    else:
        grouped = flipped.reshape([layer.groups, outputs // layer.groups, inputs, *taps_each]).swap(1, 2)
        transposed = grouped.reshape([layer.groups * inputs, outputs // layer.groups, *taps_each])
    return _slide(out, grad, transposed, window, layer.groups)


def _filter_gradient(out: Result, grad: Expr, image: Expr, taps_each: Sequence[int], layer: _Layer) -> Expr:
    window = []
    for size, count, taps, stride, pad, dilation in zip(image.dims[2:], grad.dims[2:], taps_each, *layer[:3]):
        high = (count - 1) * stride + (taps - 1) * dilation + 1 - size - pad
        window.append(WindowDim(count, dilation, pad, high, 1, stride))
    last, spatial = image.rank - 1, tuple(range(1, image.rank - 1))
    labels = ConvolutionDims(last, 0, spatial, 0, last, spatial, last, 0, spatial)
    operands = _channels_last(image), _channels_last(grad)
    return _channels_first(_convolve(out, *operands, labels, window, batch_group_count=layer.groups))


@rule(aten.convolution.default)
def _convolution(out: Result, image: Expr, filters: Expr, bias: Expr | None, *settings: Any) -> Expr:
    strides, padding, dilations, transposed, _, groups = settings
    layer = _Layer.of(image, strides, padding, dilations, groups)
    y = (
        _image_gradient(out, image, filters, out.dims[2:], layer)
        if transposed
        else _forward(out, image, filters, layer)
    )
    if bias is None:
        return y
    return in_memory_order(Expr.__add__, y, cast(bias, y.dtype).broadcast(y.dims, [1]))


@rule(aten.convolution_backward.default)
def _convolution_backward(out: Result, grad: Expr, image: Expr, filters: Expr, *settings: Any) -> list[Expr | None]:
    _, strides, padding, dilations, transposed, _, groups, wanted = settings
    layer = _Layer.of(image, strides, padding, dilations, groups)
    bias = reduced(widened(grad), "add", [0, *range(2, grad.rank)])
    if not math.prod(image.dims) or not math.prod(grad.dims):
        return [image.like(0), filters.like(0), bias]
    if transposed:
        # Padding of the result that is wider than the stride gives the window more places than the image has.
        of_image = cropped(_forward(out, grad, filters, layer), image.dims)
        return [of_image, _filter_gradient(out, image, grad, filters.dims[2:], layer), bias]
    return [
        _image_gradient(out, grad, filters, image.dims[2:], layer) if wanted[0] else image.like(0),
        _filter_gradient(out, grad, image, filters.dims[2:], layer) if wanted[1] else filters.like(0),
        bias,
    ]


def _transform(x: Expr, kind: str, axes: Sequence[int], lengths: Sequence[int], normalization: int) -> Expr:
    """PyTorch divides by the number of elements to the power of half `normalization`. HLO's inverse has divided."""
    order = [*(dim for dim in range(x.rank) if dim not in axes), *axes]
    y = x.transpose(order).apply("fft", fft_type=kind, fft_length=tuple(lengths))
    power = kind.startswith("I") - normalization / 2
    return (y * math.prod(lengths) ** power if power else y).transpose(inverse(order))


def _is_transformable(x: Any, dims: Sequence[int], *_: Any) -> bool:
    return bool(1 <= len(dims) <= 3 and x.dtype.itemsize >= 4)


@rule(aten._fft_c2c.default, complex=True, when=_is_transformable)
def _fft(out: Result, x: Expr, dims: Sequence[int], normalization: int, forward: bool) -> Expr:
    return _transform(x, "FFT" if forward else "IFFT", dims, [x.dims[dim] for dim in dims], normalization)


@rule(aten._fft_r2c.default, complex=True, when=_is_transformable)
def _real_fft(out: Result, x: Expr, dims: Sequence[int], normalization: int, one_sided: bool) -> Expr:
    if not one_sided:
        return _fft(out, x.convert(out.dtype), dims, normalization, True)
    return _transform(x, "RFFT", dims, [x.dims[dim] for dim in dims], normalization)


@rule(aten._fft_c2r.default, complex=True, when=_is_transformable)
def _inverse_real_fft(out: Result, x: Expr, dims: Sequence[int], normalization: int, length: int) -> Expr:
    half = x.slice(dims[-1], 0, length // 2 + 1)
    return _transform(half, "IRFFT", dims, [out.dims[dim] for dim in dims], normalization)
