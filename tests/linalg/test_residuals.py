"""Each way of factorising, on ill-conditioned, singular and badly scaled matrices.

The sizes reach the unrolled code, the on-chip kernels and the libraries. On `triton-interpreter`, complex matrices
reach the loops that stand in for a missing library.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from hlo import hlo_jit

F32, F64, C64, C128 = np.float32, np.float64, np.complex64, np.complex128
SLOW, GPU = pytest.mark.slow, pytest.mark.gpu


def cases(backend, *sizes, marks=()):
    return [
        pytest.param(backend, *case, marks=marks, id=f"{backend}-{case[0].__name__}-{case[1]}x{case[2]}")
        for case in sizes
    ]


CASES = [
    *cases("cpu", (F32, 3, 3), (F64, 9, 6), (C64, 5, 7)),
    *cases("cpu", (F32, 6, 11), (F64, 33, 36), marks=SLOW),
    *cases("cpu", (F64, 2, 3), (C64, 3, 2), (F32, 1, 1), (F32, 20, 20), (F32, 40, 35), (C128, 170, 165), marks=SLOW),
    *cases("triton-interpreter", (F32, 7, 5)),
    *cases("triton-interpreter", (F64, 6, 8), marks=SLOW),
    *cases("interpreter", (C64, 6, 5), (C128, 4, 7), (F64, 3, 3), (F32, 9, 9), marks=SLOW),
    *cases("xla", (F32, 6, 5), marks=SLOW),
    *cases("triton", (F32, 3, 3), (F32, 8, 8), (F32, 31, 17), (F64, 20, 32), (F32, 64, 64), marks=GPU),
    *cases("triton", (F32, 150, 130), (F64, 130, 150), (C64, 12, 9), (C128, 40, 50), marks=GPU),
]
everywhere = pytest.mark.parametrize("backend, dtype, rows, columns", CASES)


@pytest.fixture(autouse=True)
def doubles():
    with jax.enable_x64(True):
        yield


def run(backend, fn, *arrays):
    results = hlo_jit(fn, backend=backend, mode="fast-compile", fullgraph=True)(*arrays)
    return jax.tree.map(
        lambda x: np.asarray(x).astype(np.result_type(x.dtype, np.int64 if x.dtype.kind == "i" else F64)), results
    )


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def normal(dtype, *shape, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]


def with_spectrum(dtype, rows, columns, values, hermitian=False):
    u = np.linalg.qr(normal(dtype, rows, len(values), seed=1))[0]
    return u * values @ adjoint(u if hermitian else np.linalg.qr(normal(dtype, columns, len(values), seed=2))[0])


def hard_matrices(dtype, rows, columns, hermitian=False):
    rank, limits = min(rows, columns), np.finfo(dtype)
    plain = with_spectrum(dtype, rows, columns, np.linspace(-1, 2, rank) + 0.01, hermitian)
    grades = np.geomspace(1, limits.eps, rows)[:, None] * np.geomspace(1, limits.eps, columns)
    spectra = np.geomspace(1, limits.eps, rank), np.arange(rank) < rank // 2, np.ones(rank), (-1.0) ** np.arange(rank)
    matrices = [plain, plain * float(limits.max) ** 0.7, plain * float(limits.tiny) ** 0.6, plain * grades]
    matrices += [with_spectrum(dtype, rows, columns, values, hermitian) for values in spectra]
    return np.stack([*matrices, 0 * plain, np.ones_like(plain), np.eye(rows, columns)]).astype(dtype)


def assert_small(error, scale, dtype):
    """LAPACK's own tests allow 30 n ε. This is about what it reaches."""
    size = max(error.shape[1:])
    errors = np.abs(error).reshape(len(error), -1).max(1)
    scales = np.abs(scale).reshape(len(error), -1).max(1) if np.ndim(scale) else scale
    assert (errors <= (4 * size + 8) * np.finfo(dtype).eps * scales).all(), errors / scales / np.finfo(dtype).eps


def assert_orthonormal(q, dtype):
    assert_small(adjoint(q) @ q - np.eye(q.shape[-1]), 1, dtype)


@everywhere
def test_cholesky(backend, dtype, rows, columns):
    limits = np.finfo(dtype)
    plain, ill = (with_spectrum(dtype, rows, rows, np.geomspace(1, x, rows), True) for x in (0.1, 100 * limits.eps))
    good = np.stack([plain, ill, plain * float(limits.max) ** 0.7, plain * float(limits.tiny) ** 0.6]).astype(dtype)
    bad = np.stack([-plain, 0 * plain, plain, plain]).astype(dtype)
    bad[2, -1, -1], bad[3, -1, 0] = -1, np.nan
    unread = np.triu(np.full((rows, rows), np.nan, dtype), 1)
    factor = run(
        backend, lambda a: lax.linalg.cholesky(a, symmetrize_input=False), np.concatenate([good, bad]) + unread
    )
    assert_small(factor[:4] @ adjoint(factor[:4]) - good, good, dtype)
    assert not np.triu(factor, 1).any()
    assert np.isnan(factor[4:, *np.tril_indices(rows)]).all()


@everywhere
def test_lu(backend, dtype, rows, columns):
    a, rank = hard_matrices(dtype, rows, columns), min(rows, columns)
    factors, pivots, order = run(backend, lax.linalg.lu, a)
    lower, upper = np.tril(factors, -1)[..., :rank] + np.eye(rows, rank), np.triu(factors)[:, :rank]
    assert_small(lower @ upper - np.take_along_axis(a, order[..., None], 1), a, dtype)
    assert np.abs(lower).max() <= (1.4143 if a.dtype.kind == "c" else 1)
    np.testing.assert_array_equal(order, lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32), rows))
    for item in (0, -3, -2, -1):  # elsewhere rounding may decide a pivot
        np.testing.assert_array_equal(pivots[item], scipy.linalg.get_lapack_funcs("getrf", [a])(a[item])[1])


