"""A shallow product is not stored only to be reduced along a part of its rows or columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo

BACKENDS = ["cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]

# Each with the shapes of its operands, for `n` items.
PROGRAMS = {
    "over an item's points": (lambda x, w: jax.nn.relu(x @ w).max(1), lambda n: [(n, 300, 24), (24, 200)]),
    "over a point's neighbours": (lambda x, w: jnp.abs(x @ w).sum(2), lambda n: [(n, 9, 33, 40), (40, 70)]),
    "over each codebook": (
        lambda x, w: (x @ w).reshape(len(x), -1, 48).argmax(-1),
        lambda n: [(99 * n, 16), (16, 480)],
    ),
    "over a passage's tokens": (
        lambda q, d: jnp.einsum("qid,pjd->qpij", q, d).min(-1).sum(-1),
        lambda n: [(20, 28, 32), (n, 170, 32)],
    ),
}


def temporary_bytes(fn, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return compile_module(hlo.parse(trace_to_hlo(fn, *arguments)), "triton-interpreter").program.arena_bytes


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_product_is_not_stored(name):
    fn, shapes = PROGRAMS[name]
    assert temporary_bytes(fn, *shapes(400)) < 12e6  # each product has over 32 MB


def test_a_deep_product_keeps_its_large_tiles():
    assert temporary_bytes(lambda x, w: (x @ w).max(1), (64, 40, 4096), (4096, 4096)) >= 4 * 64 * 40 * 4096


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results(backend, dtype, name):
    fn, shapes = PROGRAMS[name]
    arguments = [np.random.default_rng(0).integers(-1, 2, shape).astype(dtype) for shape in shapes(7)]
    wanted = fn(*(x.astype(np.float32) for x in arguments))
    got = hlo.hlo_jit(fn, backend=backend)(*arguments)
    np.testing.assert_array_equal(got, wanted.astype(got.dtype))
