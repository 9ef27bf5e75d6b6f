"""Shape rules of the ops that apply a scalar computation across an array."""

from collections.abc import Sequence

from hlo import dtypes
from hlo.attributes import WindowDim
from hlo.ops.checks import (
    Attributes,
    Operands,
    one_or_tuple,
    require,
    require_combiner,
    require_compatible,
    require_dimensions,
    require_parameters,
    require_same_dims,
    require_signature,
    without,
)
from hlo.shape import Shape, array, tuple_of


def reduce(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    inputs, dimensions = _reduced_inputs(operands, attributes), attributes["dimensions"]
    require_dimensions("dimensions", dimensions, inputs[0].rank)
    dims = without(inputs[0].dims, dimensions)
    return one_or_tuple(array(shape.dtype, dims) for shape in inputs)


def reduce_window(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    inputs = _reduced_inputs(operands, attributes)
    dims = window_positions(inputs[0].dims, attributes.get("window", ()))
    return one_or_tuple(array(shape.dtype, dims) for shape in inputs)


def _reduced_inputs(operands: Operands, attributes: Attributes) -> Operands:
    require(len(operands) % 2 == 0, "the operands must be arrays, and then one initial value for each")
    count = len(operands) // 2
    inputs = operands[:count]
    require_same_dims(inputs)
    for shape, initial in zip(inputs, operands[count:]):
        require_compatible("an initial value", initial, array(shape.dtype))
    require_combiner(attributes["to_apply"], inputs)
    return inputs


def window_positions(dims: Sequence[int], window: Sequence[WindowDim]) -> list[int]:
    """How many places the window takes along each dimension."""
    require(len(window) == len(dims), "the window must have {} dimensions, not {}", len(dims), len(window))
    positions = []
    for size, dim in zip(dims, window):
        positive = min(dim.stride, dim.base_dilation, dim.window_dilation) > 0 and dim.size >= 0
        require(positive, "the window's sizes, strides and dilations must be positive")
        room = dim.pad_low + _dilated(size, dim.base_dilation) + dim.pad_high - _dilated(dim.size, dim.window_dilation)
        positions.append(room // dim.stride + 1 if room >= 0 else 0)
    return positions


def _dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size else 0


def select_and_scatter(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    operand, source, initial = operands
    scalar = array(operand.dtype)
    require_compatible("the initial value", initial, scalar)
    positions = window_positions(operand.dims, attributes.get("window", ()))
    require_compatible("the source", source, array(operand.dtype, positions))
    require_signature(attributes["select"], [scalar, scalar], array(dtypes.PRED))
    require_combiner(attributes["scatter"], [operand])
    return array(operand.dtype, operand.dims)


def scalar_map(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    callee = attributes["to_apply"]
    require_same_dims(operands)
    require_parameters(callee, [array(operand.dtype) for operand in operands])
    result = callee.root.shape
    require(result.dtype.kind != "other" and not result.dims, "%{} must return a scalar, not {}", callee.name, result)
    return array(result.dtype, operands[0].dims)


def sort(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    dimensions = attributes["dimensions"]
    require_same_dims(operands)
    require(len(dimensions) == 1, "dimensions={} must name one dimension", dimensions)
    require_dimensions("dimensions", dimensions, operands[0].rank)
    pairs = [array(operand.dtype) for operand in operands for _ in range(2)]
    require_signature(attributes["to_apply"], pairs, array(dtypes.PRED))
    return one_or_tuple(array(operand.dtype, operand.dims) for operand in operands)


def topk(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    source, k = operands[0], attributes["k"]
    require(source.dims and 0 <= k <= source.dims[-1], "k={} does not fit in the last dimension of {}", k, source)
    dims = (*source.dims[:-1], k)
    return tuple_of([array(source.dtype, dims), array(dtypes.S32, dims)])
