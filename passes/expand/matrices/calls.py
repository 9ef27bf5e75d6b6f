"""Builds calls of routines, with the HLO that brings their arrays to and from the form in `hlo.routines`."""

import math
from collections.abc import Sequence
from typing import Any

from hlo import dtypes, routines
from hlo.dtypes import S32, DType
from hlo.passes.expand.expression import Expr, concatenate, stack, where
from hlo.passes.expand.linear_algebra import conjugate, real_part
from hlo.passes.expand.matrices.scalars import nan_where, times
from hlo.passes.simplify.match import scalar_source
from hlo.shape import array, tuple_of

_FEW = 4  # times fewer than the rows

Item = tuple[DType, tuple[int, ...]]  # the type and dimensions of one item of a batch


def _call(target: str, rank: int, operands: Sequence[Expr], results: Sequence[Item], **attributes: Any) -> list[Expr]:
    """The batch is all but the last `rank` dimensions of the first operand."""
    batch = operands[0].dims[:-rank]
    count = math.prod(batch)
    if any(dtype.is_complex for dtype in (operands[0].dtype, results[0][0])):
        attributes["type"] = "complex"

    def packed(x: Expr) -> Expr:
        x = x.reshape((count, *x.dims[len(batch) :]))
        return stack([x.apply("real"), x.apply("imag")], -1) if x.dtype.is_complex else x

    def unpacked(x: Expr, result: Item) -> Expr:
        x = x.at(-1, 0).apply("complex", x.at(-1, 1)) if result[0].is_complex else x
        return x.reshape((*batch, *result[1]))

    shape = tuple_of(array(dtypes.component(dtype), (count, *dims, *[2] * dtype.is_complex)) for dtype, dims in results)
    first, *others = map(packed, operands)
    call = first.apply("custom-call", *others, shape=shape, custom_call_target=target, **attributes)
    return list(map(unpacked, call.elements(), results))


def _like(a: Expr) -> Item:
    return a.dtype, a.dims[-2:]


def _vector(dtype: DType, size: int) -> Item:
    return dtype, (size,)


_STATUS: Item = S32, ()


class OnChip:
    @staticmethod
    def _call(name: str, operands: Sequence[Expr], results: Sequence[Item], **attributes: Any) -> list[Expr]:
        return _call(routines.ON_CHIP + name, 2, operands, results, **attributes)

    def cholesky(self, a: Expr) -> Expr:
        return self._call("cholesky", [a], [_like(a)])[0]

    def solve(self, a: Expr, b: Expr, *, left: bool, lower: bool, transposed: bool, unit_diagonal: bool) -> Expr:
        return self._call("solve", [a, b], [_like(b)], **_solve_attributes(left, lower, transposed, unit_diagonal))[0]

    def lu(self, a: Expr) -> Sequence[Expr]:
        return self._call("lu", [a], [_like(a), _vector(S32, min(a.dims[-2:])), _vector(S32, a.dims[-2])])

    def qr(self, a: Expr) -> Sequence[Expr]:
        return self._call("qr", [a], [_like(a), _vector(a.dtype, min(a.dims[-2:]))])

    def householder_product(self, a: Expr, scales: Expr) -> Expr:
        return self._call("householder_product", [a, scales], [_like(a)])[0]

    def eigh(self, a: Expr, with_vectors: bool) -> Sequence[Expr]:
        return self._call("eigh", [a], [_vector(a.dtype, a.dims[-1]), *[_like(a)] * with_vectors])

    def orthogonalize(self, a: Expr, with_vectors: bool) -> Sequence[Expr]:
        width = a.dims[-1]
        vectors = [_like(a), (a.dtype, (width, width))] if with_vectors else []
        return self._call("orthogonalize", [a], [_vector(a.dtype, width), *vectors])


def _solve_attributes(left: bool, lower: bool, transposed: bool, unit_diagonal: bool) -> dict[str, Any]:
    transpose = "TRANSPOSE" if transposed else "NO_TRANSPOSE"
    return {"left_side": left, "lower": lower, "transpose_a": transpose, "unit_diagonal": unit_diagonal}


