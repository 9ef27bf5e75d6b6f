"""The gradient of a scan leaves its sums of products to large ones after the loop, and agrees with JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.loops import distribution
from hlo.passes.pipeline import simplify
from hlo.text.parser import parse
from hlo.verifier import verify
from tests.options import for_h100

TRIPS, BATCH, WIDTH = 12, 5, 10


def rows(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def normal(*shape):
    return rows(*shape) / np.float32(shape[0] ** 0.5)


def gated_gradient(reverse):
    def loss(w, u, v, bias, h, xs):
        def step(h, x):
            gate, new = jnp.split(x @ w + h @ jnp.concatenate([u, v], 1) + bias, 2, 1)
            h = h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)
            return h, h

        return (lax.scan(step, h, xs, reverse=reverse)[1] ** 2).sum()

    weights = normal(7, 2 * WIDTH), normal(WIDTH, WIDTH), normal(WIDTH, WIDTH).T, rows(2 * WIDTH)
    return jax.grad(loss, range(6)), (*weights, rows(BATCH, WIDTH), rows(TRIPS, BATCH, 7))


def written_by_hand(read_total=False):
    """It reads one stack forwards and one backwards, and adds two terms to a total that does not start at zero."""
    row = partial(lax.dynamic_index_in_dim, allow_negative_indices=False)

    def fn(total, h, u, xs, ys):
        def step(i, state):
            total, h, outputs = state
            h = jnp.tanh(h @ u + (total[0] if read_total else 1))
            output = jnp.clip(2 * (h @ u.T), -1, 1)
            x, y = (row(stack, at, keepdims=False) for stack, at in ((xs, i), (ys, TRIPS - 1 - i)))
            outputs = lax.dynamic_update_index_in_dim(outputs, output, TRIPS - 1 - i, 0, allow_negative_indices=False)
            return total + x.T @ h + (h.T @ y).T, h, outputs

        return lax.fori_loop(0, TRIPS, step, (total, h, xs))

    stack = rows(TRIPS, BATCH, WIDTH)
    return fn, (rows(WIDTH, WIDTH), rows(BATCH, WIDTH), normal(WIDTH, WIDTH), stack, stack[:, ::-1] / 2)


def dots_in_innermost_loops(fn, args, **settings):
    module = parse(trace_to_hlo(fn, *args))
    simplify(module, for_h100(**settings))
    verify(module)
    bodies = [op.attributes["body"] for c in module.computations() for op in c.instructions if op.opcode == "while"]
    opcodes = [[op.opcode for op in body.instructions] for body in bodies]
    results = compile_module(module, "interpreter", optimize=False)(*args)
    with jax.default_device(jax.devices("cpu")[0]):
        for got, want in zip(results, jax.jit(fn)(*args), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    return sorted(each.count("dot") for each in opcodes if "while" not in each)


@pytest.mark.parametrize("chunk_bytes", [1 << 20, 4000])
@pytest.mark.parametrize("reverse", [False, True])
def test_only_the_recurrence_stays_in_the_loops_of_a_gradient(reverse, chunk_bytes, monkeypatch):
    monkeypatch.setattr(distribution, "_CHUNK_BYTES", chunk_bytes)
    assert dots_in_innermost_loops(*gated_gradient(reverse)) == [1, 1]


@pytest.mark.parametrize("chunk_bytes", [1 << 20, 4000])
def test_stacks_may_run_in_either_direction(chunk_bytes, monkeypatch):
    monkeypatch.setattr(distribution, "_CHUNK_BYTES", chunk_bytes)
    assert dots_in_innermost_loops(*written_by_hand()) == [1]


def test_a_total_that_the_loop_reads_stays():
    assert dots_in_innermost_loops(*written_by_hand(read_total=True)) == [4]


def test_strict_numerics_keep_the_order_of_the_sum():
    assert dots_in_innermost_loops(*written_by_hand(), numerics="strict") == [4]
