"""The pass that gives each factorisation, triangular solve and FFT to the method that suits it."""

import math
from collections.abc import Sequence

import numpy as np

from hlo import custom_calls, dtypes
from hlo.ir import Instruction, Module
from hlo.passes.expand.expression import Expr, make_tuple, one_or_tuple, where
from hlo.passes.expand.linear_algebra import at_least_f32, conjugate, real_part, solve_unrolled
from hlo.passes.expand.matrices import calls, rolled, unrolled
from hlo.passes.expand.matrices.methods import Method, choose, fft_library
from hlo.passes.expand.matrices.safeguards import GpuLibrary
from hlo.passes.expand.matrices.scalars import nan_where, times
from hlo.passes.expand.rewriting import expand
from hlo.passes.options import Options
from hlo.passes.simplify.match import as_broadcast, iota_dimension, is_positive_zero
from hlo.passes.target import Target
from hlo.routines import reads_lower_triangle

_ON_CHIP, _LIBRARY = calls.OnChip(), calls.Library()
_LARGEST_JACOBI_SVD = 1024  # of cuSOLVER's; beyond this its QR iteration is faster
_LARGEST_BATCHED_JACOBI = 32  # cuSOLVER's batched routines take no more, and its SVD gives only full factors
_WIDER = {dtypes.F32: dtypes.F64, dtypes.C64: dtypes.C128}


def rewrite_linear_algebra(module: Module, options: Options) -> bool:
    """Ensures: no custom call of a factorisation. A `cholesky`, `triangular-solve` or `fft` is left to its expander
    only if it is too large to unroll and no routine takes it.
    """
    rewriter = _Rewriter(options.target)
    return expand(
        module,
        {
            "cholesky": rewriter.cholesky,
            "select": rewriter.mask,
            "triangular-solve": rewriter.solve,
            "fft": rewriter.fft,
            "custom-call": rewriter.factorization,
        },
    )


def expand_factorizations(module: Module) -> bool:
    """Leaves loops in place of the custom calls that factorise, for a compiler that does not know them."""
    return expand(module, {"custom-call": _Rewriter(None).factorization})


