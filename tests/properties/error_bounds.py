"""The oracle's result for a module, with a bound on how far each element of a correct result can be from it.

One tolerance cannot serve random programs: a sum that cancels, or a comparison of two nearly equal numbers, turns a
permitted rounding into any difference at all. So each op passes on the errors of its operands and adds its own. Most
bounds stay at zero or a few units in the last place. An infinite bound means that the element could be anything.
"""

import itertools
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.builder import combiner
from hlo.comparison import Mismatch
from hlo.dtypes import DType
from hlo.evaluate import Array, evaluate_instruction, flatten
from hlo.ir import Computation, Instruction, Module, branches, post_order
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.ops import ELEMENTWISE
from hlo.shape import Shape


class Freedom(Enum):
    """What the implementation under test may do differently from the oracle."""

    NONE = "nothing, but for NaN payloads: it is the oracle, run on a rewritten module"
    STRICT = "order its sums, use TF32 and approximate library functions"
    DEFAULT = "also contract multiplies into adds, and skip the rounding of 16-bit floats"


class Bounded(NamedTuple):
    value: Array
    error: Array  # f64, of the same shape
    zeros_are_signed: bool = True  # after a sum or a library function, a zero may have either sign


Value: TypeAlias = Any  # a Bounded, or a list of values for a tuple

_MOVES_ALL = ("broadcast", "reshape", "transpose", "slice", "reverse", "copy", "pad", "concatenate", "bitcast")
_MOVES_FIRST = {"gather": 1, "dynamic-slice": 1, "dynamic-update-slice": 2}  # the other operands are indices
_CORRECTLY_ROUNDED = frozenset(
    {"add", "subtract", "multiply", "divide", "remainder", "fma", "sqrt", "negate", "abs", "sign"}
    | {"maximum", "minimum", "clamp", "ceil", "floor", "round-nearest-afz", "round-nearest-even"}
    | {"complex", "real", "imag", "convert", "bitcast-convert", "reduce-precision"}
)
_SEES_SIGN_OF_ZERO = frozenset({"divide", "rsqrt", "power", "atan2", "bitcast-convert"})
_NOT_MONOTONIC = frozenset({"sine", "cosine", "tan", "remainder", "atan2", "power", "divide"})
_LIBRARY_ULPS = 8
_TF32_EPSILON = 2.0**-10
_HUGE = 1e30  # stands for infinity where products must stay finite; a bound near it becomes infinite


def run(module: Module, arguments: Sequence[Array], freedom: Freedom) -> list[Bounded]:
    """The flat results for these flat arguments."""
    leaves = (_exact(np.asarray(x)) for x in arguments)

    def nested(shape: Shape) -> Value:
        return [nested(element) for element in shape.elements] if shape.is_tuple else next(leaves)

    with np.errstate(all="ignore"):
        return _leaves(_Tracker(freedom).call(module.entry, [nested(p.shape) for p in module.entry.parameters]))


def _leaves(value: Value) -> list[Bounded]:
    return [leaf for element in value for leaf in _leaves(element)] if isinstance(value, list) else [value]


def _exact(value: Array) -> Bounded:
    return Bounded(value, np.zeros(value.shape))


def _unknown(value: Value) -> Value:
    if isinstance(value, list):
        return [_unknown(element) for element in value]
    return Bounded(value.value, np.full(value.value.shape, np.inf))


def _is_inexact_type(x: Array) -> bool:
    return x.dtype.kind not in "biu"


