"""Identities of arithmetic. Those on floats keep NaN, infinity and the sign of zero; integers wrap."""

import math

import ml_dtypes

from hlo.builder import Builder
from hlo.dtypes import DType
from hlo.ir import Instruction
from hlo.kernel.lower.reductions import combiner_opcode
from hlo.ops import ELEMENTWISE, OPS
from hlo.passes.simplify.match import either_order, is_positive_zero, splat_value
from hlo.passes.simplify.ranges import dtype_range
from hlo.passes.simplify.rewriter import RuleSet

RULES = RuleSet()

_SHIFTS = ("shift-left", "shift-right-logical", "shift-right-arithmetic")


@RULES.exact(*(opcode for opcode in sorted(ELEMENTWISE) if OPS[opcode].commutative))
def constant_to_the_right(root: Instruction, build: Builder) -> Instruction | None:
    """c + x -> x + c, so that other rules look for a constant in one place."""
    left, right = root.operands
    if splat_value(left) is None or splat_value(right) is not None:
        return None
    return build.op(root.opcode, right, left, shape=root.shape, **root.attributes)


def _limits(dtype: DType) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtype.is_float else dtype_range(dtype)


def _all_ones(dtype: DType) -> int:
    return -1 if dtype.kind == "signed" else dtype_range(dtype)[1]


def is_identity(opcode: str, constant: Instruction) -> bool:
    """Whether `opcode(x, constant)` has the bits of x, for every x."""
    value, dtype = splat_value(constant), constant.dtype
    if value is None:
        return False
    match opcode:
        case "add":  # -0.0 + 0.0 is 0.0, so the identity for floats is -0.0
            return value == 0 and not (dtype.is_float and is_positive_zero(constant))
        case "multiply" | "divide" | "power":
            return value == 1
        case "maximum" | "minimum":
            return value == _limits(dtype)[opcode == "minimum"]
        case "and":
            return value == _all_ones(dtype)
    return opcode in ("subtract", "or", "xor", *_SHIFTS) and is_positive_zero(constant)


@RULES.exact("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "and", "or", "xor", *_SHIFTS)
def identity_element(root: Instruction, build: Builder) -> Instruction | None:
    """x * 1, max(x, -inf), x & true and the like -> x"""
    return root.operands[0] if is_identity(root.opcode, root.operands[1]) else None


@RULES.exact("multiply", "and", "or")
def absorbing_element(root: Instruction, build: Builder) -> Instruction | None:
    """x * 0 -> 0, x & 0 -> 0 and x | true -> true, but not for floats, where NaN * 0 is NaN."""
    if root.dtype.is_float or root.dtype.is_complex:
        return None
    absorbing = _all_ones(root.dtype) if root.opcode == "or" else 0
    return root.operands[1] if splat_value(root.operands[1]) == absorbing else None


@RULES.exact("add")
def add_zero_to_sum(root: Instruction, build: Builder) -> Instruction | None:
    """x + 0.0 -> x, where x is a sum that includes 0.0 and so is never -0.0."""
    x, zero = root.operands
    is_sum = x.opcode == "add" or (x.opcode == "reduce" and combiner_opcode(x.attributes["to_apply"]) == "add")
    return x if is_sum and is_positive_zero(zero) and is_positive_zero(x.operands[1]) else None


@RULES.exact("and", "or", "maximum", "minimum", "subtract", "xor")
def same_operand_twice(root: Instruction, build: Builder) -> Instruction | None:
    """max(x, x) -> x and the like; x - x and x ^ x -> 0, but not for floats."""
    x, y = root.operands
    if x is not y:
        return None
    if root.opcode not in ("subtract", "xor"):
        return x
    return None if root.dtype.is_float or root.dtype.is_complex else build.splat_like(root, 0)


@RULES.exact("negate", "not")
def undone_by_itself(root: Instruction, build: Builder) -> Instruction | None:
    """-(-x) -> x and ~~x -> x"""
    (x,) = root.operands
    return x.operands[0] if x.opcode == root.opcode else None


@RULES.exact("add")
def add_of_negation(root: Instruction, build: Builder) -> Instruction | None:
    """x + -y -> x - y"""
    for x, negation in either_order(root):
        if negation.opcode == "negate":
            return build.op("subtract", x, negation.operands[0], shape=root.shape)
    return None


@RULES.exact("add", "multiply")
def merge_integer_constants(root: Instruction, build: Builder) -> Instruction | None:
    """(x + a) + b -> x + (a + b), and the same for a product. Floats would round differently."""
    inner, b = root.operands
    if not root.dtype.is_integer or inner.opcode != root.opcode:
        return None
    x, a = inner.operands
    if splat_value(a) is None or splat_value(b) is None or splat_value(x) is not None:
        return None
    return build.op(root.opcode, x, build.op(root.opcode, a, b))


@RULES.exact("divide")
def divide_by_power_of_two(root: Instruction, build: Builder) -> Instruction | None:
    """x / 2**k -> x * 2**-k. Both round the same real number. Any other divisor stays, to round correctly."""
    x, divisor = root.operands
    value = splat_value(divisor)
    if value is None or not root.dtype.is_float or abs(math.frexp(value)[0]) != 0.5:
        return None
    limits = ml_dtypes.finfo(root.dtype.numpy)
    if not all(float(limits.smallest_normal) <= abs(power) <= float(limits.max) for power in (value, 1 / value)):
        return None
    return build.op("multiply", x, build.splat_like(x, 1 / value), shape=root.shape)


@RULES.rounding("power")
def small_whole_power(root: Instruction, build: Builder) -> Instruction | None:
    """x**2 -> x * x, x**3 -> x * x * x and x**-1 -> 1 / x"""
    x, exponent = root.operands
    value = splat_value(exponent)
    if not root.dtype.is_float or value not in (-1, 2, 3):
        return None
    if value == -1:
        return build.op("divide", build.splat_like(x, 1), x)
    square = build.op("multiply", x, x)
    return square if value == 2 else build.op("multiply", square, x)


@RULES.exact("real", "imag")
def part_of_complex(root: Instruction, build: Builder) -> Instruction | None:
    """real(complex(a, b)) -> a and imag(complex(a, b)) -> b"""
    (x,) = root.operands
    return x.operands[root.opcode == "imag"] if x.opcode == "complex" else None
