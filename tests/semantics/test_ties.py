"""A sum that is compared with a value taken from it must be computed once, as kernels add up in different orders."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.fusion.ties import tied_sums
from tests.options import for_h100

BACKENDS = ["cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def distances(x, y):
    return jnp.square(x[:, None] - y).sum(-1)


def chamfer(x, y):
    d = distances(x, y)
    return d.min(0).sum() + d.min(1).sum()


def module_of(fn, *shapes):
    return hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(dims, jnp.float32) for dims in shapes)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gradient_of_a_least_distance_finds_it(backend):
    x, y, gradient = noise(2100, 5), noise(2100, 5, seed=1), jax.grad(chamfer, (0, 1))
    for got, wanted in zip(hlo.hlo_jit(gradient, backend=backend)(x, y), gradient(x, y), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(4, 5000, 12), (2, 3000, 40), (40, 50, 300), (300, 7, 33)])
def test_each_row_of_sums_has_its_maximum(backend, shape):
    def count(x):
        sums = (x * x).sum(-1)
        return (sums == sums.max(1, keepdims=True)).any(1)

    assert hlo.hlo_jit(count, backend=backend)(noise(*shape)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_smoothed_peak_equals_the_maximum_around_it(backend):
    def peaks(x):
        smooth = lax.reduce_window(x, 0.0, lax.add, (5, 5), (1, 1), "SAME")
        return smooth == lax.reduce_window(smooth, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")

    x = noise(150, 200)
    np.testing.assert_array_equal(hlo.hlo_jit(peaks, backend=backend)(x), peaks(x))


@pytest.mark.parametrize("rows, columns, depth", [(100_000, 64, 8), (4000, 3000, 6), (3000, 1100, 12)])
def test_no_two_kernels_compute_the_distances(rows, columns, depth):
    module = module_of(jax.grad(chamfer, (0, 1)), (rows, depth), (columns, depth))
    pipeline.optimize(module, for_h100())
    ops = [op for computation in module.computations() for op in computation.instructions]
    assert sum(op.opcode == "reduce" and op.dims == (rows, columns) for op in ops) == 1


USES = {
    "equal to its least": (lambda d: d == d.min(), True),
    "a root, at least the third": (lambda d: jnp.sqrt(d) >= jnp.sort(jnp.sqrt(d))[:, 2:3], True),
    "equal to one that is picked": (lambda d: d == jnp.take_along_axis(d, d.argmin(1)[:, None], 1), True),
    "above its least": (lambda d: jnp.sqrt(d - d.min(0)), True),
    "a softmax": (jax.nn.softmax, False),
    "above its mean": (lambda d: d > d.mean(), False),
    "its least alone": (lambda d: d.min(1), False),
}


@pytest.mark.parametrize("use", USES)
def test_which_sums_are_tied(use):
    fn, is_tied = USES[use]
    module = module_of(lambda x, y: fn(distances(x, y)), (30, 8), (20, 8))
    pipeline.to_core(module, for_h100())
    assert [op.dims for op in tied_sums(module.entry.post_order())] == [(30, 20)] * is_tied
