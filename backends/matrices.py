"""Reads a product's addresses as the strided matrices that a BLAS takes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hlo.backends.runtime.program import Matrix
from hlo.dtypes import DType
from hlo.indexing import Var
from hlo.kernel.analysis.structure import points
from hlo.kernel.ir import Dot, Indirect, Load, Store

_ALIGNMENT = 16  # bytes


class Matrices(NamedTuple):
    left: Load
    right: Load
    layouts: tuple[Matrix, Matrix, Matrix]  # of left, right and the result, which is not transposed
    batches: int


def as_matrices(dot: Dot, store: Store, *, aligned_rows: bool = True) -> Iterator[Matrices]:
    """Each order of the dot's sides in which they and its store are plain matrices that start on a vector."""
    for left, right in ((dot.left, dot.right), (dot.right, dot.left)):
        if isinstance(left, Load) and isinstance(right, Load):
            batch = _in_order(store, left.axes & right.axes - {dot.axis})
            rows, columns = _in_order(store, left.axes - right.axes), _in_order(store, right.axes - left.axes)
            a = _matrix(left, batch, rows, [dot.axis])
            b = _matrix(right, batch, [dot.axis], columns)
            c = _matrix(store, batch, rows, columns)
            if not (a and b and c) or c.transposed:
                continue
            if not aligned_rows or all(map(_has_aligned_rows, (a, b, c), (left.dtype, right.dtype, store.dtype))):
                yield Matrices(left, right, (a, b, c), points(batch))


def _has_aligned_rows(matrix: Matrix, dtype: DType) -> bool:
    return all(step * dtype.itemsize % _ALIGNMENT == 0 for step in (matrix.leading, matrix.batch_stride))


def _in_order(store: Store, axes: Iterable[Var]) -> list[Var]:
    """Minor first."""
    return sorted(axes, key=lambda axis: (store.address.coefficient(axis), axis.text))


def _stride(access: Load | Store, axes: list[Var]) -> int | None:
    """The one stride with which the axes can be walked as a single axis, if there is one."""
    first = access.address.coefficient(axes[0]) if axes else 0
    even = all(access.address.coefficient(axis) == first * points(axes[:i]) for i, axis in enumerate(axes))
    return first if even and (first > 0 or not axes) else None


def _matrix(access: Load | Store, batch: list[Var], rows: list[Var], columns: list[Var]) -> Matrix | None:
    if access.guard or any(isinstance(atom, Indirect) or not isinstance(atom, Var) for atom, _ in access.address.terms):
        return None
    between, down, across = (_stride(access, axes) for axes in (batch, rows, columns))
    if between is None or down is None or across is None or 1 not in (down, across):
        return None
    leading, length = (down, points(columns)) if across == 1 else (across, points(rows))
    if access.address.offset * access.dtype.itemsize % _ALIGNMENT or leading < length:
        return None
    return Matrix(points(rows), points(columns), leading, across != 1, between, access.address.offset)
