"""Shape rules of the ops that are shorthand for a loop or a formula."""

from hlo.attributes import Verbatim
from hlo.errors import VerifyError
from hlo.ops.checks import (
    Attributes,
    Operands,
    one_or_tuple,
    require,
    require_compatible,
    require_dimensions,
    require_parameters,
    without,
)
from hlo.shape import Shape, array, tuple_of


def scan(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    """The body takes one slice of each input and then the carries; it gives slices of the outputs and the carries."""
    body, dimensions, carried = attributes["to_apply"], attributes["dimensions"], attributes["num_carries"]
    require(0 <= carried < len(operands), "num_carries={} must leave at least one input", carried)
    require(len(dimensions) == 1, "dimensions={} must name one dimension", dimensions)
    inputs, carries = operands[: len(operands) - carried], operands[len(operands) - carried :]
    for shape in inputs:
        require_dimensions("dimensions", dimensions, shape.rank)
    (dimension,) = dimensions
    length = inputs[0].dims[dimension]
    require(all(shape.dims[dimension] == length for shape in inputs), "every input must have length {}", length)
    require_parameters(body, [*(array(shape.dtype, without(shape.dims, dimensions)) for shape in inputs), *carries])
    results = body.root.shape.elements or (body.root.shape,)
    require(len(results) >= carried, "%{} must return the {} carries", body.name, carried)
    slices = results[: len(results) - carried]
    for result, carry in zip(results[len(slices) :], carries):
        require_compatible("a new carry", result, carry)
    fits = all(shape.dtype.kind != "other" and dimension <= shape.rank for shape in slices)
    require(fits, "each output of %{} must be an array of rank {} or more", body.name, dimension)
    outputs = (array(shape.dtype, (*shape.dims[:dimension], length, *shape.dims[dimension:])) for shape in slices)
    return one_or_tuple([*outputs, *carries])


def epsilon(attributes: Attributes) -> float:
    value: Verbatim = attributes["epsilon"]
    try:
        return float(value.text)
    except ValueError:
        raise VerifyError(f"epsilon={value.text} must be a number") from None


def _input_and_vector(x: Shape, vectors: Operands, attributes: Attributes) -> tuple[Shape, Shape]:
    epsilon(attributes)
    require_dimensions("feature_index", (attributes["feature_index"],), x.rank)
    vector = array(x.dtype, [x.dims[attributes["feature_index"]]])
    for shape in vectors:
        require_compatible("a vector of features", shape, vector)
    return array(x.dtype, x.dims), vector


def batch_norm_inference(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return _input_and_vector(operands[0], operands[1:], attributes)[0]


def batch_norm_training(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    x, vector = _input_and_vector(operands[0], operands[1:], attributes)
    return tuple_of([x, vector, vector])


def batch_norm_grad(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    require_compatible("the gradient", operands[-1], operands[0])
    return batch_norm_training(operands[:-1], attributes, stated)
