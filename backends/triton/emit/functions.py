"""Division, square root and tanh of f32 tiles, as PTX without branches.

The toolchain's own forms branch for each element. A thread then finishes one element before it starts the next, and
starts no later load meanwhile. Its division also takes a slow path whenever a numerator in the warp is zero.
"""

from math import e, log2

import numpy as np

_LARGEST = float(np.finfo(np.float32).max)
_TANH_SERIES_END = 0.625
# (tanh(x) / x - 1) / x² as a polynomial in x², with the highest power first, fitted for the least relative error.
_TANH_SERIES = (-0.005704984, 0.020639084, -0.053739715, 0.13331442, -0.3333328)


def _number(value: float) -> str:
    return f"0f{int(np.float32(value).view(np.uint32)):08X}"


def _block(instruction: str, variables: str, lines: list[str]) -> str:
    """It starts with the instruction that it stands for, as the interpreter needs."""
    return f"/*{instruction}*/ {{ .reg .f32 {variables}; .reg .pred p; {'; '.join(lines)}; }}"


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
    first, *others = map(_number, (*_TANH_SERIES, 1))
    lines = [
        *("mul.rn.f32 t, $1, $1", f"mov.f32 near, {first}"),
        *(f"fma.rn.f32 near, near, t, {coefficient}" for coefficient in others),
        *("mul.rn.f32 near, near, $1", "abs.f32 size, $1", f"mul.rn.f32 t, size, {_number(2 * log2(e))}"),
        *("ex2.approx.ftz.f32 t, t", f"add.rn.f32 t, t, {_number(1)}", "rcp.approx.ftz.f32 t, t"),
        *(f"fma.rn.f32 t, t, {_number(-2)}, {_number(1)}", "copysign.f32 t, $1, t"),
        *(f"setp.lt.f32 p, size, {_number(_TANH_SERIES_END)}", "selp.f32 $0, near, t, p"),
    ]
    return _block("tanh", "size, near, t", lines)


_BLOCKS = {"DIVIDE": _divide(), "SQRT": _square_root(), "TANH": _tanh()}


def call(name: str, *operands: str) -> str:
    registers = "=f" + ",f" * len(operands)
    return f'tl.inline_asm_elementwise({name}, "{registers}", [{", ".join(operands)}], tl.float32, True, 1)'


def definitions(source: str) -> str:
    """Of the names that its calls use."""
    return "".join(f'{name} = tl.constexpr("{text}")\n\n\n' for name, text in _BLOCKS.items() if f"({name}, " in source)