def _wide(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if _is_inexact_type(x) else x


def _info(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtypes.component(dtype).numpy)


def _working_epsilon(dtype: DType) -> float:
    """Of the type that an op computes in."""
    return min(float(_info(dtype).eps), 2.0**-23)


def _distance(x: Array, y: Array) -> Array:
    if not _is_inexact_type(x):
        return np.where(x == y, 0, np.inf)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _magnitude(x: Array, non_finite: float = 0) -> Array:
    return np.nan_to_num(np.abs(_wide(x)), nan=non_finite, posinf=non_finite).astype(np.float64)


def _in_f64(op: Instruction, operands: Sequence[Array], **attributes: Any) -> Array:
    """The op with a result of 64-bit floats, if it is of floats at all."""
    dtype = dtypes.F64 if op.dtype.is_float else dtypes.C128 if op.dtype.is_complex else op.dtype
    return _in_type(op, dtype, operands, **attributes)


def _in_type(op: Instruction, dtype: DType, operands: Sequence[Array], **attributes: Any) -> Array:
    twin = Instruction(op.opcode, op.shape.with_dtype(dtype), (), op.attributes | attributes)
    twin.operands = op.operands  # a bitcast reads its operand's layout; the twin is no user of it
    return np.asarray(evaluate_instruction(twin, operands))


class _Tracker:
    def __init__(self, freedom: Freedom) -> None:
        self.freedom = freedom

    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        values = dict(zip(computation.parameters, arguments, strict=True))
        for op in post_order([computation.root], lambda instruction: instruction.operands):
            if op not in values:
                values[op] = self.apply(op, [values[operand] for operand in op.operands])
        return values[computation.root]

    def apply(self, op: Instruction, operands: list[Value]) -> Value:
        match op.opcode:
            case "tuple":
                return operands
            case "get-tuple-element":
                return operands[0][op.attributes["index"]]
            case "opt-barrier" | "custom-call":
                return operands[0]
            case "call" | "fusion":
                return self.call(op.callees()[0], operands)
            case "while":
                return self.loop(op, operands[0])
            case "conditional":
                selector, *arguments = operands
                number = int(not selector.value) if selector.value.dtype == bool else int(selector.value)
                number = number if 0 <= number < len(arguments) else -1
                result = self.call(branches(op)[number], [arguments[number]])
                return _unknown(result) if selector.error else result
        return self.compute(op, operands)

    def loop(self, op: Instruction, state: Value) -> Value:
        while True:
            again = self.call(op.attributes["condition"], [state])
            if again.error or not again.value:
                return _unknown(state) if again.error else state
            state = self.call(op.attributes["body"], [state])

    def compute(self, op: Instruction, operands: list[Bounded]) -> Value:
        result = evaluate_instruction(op, [x.value for x in operands])
        signed = all(x.zeros_are_signed for x in operands)
        combine = None if op.shape.is_tuple else op.attributes.get("to_apply")
        if op.opcode in _MOVES_ALL or op.opcode in _MOVES_FIRST:
            error = _moved_error(op, operands)
        elif op.opcode in ELEMENTWISE:
            error = self.elementwise_error(op, operands, np.asarray(result))
            signed &= self.freedom is Freedom.NONE or not _is_approximate(op)
        elif op.opcode in ("dot", "convolution"):
            error, signed = self.product_error(op, operands, result), signed and self.freedom is Freedom.NONE
        elif op.opcode in ("reduce", "reduce-window", "scatter", "select-and-scatter") and not op.shape.is_tuple:
            opcode = combiner_opcode(combine or op.attributes["scatter"])
            error, signed = self.combined_error(op, opcode, operands, result), signed and self.freedom is Freedom.NONE
        else:
            return _all_or_nothing(op.shape, operands, flatten(result), signed)
        error = np.where(error < _HUGE * 1e-10, error, np.inf)
        return Bounded(np.asarray(result), np.broadcast_to(error, op.dims), signed or not _is_inexact_type(result))

    def elementwise_error(self, op: Instruction, operands: list[Bounded], result: Array) -> Array:
        if op.opcode == "select":
            predicate, x, y = operands
            return np.where(predicate.error, np.inf, np.where(predicate.value, x.error, y.error))
        if op.opcode == "bitcast-convert":
            doubt = _is_doubtful(operands[0]) | (operands[0].error > 0)
            doubt = (
                doubt.any(-1) if doubt.ndim > result.ndim else doubt[..., None] if doubt.ndim < result.ndim else doubt
            )
            return np.where(doubt, np.inf, 0)
        inherited = sum((x.error for x in operands), np.zeros(op.dims))
        error = _spread_over_corners(op, operands) if inherited.any() else np.zeros(op.dims)
        if op.opcode in _SEES_SIGN_OF_ZERO or op.attributes.get("order") == "TOTAL":
            watched = operands[1:] if op.opcode == "divide" else operands
            for x in watched:
                error = np.where(_is_doubtful(x, nan_too=op.opcode == "compare"), np.inf, error)
        if _is_inexact_type(result):
            error = error + self.rounding_error(op, operands, result, inherited > 0)
        return np.where(np.isinf(inherited), np.inf, error)

    def rounding_error(self, op: Instruction, operands: list[Bounded], result: Array, disturbed: Array) -> Array:
        """What the op itself may add to the errors of its operands."""
        info, size = _info(op.dtype), _magnitude(result)
        epsilon = float(info.eps)
        if op.opcode == "reduce-precision":
            return np.where(disturbed, size * max(epsilon, 2.0 ** -op.attributes["mantissa_bits"]), 0)
        error, varies = size * epsilon + float(info.smallest_normal), disturbed
        unrounded = _in_f64(op, [_wide(x.value) for x in operands])
        if self.freedom is not Freedom.NONE and _is_approximate(op):
            argument = max(_magnitude(x.value).max(initial=0) for x in operands) if op.dtype.is_complex else 0
            growth = _LIBRARY_ULPS + _magnitude(operands[-1].value) + np.abs(np.log(size + (size == 0)))
            error, varies = error + _working_epsilon(op.dtype) * (growth * size + 4 + argument**2), np.True_
            for x in operands:  # the formulas for complex numbers meet infinities in different ways
                error = np.where(np.isfinite(_wide(x.value)) | (x.value.dtype.kind != "c"), error, np.inf)
        elif op.opcode == "convert":
            if self.freedom is not Freedom.NONE and op.dtype.bits < 32:  # it may round once, or by way of f32
                varies = varies | (_distance(unrounded, _wide(unrounded.astype(np.float32))) > 0)
        elif self.freedom is Freedom.DEFAULT:
            if op.dtype.bits < 32 or op.opcode == "multiply":
                varies = varies | (_distance(unrounded, _wide(result)) > 0)
            if op.dtype is dtypes.F64 and op.opcode == "multiply":
                varies = varies | (_distance(result, _wide(result.astype(np.float32))) > 0)
        may_overflow = np.isfinite(unrounded) & (np.abs(unrounded) > 0.9 * float(info.max))
        return np.where(varies, np.where(may_overflow, np.inf, error), 0)

    def product_error(self, op: Instruction, operands: list[Bounded], result: Array) -> Array:
        x, y = operands

        def product(a: Array, b: Array) -> Array:
            return _in_type(op, dtypes.F64, [a, b])

        error = np.zeros(op.dims)
        if x.error.any() or y.error.any():
            dx, dy = np.minimum(x.error, _HUGE), np.minimum(y.error, _HUGE)
            error = product(dx, _magnitude(y.value, _HUGE) + dy + 1e-9) + product(_magnitude(x.value, _HUGE) + 1e-9, dy)
        if not _is_inexact_type(result):
            return np.where(error, np.inf, 0)
        if op.opcode == "convolution" and not np.isfinite(_wide(y.value)).all():
            return np.full(op.dims, np.inf)  # padding may be skipped, or may be zeros that meet an infinity
        total = product(_magnitude(x.value), _magnitude(y.value))
        may_use_tf32 = x.value.dtype == np.float32 and "highest" not in op.attributes.get("operand_precision", ())
        if may_use_tf32 and self.freedom is not Freedom.NONE and not (_is_coarse(x, 10) and _is_coarse(y, 10)):
            error = error + 2 * _TF32_EPSILON * total
            if max(_magnitude(x.value).max(initial=0), _magnitude(y.value).max(initial=0)) > _HUGE:
                error = np.full(op.dims, np.inf)  # the largest floats round up to infinity in TF32
        exact = _is_on_grid(x, 2**-5) and _is_on_grid(y, 2**-5)
        return self.summed_error(op, result, error, total, exact)

    def combined_error(self, op: Instruction, opcode: str | None, operands: list[Bounded], result: Array) -> Array:
        """For a reduction, or a scatter, which steers by one of its operands."""
        steering = {"scatter": 1, "select-and-scatter": 0}.get(op.opcode)
        if steering is not None and (operands[steering].error.any() or np.isnan(_wide(operands[steering].value)).any()):
            return np.full(op.dims, np.inf)

        def combined(how: str, arrays: list[Array]) -> Array:
            if steering is not None:
                arrays[steering] = operands[steering].value
            key = "scatter" if op.opcode == "select-and-scatter" else "to_apply"
            return _in_type(op, dtypes.F64, arrays, **{key: combiner(how, dtypes.F64)})

        is_sum = opcode == "add" and _is_inexact_type(result)
        error = combined("add" if is_sum else "maximum", [x.error for x in operands])
        if not is_sum:
            if opcode == "multiply" and _is_inexact_type(result):
                return np.full(op.dims, np.inf)
            return error
        total = combined("add", [_magnitude(x.value) for x in operands])
        exact = all(_is_on_grid(x, 2**-10) for number, x in enumerate(operands) if number != steering)
        error = self.summed_error(op, result, error, total, exact)
        if steering is not None and op.dtype.bits < 32 and self.freedom is not Freedom.NONE:
            terms = combined("add", [np.ones(x.value.shape) for x in operands])  # atomics round after each
            error = error + np.where(terms > 2, terms * total * float(_info(op.dtype).eps), 0)
        return error

    def summed_error(self, op: Instruction, result: Array, error: Array, total: Array, on_grid: bool) -> Array:
        """Adds the rounding of a sum whose terms have magnitudes that come to `total`."""
        info = _info(op.dtype)
        exact = on_grid & (total < 2**13) & (error == 0)  # then f32 holds every partial sum
        working = 2.0**-52 if self.freedom is Freedom.NONE else _working_epsilon(op.dtype)
        error = error + np.where(exact, 0, 16 * working * total)
        rounds = (error > 0) | (self.freedom is Freedom.DEFAULT and op.dtype.bits < 32)
        if self.freedom is Freedom.NONE and op.dtype.bits < 64:
            rounds = error > _magnitude(result) * float(info.eps) * 2.0**-20
            error = np.where(rounds, error, 0)
        error = error + np.where(rounds, _magnitude(result) * float(info.eps) + float(info.smallest_normal), 0)
        return np.where(total > 0.9 * float(info.max), np.inf, error)


def _is_approximate(op: Instruction) -> bool:
    on_complex = op.operands[0].dtype.is_complex and op.opcode not in ("real", "imag", "add", "subtract")
    return on_complex or (op.dtype.is_float and op.opcode not in _CORRECTLY_ROUNDED)


def _is_doubtful(x: Bounded, nan_too: bool = True) -> Array:
    """Where even an exact value leaves its bits open."""
    if not _is_inexact_type(x.value):
        return np.zeros(x.value.shape, bool)
    return np.asarray((np.isnan(_wide(x.value)) & nan_too) | ((x.value == 0) & (not x.zeros_are_signed)))


def _is_on_grid(x: Bounded, spacing: float) -> bool:
    steps = _magnitude(x.value) / spacing
    return bool((steps == np.round(steps)).all())


def _is_coarse(x: Bounded, mantissa_bits: int) -> bool:
    fraction = np.frexp(_magnitude(x.value))[0] * 2 ** (mantissa_bits + 1)
    return not x.error.any() and bool((fraction == np.round(fraction)).all())


def _moved_error(op: Instruction, operands: list[Bounded]) -> Array:
    count = _MOVES_FIRST.get(op.opcode, len(operands))
    if any(index.error.any() for index in operands[count:]):
        return np.full(op.dims, np.inf)
    return _in_type(op, dtypes.F64, [x.error for x in operands[:count]] + [x.value for x in operands[count:]])


def _spread_over_corners(op: Instruction, operands: list[Bounded]) -> Array:
    """How far the result moves when each operand is at either end of its interval."""
    centres = [_wide(x.value) for x in operands]
    ends = [
        (centre - x.error, centre + x.error) if _is_inexact_type(centre) and x.error.any() else (centre,)
        for centre, x in zip(centres, operands)
    ]
    middle = _in_f64(op, centres)
    error = np.zeros(op.dims)
    for corner in itertools.product(*ends):
        error = np.maximum(error, _distance(_in_f64(op, corner), middle))
    last = operands[-1]
    if op.opcode == "compare" and _is_inexact_type(centres[0]):  # the two sides may meet between the corners
        error = np.where(np.abs(centres[0] - centres[1]) < operands[0].error + last.error, np.inf, error)
    if op.opcode in _NOT_MONOTONIC or (op.dtype is dtypes.PRED and op.opcode == "convert"):
        for centre, x in zip(centres[op.opcode == "divide" :], operands[op.opcode == "divide" :]):
            limit = 0.1 if op.opcode in ("sine", "cosine", "tan") else 0.25 * _magnitude(centre, np.inf)
            error = np.where(x.error > limit, np.inf, error)
    if op.opcode == "remainder" and op.dtype.is_float:
        drift = operands[0].error + last.error * np.abs(centres[0] / centres[1])
        error = np.where(4 * drift > np.abs(centres[1]), np.inf, error)
    return error * 2 if op.operands[0].dtype.is_complex else error


def _all_or_nothing(shape: Shape, operands: list[Bounded], results: list[Array], signed: bool) -> Value:
    """For sorts and the like, where any doubt about one element can move all the others."""
    in_doubt = any(x.error.any() or _is_doubtful(x).any() for x in operands)
    error = np.inf if in_doubt else 0.0
    values = [Bounded(np.asarray(x), np.full(x.shape, error), signed and not shape.is_tuple) for x in results]
    return values if shape.is_tuple else values[0]


def first_violation(actual: Sequence[Array], expected: Sequence[Bounded]) -> Mismatch | None:
    """The first element that is out of bounds."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.value.dtype, theirs.value.shape), f"result {number}"
        with np.errstate(all="ignore"):
            wrong = _distance(_wide(ours), _wide(theirs.value)) > theirs.error
            if theirs.zeros_are_signed and _wide(ours).dtype == np.float64:
                is_zero = (theirs.value == 0) & (theirs.error == 0)
                wrong |= is_zero & (np.signbit(_wide(ours)) != np.signbit(_wide(theirs.value)))
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            wanted = f"{theirs.value[at]!s} within {theirs.error[at]:.3g}"
            return Mismatch(number, at, ours[at], wanted, int(np.count_nonzero(wrong)), wrong.size)
    return None
