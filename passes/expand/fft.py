"""`fft`, as Cooley-Tukey steps whose small transforms are matrix products."""

import math

from hlo import dtypes
from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, concatenate
from hlo.passes.expand.linear_algebra import conjugate, matrix_product
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options

_LARGEST_RADIX = 32
_LARGEST_MATRIX = 512  # a prime length above this goes by Bluestein's convolution


def expand_fft(module: Module, options: Options) -> bool:
    """Ensures: no `fft`. A transform of length n takes O(n log n) work."""
    return expand(module, {"fft": _fft})


def _fft(op: Instruction, x: Expr) -> Expr:
    kind, lengths = op.attributes["fft_type"], op.attributes["fft_length"]
    sign = 1 if kind in ("IFFT", "IRFFT") else -1
    x = x.convert(dtypes.C128 if dtypes.component(x.dtype) is dtypes.F64 else dtypes.C64)
    for dimension in range(-len(lengths), -1):
        x = _transform(x.swap(dimension, -1), sign).swap(dimension, -1)
    if kind == "IRFFT" and (missing := lengths[-1] - x.dims[-1]):
        mirror = x.slice(-1, 1, missing + 1).apply("reverse", dimensions=(x.rank - 1,))
        x = concatenate([x, conjugate(mirror)], -1)
    x = _transform(x, sign).slice(-1, 0, op.dims[-1])
    return (_scale(x, math.prod(lengths)) if sign > 0 else x).convert(op.dtype)


def _complex(real: Expr, imaginary: Expr) -> Expr:
    return real.apply("complex", imaginary)


def _scale(x: Expr, divisor: int) -> Expr:
    return _complex(x.apply("real") / divisor, x.apply("imag") / divisor)


def _roots(like: Expr, powers: Expr, order: int, sign: int) -> Expr:
    """Powers of a root of unity, rounded once to the type of `like`."""
    angle = (powers % order).convert(dtypes.F64) * (sign * 2 * math.pi / order)
    return _complex(angle.apply("cosine"), angle.apply("sine")).convert(like.dtype)


def _root_table(like: Expr, rows: int, columns: int, order: int, sign: int) -> Expr:
    row, column = (Expr(like.builder, like.builder.iota((rows, columns), dim, dtypes.S64)) for dim in (0, 1))
    return _roots(like, row * column, order, sign)


def _transform(x: Expr, sign: int) -> Expr:
    """The unscaled transform along the last dimension."""
    size = x.dims[-1]
    count = math.prod(x.dims[:-1])
    divisors = [radix for radix in range(2, min(size, _LARGEST_MATRIX) + 1) if size % radix == 0]
    if not divisors:
        return x if size == 1 else _bluestein(x.reshape((count, size)), sign).reshape(x.dims)
    radix = max((radix for radix in divisors if radix <= _LARGEST_RADIX), default=divisors[0])
    rest = size // radix
    columns = x.reshape((count, radix, rest)).swap(1, 2).reshape((count * rest, radix))
    result = matrix_product(columns, _root_table(x, radix, radix, radix, sign))
    if rest > 1:
        twiddled = result.reshape((count, rest, radix)) * _root_table(x, rest, radix, size, sign).repeat(0, count)
        result = _transform(twiddled.swap(1, 2), sign).swap(1, 2)
    return result.reshape(x.dims)


def _bluestein(x: Expr, sign: int) -> Expr:
    """As 2jk = j² + k² - (k - j)², the transform is a convolution, which a power-of-two transform can do."""
    count, size = x.dims
    padded = 1 << (2 * size - 1).bit_length()
    position = Expr(x.builder, x.builder.iota((padded,), 0, dtypes.S64))
    distance = position.minimum(padded - position)
    chirp = _roots(x, position * position, 2 * size, sign).slice(0, 0, size).repeat(0, count)
    response = _transform(_roots(x, distance * distance, 2 * size, -sign), -1).repeat(0, count)
    spectrum = _transform((x * chirp).pad(0, [(0, 0), (0, padded - size)]), -1) * response
    return _scale(_transform(spectrum, 1).slice(1, 0, size), padded) * chirp
