"""Attention as people spell it. Each program is `(function, arguments)`, at sizes that fit no tile."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

F32, BF16 = jnp.float32, jnp.bfloat16


def normal(seed, *shape, dtype=BF16):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


def qkv(queries=150, keys=150, heads=2, groups=2, width=16, value_width=None, dtype=BF16):
    shapes = (queries, heads, width), (keys, groups, width), (keys, groups, value_width or width)
    return tuple(normal(seed, 1, *shape, dtype=dtype) for seed, shape in enumerate(shapes))


def with_gradient(attend):
    def both(q, k, v, *rest):
        y, pull_back = jax.vjp(lambda *qkv: attend(*qkv, *rest), q, k, v)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=F32)).reshape(y.shape).astype(y.dtype))

    return both


def scored(score, softmax=jax.nn.softmax):
    """Attention whose scores go through `score(scores, query positions, key positions, *rest)`."""

    def attend(q, k, v, *rest):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
        scores = score(scores, jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), *rest)
        return jnp.einsum("bhqk,bkhd->bqhd", softmax(scores).astype(v.dtype), v)

    return attend


def by_hand(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def with_matmul(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / 5) @ v


def keys_first(q, k, v):
    return jnp.einsum("kqbh,bkhd->dbqh", jax.nn.softmax(jnp.einsum("bqhd,bkhd->kqbh", q, k), axis=0), v)


def softmax_where(q, k, v):
    keep = jnp.tri(q.shape[1], k=-3, dtype=bool)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), where=keep), v)


def dropped(q, k, v, key):
    def softmax(scores):
        return jnp.where(jax.random.bernoulli(key, 0.8, scores.shape), jax.nn.softmax(scores) / 0.8, 0)

    return scored(lambda s, i, j: s, softmax)(q, k, v)


def flax_layer(q, k, v, valid, key):
    mask = nn.combine_masks(nn.make_causal_mask(valid), nn.make_attention_mask(valid, valid))
    return nn.dot_product_attention(q, k, v, mask=mask, dropout_rng=key, dropout_rate=0.1, deterministic=False)


def returns_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


def shared_rotary_keys(q, k, v):
    """Part of each key belongs to all heads."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q[..., :16], k[..., :16])
    scores += jnp.einsum("bqhd,bkd->bhqk", q[..., 16:], k[:, :, 0, 16:])
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores / 8), v)


def shared_keys(q, k, v):
    """All heads have the same keys, and each has its own values."""
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 4), v)


def keys_by_head_and_values_by_query(q, k, v):
    return jnp.einsum("bhqk,bkqd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4), v)


def learned_bias(q, k, v, bias):
    """The heads stand for a batch, which shares the bias."""
    return jax.grad(lambda *args: jnp.sin(scored(lambda s, i, j, b: s + b)(*args)).sum(), range(4))(q, k, v, bias)


def repeated_heads(q, k, v):
    return with_matmul(q, *(jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v)))


def paged(q, k, v, pages):
    return jax.nn.dot_product_attention(q, *(x.reshape(-1, 10, *x.shape[2:])[pages].reshape(x.shape) for x in (k, v)))


def quantised(q, k, v, scales):
    return jax.nn.dot_product_attention(q, *(x.astype(q.dtype) * scales for x in (k, v)))


causal = scored(lambda s, i, j: jnp.where(i >= j, s, -jnp.inf))
PROGRAMS = {
    "causal": lambda: (with_gradient(causal), qkv()),
    "hidden_rows": lambda: (with_gradient(scored(lambda s, i, j: jnp.where(j > i - 70, -1e30, s))), qkv()),
    "capped_window": lambda: (
        scored(lambda s, i, j: jnp.where((i >= j) & (i - j < 40), 30 * jnp.tanh(s / 30), -1e30)),
        qkv(300, 300, 1, 1),
    ),
    "additive_mask": lambda: (scored(lambda s, i, j: s + jnp.where(i > j, 0, -1e9)), qkv()),
    "length_in_an_array": lambda: (scored(lambda s, i, j, n: jnp.where(j < n, s, -jnp.inf)), (*qkv(), jnp.int32(77))),
    "bias_array": lambda: (with_gradient(scored(lambda s, i, j, b: s + b)), (*qkv(70, 90), normal(5, 2, 70, 90))),
    "cross_with_matmul": lambda: (with_gradient(with_matmul), qkv(33, 90, width=24, value_width=40, dtype=F32)),
    "long_f32": lambda: (with_gradient(causal), qkv(200, 200, width=24, dtype=F32)),
    "wide_f32": lambda: (with_gradient(causal), qkv(200, 200, 1, 1, width=128, dtype=F32)),
    "keys_first": lambda: (with_gradient(keys_first), qkv(40, 50, dtype=jnp.float16)),
    "max_not_stopped": lambda: (with_gradient(scored(lambda s, i, j: s, by_hand)), qkv(40, 50)),
    "softmax_where": lambda: (softmax_where, qkv()),
    "dropout": lambda: (with_gradient(dropped), (*qkv(40, 50), jax.random.key(0))),
    "flax": lambda: (with_gradient(flax_layer), (*qkv(70, 70), jnp.arange(70)[None] < 60, jax.random.key(0))),
    "grouped_heads": lambda: (
        with_gradient(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True)),
        qkv(70, 70, heads=4),
    ),
    "decoding": lambda: (jax.nn.dot_product_attention, qkv(1, 700, heads=8)),
    "repeated_heads": lambda: (repeated_heads, qkv(1, 700, heads=8)),
    "one_query_a_head": lambda: (jax.nn.dot_product_attention, qkv(1, 300)),
    "wide_heads": lambda: (causal, qkv(40, 40, 1, 1, width=300)),
    "shared_rotary_keys": lambda: (with_gradient(shared_rotary_keys), qkv(70, 90, 3, 3, width=40, value_width=16)),
    "shared_keys": lambda: (with_gradient(shared_keys), qkv(3, 75, 18, 18)),
    "crossed_batches": lambda: (keys_by_head_and_values_by_query, qkv(5, 75, 5, 5)),
    "learned_bias": lambda: (learned_bias, (*qkv(70, 90, 19, 19), normal(5, 70, 90))),
    "paged": lambda: (paged, (*qkv(1, 700, heads=8), jnp.arange(70) * 3 % 70)),
    "quantised": lambda: (
        quantised,
        (qkv(2, heads=8)[0], *((30 * x).astype(jnp.int8) for x in qkv(keys=700)[1:]), normal(5, 700, 2, 1) / 60),
    ),
    "returns_weights": lambda: (returns_weights, qkv(40, 50)),
}