class Library:
    """Transposing a matrix makes it column-major, and layout assignment then saves most of those copies."""

    @staticmethod
    def _call(name: str, operands: Sequence[Expr], results: Sequence[Item], **attributes: Any) -> list[Expr]:
        rank = operands[0].rank
        stored = [x.swap(-1, -2) if x.rank == rank else x for x in operands]
        outputs = _call(routines.LIBRARY + name, 2, stored, [(x, dims[::-1]) for x, dims in results], **attributes)
        return [x.swap(-1, -2) if x.rank == rank else x for x in outputs]

    def cholesky(self, a: Expr) -> Expr:
        factor, status = self._call("potrf", [a], [_like(a), _STATUS])
        last = real_part(factor.at(-1, a.dims[-1] - 1).at(-1, a.dims[-1] - 1))
        failed = status.differs(0) | last.differs(last)  # a library may let a NaN pass, but it reaches the last pivot
        return where(a.positions(-2) >= a.positions(-1), nan_where(failed, factor), 0)

    def solve(self, a: Expr, b: Expr, *, left: bool, lower: bool, transposed: bool, unit_diagonal: bool) -> Expr:
        # For a few right-hand sides the triangle is read as it lies. For many, cuBLAS's usual case repays a copy.
        if _FEW * math.prod(b.dims) <= math.prod(a.dims) and not _is_transposed(a):
            a, lower, transposed = a.swap(-1, -2), not lower, not transposed
        return self._call("trsm", [a, b], [_like(b)], **_solve_attributes(left, lower, transposed, unit_diagonal))[0]

    def lu(self, a: Expr) -> Sequence[Expr]:
        results = [_like(a), _vector(S32, min(a.dims[-2:])), _vector(S32, a.dims[-2])]
        factors, pivots, order = self._call("getrf", [a], results)
        return factors, pivots - 1, order

    def qr(self, a: Expr) -> Sequence[Expr]:
        return self._call("geqrf", [a], [_like(a), _vector(a.dtype, min(a.dims[-2:]))])

    def householder_product(self, a: Expr, scales: Expr) -> Expr:
        return self._call("orgqr", [a, scales], [_like(a)])[0]

    def eigh(self, a: Expr, with_vectors: bool, by_jacobi: bool = False) -> Sequence[Expr]:
        results = [_like(a), _vector(dtypes.component(a.dtype), a.dims[-1]), _STATUS]
        kind = "full" if with_vectors else "values"
        vectors, values, status = self._call("syevj" if by_jacobi else "syevd", [a], results, kind=kind)
        return [nan_where(status.differs(0), x) for x in (values, vectors)[: 1 + with_vectors]]

    def svd(self, a: Expr, kind: str, by_jacobi: bool) -> Sequence[Expr]:
        """`kind` is "values", "thin" or "full". Jacobi's routine gives V, where the other gives Vᴴ."""
        (rows, columns), rank = a.dims[-2:], min(a.dims[-2:])
        u, vh = ((rows, rows), (columns, columns)) if kind == "full" else ((rows, rank), (rank, columns))
        vectors = [] if kind == "values" else [(a.dtype, u), (a.dtype, vh[::-1] if by_jacobi else vh)]
        results = [_like(a), _vector(dtypes.component(a.dtype), rank), _STATUS, *vectors]
        _, values, status, *factors = self._call("gesvdj" if by_jacobi else "gesvd", [a], results, kind=kind)
        if factors and by_jacobi:
            factors[1] = conjugate(factors[1].swap(-1, -2))
        return [nan_where(status.differs(0), x) for x in (values, *factors)]


def _is_transposed(a: Expr) -> bool:
    """As the result of a factorisation is, behind any masks."""
    op = a.instruction
    while op.opcode == "select" or (op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple"):
        if op.opcode == "select":
            op = op.operands[1 if scalar_source(op.operands[1]) is None else 2]
        else:
            op = op.operands[0].operands[op.attributes["index"]]
    return op.opcode == "transpose" and op.attributes["dimensions"][-2] == a.rank - 1


def fft(x: Expr, kind: str, lengths: tuple[int, ...], dtype: DType, dims: tuple[int, ...], by_cufft: bool) -> Expr:
    rank = len(lengths)
    results: list[Item] = [(dtype, dims[-rank:])]
    if kind == "IRFFT" and (by_cufft or rank > 1):
        x = _with_hermitian_edges(x, lengths) if by_cufft else x
        results.insert(0, (x.dtype, x.dims[-rank:]))  # which the library spoils
    y = _call(routines.LIBRARY + "fft", rank, [x], results, fft_type=kind, fft_length=lengths)[-1]
    if kind in ("FFT", "RFFT"):
        return y
    return times(y, y.scalar(1 / math.prod(lengths), dtypes.component(dtype)).broadcast(dims, ()))


def _with_hermitian_edges(x: Expr, lengths: tuple[int, ...]) -> Expr:
    """The zero and Nyquist frequencies are their own mirror images. HLO drops their other part; cuFFT needs it gone."""
    result, width = x, x.dims[-1]
    for edge in (0, width - 1) if lengths[-1] % 2 == 0 else (0,):
        mirrored = plane = x.at(-1, edge)
        for dim in range(x.rank - len(lengths), x.rank - 1):
            if (size := x.dims[dim]) > 1:
                rest = mirrored.slice(dim, 1, size).apply("reverse", dimensions=(dim,))
                mirrored = concatenate([mirrored.slice(dim, 0, 1), rest], dim)
        half = plane.apply("real").like(0.5)
        plane = times(plane, half) + times(conjugate(mirrored), half)
        result = where(x.positions(-1).equals(edge), plane.repeat(-1, width), result)
    return result
