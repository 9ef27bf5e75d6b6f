"""The C for each elementwise op, on vectors.

A value of 32 bits or fewer has a lane of 32. A narrow integer is kept extended to the lane, a bf16 is the f32 of equal
value, and other narrow floats are their bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from hlo.backends.cpu.writer import Writer
from hlo.dtypes import BF16, F16, F32, F64, PRED, DType
from hlo.errors import UnsupportedError
from hlo.kernel.ir import Compute, Constant
from hlo.kernel.lower.graph import is_narrow


def width(dtype: DType) -> int:
    return max(dtype.bits, 32)


def vector_type(dtype: DType) -> str:
    if dtype is PRED:
        return "pred"
    letter = "f" if dtype in (BF16, F32, F64) else "s" if dtype.kind == "signed" else "u"
    return f"{letter}{width(dtype)}"


def bits_type(dtype: DType) -> str:
    return f"u{width(dtype)}"


def memory_type(dtype: DType) -> str:
    return f"uint{8 * dtype.itemsize}_t"


def from_bits(dtype: DType, bits: str) -> str:
    """The value whose bits, as memory holds them, are the low bits of each lane."""
    if dtype is PRED:
        return f"convert(pred, {bits} != 0)"
    if dtype is BF16:
        return f"(f32)({bits} << 16)"
    if dtype.kind == "unsigned":
        return bits
    return _wrapped(dtype, f"({vector_type(dtype)}){bits}")


def to_bits(dtype: DType, value: str) -> str:
    if dtype is PRED:
        return f"(convert(u32, {value}) & 1)"
    if dtype is BF16:
        return f"((u32){value} >> 16)"
    if dtype.kind == "signed" and dtype.bits < 32:
        return f"((u32){value} & {(1 << dtype.bits) - 1})"
    return f"({bits_type(dtype)}){value}"


def select(dtype: DType, mask: str, inside: str, outside: str) -> str:
    if dtype is PRED:
        return f"(convert(pred, {mask}) & {inside}) | (~convert(pred, {mask}) & {outside})"
    return f"select{width(dtype)}({vector_type(dtype)}, {mask}, {inside}, {outside})"


def constant(node: Constant) -> str:
    dtype, kind = node.dtype, vector_type(node.dtype)
    if dtype is PRED:
        return f"splat(pred, {-int(node.value)})"
    if dtype.is_integer:
        return _integer(dtype, int(node.value))
    if kind[0] == "f" and np.isfinite(value := float(node.value)):
        return f"splat({kind}, {value!r})"
    return from_bits(dtype, f"splat({bits_type(dtype)}, {int.from_bytes(node.bits, 'little'):#x})")


def _integer(dtype: DType, value: int) -> str:
    return f"splat({vector_type(dtype)}, {value if abs(value) < 2**31 else f'{value % 2**64:#x}'})"


def _wrapped(dtype: DType, value: str) -> str:
    spare = 32 - dtype.bits
    if not dtype.is_integer or spare <= 0:
        return value
    return f"(({value}) << {spare} >> {spare})" if dtype.kind == "signed" else f"(({value}) & {(1 << dtype.bits) - 1})"


@dataclass
class _Op:
    node: Compute
    operands: Sequence[str]
    varies: bool  # whether the lanes can differ
    out: Writer

    @property
    def source(self) -> DType:
        return self.node.operands[-1].dtype

    def format(self, template: str, operands: Sequence[str] | None = None) -> str:
        dtype = self.source
        return template.format(*(operands or self.operands), T=vector_type(dtype), W=width(dtype), B=dtype.bits)

    def by_lane(self, template: str) -> str:
        """An op that has only a scalar form."""
        value = self.format(template, [f"{name}[{'lane' if self.varies else 0}]" for name in self.operands])
        kind = vector_type(self.node.dtype)
        return f"lanewise({kind}, LANES, {value})" if self.varies else f"splat({kind}, {value})"

    def known_right(self) -> int | None:
        right = self.node.operands[1]
        return int(right.value) if isinstance(right, Constant) else None


Rule = str | Callable[[_Op], str]


def _scalar(template: str) -> Rule:
    return lambda op: op.by_lane(template)


def _compare(op: _Op) -> str:
    operator = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}[op.node.attribute("direction")]
    key = "-{0}" if op.source is PRED else "{0}"
    if op.source.is_float and op.node.attribute("order") == "TOTAL":
        at_top = f"(f32)(({to_bits(op.source, '{0}')}) << {32 - op.source.bits})"
        key = f"total_order_f32({at_top})" if is_narrow(op.source) else "total_order_{T}({0})"
    x, y = (op.format(key, [operand]) for operand in op.operands)
    return f"convert(pred, {x} {operator} {y})"


def _float8_format(dtype: DType) -> str:
    """The `Format` of narrow.h."""
    info = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        largest, overflow, nan = np.array([info.max, np.inf, np.nan]).astype(dtype.numpy).view(np.uint8)
    return f"(Format){{{dtype.bits}, {info.nmant}, {1 - info.minexp}, {largest}, {overflow}, {nan}}}"


def _convert(op: _Op) -> str:
    (x,), source, target = op.operands, op.source, op.node.dtype
    if is_narrow(source):
        x = x if source is BF16 else f"from_f16({x})" if source is F16 else f"decode({x}, {_float8_format(source)})"
        x, source = x if source is BF16 else op.out.let("f32", x), F32
    if target is PRED:
        return f"convert(pred, {x} != 0)"
    if source.is_float and target.is_integer:
        return _saturated(op.out, x, source, target)
    if source is PRED:
        x = f"convert(s32, -{x})"
    if source is target:
        return x
    if target is F64 and vector_type(source) in ("s32", "pred"):
        return f"f64_from_s32({x})"
    if not is_narrow(target):
        return _wrapped(target, f"convert({vector_type(target)}, {x})")
    if source is not F32:
        x = f"rounded_to_odd({x})" if source is F64 and target is not BF16 else f"convert(f32, {x})"
    return f"to_{target}({x})" if target.bits == 16 else f"encode({x}, {_float8_format(target)})"


def _saturated(out: Writer, x: str, source: DType, target: DType) -> str:
    limits, kind = ml_dtypes.iinfo(target.numpy), vector_type(target)
    low, past = (f"splat({source}, {float(limit)!r})" for limit in (limits.min, limits.max + 1))
    inside = out.let(source.name, select(source, f"{x} < {past}", f"at_least_{source}({low}, {x})", f"({source}){{0}}"))
    return select(target, f"{x} >= {past}", _integer(target, limits.max), f"convert({kind}, {inside})")


def _reduce_precision(op: _Op) -> str:
    (x,), dtype, info = op.operands, op.source, np.finfo(op.source.numpy)
    exponent_bits, dropped = op.node.attribute("exponent_bits"), info.nmant - op.node.attribute("mantissa_bits")
    value = x
    if dropped > 0:
        value = op.out.let(dtype.name, f"({dtype})(round_bits((u{dtype.bits}){x}, {dropped}) << {dropped})")
    if exponent_bits < info.nexp:
        bias, size = (1 << (exponent_bits - 1)) - 1, op.out.let(dtype.name, f"abs_{dtype}({value})")
        small = select(dtype, f"{size} < splat({dtype}, 0x1p{1 - bias})", f"({dtype}){{0}}", size)
        large = select(dtype, f"{size} >= splat({dtype}, 0x1p{bias + 1})", f"splat({dtype}, __builtin_inf())", small)
        value = f"copysign_{dtype}({large}, {x})"
    return select(dtype, f"{x} != {x}", x, value)


def _division(operator: str, function: str) -> Rule:
    def rule(op: _Op) -> str:
        if (op.known_right() or 0) > 0:
            return f" {operator} ".join(op.operands)
        return op.by_lane(f"{function}_{op.source.kind}({{0}}, {{1}})")

    return rule


def _shift(operator: str) -> Rule:
    def rule(op: _Op) -> str:
        dtype, (x, count), known = op.source, op.operands, op.known_right()
        kind, bits = vector_type(dtype), bits_type(dtype)
        if known is not None and 0 <= known < dtype.bits:
            return f"({kind})({to_bits(dtype, x)} {operator} {known})"
        shifted = f"{to_bits(dtype, x)} {operator} (({bits}){count} & {width(dtype) - 1})"
        return f"({kind})(({shifted}) & ({bits})(({bits}){count} < {dtype.bits}))"

    return rule


def _shift_right_arithmetic(op: _Op) -> str:
    spare = width(op.source) - op.source.bits
    count = "(s{W})minimum_u{W}((u{W}){1}, splat(u{W}, {B} - 1))"
    return op.format(f"({{T}})((s{{W}}){{0}} << {spare} >> {spare} >> {count})")


def _on_bits(template: str) -> Rule:
    """A scalar op on the operand's bits, without the extension of its sign."""
    return lambda op: op.by_lane(template.replace("{0}", f"({{0}} & {(1 << op.source.bits) - 1:#x}ull)"))