@everywhere
def test_qr(backend, dtype, rows, columns):
    a = hard_matrices(dtype, rows, columns)
    q, r = run(backend, lambda a: jnp.linalg.qr(a, "complete" if rows % 2 else "reduced"), a)
    assert_small(q @ r - a, a, dtype)
    assert_orthonormal(q, dtype)
    for item in (0, -3, -1):
        expected = np.linalg.qr(a[item], "r").diagonal()
        np.testing.assert_array_equal(np.sign(r[item].diagonal().real), np.sign(expected.real))


@pytest.mark.parametrize(
    "backend, dtype, rows, columns",
    [*cases("cpu", (F32, 21, 20), (C64, 5, 7)), *cases("triton", (F32, 21, 20), (C128, 150, 130), marks=GPU)],
)
def test_reflectors_are_applied(backend, dtype, rows, columns):
    raw, scales = np.linalg.qr(hard_matrices(dtype, rows, columns), "raw")  # on a GPU, JAX's overflows
    c = normal(dtype, len(raw), rows, rows).astype(dtype)

    def apply(a, scales, c):
        return [lax.linalg.ormqr(a, scales, c, left=x, transpose=y) for x in (False, True) for y in (False, True)]

    for x, expected in zip(run(backend, apply, raw.mT, scales, c), jax.jit(apply)(raw.mT, scales, c)):
        assert_small(x - np.asarray(expected), c, dtype)


@everywhere
def test_eigh(backend, dtype, rows, columns):
    a, lower = hard_matrices(dtype, rows, rows, hermitian=True), columns % 2 == 1
    unread = np.triu(np.full((rows, rows), np.nan, dtype), 1)
    both = np.concatenate([a, a[:1] * np.nan]) + (unread if lower else unread.T)
    vectors, values = run(backend, lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), both)
    assert np.isnan(values[-1]).all()
    vectors, values, expected = vectors[:-1], values[:-1], np.linalg.eigvalsh(a.astype(C128))
    assert_small(values - expected, expected, dtype)
    assert_small(a @ vectors - vectors * values[:, None], expected, dtype)
    assert_orthonormal(vectors, dtype)
    assert (np.diff(values) >= 0).all()


@everywhere
def test_svd(backend, dtype, rows, columns):
    a, rank = hard_matrices(dtype, rows, columns), min(rows, columns)
    u, values, vh = run(backend, lambda a: jnp.linalg.svd(a, full_matrices=rows % 2 == 1), a)
    expected = np.linalg.svd(a.astype(C128), compute_uv=False)
    assert_small(values - expected, expected, dtype)
    assert_small(u[..., :rank] * values[:, None] @ vh[:, :rank] - a, expected, dtype)
    assert_orthonormal(u, dtype)
    assert_orthonormal(adjoint(vh), dtype)
    assert (np.diff(values) <= 0).all()


@everywhere
def test_values_without_vectors(backend, dtype, rows, columns):
    a, square = normal(dtype, rows, columns).astype(dtype), hard_matrices(dtype, rows, rows, hermitian=True)[0]
    results = run(backend, lambda a, b: (jnp.linalg.svdvals(a), jnp.linalg.eigvalsh(b)), a, square)
    for values, expected in zip(results, (np.linalg.svdvals(a.astype(C128)), np.linalg.eigvalsh(square.astype(C128)))):
        assert_small((values - expected)[None], expected[None], dtype)


@everywhere
@pytest.mark.parametrize("batch", [(), pytest.param((2, 3), marks=SLOW)])
def test_triangular_solves(backend, dtype, rows, columns, batch):
    a = (normal(dtype, *batch, rows, rows) / rows + 2 * np.eye(rows)).astype(dtype)
    b = normal(dtype, *batch, rows, columns).astype(dtype)
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    forms = [dict(zip(names, (x == "1" for x in bits))) for bits in ("11000", "10111", "01101", "00010")]

    def solve(a, b):
        turned = b.swapaxes(-1, -2)
        return [lax.linalg.triangular_solve(a, b if form["left_side"] else turned, **form) for form in forms]

    for x, expected in zip(run(backend, solve, a, b), solve(a.astype(C128), b.astype(C128))):
        assert_small(np.asarray(x - expected)[None], np.asarray(expected)[None], dtype)


@pytest.mark.parametrize("dtype, rows, columns", [(F32, 7, 5), pytest.param(F64, 6, 9, marks=SLOW)])
def test_a_batch_of_triangular_solves_reads_only_the_triangle(dtype, rows, columns):
    a = (normal(dtype, 37, rows, rows) / rows + 2 * np.eye(rows)).astype(dtype)
    b = normal(dtype, 37, rows, columns).astype(dtype)
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    forms = [dict(zip(names, bits)) for bits in itertools.product((False, True), repeat=4)]

    def solve(a, b, unread):
        for form in forms:
            below = np.tri(rows, k=-form["unit_diagonal"], dtype=bool)
            triangle = jnp.where(below if form["lower"] else below.T, a, unread)
            yield lax.linalg.triangular_solve(triangle, b if form["left_side"] else b.swapaxes(1, 2), **form)

    results = run("cpu", lambda a, b: list(solve(a, b, np.nan)), a, b)
    for x, expected in zip(results, solve(a.astype(F64), b.astype(F64), 0), strict=True):
        assert_small(np.asarray(x - expected), np.asarray(expected), dtype)
