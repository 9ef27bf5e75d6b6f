"""Twenty programs from as many fields. They were written to try the compiler on code that it was not tuned for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
Array = jax.Array


def register(into: dict[str, Callable[[bool], Workload]], small: int, build: Callable[[int], tuple[Any, ...]]) -> None:
    """Registers a builder of a function and its arguments. It is given what to divide its long dimensions by."""

    def workload(full: bool) -> Workload:
        fn, *args = build(1 if full else small)
        return Workload(fn, tuple(args))

    into[build.__name__] = workload


assorted = partial(register, WORKLOADS, 32)


@assorted
def kmeans_step(shrink: int) -> tuple[Any, ...]:
    def step(x: Array, centres: Array) -> Array:
        distances = (x**2).sum(1)[:, None] - 2 * x @ centres.T + (centres**2).sum(1)
        shares = jax.nn.softmax(-distances / 8)
        return shares.T @ x / (shares.sum(0)[:, None] + 1)

    return step, normal(200_000 // shrink, 48), normal(100, 48)


@assorted
def gaussian_mixture_grad(shrink: int) -> tuple[Any, ...]:
    def loss(params: tuple[Array, Array, Array], x: Array) -> Array:
        means, log_scales, logits = params
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        return -jax.nn.logsumexp((-0.5 * z**2 - log_scales).sum(-1) + jax.nn.log_softmax(logits), axis=1).mean()

    return jax.grad(loss), (normal(24, 10), normal(24, 10, scale=0.1), normal(24)), normal(100_000 // shrink, 10)


@assorted
def nerf_render_grad(shrink: int) -> tuple[Any, ...]:
    def loss(layers: list[Array], origins: Array, directions: Array) -> Array:
        points = origins[:, None] + jnp.linspace(0.5, 3, 48)[:, None] * directions[:, None]
        angles = (points[..., None] * 2.0 ** jnp.arange(6)).reshape(*points.shape[:2], -1)
        h = jnp.concatenate([points, jnp.sin(angles), jnp.cos(angles)], -1)
        for w in layers[:-1]:
            h = jax.nn.relu(h @ w)
        out = h @ layers[-1]
        density = jax.nn.softplus(out[..., 3]) * 0.05
        weights = jnp.exp(density - jnp.cumsum(density, 1)) * -jnp.expm1(-density)
        return (((weights[..., None] * jax.nn.sigmoid(out[..., :3])).sum(1) - 0.5) ** 2).mean()

    layers = [weight(39, 128, F32), weight(128, 128, F32), weight(128, 4, F32)]
    return jax.grad(loss), layers, normal(4096 // shrink, 3), normal(4096 // shrink, 3)


@assorted
def recommender_grad(shrink: int) -> tuple[Any, ...]:
    def loss(params: tuple[Array, Array, Array], ids: Array, labels: Array) -> Array:
        table, hidden, out = params
        fields = table[ids]
        pairs = jnp.einsum("bfd,bgd->bfg", fields, fields)[:, *jnp.triu_indices(ids.shape[1], 1)]
        logits = (jax.nn.relu(jnp.concatenate([pairs, fields.mean(1)], 1) @ hidden) @ out)[:, 0]
        return (jax.nn.softplus(logits) - labels * logits).mean()

    rows, batch = 200_000 // shrink, 8192 // shrink
    params = normal(rows, 32, scale=0.2), weight(222, 256, F32), weight(256, 1, F32)
    return jax.grad(loss), params, integers(batch, 20, below=rows), integers(batch, below=2)


@assorted
def contrastive_loss_grad(shrink: int) -> tuple[Any, ...]:
    def loss(pair: tuple[Array, Array]) -> Any:
        a, b = (x / jnp.linalg.norm(x.astype(F32), axis=1, keepdims=True).astype(BF16) for x in pair)
        logits = 14 * (a @ b.T).astype(F32)
        return -sum(jnp.diagonal(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1)) / jnp.float32(2)

    return jax.grad(loss), (normal(6144 // shrink, 384, dtype=BF16), normal(6144 // shrink, 384, dtype=BF16))


@assorted
def crf_forward_grad(shrink: int) -> tuple[Any, ...]:
    def partition(transitions: Array, emissions: Array) -> Array:
        def step(alpha: Array, emitted: Array) -> tuple[Array, None]:
            return jax.nn.logsumexp(alpha[:, :, None] + transitions, axis=1) + emitted, None

        return jax.nn.logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], axis=1).sum()

    return jax.grad(partition, (0, 1)), normal(37, 37), normal(96 // min(shrink, 8), 256 // shrink, 37)


@assorted
def lattice_boltzmann(shrink: int) -> tuple[Any, ...]:
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    shares = jnp.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)

    def step(_: Array, f: Array) -> Array:
        c, density = jnp.array(moves, F32), f.sum(-1, keepdims=True)
        velocity = (f[..., None] * c).sum(-2) / density
        along = (velocity[..., None, :] * c).sum(-1)
        rest = density * shares * (1 + 3 * along + 4.5 * along**2 - 1.5 * (velocity**2).sum(-1, keepdims=True))
        f = f + 1.2 * (rest - f)
        return jnp.stack([jnp.roll(f[..., n], move, (0, 1)) for n, move in enumerate(moves)], -1)

    return lambda f: lax.fori_loop(0, 10, step, f), shares * (1 + normal(768 // shrink, 1024 // shrink, 9, scale=0.01))


@assorted
def lennard_jones_forces(shrink: int) -> tuple[Any, ...]:
    def energy(positions: Array, neighbours: Array) -> Array:
        gaps = positions[:, None] - positions[neighbours]
        inverse = 1 / ((gaps - 20 * jnp.round(gaps / 20)) ** 2).sum(-1).clip(0.8) ** 3
        return (inverse**2 - inverse).sum()

    atoms = 65_536 // shrink
    return jax.grad(energy), normal(atoms, 3, scale=2), integers(atoms, 40, below=atoms)


@assorted
def option_greeks(shrink: int) -> tuple[Any, ...]:
    def price(market: Array, shocks: Array) -> Array:
        spot, volatility, rate = market
        paths = spot * jnp.exp(jnp.cumsum((rate - volatility**2 / 2) / 60 + volatility * shocks / 60**0.5, 1))
        return jnp.exp(-rate) * jax.nn.softplus(paths.mean(1) - 100).mean()

    return jax.value_and_grad(price), jnp.array([100, 0.2, 0.03]), normal(400_000 // shrink, 60)


@assorted
def ssim_grad(shrink: int) -> tuple[Any, ...]:
    def similarity(a: Array, b: Array) -> Array:
        def mean(x: Array) -> Any:
            return lax.reduce_window(x, 0.0, lax.add, (1, 7, 7, 1), (1, 1, 1, 1), "VALID") / 49

        ma, mb = mean(a), mean(b)
        spread = mean(a * a) - ma**2 + mean(b * b) - mb**2
        return jnp.asarray(
            (2 * ma * mb + 0.1) * (2 * (mean(a * b) - ma * mb) + 0.1) / (ma**2 + mb**2 + 0.1) / (spread + 0.1)
        ).mean()

    return jax.grad(similarity), *(normal(4, 512 // shrink, 512 // shrink, 3) for _ in range(2))


@assorted
def mixer_block_grad(shrink: int) -> tuple[Any, ...]:
    def loss(weights: list[Array], x: Array) -> Array:
        up, down, wide, narrow = weights
        x += jnp.einsum("bhc,ht->btc", jax.nn.gelu(jnp.einsum("btc,th->bhc", jax.nn.standardize(x), up)), down)
        return ((x + jax.nn.gelu(jax.nn.standardize(x) @ wide) @ narrow).astype(F32) ** 2).mean()

    weights = [weight(196, 384), weight(384, 196), weight(512, 2048), weight(2048, 512)]
    return jax.grad(loss), weights, normal(64 // shrink, 196, 512, dtype=BF16)


@assorted
def graph_attention_grad(shrink: int) -> tuple[Any, ...]:
    def loss(params: tuple[Array, Array], x: Array, senders: Array, receivers: Array) -> Array:
        h = (x @ params[0]).reshape(len(x), 4, 16)
        logits = jax.nn.leaky_relu((h[senders] * params[1][0] + h[receivers] * params[1][1]).sum(-1))
        weights = jnp.exp(logits - lax.stop_gradient(jax.ops.segment_max(logits, receivers, len(x)))[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, len(x))[receivers]
        return (jax.ops.segment_sum(weights[..., None] * h[senders], receivers, len(x)) ** 2).mean()

    nodes, edges = 50_000 // shrink, 500_000 // shrink
    ends = (integers(edges, below=nodes) for _ in range(2))
    return jax.grad(loss), (weight(64, 64, F32), normal(2, 4, 16, scale=0.2)), normal(nodes, 64), *ends


@assorted
def wavenet_grad(shrink: int) -> tuple[Any, ...]:
    def loss(filters: list[Array], x: Array) -> Array:
        for level, w in enumerate(filters):
            y = lax.conv_general_dilated(x, w, [1], [(2**level, 0)], None, [2**level], ("NWC", "WIO", "NWC"))
            x += jnp.tanh(y[..., :48]) * jax.nn.sigmoid(y[..., 48:])
        return (x**2).mean()

    return jax.grad(loss), [normal(2, 48, 96, scale=0.1) for _ in range(4)], normal(8, 8000 // shrink, 48)


@assorted
def advantage_estimates(shrink: int) -> tuple[Any, ...]:
    def estimate(rewards: Array, values: Array, ends: Array) -> Array:
        alive = ends > 0
        errors = rewards[:-1] + 0.99 * values[1:] * alive[:-1] - values[:-1]

        def step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            return (row[0] + 0.94 * row[1] * total,) * 2

        return jax.nn.standardize(lax.scan(step, values[0] * 0, (errors, alive[:-1]), reverse=True)[1], axis=None)

    shape = 129, 8192 // shrink
    return estimate, normal(*shape), normal(*shape), integers(*shape, below=50)


@assorted
def chamfer_grad(shrink: int) -> tuple[Any, ...]:
    def distance(a: Array, b: Array) -> Array:
        squares = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
        return squares.min(1).mean() + squares.min(2).mean()

    return jax.grad(distance), normal(8, 2048 // shrink, 3), normal(8, 1536 // shrink, 3)


@assorted
def per_example_clipping(shrink: int) -> tuple[Any, ...]:
    def loss(layers: list[Array], x: Array, label: Array) -> Array:
        return -jax.nn.log_softmax(jnp.tanh(x @ layers[0]) @ layers[1])[label]

    def clipped_mean(layers: list[Array], x: Array, labels: Array) -> list[Array]:
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(layers, x, labels)
        scale = 1 / jnp.maximum(jnp.sqrt(sum((g**2).sum((1, 2)) for g in each)), 1)
        return [(g * scale[:, None, None]).mean(0) for g in each]

    batch = 512 // shrink
    return clipped_mean, [weight(784, 200, F32), weight(200, 10, F32)], normal(batch, 784), integers(batch, below=10)


@assorted
def low_rank_adapters_grad(shrink: int) -> tuple[Any, ...]:
    def loss(adapters: list[tuple[Array, Array]], frozen: list[Array], x: Array) -> Array:
        for (down, up), w in zip(adapters, frozen):
            x = jax.nn.silu(x @ w + x @ down @ up)
        return x.astype(F32).var()

    width = 2048 // min(shrink, 8)
    adapters = [(weight(width, 12), weight(12, width)) for _ in range(3)]
    return jax.grad(loss), adapters, [weight(width, width) for _ in range(3)], normal(3000 // shrink, width, dtype=BF16)


@assorted
def triangle_update(shrink: int) -> tuple[Any, ...]:
    def update(pairs: Array, w: Array) -> Array:
        z = jax.nn.standardize(pairs)
        left, right = (jax.nn.sigmoid(z @ w[n]) * (z @ w[n + 1]) for n in (0, 2))
        return pairs + jax.nn.sigmoid(z @ w[4]) * (jax.nn.standardize(jnp.einsum("ikc,jkc->ijc", left, right)) @ w[5])

    return update, normal(320 // shrink, 320 // shrink, 96), normal(6, 96, 96, scale=0.1)


@assorted
def box_matching(shrink: int) -> tuple[Any, ...]:
    def match(anchors: Array, boxes: Array) -> tuple[Array, Array]:
        a, b = (jnp.concatenate([x[..., :2], x[..., :2] + jnp.exp(x[..., 2:])], -1) for x in (anchors, boxes))
        a, b = a[None, :, None], b[:, None]
        overlap = (jnp.minimum(a[..., 2:], b[..., 2:]) - jnp.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
        ratio = overlap / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - overlap)
        return ratio.max(2), ratio.max(1)

    return match, normal(40_000 // shrink, 4), normal(16, 50, 4)


@assorted
def tree_ensemble(shrink: int) -> tuple[Any, ...]:
    def predict(x: Array, features: Array, thresholds: Array, leaves: Array) -> Array:
        def walk(row: Array, feature: Array, threshold: Array, leaf: Array) -> Array:
            node = jnp.int32(0)
            for _ in range(6):
                node = 2 * node + 1 + (row[feature[node]] > threshold[node])
            return leaf[node - 63]

        return jax.vmap(jax.vmap(walk, (None, 0, 0, 0)), (0, None, None, None))(x, features, thresholds, leaves).sum(1)

    return predict, normal(50_000 // shrink, 30), integers(200, 63, below=30), normal(200, 63), normal(200, 64)
