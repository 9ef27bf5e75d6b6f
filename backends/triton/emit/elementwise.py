"""Triton source for the kernel IR's constants and elementwise ops, with HLO's meaning at every special value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import e, inf, log2
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.backends.triton.emit import functions
from hlo.backends.triton.emit.assembly import special_unit
from hlo.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, F64, PRED, S32, U8, U16, U32, DType
from hlo.errors import UnsupportedError
from hlo.kernel.ir import Compute, Constant

TYPES: dict[DType, str] = {
    PRED: "tl.int1",
    **{dtypes.integer(bits, signed=True): f"tl.int{bits}" for bits in (8, 16, 32, 64)},
    **{dtypes.integer(bits, signed=False): f"tl.uint{bits}" for bits in (8, 16, 32, 64)},
    F8E4M3FN: "tl.float8e4nv",
    F8E5M2: "tl.float8e5",
    F16: "tl.float16",
    BF16: "tl.bfloat16",
    F32: "tl.float32",
    F64: "tl.float64",
}

Assign = Callable[[str], str]


class Machine(NamedTuple):
    has_f8: bool = True  # whether the GPU converts and multiplies f8 by itself
    strict: bool = False


_ANY = Machine()


def constant(node: Constant) -> str:
    """A scalar of the node's type, with its very bits."""
    return literal(node.value, node.dtype)


def compute(node: Compute, operands: Sequence[str], assign: Assign, machine: Machine = _ANY) -> str:
    """An expression for the node. `operands` are variables, and `assign` gives an expression a new variable."""
    if node.opcode not in RULES:
        raise UnsupportedError(f"Triton kernels cannot compute {node.opcode} on {node.dtype}")
    rule = RULES[node.opcode]
    if node.dtype is PRED:
        rule = _ON_PRED.get(node.opcode, rule)
    elif node.dtype is F32 and node.attribute("approximate"):
        rule = _APPROXIMATE.get(node.opcode, rule)
    return rule(_Op(node, assign, machine), *operands)


def literal(value: Any, dtype: DType) -> str:
    scalar = np.asarray(value, dtype.numpy)
    if not dtype.is_float:
        return f"tl.full((), {int(scalar)}, {TYPES[dtype]})"
    bits = int(scalar.view(_unsigned(dtype).numpy))
    # Triton has no literal for NaN or infinity, and reads -0.0 as 0.0.
    if dtype.bits >= 32 and np.isfinite(scalar) and bits != 1 << (dtype.bits - 1):
        return f"tl.full((), {float(scalar)!r}, {TYPES[dtype]})"
    return bitcast(literal(bits, _unsigned(dtype)), dtype)


def bitcast(x: str, dtype: DType) -> str:
    return f"{x}.to({TYPES[dtype]}, bitcast=True)"


def _cast(x: str, dtype: DType) -> str:
    return f"{x}.to({TYPES[dtype]})"


def _signed(dtype: DType) -> DType:
    return dtypes.integer(dtype.bits, signed=True)


def _unsigned(dtype: DType) -> DType:
    return dtypes.integer(dtype.bits, signed=False)


@dataclass(frozen=True)
class _Op:
    node: Compute
    assign: Assign
    machine: Machine

    @property
    def dtype(self) -> DType:
        """Of the operands that are computed with, which a comparison's or a conversion's result need not share."""
        return self.node.operands[-1].dtype

    def number(self, value: Any) -> str:
        return literal(value, self.dtype)

    def known(self, position: int) -> int | None:
        """An integer operand's value, if it is a constant."""
        operand = self.node.operands[position]
        return int(operand.value) if isinstance(operand, Constant) else None


_Rule = Callable[..., str]


def _text(template: str) -> _Rule:
    return lambda op, *operands: template.format(*operands)


def _call(function: str) -> _Rule:
    return lambda op, *operands: f"{function}({', '.join(operands)})"


def _by_kind(floats: _Rule, integers: _Rule) -> _Rule:
    return lambda op, *operands: (floats if op.dtype.is_float else integers)(op, *operands)


def _by_width(single: _Rule, double: _Rule) -> _Rule:
    return lambda op, *operands: (double if op.dtype is F64 else single)(op, *operands)


def _extremum(name: str) -> _Rule:
    return _by_kind(_text(f"tl.{name}({{}}, {{}}, propagate_nan=tl.PropagateNan.ALL)"), _call(f"tl.{name}"))


def _clamp(op: _Op, low: str, x: str, high: str) -> str:
    return RULES["minimum"](op, RULES["maximum"](op, low, x), high)


def _negate_float(op: _Op, x: str) -> str:
    """Triton's `-x` is `0 - x`, which loses the sign of zero."""
    word = _unsigned(op.dtype)
    return bitcast(f"({bitcast(x, word)} ^ {literal(1 << (word.bits - 1), word)})", op.dtype)


