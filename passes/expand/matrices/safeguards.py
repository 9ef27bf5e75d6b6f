"""The GPU's libraries, with the care over range that LAPACK takes and they do not.

They square entries without scaling them. So a large matrix overflows. And as a matrix of low rank is reduced, what is
left of it may shrink until its squares are denormal, which gives a reflector that is not unitary.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hlo.passes.expand.expression import Expr, either, where
from hlo.passes.expand.linear_algebra import conjugate, real_part
from hlo.passes.expand.matrices.calls import Library, OnChip
from hlo.passes.expand.matrices.methods import Method, choose
from hlo.passes.expand.matrices.scalars import binade, nan_where, over, size_of, squared, times
from hlo.passes.target import Target


class GpuLibrary(Library):
    def __init__(self, target: Target | None) -> None:
        self._target = target

    def qr(self, a: Expr) -> Sequence[Expr]:
        """Scaling a column scales that column of R, and changes no reflector."""
        units = binade(size_of(a).reduce("maximum", 0, [-2])).repeat(-2, a.dims[-2])
        factors, scales = super().qr(over(a, units))
        is_tail = a.positions(-2) > a.positions(-1)
        lengths = where(is_tail, squared(factors), 0).reduce("add", 0, [-2]).slice(-1, 0, scales.dims[-1]) + 1
        # I - τ v vᴴ is unitary if |τ|² |v|² = 2 Re τ.
        size = squared(scales) * lengths
        scales = times(scales, where(size > 0, real_part(scales) * 2 / size, 1))
        return where(is_tail, factors, times(factors, units)), scales

    def eigh(self, a: Expr, with_vectors: bool, by_jacobi: bool = False) -> Sequence[Expr]:
        if by_jacobi:
            lower = where(a.positions(-2) >= a.positions(-1), a, 0)
            return _at_unit_scale(lower, lambda a: Library().eigh(a, with_vectors, by_jacobi))
        values, *vectors = super().eigh(a, with_vectors)
        return values, *map(self._orthonormal, vectors)

    def svd(self, a: Expr, kind: str, by_jacobi: bool) -> Sequence[Expr]:
        def decompose(a: Expr) -> Sequence[Expr]:
            values, *vectors = Library().svd(a, kind, by_jacobi)
            if vectors and not by_jacobi:
                vectors = [self._orthonormal(vectors[0]), self._orthonormal(vectors[1].swap(-1, -2)).swap(-1, -2)]
            return values, *vectors

        return _at_unit_scale(a, decompose)

    def _orthonormal(self, vectors: Expr) -> Expr:
        """A reflector that is not unitary shows in the vectors' lengths. It mixes only those of negligible values."""
        rows, columns = vectors.dims[-2:]
        tolerance = (2 * columns + 8) * float(np.finfo(vectors.dtype.numpy).eps)
        is_skew = (abs(squared(vectors).reduce("add", 0, [-2]) - 1) > tolerance).reduce("or", False, [-1])
        # A branch that calls cuSOLVER is chosen by the host, which has to wait for the test.
        is_on_chip = self._target and choose("qr", vectors.dtype, rows, columns, self._target) is Method.ON_CHIP
        solver = OnChip() if is_on_chip else Library()

        def mended(vectors: Expr, is_skew: Expr) -> Expr:
            q = solver.householder_product(*solver.qr(vectors))
            diagonal = real_part(conjugate(q) * vectors).reduce("add", 0, [-2])  # of R
            signs = where(diagonal < 0, diagonal.like(-1), 1).repeat(-2, rows)
            return where(is_skew.broadcast(q.dims, range(is_skew.rank)), times(q, signs), vectors)

        return either(is_skew.reduce("or", False, range(is_skew.rank)), [vectors, is_skew], mended, lambda x, _: x)


def _at_unit_scale(a: Expr, decompose: Callable[[Expr], Sequence[Expr]]) -> Sequence[Expr]:
    """The values and vectors of a matrix, from those of a multiple whose largest entry is about 1."""
    largest = abs(a).reduce("maximum", 0, [-2, -1])
    unit, is_finite = binade(largest), largest.apply("is-finite")  # an iteration on NaNs would run to its limit
    units, is_kept = (x.broadcast(a.dims, range(x.rank)) for x in (unit, is_finite))
    values, *vectors = decompose(where(is_kept, over(a, units), 0))
    return [nan_where(~is_finite, x) for x in (values * unit.repeat(-1, values.dims[-1]), *vectors)]
