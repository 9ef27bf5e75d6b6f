"""Workloads beyond the suite of 24, and hand-written peers. Each is built as in `workloads.py`."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench import workloads
from bench.workloads import Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}


def extra(build: Callable[[bool], Workload]) -> Callable[[bool], Workload]:
    WORKLOADS[build.__name__] = build
    return build


@extra
def flax_transformer(full: bool) -> Workload:
    """Two layers of Flax's own attention, with dropout and a padding mask, and their gradient."""
    from flax import linen as nn

    batch, length, width, heads = (8, 1000, 512, 8) if full else (2, 40, 32, 2)

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
            for _ in range(2):
                attention = nn.MultiHeadDotProductAttention(heads, x.dtype, dropout_rate=0.1, deterministic=False)
                x = x + attention(nn.LayerNorm(dtype=x.dtype)(x), mask=mask)
                hidden = nn.gelu(nn.Dense(4 * width, dtype=x.dtype)(nn.LayerNorm(dtype=x.dtype)(x)))
                x = x + nn.Dense(width, dtype=x.dtype)(hidden)
            return x

    def loss(params: Any, x: jax.Array, lengths: jax.Array, key: jax.Array) -> jax.Array:
        valid = jnp.arange(length) < lengths[:, None]
        y: Any = Encoder().apply(params, x, nn.make_attention_mask(valid, valid), rngs={"dropout": key})
        return jnp.mean(jnp.where(valid[..., None], y.astype(jnp.float32) ** 2, 0))

    def step(*args: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(*args)
        # One array, as the keys' bias has a gradient of zero, on which a relative error means nothing.
        return value, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])

    x, key = normal(batch, length, width, dtype=workloads.BF16), jax.random.key(0)
    params = jax.jit(Encoder().init)({"params": key, "dropout": key}, x[:1, :1], jnp.ones((1, 1, 1, 1)))
    lengths = length - integers(batch, below=length // 2)
    return Workload(step, (params, x, lengths, key), 6 * batch * length * (24 * width**2 + 4 * length * width))


@extra
def scan_grad(full: bool) -> Workload:
    """Back-propagation through time in a plain recurrent network."""
    steps, batch, width = (256, 64, 256) if full else (6, 4, 16)

    def loss(weights: Any, xs: jax.Array) -> jax.Array:
        def cell(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = jnp.tanh(x @ weights[0] + h @ weights[1])
            return h, h

        return jnp.mean(lax.scan(cell, jnp.zeros_like(xs[0]), xs)[1] ** 2)

    weights = [weight(width, width, jnp.float32) for _ in range(2)]
    return Workload(jax.value_and_grad(loss), (weights, normal(steps, batch, width)), 10 * steps * batch * width**2)


@extra
def scalar_scan(full: bool) -> Workload:
    def smooth(level: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        level = 0.9 * level + 0.1 * jnp.abs(x - level)
        return level, level

    return Workload(lambda xs: lax.scan(smooth, jnp.float32(0), xs), (normal(1_000_000 if full else 50),))


@extra
def top_k(full: bool) -> Workload:
    return Workload(lambda x: lax.top_k(x, 50), (normal(*((64, 128_000) if full else (3, 500))),))


@extra
def long_cumsum(full: bool) -> Workload:
    return Workload(jnp.cumsum, (normal(2**26 if full else 3000),))


@extra
def long_sort(full: bool) -> Workload:
    return Workload(jnp.sort, (normal(2**22 if full else 3000),))


@extra
def batch_decode(full: bool) -> Workload:
    """`llama_decode` for 16 sequences at once, all at one position."""
    single = workloads.llama_decode(full)
    cache, params, _, position = single.args
    caches = jax.tree.map(lambda entry: normal(16, *entry.shape, dtype=entry.dtype), cache)
    tokens = integers(16, below=len(params["tokens"]))
    return Workload(jax.vmap(single.fn, (0, None, 0, None)), (caches, params, tokens, position), carries=True)


@extra
def call_overhead(full: bool) -> Workload:
    """So little work that its time is the cost of a call."""
    return Workload(lambda x, y: x * y + 1, (normal(8), normal(8)))


def _scalar_scan_in_f64(xs: jax.Array) -> Any:
    keep, take = np.array([0.9, 0.1], np.float32).tolist()  # as the program rounds them
    levels = list(accumulate(xs.tolist(), lambda level, x: keep * level + take * abs(x - level), initial=0.0))
    return np.float32(levels[-1]), np.array(levels[1:], np.float32)


# In f32 this recurrence drifts by about 1e-4, so an f32 run cannot say which contender is nearer the truth.
EXACT: dict[str, Callable[..., Any]] = {"scalar_scan": _scalar_scan_in_f64}


def _cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _cudnn_attention_grad(q: jax.Array, k: jax.Array, v: jax.Array, dy: jax.Array) -> Any:
    y, pull_back = jax.vjp(_cudnn_attention, q, k, v)
    return y, pull_back(dy)


# cuDNN has no soft cap, so `attention_variant` has no such peer.
CUDNN_PEERS: dict[str, Callable[..., Any]] = {"attention": _cudnn_attention, "attention_grad": _cudnn_attention_grad}