def _sign(op: _Op, x: str) -> str:
    zero = op.number(0)
    rest = x if op.dtype.kind == "unsigned" else f"tl.where({x} < {zero}, {op.number(-1)}, {x})"
    return f"tl.where({x} > {zero}, {op.number(1)}, {rest})"


_DIRECTIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def _compare(op: _Op, x: str, y: str) -> str:
    if op.dtype.is_float and op.node.attribute("order") == "TOTAL":
        x, y = _total_order_key(op, x), _total_order_key(op, y)
    return f"{x} {_DIRECTIONS[op.node.attribute('direction')]} {y}"


def _total_order_key(op: _Op, x: str) -> str:
    word = _signed(op.dtype)
    bits = op.assign(bitcast(x, word))
    return op.assign(f"{bits} ^ (({bits} >> {word.bits - 1}) & {(1 << (word.bits - 1)) - 1})")


def _ours(name: str) -> _Rule:
    return lambda op, *operands: functions.call(name, *operands)


def _divide_single(op: _Op, x: str, y: str) -> str:
    is_shared = op.node.operands[-1].axes < op.node.axes
    return f"tl.div_rn({x}, {y})" if op.machine.strict else functions.call("DIVIDE" + "_BY_SHARED" * is_shared, x, y)


def _trigonometric(name: str, shift: int) -> _Rule:
    """Triton merges the calls for a sine and a cosine of one angle."""

    def rule(op: _Op, x: str) -> str:
        if op.machine.strict or op.dtype is F64:
            return f"libdevice.{name}({x})"
        return bitcast(_cast(f"({functions.call('SINCOS', x)} >> {shift})", U32), F32)

    return rule


def _integer_division(operator: str) -> _Rule:
    """Dividing by zero gives all ones and leaves the dividend. The least integer over -1 is itself."""

    def rule(op: _Op, x: str, y: str) -> str:
        if op.known(1) not in (None, 0, -1):
            return f"{x} {operator} {y}"
        limits = np.iinfo(op.dtype.numpy)
        by_zero = unsafe = op.assign(f"{y} == 0")
        if limits.min:
            unsafe = f"{by_zero} | (({x} == {op.number(limits.min)}) & ({y} == {op.number(-1)}))"
        otherwise = x if operator == "%" else op.number(-1 if limits.min else limits.max)
        return f"tl.where({by_zero}, {otherwise}, {x} {operator} tl.where({unsafe}, {op.number(1)}, {y}))"

    return rule


def _integer_power(op: _Op, x: str, y: str) -> str:
    known = op.known(1)
    result, square = op.number(1), x
    for bit in range(op.dtype.bits if known is None or known < 0 else max(known.bit_length(), 1)):
        result = op.assign(f"tl.where((({y} >> {bit}) & 1) != 0, {result} * {square}, {result})")
        square = op.assign(f"{square} * {square}")
    if op.dtype.kind == "unsigned":
        return result
    return f"tl.where(({y} < 0) & (tl.abs({x}) != 1), {op.number(0)}, {result})"


def _shift(operator: str, *, arithmetic: bool = False) -> _Rule:
    """The count is unsigned, and may be past the width."""

    def rule(op: _Op, x: str, y: str) -> str:
        word, unsigned = (_signed if arithmetic else _unsigned)(op.dtype), _unsigned(op.dtype)

        def shifted(count: str) -> str:
            return bitcast(f"({bitcast(x, word)} {operator} {bitcast(count, word)})", op.dtype)

        known = op.known(1)
        if known is not None and 0 <= known < word.bits:
            return shifted(y)
        if arithmetic:
            return shifted(f"tl.minimum({bitcast(y, unsigned)}, {literal(word.bits - 1, unsigned)})")
        return f"tl.where({bitcast(y, unsigned)} < {word.bits}, {shifted(y)}, {op.number(0)})"

    return rule


def _as_machine_word(op: _Op, x: str) -> str:
    """The bits of `x`, with zeros before them, as an s32 or s64."""
    return _cast(bitcast(x, _unsigned(op.dtype)), S32 if op.dtype.bits <= 32 else dtypes.S64)


def _count_leading_zeros(op: _Op, x: str) -> str:
    return _cast(f"(libdevice.clz({_as_machine_word(op, x)}) - {max(32 - op.dtype.bits, 0)})", op.dtype)


