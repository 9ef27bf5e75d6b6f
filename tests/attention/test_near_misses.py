"""Programs that look like attention, but for which one of its rewrites would be wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.frontends.jax.tracing import trace_to_hlo
from tests.semantics.backends import run

pytestmark = pytest.mark.parametrize("backend", ["cpu", "triton-interpreter"])

Q, K, V, DY = np.random.default_rng(0).normal(size=(4, 64, 16)).astype(np.float32)
PLANE = np.random.default_rng(1).normal(size=(64, 64)).astype(np.float32)


def assert_close(text, backend, *args):
    module = hlo.parse(text)
    for got, want in zip(run(module, backend, list(args)), run(module, "oracle", list(args)), strict=True):
        np.testing.assert_allclose(got, want, atol=0.01 * float(np.abs(want).max()), equal_nan=False)


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_weights_that_become_integers_are_scaled_first(backend, dtype):
    def fn(q, k, v):
        return jax.lax.dot((jax.nn.softmax(q @ k.T) * 1000).astype(dtype), v, preferred_element_type=jnp.float32)

    args = Q, K, (V * 10).astype(dtype)
    assert_close(trace_to_hlo(fn, *args), backend, *args)


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_an_f32_gradient_of_f16_inputs_keeps_its_range(backend, size):
    def fn(dy, *qkv):
        return jax.vjp(lambda q, k, v: jax.nn.softmax(q @ k.T / 4) @ v, *(x.astype(jnp.float32) for x in qkv))[1](dy)

    args = DY * np.float32(size), *(x.astype(np.float16) for x in (Q, K, V))
    assert_close(trace_to_hlo(fn, *args), backend, *args)


@pytest.mark.parametrize("by_row", [False, True])
def test_weights_are_scaled_into_the_range_of_f16_before_they_enter_it(backend, by_row):
    def fn(q, k, v, large, small):
        return (large * jax.nn.softmax(q @ k.T) * (small if by_row else 1e-6)).astype(jnp.float16) @ v

    args = Q, K, V.astype(np.float16), PLANE * np.float32(1e6), PLANE[:, :1] * np.float32(1e-6)
    assert_close(trace_to_hlo(fn, *args), backend, *args)


def test_the_gradient_of_the_maximum_stays_where_rows_are_divided_by_other_rows_totals(backend):
    def loss(q, k, v):
        scores = q @ k.mT / 4
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return ((weights / weights.sum(-1).T[..., None]) @ v * jnp.cos(v)).sum()

    args = [x.reshape(8, 8, 16) for x in (Q, K, V)]
    assert_close(trace_to_hlo(jax.grad(loss, (0, 1, 2)), *args), backend, *args)


def test_a_row_sum_is_not_taken_from_a_forward_product_whose_mask_is_the_other_way_round(backend):
    def fn(q, k, v, dy, mask):
        weights = jax.nn.softmax(q @ k.T / 4)
        return (weights * mask) @ v, ((dy @ v.T * weights).T * mask).sum(0)

    assert_close(trace_to_hlo(fn, Q, K, V, DY, PLANE), backend, Q, K, V, DY, PLANE)


@pytest.mark.parametrize(
    "fn",
    [
        lambda s, v: jax.nn.softmax(s) @ (jax.nn.softmax(s) @ v),
        lambda s, v: jax.nn.softmax(s) @ (v / jax.nn.softmax(s).sum(0)[:, None]),
        lambda s, v: jax.grad(lambda v: jnp.sin(jax.nn.softmax(s, axis=0) @ v).sum())(v),
    ],
    ids=["two hops", "columns normalised too", "gradient along the other axis"],
)
def test_values_that_need_the_softmax_are_summed_after_it(backend, fn):
    assert_close(trace_to_hlo(lambda q, k, v: fn(q @ k.T / 4, v), Q, K, V), backend, Q, K, V)


def _top_four(s):
    return jax.lax.top_k(s, 4)[0][:, -1:]


def _by_hand(s):
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: jax.nn.softmax(jnp.where(s >= _top_four(s), s, -jnp.inf)),
        lambda s: jax.nn.softmax(jnp.where(s - _top_four(s) >= 0, s, -jnp.inf)),
        lambda s: jax.nn.softmax(s) * jax.nn.softmax(s).max(-1, keepdims=True),
        lambda s: _by_hand(s) - _by_hand(s / 2),
    ],
    ids=["top k", "top k by difference", "largest weight", "second maximum"],
)
def test_scores_meet_a_threshold_that_was_taken_from_them(backend, weights):
    def fn(q, k, v):
        y, backward = jax.vjp(lambda q: weights(q @ k.T / 4) @ v, q)
        return y, *backward(v)

    args = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    module = hlo.parse(trace_to_hlo(fn, *args))
    for got, want in zip(run(module, backend, args), run(module, "oracle", args), strict=True):
        got, want = got.astype(np.float32), want.astype(np.float32)
        np.testing.assert_allclose(got, want, atol=0.04 * np.abs(want).max(), equal_nan=False)  # ten roundings to bf16


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 1), (jnp.float16, 1e-9)])
def test_a_cast_of_the_result_does_not_round_the_gradient(backend, dtype, size):
    def fn(q, k, v, dy):
        y, backward = jax.vjp(lambda q, k: (jax.nn.softmax(q @ k.T / 4) @ v).astype(dtype), q, k)
        return y, backward(dy.astype(dtype))

    args = Q, K, (V + 30) * np.float32(size), DY
    assert_close(trace_to_hlo(fn, *args), backend, *args)


def test_weights_that_are_cast_down_and_back_are_rounded(backend):
    def fn(q, k, v):
        weights = jax.nn.softmax(q @ k.T / 4)
        return (weights - weights.astype(jnp.bfloat16).astype(jnp.float32)) ** 2 @ jnp.abs(v)

    assert_close(trace_to_hlo(fn, Q, K, V), backend, Q, K, V)


def test_two_fills_near_the_least_float_stay_apart(backend):
    least = np.finfo(np.float32).min

    def attend(q, k, v, mask):
        scores = jnp.where(jnp.tril(jnp.ones((24, 24), bool)), jnp.where(mask, q @ k.T / 4, 0.9 * least), least)
        return jax.nn.softmax(scores) @ v

    q, k, v = np.random.default_rng(0).normal(size=(3, 24, 16)).astype(np.float32)
    mask = np.broadcast_to(np.arange(24)[:, None] < 17, (24, 24))
    got = hlo.hlo_jit(attend, backend=backend)(q, k, v, mask)
    np.testing.assert_allclose(got[20], v[:21].mean(0), atol=1e-6)
