"""Convolutions with few output features or a dilated image, as one product and a sum of its shifted parts (col2im)."""

import itertools
import math
from functools import reduce
from operator import add

from hlo.attributes import PadDim
from hlo.ir import Instruction, Module
from hlo.kernel.lower.products import group_count, total_type
from hlo.passes.expand.expression import Expr
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.shape import array

# What it takes for one element, in multiply-adds of a product on a CPU.
_GATHERING, _STORING, _SHIFTING = 24, 48, 24
_LEAST_GAIN = 1.3
_FEWEST_MULTIPLY_ADDS = 1 << 22  # with fewer, one kernel is as good as two
_MOST_TAPS = 49
_MOST_MEMORY = 4  # for the product, against the larger of the image and the result
_SMALL_BYTES = 4 << 20


def expand_convolutions(module: Module, options: Options) -> bool:
    """Without matrix units, gathering each window (im2col) can cost more than its product, and so can its holes."""
    if options.target.has_matrix_units:
        return False

    def expansion(op: Instruction, image: Expr, kernel: Expr) -> Expr | None:
        return _col2im(op, image, kernel) if _gains(op) and options.allows("col2im", op) else None

    return expand(module, {"convolution": expansion})


def _gains(op: Instruction) -> bool:
    (image, kernel), labels, window = op.operands, op.attributes["dim_labels"], op.attributes.get("window", ())
    taps = math.prod(dim.size for dim in window)
    is_plain = op.dtype.is_float and group_count(op) == 1 and all(dim.stride == 1 for dim in window)
    if not is_plain or not 1 < taps <= _MOST_TAPS:
        return False
    inputs, outputs = kernel.dims[labels.kernel_input_feature], kernel.dims[labels.kernel_output_feature]
    products = image.shape.size // inputs * taps * outputs
    direct = op.shape.size // outputs * taps * inputs * (outputs + _GATHERING)
    shifted = products * (inputs + _STORING) + op.shape.size * taps * _SHIFTING
    fits = products * total_type(op).itemsize <= _MOST_MEMORY * max(image.shape.nbytes, op.shape.nbytes, _SMALL_BYTES)
    return bool(fits and direct >= max(_LEAST_GAIN * shifted, _FEWEST_MULTIPLY_ADDS))


def _col2im(op: Instruction, image: Expr, kernel: Expr) -> Expr:
    labels, window = op.attributes["dim_labels"], op.attributes["window"]
    image = image.transpose([labels.input_batch, *labels.input_spatial, labels.input_feature])
    kernel = kernel.transpose([labels.kernel_input_feature, *labels.kernel_spatial, labels.kernel_output_feature])
    kernel = kernel.reshape([kernel.dims[0], math.prod(kernel.dims[1:-1]), kernel.dims[-1]])
    products = image.apply(
        "dot",
        kernel,
        shape=array(total_type(op), (*image.dims[:-1], *kernel.dims[1:])),
        lhs_contracting_dims=(image.rank - 1,),
        rhs_contracting_dims=(0,),
    )
    parts = []
    for number, taps in enumerate(itertools.product(*(range(dim.size) for dim in window))):
        padding = []
        for tap, dim, size, output in zip(taps, window, image.dims[1:], labels.output_spatial):
            low = dim.pad_low - (dim.size - 1 - tap if dim.reversed else tap) * dim.window_dilation
            high = op.dims[output] - low - (size - 1) * dim.base_dilation - 1
            padding.append(PadDim(low, high, dim.base_dilation - 1))
        unpadded = PadDim(0, 0)
        parts.append(products.at(-2, number).apply("pad", products.scalar(0), padding=(unpadded, *padding, unpadded)))
    order = [labels.output_batch, *labels.output_spatial, labels.output_feature]
    return reduce(add, parts).convert(op.dtype).transpose(map(order.index, range(len(order))))
