"""What surrounds the calls of a GPU's libraries, with stand-ins that share their faults."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.triton.toolchain.build import build
from hlo.evaluate import evaluate, factorizations, flatten
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.options import Options
from hlo.passes.pipeline import to_core
from hlo.routines import LIBRARY
from tests.linalg.test_residuals import C64, C128, F32, F64, adjoint, assert_orthonormal, assert_small, hard_matrices


def run(fn, a):
    with jax.enable_x64(True):
        module = hlo.parse(trace_to_hlo(lambda a: tuple(fn(a)), a))
    to_core(module, Options(replace(Options().target, libraries=frozenset({"cusolver", "cublas"}))))
    return [x.astype(np.result_type(x, F64)) for x in flatten(evaluate(module.entry, [a]))]


def stand_in(monkeypatch, name, rule):
    monkeypatch.setitem(factorizations.RULES, LIBRARY + name, partial(factorizations._in_library_form, rule))


def unscaled_qr(dtype, op, a):
    a, scales = a.astype(dtype), np.zeros(min(a.shape), dtype)
    for k in range(len(scales)):
        x = a[k:, k]
        if squares := (x * x.conj()).real.sum():
            head = -np.copysign(np.sqrt(squares), x[0].real)
            scales[k], v = (head - x[0]) / head, np.append(dtype(1), x[1:] / (x[0] - head))
            a[k:, k + 1 :] -= scales[k].conj() * np.outer(v, (v.conj()[:, None] * a[k:, k + 1 :]).sum(0))
            a[k, k], a[k + 1 :, k] = head, v[1:]
    return a, scales


@pytest.mark.parametrize("dtype, rows, columns", [(F32, 30, 21), (C64, 12, 9), (C128, 20, 25)])
def test_qr_by_a_library_that_does_not_scale(monkeypatch, dtype, rows, columns):
    stand_in(monkeypatch, "geqrf", partial(unscaled_qr, dtype))
    a = hard_matrices(dtype, rows, columns)
    denormal_squares = np.eye(rows, columns, dtype=dtype)
    denormal_squares[0, 1], denormal_squares[1:, 1] = 1, np.sqrt(np.finfo(dtype).smallest_subnormal) * 1.2
    denormal_squares[:, 2:] = 0
    a = np.concatenate([a, denormal_squares[None]])
    q, r = run(jnp.linalg.qr, a)
    assert_small(q @ r - a, a, dtype)
    assert_orthonormal(q, dtype)


@pytest.mark.parametrize("dtype", [F32, C128])
@pytest.mark.parametrize("error", [0, 1e-3])
def test_skew_eigenvectors_are_mended(monkeypatch, dtype, error):
    def skew(op, a):
        vectors, *rest = factorizations._syevd(op, a)
        if (a == 1).all():
            vectors[:, :2] += error * vectors[:, :2].sum(1, keepdims=True)
        return vectors, *rest

    stand_in(monkeypatch, "syevd", skew)
    a = hard_matrices(dtype, 34, 34, hermitian=True)
    values, vectors = run(jnp.linalg.eigh, a)
    assert_small(a @ vectors - vectors * values[:, None], values, dtype)
    assert_orthonormal(vectors, dtype)


@pytest.mark.parametrize("dtype", [F32, C64])
def test_eigh_by_a_jacobi_routine_that_does_not_scale(monkeypatch, dtype):
    def unscaled(op, a):
        squares = (a * a.conj()).real.astype(F32).sum()
        assert np.isfinite(squares) and (squares > 0.1 or not a.any())
        return factorizations._syevd(op, a)

    stand_in(monkeypatch, "syevj", unscaled)
    monkeypatch.delitem(factorizations.RULES, LIBRARY + "syevd")
    a = hard_matrices(dtype, 20, 20, hermitian=True)
    unread = np.where(np.tri(20, dtype=bool), a, np.nan)
    values, vectors = run(partial(jnp.linalg.eigh, symmetrize_input=False), unread)
    assert_small(a @ vectors - vectors * values[:, None], values, dtype)
    assert_orthonormal(vectors, dtype)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("dtype, rows, columns", [(C64, 12, 9), (F32, 40, 35), (F64, 40, 35), (C128, 33, 40)])
def test_each_route_of_the_svd(dtype, rows, columns, full):
    a, rank = hard_matrices(dtype, rows, columns), min(rows, columns)
    u, values, vh = run(partial(jnp.linalg.svd, full_matrices=full), a)
    assert_small(u[..., :rank] * values[:, None] @ vh[:, :rank] - a, values, dtype)
    assert_orthonormal(u, dtype)
    assert_orthonormal(adjoint(vh), dtype)


def test_one_matrix_and_one_that_is_not_finite():
    a = hard_matrices(F64, 40, 35)[0]
    np.testing.assert_allclose(run(jnp.linalg.svd, a)[1], np.linalg.svdvals(a))
    a[3, 4] = np.nan
    assert all(np.isnan(x).all() for x in run(jnp.linalg.svd, a))


def test_threads_agree_on_the_sums_that_decide_a_rotation():
    """They would not if one added its own unrounded product to the rounded one of another."""
    module = hlo.parse(trace_to_hlo(jnp.linalg.svdvals, np.ones((11, 8, 8), F32)))
    codes = (step.code for step in compile_module(module, "triton-interpreter").program.steps)
    (binary,) = build([code for code in codes if code.name == "on_chip_orthogonalize"])
    shuffled = set(re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+)", binary.ptx))
    assert shuffled and shuffled.isdisjoint(re.findall(r"fma\.rn\.f32\s.*(%\w+);", binary.ptx))
