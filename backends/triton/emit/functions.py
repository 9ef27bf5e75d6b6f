"""Division, square root, tanh, sine and cosine of f32 tiles, as PTX with next to no branches.

The toolchain's own forms branch for each element. A thread then finishes one element before it starts the next, and
starts no later load meanwhile. Its division also takes a slow path whenever a numerator in the warp is zero.
"""

from math import e, log2, pi
from typing import NamedTuple

import numpy as np

_LARGEST = float(np.finfo(np.float32).max)
_TANH_SERIES_END = 0.625
# (tanh(x) / x - 1) / x² as a polynomial in x², with the highest power first, fitted for the least relative error.
_TANH_SERIES = (-0.005704984, 0.020639084, -0.053739715, 0.13331442, -0.3333328)
# Likewise for (sin(x) / x - 1) / x² and (cos(x) - 1) / x², up to a little past π / 4.
_SINE_SERIES = (-0.00019505262, 0.008332088, -0.16666654)
_COSINE_SERIES = (2.4421583e-05, -0.0013887215, 0.04166664, -0.5)
_HALF_PI_PARTS = (1.5707963, 7.5497894e-08, 5.390303e-15)  # all positive, which keeps the sign of a zero
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)  # in base 2³²
_LARGE_ANGLE = 2.0**17  # from which those parts have too few digits
_ROUNDER = 1.5 * 2**23  # a sum with it is whole, and has the units in its last bit
_ANGLES = 4  # that share one branch


class Block(NamedTuple):
    text: str
    elements: int = 1
    gives_pairs: bool = False  # as the halves of a 64-bit word, the first result in the low one


def _number(value: float) -> str:
    return f"0f{int(np.float32(value).view(np.uint32)):08X}"


def _block(instruction: str, variables: str, lines: list[str]) -> str:
    """It starts with the instruction that it stands for, as the interpreter needs."""
    return f"/*{instruction}*/ {{ .reg .b32 {variables}; .reg .pred p; {'; '.join(lines)}; }}".replace(":;", ":")


def _horner(total: str, x: str, coefficients: tuple[float, ...]) -> list[str]:
    first, *others = map(_number, coefficients)
    return [f"mov.f32 {total}, {first}", *(f"fma.rn.f32 {total}, {total}, {x}, {other}" for other in others)]


def _divide() -> str:
    """Rounded to nearest, by Markstein's correction. A tie between two subnormals may go either way.

    Both sides are scaled so that the reciprocal is normal and the remainder exact, unless the quotient is out of range.
    """
    lines = [
        *("abs.f32 x, $1", "abs.f32 y, $2", "max.f32 t, x, y", f"setp.lt.f32 p, t, {_number(2.0**60)}"),
        *(f"selp.f32 t, {_number(2.0**64)}, {_number(2.0**-4)}, p", "mul.rn.f32 x, $1, t", "mul.rn.f32 y, $2, t"),
        *("rcp.approx.ftz.f32 guess, y", "neg.f32 y, y"),
        *(f"fma.rn.f32 t, y, guess, {_number(1)}", "fma.rn.f32 r, guess, t, guess"),
        *("mul.rn.f32 q, x, r", f"min.f32 q, q, {_number(_LARGEST)}", f"max.f32 q, q, {_number(-_LARGEST)}"),
        *("fma.rn.f32 t, y, q, x", "fma.rn.f32 q, t, r, q"),
        # With a zero or an infinity, the correction loses a sign or gives NaN, and the guess is exact.
        *("setp.nan.f32 p, q, q", f"setp.eq.or.f32 p, x, {_number(0)}, p", "@p mul.rn.f32 q, x, guess"),
        "mov.f32 $0, q",
    ]
    return _block("div", "x, y, t, guess, r, q", lines)


