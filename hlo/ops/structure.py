"""Shape rules of tuples, calls, control flow and the ops that carry state."""

from hlo import dtypes
from hlo.custom_calls import FACTORIZATIONS, IDENTITY_TARGETS
from hlo.ops.checks import (
    Attributes,
    Operands,
    given,
    one_or_tuple,
    require,
    require_compatible,
    require_dimensions,
    require_parameters,
    require_signature,
)
from hlo.ops.linear import factorization
from hlo.shape import Shape, array, tuple_of

_GENERATORS = ("rng_default", "rng_philox", "rng_three_fry")


def make_tuple(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return tuple_of(operands)


def first_operand(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return operands[0]


def get_tuple_element(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    source, index = operands[0], attributes["index"]
    require(0 <= index < len(source.elements), "{} has no element {}", source, index)
    element: Shape = source.elements[index]
    return element


def call(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return _result_of("to_apply", operands, attributes)


def fusion(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return _result_of("calls", operands, attributes)


def _result_of(key: str, operands: Operands, attributes: Attributes) -> Shape:
    require_parameters(attributes[key], operands)
    result: Shape = attributes[key].root.shape
    return result


def custom_call(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    target = attributes["custom_call_target"]
    if target in FACTORIZATIONS:
        return factorization(target, operands, given(stated))
    return one_or_tuple(operands) if target in IDENTITY_TARGETS else given(stated)


def while_loop(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    require_signature(attributes["condition"], operands, array(dtypes.PRED))
    require_signature(attributes["body"], operands, operands[0])
    return operands[0]


def conditional(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    selector, *arguments = operands
    if "branch_computations" in attributes:
        branches = attributes["branch_computations"]
    else:
        branches = [attributes[key] for key in ("true_computation", "false_computation") if key in attributes]
    require(len(branches) == len(arguments), "{} operands need as many branches, not {}", len(arguments), len(branches))
    by_predicate = selector.dtype is dtypes.PRED and len(branches) == 2
    by_index = selector.dtype is dtypes.S32 and "branch_computations" in attributes
    valid = (by_predicate or by_index) and not selector.dims
    require(valid, "the selector must be pred[] for two branches, or s32[] for branch_computations, not {}", selector)
    result: Shape = branches[0].root.shape
    for branch, argument in zip(branches, arguments):
        require_signature(branch, [argument], result)
    return result


def token(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return array(dtypes.TOKEN)


def device_number(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    return array(dtypes.U32)


def dimension_size(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    require(len(attributes["dimensions"]) == 1, "dimensions={} must name one dimension", attributes["dimensions"])
    require_dimensions("dimensions", attributes["dimensions"], operands[0].rank)
    return array(dtypes.S32)


def rng_bit_generator(operands: Operands, attributes: Attributes, stated: Shape | None) -> Shape:
    result = given(stated)
    require(len(result.elements) == 2, "the result must be a tuple of the new state and the bits, not {}", result)
    algorithm, bits = attributes["algorithm"], result.elements[1]
    require(algorithm in _GENERATORS, "algorithm={} must be one of {}", algorithm, _GENERATORS)
    require(bits.dtype.kind in ("signed", "unsigned", "float"), "the bits must be an array of numbers, not {}", bits)
    state = operands[0]
    is_state = state.rank == 1 and state.dtype.bits >= 32 and state.nbytes in (16, 24)
    require(is_state, "the state must be 128 or 192 bits, such as u64[2], not {}", state)
    require_compatible("the new state", result.elements[0], state)
    return result
