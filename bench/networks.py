"""Layers of common networks that have no target of their own, in types and shapes that the suite lacks."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench import workloads
from bench.workloads import F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}


def network(build: Callable[[bool], Workload]) -> Callable[[bool], Workload]:
    WORKLOADS[build.__name__] = build
    return build


def _gradient(forward: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *args: jnp.square(forward(*args).astype(F32)).mean())


def _filters(size: int, fan_in: int, fan_out: int, dtype: Any) -> jax.Array:
    return normal(size, size, fan_in, fan_out, dtype=dtype, scale=(size * size * fan_in) ** -0.5)


def _convolve(x: jax.Array, filters: jax.Array, stride: int = 1) -> jax.Array:
    return lax.conv_general_dilated(x, filters, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@network
def mlp_grad(full: bool) -> Workload:
    batch, widths = (4096, (784, 2048, 2048, 10)) if full else (12, (20, 32, 32, 10))

    def loss(layers: Any, x: jax.Array, labels: jax.Array) -> Any:
        for w, bias in layers[:-1]:
            x = jnp.tanh(x @ w + bias)
        return workloads.cross_entropy(x @ layers[-1][0] + layers[-1][1], labels)

    layers = [(weight(a, b, F32), normal(b, scale=0.1)) for a, b in itertools.pairwise(widths)]
    return Workload(jax.value_and_grad(loss), (layers, normal(batch, widths[0]), integers(batch, below=10)))


@network
def vision_block_grad(full: bool) -> Workload:
    """A transformer block in f32, on 197 patches."""
    batch, length, width, heads = (64, 197, 384, 6) if full else (2, 17, 32, 2)
    args = workloads.block_params(width, F32), normal(batch, length, width)
    return Workload(_gradient(lambda p, x: workloads.block(p, x, heads, causal=False)), args)


@network
def llama_block_grad(full: bool) -> Workload:
    """Grouped heads by `repeat`, rotary positions, and a mask that is added."""
    batch, length, heads, groups, size, hidden = (4, 2048, 16, 4, 128, 5504) if full else (2, 24, 4, 2, 16, 80)
    width, half = heads * size, size // 2

    def rotate(x: jax.Array) -> jax.Array:
        angle = jnp.arange(length)[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
        a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def forward(p: Any, x: jax.Array) -> jax.Array:
        h = workloads.rms_norm(x, p["gain"])
        q, k, v = ((h @ p[name]).reshape(batch, length, -1, size) for name in "qkv")
        k, v = (jnp.repeat(each, heads // groups, 2) for each in (rotate(k), v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), k).astype(F32) / size**0.5
        weights = jax.nn.softmax(scores + jnp.triu(jnp.full((length, length), -1e9), 1))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).reshape(x.shape) @ p["out"]
        gate, up = jnp.split(workloads.rms_norm(x, p["gain"]) @ p["in"], 2, -1)
        y: jax.Array = x + (jax.nn.silu(gate) * up) @ p["down"]
        return y

    columns = {"q": width, "k": groups * size, "v": groups * size, "out": width, "in": 2 * hidden}
    params = {name: weight(width, count) for name, count in columns.items()}
    params |= {"down": weight(hidden, width), "gain": 1 + normal(width, dtype=workloads.BF16, scale=0.1)}
    return Workload(_gradient(forward), (params, normal(batch, length, width, dtype=workloads.BF16)))


@network
def strided_convolutions_grad(full: bool) -> Workload:
    """The start of an image network, in f32."""
    batch, size, channels = (32, 224, 64) if full else (2, 16, 8)

    def forward(filters: Any, x: jax.Array) -> jax.Array:
        for each in filters:
            x = jnp.tanh(_convolve(x, each, stride=2))
        return x

    shapes = (7, 3, channels), (3, channels, 2 * channels), (3, 2 * channels, 4 * channels)
    return Workload(_gradient(forward), ([_filters(*shape, F32) for shape in shapes], normal(batch, size, size, 3)))


@network
def bottleneck_blocks(full: bool) -> Workload:
    batch, size, channels = (128, 14, 256) if full else (2, 5, 8)

    def forward(blocks: Any, x: jax.Array) -> jax.Array:
        for narrow, middle, widen in blocks:
            x = jax.nn.relu(x + _convolve(jax.nn.relu(_convolve(jax.nn.relu(_convolve(x, narrow)), middle)), widen))
        return x

    shapes = (1, 4 * channels, channels), (3, channels, channels), (1, channels, 4 * channels)
    blocks = [[_filters(*shape, workloads.BF16) for shape in shapes] for _ in range(3)]
    return Workload(forward, (blocks, normal(batch, size, size, 4 * channels, dtype=workloads.BF16)))


@network
def channels_first_grad(full: bool) -> Workload:
    """Convolutions in `lax.conv`'s own order of axes."""
    batch, size, channels = (64, 32, 128) if full else (2, 6, 8)

    def forward(filters: Any, x: jax.Array) -> jax.Array:
        for each in filters:
            x = jax.nn.silu(lax.conv(x, each, (1, 1), "SAME"))
        return x

    filters = [_filters(3, channels, channels, F32).transpose(3, 2, 0, 1) for _ in range(3)]
    return Workload(_gradient(forward), (filters, normal(batch, channels, size, size)))