def _divide_by_shared() -> str:
    """The same quotient. More than half of this depends on the divisor alone, and the assembler does that once.

    The divisor is scaled to about 2²⁴, so that the remainder is exact. A dividend that would overflow is scaled less.
    """
    divisor = [
        *("and.b32 scale, $2, 0x7F800000", f"max.u32 scale, scale, {24 << 23}", f"sub.u32 scale, {278 << 23}, scale"),
        *("copysign.f32 scale, $2, scale", f"mul.rn.f32 less, scale, {_number(2.0**-40)}", "mul.rn.f32 y, $2, scale"),
        *("rcp.approx.ftz.f32 guess, y", "neg.f32 t, y", f"fma.rn.f32 t, t, guess, {_number(1)}"),
        *("fma.rn.f32 r, guess, t, guess", "setp.nan.f32 p, r, r", "selp.f32 r, guess, r, p"),
    ]
    # The remainder is negated twice, which keeps the sign of a zero. With an infinity it is no number.
    dividend = [
        *("mul.rn.f32 x, $1, scale", "abs.f32 t, x", f"setp.ge.f32 p, t, {_number(2.0**100)}"),
        *(f"selp.f32 back, {_number(2.0**40)}, {_number(1)}, p", "@p mul.rn.f32 x, $1, less"),
        *("mul.rn.f32 q, x, r", "neg.f32 x, x", "fma.rn.f32 t, y, q, x"),
        *("abs.f32 x, t", f"setp.lt.f32 p, x, {_number(np.inf)}", "neg.f32 t, t", "@p fma.rn.f32 q, t, r, q"),
        "mul.rn.f32 $0, q, back",
    ]
    return _block("div", "scale, less, back, x, y, t, guess, r, q", divisor + dividend)


def _square_root() -> str:
    """Correctly rounded. A small operand is scaled so that the remainder is exact."""
    lines = [
        *(f"setp.lt.f32 p, $1, {_number(2.0**-96)}", "mov.f32 x, $1", f"@p mul.rn.f32 x, x, {_number(2.0**64)}"),
        *("rsqrt.approx.ftz.f32 r, x", "mul.rn.f32 root, x, r", f"mul.rn.f32 r, r, {_number(0.5)}"),
        *("neg.f32 t, root", "fma.rn.f32 t, t, root, x", "fma.rn.f32 root, t, r, root"),
        f"@p mul.rn.f32 root, root, {_number(2.0**-32)}",
        *(f"setp.eq.f32 p, x, {_number(0)}", f"setp.eq.or.f32 p, x, {_number(np.inf)}, p", "selp.f32 $0, x, root, p"),
    ]
    return _block("sqrt", "x, r, root, t", lines)


def _tanh() -> str:
    """A polynomial near zero, and else `1 - 2 / (exp(2 |x|) + 1)` with the sign of `x`."""
    lines = [
        *("mul.rn.f32 t, $1, $1", *_horner("near", "t", (*_TANH_SERIES, 1))),
        *("mul.rn.f32 near, near, $1", "abs.f32 size, $1", f"mul.rn.f32 t, size, {_number(2 * log2(e))}"),
        *("ex2.approx.ftz.f32 t, t", f"add.rn.f32 t, t, {_number(1)}", "rcp.approx.ftz.f32 t, t"),
        *(f"fma.rn.f32 t, t, {_number(-2)}, {_number(1)}", "copysign.f32 t, $1, t"),
        *(f"setp.lt.f32 p, size, {_number(_TANH_SERIES_END)}", "selp.f32 $0, near, t, p"),
    ]
    return _block("tanh", "size, near, t", lines)


def _reduce_small(x: str, rest: str, quadrant: str) -> list[str]:
    """Cody and Waite's reduction: `x` is `rest` and a count of right angles, whose last two bits `quadrant` has."""
    return [
        f"fma.rn.f32 {quadrant}, {x}, {_number(2 / pi)}, {_number(_ROUNDER)}",
        *(f"sub.rn.f32 t, {quadrant}, {_number(_ROUNDER)}", f"mov.f32 {rest}, {x}"),
        *(f"fma.rn.f32 {rest}, t, {_number(-part)}, {rest}" for part in _HALF_PI_PARTS),
    ]


