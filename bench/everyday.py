"""Ordinary array code that has no target of its own. It shows where a schedule or the cost model falls off a cliff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench import workloads
from bench.workloads import Workload, normal

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
Shape = tuple[int, ...]


def everyday(*shapes: Shape, half: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function of normal arrays. At small size, its long dimensions are 32 times shorter."""

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        def build(full: bool) -> Workload:
            sizes = [[size if full or size <= 256 else size // 32 for size in shape] for shape in shapes]
            return Workload(fn, tuple(normal(*size, dtype=workloads.BF16 if half else workloads.F32) for size in sizes))

        WORKLOADS[fn.__name__] = build
        return fn

    return register


@everyday((16, 4096, 256), (256,), half=True)
def group_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    h = x.astype(jnp.float32).reshape(*x.shape[:2], 32, -1)
    h = (h - h.mean((1, 3), keepdims=True)) * lax.rsqrt(h.var((1, 3), keepdims=True) + 1e-5)
    return jax.nn.silu(h.reshape(x.shape).astype(x.dtype) * gain)


@everyday((64, 64, 3136))
def channel_norm(x: jax.Array) -> jax.Array:
    return (x - x.mean((0, 2), keepdims=True)) / x.std((0, 2), keepdims=True)


@everyday((2**21, 20))
def standardize_columns(x: jax.Array) -> jax.Array:
    return (x - x.mean(0)) / x.std(0)


@everyday((2**24, 3))
def unit_vectors(x: jax.Array) -> jax.Array:
    return x / jnp.sqrt((x * x).sum(1, keepdims=True))


@everyday((4096, 8192))
def softmax_of_columns(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x, 0)


@everyday((8192, 64), (4096, 64))
def nearest_distance(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sqrt(((a[:, None] - b) ** 2).sum(-1)).min(1)


@everyday((16384, 3), (16384,))
def n_body(position: jax.Array, mass: jax.Array) -> jax.Array:
    apart = position[:, None] - position
    return (apart * (mass * lax.rsqrt((apart * apart).sum(-1) + 1e-3) ** 3)[..., None]).sum(1)


@everyday((8, 2048, 32, 128), (2048, 1, 64), half=True)
def rotary_embedding(x: jax.Array, angle: jax.Array) -> jax.Array:
    a, b = x[..., ::2], x[..., 1::2]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


@everyday((8192, 8192))
def jacobi_step(u: jax.Array) -> jax.Array:
    return u.at[1:-1, 1:-1].set((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4)


@everyday((384, 384, 384))
def periodic_laplacian(u: jax.Array) -> jax.Array:
    return sum((jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)), -6 * u)


@everyday(*((16384, 300 + extra) for extra in range(8)))
def concatenate_features(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.tanh(part) for part in parts], 1)


@everyday((512, 56, 56, 16))
def max_pool_grad(x: jax.Array) -> Any:
    def loss(x: jax.Array) -> jax.Array:
        return jnp.square(lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")).sum()

    return jax.grad(loss)(x)


@everyday((32, 56, 56, 128), (7, 7, 1, 128), half=True)
def depthwise_convolution(x: jax.Array, kernel: jax.Array) -> jax.Array:
    names = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=names, feature_group_count=x.shape[-1])


@everyday((16, 1, 1024, 1024), (1, 1, 5, 5))
def blur(images: jax.Array, taps: jax.Array) -> jax.Array:
    return lax.conv(images, taps, (1, 1), "SAME")


@everyday((2**25,))
def histogram(x: jax.Array) -> jax.Array:
    return jnp.bincount((32 * x + 128).astype(jnp.int32), length=256)


@everyday((8, 4096, 1024), (8, 4096, 1024))
def linear_recurrence(gates: jax.Array, x: jax.Array) -> Any:
    return lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (jax.nn.sigmoid(gates), x), axis=1)[1]


@everyday(*((1024, 1024 + 64 * (number % 3)) for number in range(40)))
def clip_by_global_norm(*gradients: jax.Array) -> list[jax.Array]:
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients))
    return [gradient / jnp.maximum(norm, 1) for gradient in gradients]