def _multiply_high(op: _Op, x: str, y: str) -> str:
    if op.dtype.bits < 64:
        wide = dtypes.integer(2 * op.dtype.bits, signed=op.dtype.kind == "signed")
        return _cast(f"(({_cast(x, wide)} * {_cast(y, wide)}) >> {op.dtype.bits})", op.dtype)
    high = bitcast(f"tl.umulhi({bitcast(x, dtypes.U64)}, {bitcast(y, dtypes.U64)})", op.dtype)
    return high if op.dtype.kind == "unsigned" else f"{high} - (({x} >> 63) & {y}) - (({y} >> 63) & {x})"


def _bitcast_convert(op: _Op, x: str) -> str:
    x = _cast(x, U8) if op.dtype is PRED else x
    return f"{bitcast(x, U8)} != 0" if op.node.dtype is PRED else bitcast(x, op.node.dtype)


def _convert(op: _Op, x: str) -> str:
    source, target = op.dtype, op.node.dtype
    if source is target or (source, target) == (F64, F16):
        return _cast(x, target)
    if source is F8E4M3FN and not op.machine.has_f8:
        x = op.assign(f8_to_f16(x, source, op.assign))
    if source is not F32 and any(dtype.is_float and dtype.bits < 32 for dtype in (source, target)):
        x, source = op.assign(_cast(x, F32)), F32
    if target is PRED:
        return f"{x} != {literal(0, source)}"
    if source.is_float and target.is_integer:
        return _saturate(x, source, target)
    return _to_f8(op, op.assign(x), target) if target in (F8E4M3FN, F8E5M2) else _cast(x, target)


def f8_to_f16(x: str, source: DType, assign: Assign) -> str:
    """Without f8 instructions. An e4m3's bits, read as the low end of an f16's range, are 256 times too small."""
    bits = assign(_cast(bitcast(x, U8), U16))
    if source is F8E5M2:
        return bitcast(f"({bits} << 8)", F16)
    small = assign(bitcast(f"((({bits} & 0x80) << 8) | (({bits} & 0x7F) << 7))", F16))
    return f"tl.where(({bits} & 0x7F) == 0x7F, {literal(np.nan, F16)}, {small} * {literal(256, F16)})"


def _to_f8(op: _Op, x: str, target: DType) -> str:
    """The hardware's conversion saturates where HLO's overflows, and ptxas 12.8 can lose the second of its two bytes.

    So we round by adding a power of two whose last place is the target's, and then take the leading bits of an f16.
    """
    limits, word = ml_dtypes.finfo(target.numpy), op.assign(bitcast(x, U32))
    power = bitcast(f"({word} & {literal(0x7F800000, U32)})", F32)
    power = f"tl.minimum(tl.maximum({power}, {literal(limits.smallest_normal, F32)}), {literal(2**16, F32)})"
    large = op.assign(f"{power} * {literal(2 ** (23 - limits.nmant), F32)}")
    rebias = literal(np.finfo(np.float16).smallest_normal / np.float32(limits.smallest_normal), F32)
    half = _cast(f"((tl.abs({x}) + {large} - {large}) * {rebias})", F16)
    magnitude = f"tl.minimum({_cast(bitcast(half, U16), U32)} >> {10 - limits.nmant}, {literal(0x7F, U32)})"
    return bitcast(_cast(f"({magnitude} | ({word} >> 31 << 7))", U8), target)


def _saturate(x: str, source: DType, target: DType) -> str:
    limits = np.iinfo(target.numpy)
    inside = _cast(f"tl.maximum({x}, {literal(limits.min, source)})", target)
    capped = f"tl.where({x} >= {literal(limits.max + 1.0, source)}, {literal(limits.max, target)}, {inside})"
    return f"tl.where({x} != {x}, {literal(0, target)}, {capped})"


def _reduce_precision(op: _Op, x: str) -> str:
    """Round to nearest even; then what is too large becomes infinite, and what would be subnormal becomes zero."""
    source, word = ml_dtypes.finfo(op.dtype.numpy), _unsigned(op.dtype)
    exponent_bits, dropped = op.node.attribute("exponent_bits"), source.nmant - op.node.attribute("mantissa_bits")
    sign_bit = 1 << (word.bits - 1)
    bits = op.assign(bitcast(x, word))
    size = op.assign(f"{bits} & {literal(sign_bit - 1, word)}")
    infinity = literal(((1 << source.nexp) - 1) << source.nmant, word)
    is_nan = op.assign(f"{size} > {infinity}")
    if dropped > 0:
        half = literal((1 << (dropped - 1)) - 1, word)
        size = op.assign(f"({size} + {half} + (({size} >> {dropped}) & 1)) >> {dropped} << {dropped}")
    if exponent_bits < source.nexp:
        bias, own_bias = (1 << (exponent_bits - 1)) - 1, (1 << (source.nexp - 1)) - 1
        too_large, least = (literal((own_bias + power) << source.nmant, word) for power in (bias + 1, 1 - bias))
        size = f"tl.where({size} >= {too_large}, {infinity}, tl.where({size} < {least}, {literal(0, word)}, {size}))"
    return bitcast(f"tl.where({is_nan}, {bits}, {size} | ({bits} & {literal(sign_bit, word)}))", op.dtype)