@network
def odd_vocabulary_grad(full: bool) -> Workload:
    """A language model's last layer at GPT-2's own size, to which no row of the logits is aligned."""
    rows, width, vocabulary = (8192, 768, 50257) if full else (24, 32, 301)

    def loss(x: jax.Array, tokens: jax.Array, labels: jax.Array) -> Any:
        return workloads.cross_entropy(x @ tokens.T, labels)

    tokens = normal(vocabulary, width, dtype=workloads.BF16, scale=0.02)
    args = normal(rows, width, dtype=workloads.BF16), tokens, integers(rows, below=vocabulary)
    return Workload(jax.value_and_grad(loss, (0, 1)), args, 6 * rows * width * vocabulary)


@network
def f32_attention_grad(full: bool) -> Workload:
    shape = (4, 2048, 8, 128) if full else (2, 40, 2, 16)
    qkv = tuple(normal(*shape) for _ in range(3))
    return Workload(_gradient(lambda qkv: workloads.attend(qkv[0], qkv[1], qkv[2], causal=True)), (qkv,))


@network
def window_attention_grad(full: bool) -> Workload:
    """Many windows of 7 by 7 patches, with a bias that is learned."""
    windows, heads, length, size = (2048, 6, 49, 32) if full else (3, 2, 9, 16)

    def forward(arrays: Any) -> jax.Array:
        q, k, v, bias = arrays
        y: jax.Array = jax.nn.softmax(q @ k.swapaxes(-1, -2) * size**-0.5 + bias) @ v
        return y

    shapes = *[(windows, heads, length, size)] * 3, (heads, length, length)
    return Workload(_gradient(forward), ([normal(*shape, dtype=workloads.BF16) for shape in shapes],))


@network
def laplacian_loss_grad(full: bool) -> Workload:
    """A physics-informed network: the loss is on its second derivatives."""
    count, width = (32768, 64) if full else (20, 16)

    def field(layers: Any, x: jax.Array) -> Any:
        for w in layers[:-1]:
            x = jnp.tanh(x @ w)
        return (x @ layers[-1])[0]

    def laplacians(layers: Any, points: jax.Array) -> jax.Array:
        return jax.vmap(lambda x: jnp.trace(jax.hessian(field, 1)(layers, x)))(points)

    layers = [weight(a, b, F32) for a, b in itertools.pairwise((2, width, width, width, 1))]
    return Workload(_gradient(laplacians), (layers, normal(count, 2)))


@network
def batch_norm_mlp_grad(full: bool) -> Workload:
    batch, widths = (4096, (500, 1000, 1000, 300)) if full else (24, (20, 32, 32, 10))

    def forward(layers: Any, x: jax.Array) -> Any:
        for w in layers[:-1]:
            x = x @ w
            x = jnp.tanh((x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5))
        return x @ layers[-1]

    layers = [weight(a, b, F32) for a, b in itertools.pairwise(widths)]
    return Workload(_gradient(forward), (layers, normal(batch, widths[0])))


@network
def scanned_layers_grad(full: bool) -> Workload:
    """Transformer blocks in a scan, with no `jax.checkpoint`."""
    layers, b, t, d, heads = (4, 16, 512, 512, 8) if full else (2, 2, 24, 32, 2)

    def forward(blocks: Any, x: jax.Array) -> Any:
        return lax.scan(lambda x, block: (workloads.block(block, x, heads, causal=True), None), x, blocks)[0]

    blocks = [workloads.block_params(d, workloads.BF16) for _ in range(layers)]
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *blocks)
    return Workload(_gradient(forward), (stacked, normal(b, t, d, dtype=workloads.BF16)))


@network
def sink_attention_grad(full: bool) -> Workload:
    """Each head has a learned logit that takes part in the softmax and has no value."""
    b, t, heads, size = (4, 2048, 16, 64) if full else (1, 40, 2, 16)

    def forward(arrays: Any) -> jax.Array:
        q, k, v, sinks = arrays
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=F32) * size**-0.5
        scores = jnp.where(jnp.tri(t, dtype=bool), scores, -jnp.inf)
        shift = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
        weights = jnp.exp(scores - shift)
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks - shift)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    qkv = [normal(b, t, heads, size, dtype=workloads.BF16) for _ in range(3)]
    return Workload(_gradient(forward), ([*qkv, normal(heads, 1, 1)],))


@network
def paged_attention(full: bool) -> Workload:
    """One token for each of a batch of sequences, whose caches lie in pages of 16 positions."""
    b, pages, groups, per_group, size = (32, 128, 8, 4, 128) if full else (2, 3, 2, 2, 16)

    def fn(q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, last: jax.Array) -> jax.Array:
        k, v = (cache[table].reshape(b, -1, groups, size) for cache in (keys, values))
        scores = jnp.einsum("bgrd,btgd->bgrt", q, k, preferred_element_type=F32) * size**-0.5
        weights = jax.nn.softmax(jnp.where(jnp.arange(16 * pages) <= last, scores, -1e30))
        return jnp.einsum("bgrt,btgd->bgrd", weights.astype(v.dtype), v)

    caches = (normal(b * pages, 16, groups, size, dtype=workloads.BF16) for _ in range(2))
    q = normal(b, groups, per_group, size, dtype=workloads.BF16)
    return Workload(fn, (q, *caches, integers(b, pages, below=b * pages), integers(b, 1, 1, 1, below=16 * pages)))


@network
def f8_linear(full: bool) -> Workload:
    rows, d = (8192, 4096) if full else (40, 64)

    def fn(x: jax.Array, w: jax.Array, scales: jax.Array) -> jax.Array:
        return (jnp.matmul(x, w, preferred_element_type=F32) * scales).astype(workloads.BF16)

    x, w = (normal(*shape, dtype=jnp.float8_e4m3fn) for shape in ((rows, d), (d, d)))
    return Workload(fn, (x, w, normal(rows, 1)), 2 * rows * d * d)