class _Rewriter:
    def __init__(self, target: Target | None) -> None:
        self._target = target
        self._library = _LIBRARY if target and "lapack" in target.libraries else GpuLibrary(target)
        self._lower_triangles: dict[Instruction, Expr] = {}

    def _method(self, problem: str, a: Expr) -> Method:
        return choose(problem, a.dtype, a.dims[-2], a.dims[-1], self._target) if self._target else Method.ROLLED

    def cholesky(self, op: Instruction, a: Expr) -> Expr | None:
        """Each method leaves zeros in the other triangle even if it fails, where the op gives NaN everywhere."""
        a, lower = at_least_f32(a), op.attributes.get("lower", False)
        if self._method("cholesky", a) is Method.ROLLED:
            return None
        cholesky = self._solver("cholesky", a).cholesky
        factor = (cholesky(a) if lower else cholesky(a.swap(-1, -2)).swap(-1, -2)).convert(op.dtype)
        corner = real_part(factor.at(-1, 0).at(-1, 0))
        result = nan_where(corner.differs(corner), factor)
        if lower:
            self._lower_triangles |= dict.fromkeys((result.instruction, factor.instruction), factor)
        return result

    def mask(self, op: Instruction, _: Expr, x: Expr, __: Expr) -> Expr | None:
        """So the mask that JAX puts on a Cholesky factor needs no kernel."""
        return self._lower_triangles[x.instruction] if x.instruction in self._lower_triangles and _is_tril(op) else None

    def solve(self, op: Instruction, a: Expr, b: Expr) -> Expr | None:
        a, b, get = at_least_f32(a), at_least_f32(b), op.attributes.get
        if (method := self._method("solve", a)) is Method.ROLLED:
            return None
        mode = get("transpose_a", "NO_TRANSPOSE")
        solve = (
            solve_unrolled if method is Method.UNROLLED else (_ON_CHIP if method is Method.ON_CHIP else _LIBRARY).solve
        )
        x = solve(
            conjugate(a) if mode == "ADJOINT" else a,
            b,
            left=get("left_side", False),
            lower=get("lower", False),
            transposed=mode != "NO_TRANSPOSE",
            unit_diagonal=get("unit_diagonal", False),
        )
        return x.convert(op.dtype)

    def fft(self, op: Instruction, x: Expr) -> Expr | None:
        lengths = tuple(op.attributes["fft_length"])
        library = fft_library(self._target) if self._target and 1 not in lengths and len(lengths) <= 3 else None
        return (
            calls.fft(x, op.attributes["fft_type"], lengths, op.dtype, op.dims, library == "cufft") if library else None
        )

    def factorization(self, op: Instruction, *operands: Expr) -> Expr | None:
        if (target := op.attributes["custom_call_target"]) not in custom_calls.FACTORIZATIONS:
            return None
        shapes, (a, *others) = [shape for _, shape in op.shape.leaves()], map(at_least_f32, operands)
        if 0 in a.dims:
            return one_or_tuple([_of_nothing(target, a, shape.dtype, shape.dims) for shape in shapes])
        match target:
            case custom_calls.LU:
                results = self._solver("lu", a).lu(a)
            case custom_calls.QR:
                results = self._solver("qr", a).qr(a)
            case custom_calls.HOUSEHOLDER_PRODUCT:
                results = [self._householder_product(a, *others)]
            case custom_calls.EIGH:
                results = self._eigh(op, a)
            case _:
                is_full = all(shape.dims[-1] == shape.dims[-2] for shape in shapes[1:])
                results = self._svd(a, "values" if len(shapes) == 1 else "full" if is_full else "thin")
        results = [x.convert(shape.dtype) for x, shape in zip(results, shapes)]
        return make_tuple(results) if op.shape.is_tuple else results[0]

    def _solver(self, problem: str, a: Expr) -> "calls.OnChip":
        """All four have the same functions."""
        solvers = {Method.UNROLLED: unrolled, Method.ON_CHIP: _ON_CHIP, Method.ROLLED: rolled}
        return solvers.get(self._method(problem, a), self._library)  # type: ignore[return-value]

    def _householder_product(self, a: Expr, scales: Expr) -> Expr:
        if not scales.dims[-1]:
            return _identity(a)
        return self._solver("qr", a).householder_product(a, scales)

    def _eigh(self, op: Instruction, a: Expr) -> Sequence[Expr]:
        a = a if reads_lower_triangle(op) else conjugate(a.swap(-1, -2))
        is_root = op is a.builder.computation.root
        with_vectors = is_root or any(user.attributes.get("index") != 1 for user in op.users)
        is_on_gpu = self._method("eigh", a) is Method.LIBRARY and self._library is not _LIBRARY
        if is_on_gpu and a.dims[-1] <= _LARGEST_BATCHED_JACOBI:
            values, *vectors = self._library.eigh(a, with_vectors, by_jacobi=True)
        else:
            values, *vectors = self._solver("eigh", a).eigh(a, with_vectors)
        return vectors[0] if with_vectors else a.like(0), values

    def _svd(self, a: Expr, kind: str) -> Sequence[Expr]:
        rows, columns = a.dims[-2:]
        is_library = self._method("svd", a) is Method.LIBRARY
        if is_library and self._library is _LIBRARY:
            return _LIBRARY.svd(a, kind, by_jacobi=False)
        if rows < columns:
            values, *vectors = self._svd(a.swap(-1, -2), kind)
            return values, *(x.swap(-1, -2) for x in reversed(vectors))
        if not is_library:
            return self._jacobi_svd(a, kind)
        if kind == "thin" and rows <= _LARGEST_BATCHED_JACOBI and math.prod(a.dims[:-2]) > 1:
            values, u, vh = self._library.svd(a, "full", by_jacobi=True)
            return values, u.slice(-1, 0, columns), vh
        if rows <= _LARGEST_BATCHED_JACOBI:
            return self._library.svd(a, kind, by_jacobi=True)
        # On more rows, cuSOLVER's rotations lose hundreds of ε. So they serve only where there is a wider type.
        if rows <= _LARGEST_JACOBI_SVD and a.dtype in _WIDER:
            return _LIBRARY.svd(a.convert(_WIDER[a.dtype]), kind, by_jacobi=True)
        return self._library.svd(a, kind, by_jacobi=False)

    def _jacobi_svd(self, a: Expr, kind: str) -> Sequence[Expr]:
        """Rotations V make the columns of A V orthogonal. Their QR factorisation gives U even where they vanish."""
        values, *vectors = self._solver("svd", a).orthogonalize(a, kind != "values")
        if not vectors:
            return [values]
        (rows, columns), (orthogonal, v) = a.dims[-2:], vectors
        factors, scales = self._solver("qr", a).qr(orthogonal)
        diagonal = where(a.positions(-1).equals(a.positions(-2)), real_part(factors), 0).reduce("add", 0, [-2])
        if kind == "full":
            factors = factors.pad(0, [(0, 0)] * (a.rank - 1) + [(0, rows - columns)])
        u = self._householder_product(factors, scales)
        v = times(v, where(diagonal < 0, diagonal.like(-1), 1).repeat(-2, columns))
        return values, nan_where(~values.at(-1, 0).apply("is-finite"), u), conjugate(v.swap(-1, -2))


def _is_tril(op: Instruction) -> bool:
    """Whether a select keeps a lower triangle, and puts zeros above it."""
    if not is_positive_zero(op.operands[2]):
        return False
    mask, dimensions = as_broadcast(op.operands[0]) or (op.operands[0], range(op.shape.rank))
    if mask.opcode != "compare" or mask.operands[0].dtype not in (dtypes.S32, dtypes.S64):
        return False
    compared = [None if (dim := iota_dimension(side)) is None else dimensions[dim] for side in mask.operands]
    row, column = op.shape.rank - 2, op.shape.rank - 1
    return (mask.attributes["direction"], compared) in (("GE", [row, column]), ("LE", [column, row]))


def _identity(a: Expr) -> Expr:
    return a.positions(-1).equals(a.positions(-2)).convert(a.dtype)


def _of_nothing(target: str, a: Expr, dtype: dtypes.DType, dims: tuple[int, ...]) -> Expr:
    """A result for a matrix with no elements. One that has elements is an identity."""
    zeros = Expr(a.builder, a.builder.constant(np.zeros(dims), dtype))
    if 0 in dims:
        return zeros
    return zeros.positions(-1) if target == custom_calls.LU else _identity(zeros)