def _reduce_large(x: str, rest: str, quadrant: str) -> list[str]:
    """Payne and Hanek's: the significand times the 96 bits of 2 / π that matter at its exponent, in fixed point."""
    lines = [f"shr.u32 shift, {x}, 23", "and.b32 shift, shift, 255", "sub.u32 shift, shift, 120"]
    lines += [f"mov.b32 w{n}, {_TWO_OVER_PI[n]}" for n in range(4)]
    for first in range(1, len(_TWO_OVER_PI) - 3):
        lines += [f"setp.ge.u32 p, shift, {32 * first}"]
        lines += [f"selp.b32 w{n}, {_TWO_OVER_PI[first + n]}, w{n}, p" for n in range(4)]
    return [
        *(*lines, *(f"shf.l.wrap.b32 w{n}, w{n + 1}, w{n}, shift" for n in range(3))),
        *(f"and.b32 t, {x}, 0x7FFFFF", "or.b32 t, t, 0x800000", "mul.wide.u32 turn, t, w2", "shr.u64 turn, turn, 32"),
        *("mad.wide.u32 turn, t, w1, turn", "mul.wide.u32 high, t, w0", "shl.b64 high, high, 32"),
        *("add.u64 turn, turn, high", f"setp.lt.f32 p, {x}, {_number(0)}", "@p neg.s64 turn, turn"),
        *(f"add.u64 high, turn, {1 << 61}", "shr.u64 high, high, 62", f"cvt.u32.u64 {quadrant}, high"),
        *("shl.b64 turn, turn, 2", "cvt.rn.f64.s64 high, turn"),
        f"mul.rn.f64 high, high, 0d{int(np.float64(pi / 2**65).view(np.uint64)):016X}",
        f"cvt.rn.f32.f64 {rest}, high",
    ]


def _rotate(pair: str, rest: str, quadrant: str) -> list[str]:
    return [
        *(f"mul.rn.f32 square, {rest}, {rest}", *_horner("even", "square", (*_COSINE_SERIES, 1))),
        *(*_horner("odd", "square", _SINE_SERIES), f"fma.rn.f32 t, square, {rest}, {_number(0)}"),
        *(f"fma.rn.f32 odd, odd, t, {rest}", f"and.b32 t, {quadrant}, 1", "setp.ne.u32 p, t, 0"),
        *("selp.f32 w0, even, odd, p", "selp.f32 w1, odd, even, p", f"shl.b32 shift, {quadrant}, 30"),
        *("and.b32 t, shift, 0x80000000", "xor.b32 w0, w0, t", "add.u32 shift, shift, 0x40000000"),
        *("and.b32 t, shift, 0x80000000", "xor.b32 w1, w1, t", f"mov.b64 {pair}, {{w0, w1}}"),
    ]


def _sine_and_cosine() -> str:
    """Each within two ulps. The assembler drops what only an unread half needs."""
    angles = [(f"x{n}", f"rest{n}", f"quadrant{n}") for n in range(_ANGLES)]
    lines = [".reg .b64 turn, high", f"mov.f32 square, {_number(0)}"]
    for n, (x, rest, quadrant) in enumerate(angles):
        lines += [f"mov.f32 {x}, ${_ANGLES + n}", *_reduce_small(x, rest, quadrant)]
        lines += [f"abs.f32 t, {x}", "max.f32 square, square, t"]
    lines += [f"setp.lt.f32 p, square, {_number(_LARGE_ANGLE)}", "@p bra REDUCED"]
    for n, (x, rest, quadrant) in enumerate(angles):
        lines += [f"abs.f32 t, {x}", f"setp.ltu.f32 p, t, {_number(_LARGE_ANGLE)}"]
        lines += [f"setp.eq.or.f32 p, t, {_number(np.inf)}, p", f"@p bra NEXT{n}"]
        lines += [*_reduce_large(x, rest, quadrant), f"NEXT{n}:"]
    lines += ["REDUCED:", *(line for n, (_, *reduced) in enumerate(angles) for line in _rotate(f"${n}", *reduced))]
    names = ", ".join(name for angle in angles for name in angle)
    return _block("sincos", f"t, shift, square, even, odd, w0, w1, w2, w3, {names}", lines)


BLOCKS = {
    "DIVIDE": Block(_divide()),
    "DIVIDE_BY_SHARED": Block(_divide_by_shared()),
    "SQRT": Block(_square_root()),
    "TANH": Block(_tanh()),
    "SINCOS": Block(_sine_and_cosine(), elements=_ANGLES, gives_pairs=True),
}


def call(name: str, *operands: str) -> str:
    block = BLOCKS[name]
    result, dtype = ("=l", "tl.uint64") if block.gives_pairs else ("=f", "tl.float32")
    registers = ",".join([result] * block.elements + ["f"] * block.elements * len(operands))
    return f'tl.inline_asm_elementwise({name}, "{registers}", [{", ".join(operands)}], {dtype}, True, {block.elements})'


def definitions(source: str) -> str:
    """Of the names that its calls use."""
    return "".join(f'{name} = tl.constexpr("{x.text}")\n\n\n' for name, x in BLOCKS.items() if f"({name}, " in source)