def _logistic(op: _Op, x: str) -> str:
    """Of a very negative number, it is that number's exponential, where `exp(-x)` would overflow."""
    small = op.assign(f"libdevice.exp(tl.abs({x}) * -1.0)")
    return RULES["divide"](op, f"tl.where({x} < 0.0, {small}, {op.number(1)})", f"({small} + 1.0)")


def _approximate_logistic(op: _Op, x: str) -> str:
    return special_unit("rcp.approx.ftz", f"{special_unit('ex2.approx.ftz', f'{x} * {-log2(e)}')} + 1.0")


def _approximate_erf(op: _Op, x: str) -> str:
    """The tanh of an odd polynomial, fitted for an absolute error under 4e-5. Past 4, the result is 1 anyway."""
    square = op.assign(f"tl.minimum({x} * {x}, 16.0)")
    inner = f"tl.fma({square}, {op.number(-0.0017908)}, {op.number(0.1040908)})"
    return special_unit("tanh.approx", f"{x} * tl.fma({square}, {inner}, {op.number(1.1281403)})")


_LIBRARY = {
    **{name: name for name in ("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosh", "erf", "exp2")},
    **{name: name for name in ("log", "log2", "rsqrt", "sinh", "tan")},
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log-plus-one": "log1p",
    "round-nearest-afz": "round",
    "round-nearest-even": "rint",
}

RULES: dict[str, _Rule] = {
    **{opcode: _call(f"libdevice.{name}") for opcode, name in _LIBRARY.items()},
    "abs": _call("tl.abs"),
    "add": _text("{} + {}"),
    "and": _text("{} & {}"),
    "bitcast-convert": _bitcast_convert,
    "ceil": _call("tl.ceil"),
    "clamp": _clamp,
    "compare": _compare,
    "convert": _convert,
    "cosine": _trigonometric("cos", 32),
    "count-leading-zeros": _count_leading_zeros,
    "divide": _by_kind(_by_width(_divide_single, _text("{} / {}")), _integer_division("//")),
    "floor": _call("tl.floor"),
    "fma": _by_kind(_call("tl.fma"), _text("{} * {} + {}")),
    "imag": lambda op, x: f"tl.where({x} == {x}, {op.number(0)}, {op.number(0)})",
    "is-finite": lambda op, x: f"tl.abs({x}) < {op.number(inf)}",
    "logistic": _logistic,
    "maximum": _extremum("maximum"),
    "minimum": _extremum("minimum"),
    "mulhi": _multiply_high,
    "multiply": _text("{} * {}"),
    "negate": _by_kind(_negate_float, lambda op, x: f"{op.number(0)} - {x}"),
    "not": lambda op, x: f"{x} ^ {op.number(~np.zeros((), op.dtype.numpy))}",
    "or": _text("{} | {}"),
    "popcnt": lambda op, x: _cast(f"libdevice.popc({_as_machine_word(op, x)})", op.dtype),
    "power": _by_kind(_call("libdevice.pow"), _integer_power),
    "real": _text("{}"),
    "reduce-precision": _reduce_precision,
    "remainder": _by_kind(_call("libdevice.fmod"), _integer_division("%")),
    "select": _call("tl.where"),
    "shift-left": _shift("<<"),
    "shift-right-arithmetic": _shift(">>", arithmetic=True),
    "shift-right-logical": _shift(">>"),
    "sign": _sign,
    "sine": _trigonometric("sin", 0),
    "sqrt": _by_width(_ours("SQRT"), _call("tl.sqrt")),
    "subtract": _text("{} - {}"),
    "tanh": _by_width(_ours("TANH"), _call("libdevice.tanh")),
    "xor": _text("{} ^ {}"),
}

_ON_PRED: dict[str, _Rule] = {
    "add": RULES["or"],
    "clamp": _text("({} | {}) & {}"),
    "maximum": RULES["or"],
    "minimum": RULES["and"],
    "multiply": RULES["and"],
    "subtract": RULES["xor"],
}

_APPROXIMATE: dict[str, _Rule] = {
    "divide": lambda op, x, y: f"{x} * {special_unit('rcp.approx.ftz', y)}",
    "erf": _approximate_erf,
    "exp2": lambda op, x: special_unit("ex2.approx.ftz", x),
    "exponential": lambda op, x: special_unit("ex2.approx.ftz", f"{x} * {log2(e)}"),
    "logistic": _approximate_logistic,
    "tanh": lambda op, x: special_unit("tanh.approx", x),
}
