"""Factorisations and FFTs inside whole programs: under control flow, differentiated, and saved."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo import hlo_jit
from hlo.backends.compile import compile_module
from hlo.backends.runtime.program import Launch
from hlo.frontends.jax.tracing import trace_to_hlo

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
native = pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=GPU)])


def noise(*shape, dtype=np.float32):
    parts = np.random.default_rng(0).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def definite(*shape):
    a = noise(*shape, shape[-1]) / np.float32(4 * shape[-1] ** 0.5)
    return a + a.swapaxes(-1, -2) + np.diag(np.linspace(2, 4, shape[-1], dtype=np.float32))


def assert_close(results, expected, tolerance=2e-5):
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        assert np.linalg.norm(np.asarray(got) - want) <= tolerance * np.linalg.norm(want)


def check(backend, fn, *arrays):
    with jax.default_matmul_precision("highest"):
        with jax.default_device(jax.devices("cpu")[0]):  # LAPACK, as cuSOLVER's Jacobi SVD loses hundreds of ε
            expected = jax.tree.map(np.asarray, jax.jit(fn)(*arrays))
        ours = hlo_jit(fn, backend=backend, mode="fast-compile", fullgraph=True)
        # The results are kept, so each call has new addresses.
        for results in [ours(*map(jnp.array, arrays)) for _ in range(6)]:
            assert_close(results, expected)


@native
@pytest.mark.parametrize(
    "name, shape, dtype, lengths",
    [
        ("fftn", (3, 20), np.complex64, (20,)),
        ("ifftn", (2, 6, 35), np.complex128, (6, 35)),
        ("rfftn", (4, 5, 9), np.float64, (4, 5, 9)),
        ("rfftn", (2, 3, 16, 8), np.float32, (16, 8)),
        ("irfftn", (3, 6, 5), np.complex64, (6, 8)),
        ("irfftn", (3, 4, 5), np.complex128, (3, 4, 9)),
        ("irfftn", (2, 258), np.complex64, (514,)),
    ],
)
def test_fft(backend, name, shape, dtype, lengths):
    x, axes = noise(*shape, dtype=dtype), tuple(range(-len(lengths), 0))
    with jax.enable_x64(True):
        given = jnp.array(x)
        y = hlo_jit(
            lambda x: getattr(jnp.fft, name)(x, lengths, axes), backend=backend, mode="fast-compile", fullgraph=True
        )(given)
        assert_close(
            y, getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), lengths, axes), 20 * np.finfo(dtype).eps
        )
        np.testing.assert_array_equal(given, x)


@native
@pytest.mark.parametrize("shape, axes", [((300, 1024), (1,)), ((8, 72, 90), (1, 2)), ((2, 100_003), (1,))])
def test_a_complex_fft_overwrites_an_operand_that_dies_there(backend, shape, axes):
    def spectrum(x, xp=jnp):
        return (abs(xp.fft.fftn(x * 2j, axes=axes)) ** 2).sum(0)

    x = noise(*shape)
    arrays = 2 if backend == "triton" and shape[-1] > 4096 else 1  # there cuFFT has working space
    assert hlo.explain(spectrum, backend=backend)(x).temp_bytes < (arrays + 0.5) * 2 * x.nbytes
    assert_close(hlo_jit(spectrum, backend=backend)(x), spectrum(x.astype(np.float64), np))


@native
def test_a_complex_fft_spares_an_operand_that_is_read_later(backend):
    def fn(x):
        y = lax.optimization_barrier(jnp.fft.fft(x))
        return (jnp.fft.fft(y) * y).real.sum(0)

    check(backend, fn, noise(50, 64, dtype=np.complex64))


def _step(a):
    factor = jnp.linalg.cholesky(a)
    return a + 0.1 * jnp.linalg.solve(a, factor + factor.mT).mT @ jnp.linalg.solve(a, factor + factor.mT)


def _spectral_step(x):
    return jnp.tanh(jnp.fft.irfft2(jnp.fft.rfft2(x) * 0.9j))


def _nested(step, a, limit):
    """Every kind of control flow that the host has to run if a graph cannot hold `step`."""
    a = lax.fori_loop(0, 2, lambda _, a: step(a), a)
    a = lax.fori_loop(0, limit, lambda i, a: lax.cond(i % 2 == 0, step, lambda a: a * 1.5, a), a)
    return lax.switch(limit, [jnp.negative, jnp.sin, step], a)


@native
@pytest.mark.parametrize(
    "step, shape",
    [(_step, (150,)), (_spectral_step, (2, 16)), *(pytest.param(_step, x, marks=SLOW) for x in [(5, 9), (3, 70)])],
)
def test_under_control_flow(backend, step, shape):
    check(backend, lambda a, limit: _nested(step, a, limit), definite(*shape), np.int32(3))


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=GPU)])
@pytest.mark.parametrize("size", [5, pytest.param(8, marks=SLOW)])
def test_small_matrices_stay_in_a_loop_kernel(backend, size):
    def step(b, matrices):
        factor, general = jnp.linalg.cholesky(matrices[0]), matrices[1]
        b = lax.linalg.triangular_solve(factor, b.mT, lower=True, transpose_a=True).mT
        return 3 * jnp.linalg.solve(general, b), (factor, lax.linalg.lu(general)[1])

    def fn(b, *matrices):
        return lax.scan(step, b, matrices)

    arrays = noise(11, size, 2), definite(3, 11, size), definite(3, 11, size)[..., ::-1, :].copy()
    arrays[1][2, 4] *= -1
    ours = hlo_jit(fn, backend=backend, mode="fast-compile")
    for got, want in zip(*(jax.tree.leaves(run(*arrays)) for run in (ours, jax.jit(fn))), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    program = compile_module(hlo.parse(trace_to_hlo(fn, *arrays)), "triton-interpreter").program
    assert all(isinstance(step, Launch) for step in program.steps)


@native
@pytest.mark.parametrize("shape", [(4, 7), *(pytest.param(x, marks=SLOW) for x in [(5, 2), (140,)])])
def test_gradients(backend, shape):
    def loss(a):
        q, r = jnp.linalg.qr(a)
        spectra = jnp.linalg.eigvalsh(a) ** 2 + jnp.linalg.svdvals(a) ** 3
        parts = jnp.linalg.cholesky(a), jnp.linalg.inv(a), jnp.linalg.slogdet(a)[1], q * q * r * r, spectra
        return sum(jnp.sum(jnp.sin(part / 9)) for part in parts)

    check(backend, jax.value_and_grad(loss), definite(*shape))


@native
def test_a_large_batch_of_small_matrices(backend):
    """Their entries are computed apart, and then joined along a short minor dimension."""
    check(backend, lambda a, b: (jnp.linalg.cholesky(a), jnp.linalg.solve(a, b)), definite(1003, 3), noise(1003, 3, 2))


@native
def test_a_solver_inside_another_primitive_is_uncut(backend):
    import lineax

    def solve(a, b):
        solver = lineax.GMRES(rtol=1e-5, atol=1e-5, restart=6)
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), b, solver, throw=False).value

    check(backend, solve, definite(70), noise(70))


def test_checkpoints_around_ffts_keep_one_array_a_layer():
    layer = jax.checkpoint(lambda x: jnp.sin(jnp.fft.irfft(jnp.fft.rfft(jnp.sin(x)) ** 2)))

    def temp_bytes(layers):
        gradient = jax.grad(lambda x: reduce(lambda x, _: layer(x), range(layers), x).sum())
        return hlo.explain(gradient, backend="cpu")(x).temp_bytes

    x = jax.ShapeDtypeStruct((256, 1024), np.float32)
    assert temp_bytes(5) - temp_bytes(3) <= 2.1 * 4 * x.size


@native
def test_saved_and_loaded(backend, tmp_path):
    def fn(small, large):
        return jnp.linalg.inv(small), jnp.linalg.eigvalsh(large), jnp.fft.rfft(jnp.linalg.cholesky(large))

    arrays = definite(3, 6), definite(80)
    hlo_jit(fn, backend=backend).lower(*arrays).compile().save(tmp_path / "file")
    assert_close(hlo.load(tmp_path / "file")(*arrays), fn(*arrays))


@native
def test_explain_times_the_routines(backend):
    report = hlo.explain(lambda a: jnp.fft.rfft(jnp.linalg.cholesky(a)), backend=backend, profile=True)(definite(90))
    routines = {kernel.kind: kernel for kernel in report.kernels if kernel.kind in ("fft", "linear algebra")}
    assert routines["linear algebra"].flops == 90**3 // 3
    assert all(kernel.calls == 1 and kernel.sources[0].file == __file__ for kernel in routines.values())
    assert routines["fft"].bytes == 90 * 90 * 4 + 90 * 46 * 8
