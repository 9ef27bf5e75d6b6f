"""The arithmetic that the unrolled factorisations share with the rolled ones. All of it is elementwise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo import dtypes
from hlo.passes.expand.expression import Expr, where
from hlo.passes.expand.linear_algebra import conjugate, real_part


def times(x: Expr, factor: Expr) -> Expr:
    """`x`, real or complex, times a real number."""
    return (x.apply("real") * factor).apply("complex", x.apply("imag") * factor) if x.dtype.is_complex else x * factor


def over(x: Expr, divisor: Expr) -> Expr:
    """`x`, real or complex, over a real number."""
    return (
        (x.apply("real") / divisor).apply("complex", x.apply("imag") / divisor) if x.dtype.is_complex else x / divisor
    )


def squared(x: Expr) -> Expr:
    """The square of the magnitude."""
    return squared(x.apply("real")) + squared(x.apply("imag")) if x.dtype.is_complex else x * x


def size_of(x: Expr) -> Expr:
    """The cheap magnitude by which LAPACK picks pivots."""
    return abs(x.apply("real")) + abs(x.apply("imag")) if x.dtype.is_complex else abs(x)


def nan_where(failed: Expr, x: Expr) -> Expr:
    """`failed` has the leading dimensions of `x`."""
    nan = complex(np.nan, np.nan) if x.dtype.is_complex else np.nan
    return where(
        failed.broadcast(x.dims, range(failed.rank)), Expr(x.builder, x.builder.splat_like(x.instruction, nan)), x
    )


def total(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def binade(x: Expr) -> Expr:
    """A power of two near `x`, which is not negative. Dividing by it is exact, and keeps squares within range."""
    limits, bits = np.finfo(x.dtype.numpy), dtypes.integer(x.dtype.bits, signed=True)
    power = (x.bitcast_convert(bits) & -(1 << limits.nmant)).bitcast_convert(x.dtype)
    return power.maximum(float(limits.tiny)).minimum(float(1 / limits.tiny))


class Reflector(NamedTuple):
    """H = I - scale v vᴴ, where v is 1 followed by the column's tail over `divisor`. Hᴴ leaves only `head`."""

    head: Expr
    scale: Expr
    divisor: Expr


def reflector(first: Expr, tail_squares: Expr, unit: Expr) -> Reflector:
    """As LAPACK's `larfg` chooses it. `tail_squares` is summed over the rest of the column, divided by `unit`."""
    norm = (squared(over(first, unit)) + tail_squares).apply("sqrt") * unit
    is_negative = real_part(first).bitcast_convert(dtypes.integer(norm.dtype.bits, signed=True)) < 0
    head = where(is_negative, norm, -norm)
    is_done = tail_squares.equals(0)
    if first.dtype.is_complex:
        is_done = is_done & first.apply("imag").equals(0)
    gap = first - head.convert(first.dtype)
    return Reflector(
        where(is_done, first, head.convert(first.dtype)), where(is_done, 0, over(-gap, head)), where(is_done, 1, gap)
    )


class Rotation(NamedTuple):
    """Makes columns p and q into `cosine p - conj(sine) q` and `sine p + cosine q`."""

    cosine: Expr
    sine: Expr
    shift: Expr  # what the diagonal loses at p and gains at q

    def first(self, p: Expr, q: Expr) -> Expr:
        return times(p, self.cosine) - conjugate(self.sine) * q

    def second(self, p: Expr, q: Expr) -> Expr:
        return self.sine * p + times(q, self.cosine)


def rotation(pp: Expr, qq: Expr, pq: Expr, is_upper: Expr | None = None) -> Rotation:
    """The smaller Jacobi rotation that makes a Hermitian 2 by 2 matrix diagonal. `is_upper` is whether p < q."""
    size = abs(pq)
    ratio = (qq * 0.5 - pp * 0.5) / size
    tangent = 1 / (abs(ratio) + (ratio * ratio + 1).apply("sqrt"))
    is_positive = qq >= pp if is_upper is None else (qq > pp) | (qq.equals(pp) & is_upper)
    tangent = where(size.equals(0), 0, where(is_positive, tangent, -tangent))
    cosine = 1 / (tangent * tangent + 1).apply("sqrt")
    sine = tangent * cosine
    if pq.dtype.is_complex:
        # The magnitude of a denormal number is too coarse to give a phase of length 1.
        scaled = over(pq, binade(size))
        return Rotation(cosine, times(scaled, where(size.equals(0), 0, sine / abs(scaled))), tangent * size)
    return Rotation(cosine, where(pq < 0, -sine, sine), tangent * size)