_ANY: dict[str, Rule] = {
    "bitcast-convert": lambda op: from_bits(op.node.dtype, to_bits(op.source, op.operands[0])),
    "compare": _compare,
    "convert": _convert,
    "select": lambda op: select(op.node.dtype, *op.operands),
}
_BITWISE: dict[str, Rule] = {"and": "{0} & {1}", "not": "~{0}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_NUMBER: dict[str, Rule] = {
    "add": "{0} + {1}",
    "clamp": "minimum_{T}(maximum_{T}({0}, {1}), {2})",
    "maximum": "maximum_{T}({0}, {1})",
    "minimum": "minimum_{T}({0}, {1})",
    "multiply": "{0} * {1}",
    "negate": "-{0}",
    "subtract": "{0} - {1}",
}
_PRED: dict[str, Rule] = {
    **_BITWISE,
    **dict.fromkeys(("add", "maximum"), _BITWISE["or"]),
    **dict.fromkeys(("multiply", "minimum"), _BITWISE["and"]),
    "clamp": "({0} | {1}) & {2}",
    "subtract": _BITWISE["xor"],
}
_INTEGER: dict[str, Rule] = {
    **_BITWISE,
    **_NUMBER,
    "abs": "select{W}({T}, {0} < 0, -{0}, {0})",
    "count-leading-zeros": _on_bits("leading_zeros({0}, {B})"),
    "divide": _division("/", "divide"),
    "fma": "{0} * {1} + {2}",
    "mulhi": lambda op: op.by_lane(f"({op.source.kind} __int128){{0}} * {{1}} >> {{B}}"),
    "popcnt": _on_bits("__builtin_popcountll({0})"),
    "power": lambda op: op.by_lane(f"power_{op.source.kind}({{0}}, {{1}})"),
    "remainder": _division("%", "remainder"),
    "shift-left": _shift("<<"),
    "shift-right-arithmetic": _shift_right_arithmetic,
    "shift-right-logical": _shift(">>"),
    "sign": "({T})(({0} < 0) - ({0} > 0))",
}
_VECTOR_FUNCTIONS = {
    **{name: name for name in ("abs", "exp2", "floor", "log", "log2", "logistic", "sign", "sqrt", "tanh")},
    "cosine": "cos",
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log-plus-one": "log1p",
    "round-nearest-afz": "round",
    "round-nearest-even": "rint",
    "sine": "sin",
}
_LIBRARY_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cbrt", "cosh", "sinh", "tan")
_FLOAT: dict[str, Rule] = {
    **_NUMBER,
    **{opcode: f"{name}_{{T}}({{0}})" for opcode, name in _VECTOR_FUNCTIONS.items()},
    **{name: _scalar(f"__builtin_{name}({{0}})") for name in _LIBRARY_FUNCTIONS},
    "atan2": lambda op: (
        op.format("atan2_f32({0}, {1})") if op.source is F32 else op.by_lane("__builtin_atan2({0}, {1})")
    ),
    "ceil": "-floor_{T}(-{0})",
    "divide": "{0} / {1}",
    "erf": lambda op: op.format("erf_f32({0})") if op.source is F32 else op.by_lane("__builtin_erf({0})"),
    "fma": "fma_{T}({0}, {1}, {2})",
    "imag": "splat({T}, 0)",
    "is-finite": "convert(pred, abs_{T}({0}) < splat({T}, __builtin_inf()))",
    "power": lambda op: op.by_lane("__builtin_powf({0}, {1})" if op.source is F32 else "__builtin_pow({0}, {1})"),
    "real": "{0}",
    "reduce-precision": _reduce_precision,
    "remainder": "fmod_{T}({0}, {1})",
    "rsqrt": "1 / sqrt_{T}({0})",
}
RULES = {"pred": _ANY | _PRED, "signed": _ANY | _INTEGER, "unsigned": _ANY | _INTEGER, "float": _ANY | _FLOAT}
_STAY_IN_RANGE = frozenset({*_ANY, "and", "clamp", "maximum", "minimum", "or", "xor"})


def compute(node: Compute, operands: Sequence[str], varies: bool, out: Writer) -> str:
    """An expression for the node. It may first write some statements."""
    op = _Op(node, operands, varies, out)
    rule = RULES[op.source.kind].get(node.opcode)
    if rule is None:
        raise UnsupportedError(f"the cpu back end has no {node.opcode} on {op.source}")
    value = op.format(rule) if isinstance(rule, str) else rule(op)
    return value if node.opcode in _STAY_IN_RANGE else _wrapped(node.dtype, value)
