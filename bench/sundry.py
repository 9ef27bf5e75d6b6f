"""Twenty more programs from as many fields, written to try the compiler on code that it was not tuned for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench.assorted import register
from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
Array = jax.Array
Built = tuple[Any, ...]
sundry = partial(register, WORKLOADS, 16)


@sundry
def wave_equation_3d(shrink: int) -> Built:
    def run(u: Array, speed: Array) -> Array:
        def step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            old, new = state
            padded = jnp.pad(new, 1)
            inner = slice(1, -1)
            around = padded[2:, inner, inner] + padded[:-2, inner, inner] + padded[inner, 2:, inner]
            around += padded[inner, :-2, inner] + padded[inner, inner, 2:] + padded[inner, inner, :-2]
            return new, 2 * new - old + 0.1 * jax.nn.sigmoid(speed) * (around - 6 * new)

        return jnp.asarray(lax.fori_loop(0, 10, step, (u, u))[1])

    return run, normal(176 // shrink, 150, 150), normal(176 // shrink, 150, 150)


@sundry
def matrix_factorization_grad(shrink: int) -> Built:
    def loss(tables: tuple[Array, Array], users: Array, items: Array, others: Array) -> Array:
        u, v = tables
        margins = (u[users] * (v[items] - v[others])).sum(-1)
        return -jax.nn.log_sigmoid(margins).mean() + 1e-4 * jnp.square(u[users]).mean()

    count = 262_144 // shrink
    picks = (integers(count, below=20_000) for _ in range(3))
    return jax.grad(loss), (normal(20_000, 50, scale=0.3), normal(20_000, 50, scale=0.3)), *picks


@sundry
def cost_volume(shrink: int) -> Built:
    def disparity(left: Array, right: Array) -> Array:
        costs = jnp.stack([(left * jnp.roll(right, shift, 2)).mean(-1) for shift in range(24)], -1)
        return (jax.nn.softmax(costs) * jnp.arange(24)).sum(-1)

    return disparity, normal(4, 192 // shrink, 320, 32), normal(4, 192 // shrink, 320, 32)


@sundry
def splat_compositing_grad(shrink: int) -> Built:
    def loss(splats: tuple[Array, Array, Array], pixels: Array) -> Array:
        centres, widths, colours = splats
        alpha = 0.5 * jnp.exp(-jnp.square((pixels[:, None] - centres) * jnp.exp(widths)).sum(-1))
        clear = jnp.exp(jnp.cumsum(jnp.log1p(-alpha), 1) - jnp.log1p(-alpha))
        return jnp.abs((alpha * clear) @ colours - 2).mean()

    return jax.grad(loss), (normal(300, 2), normal(300, 2, scale=0.2), normal(300, 3)), normal(65_536 // shrink, 2)


@sundry
def fourier_operator_grad(shrink: int) -> Built:
    def loss(params: tuple[Array, Array, Array], x: Array) -> Array:
        real, imaginary, pointwise = params
        spectrum = jnp.fft.rfft2(x, axes=(1, 2))
        low = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, :12, :12], lax.complex(real, imaginary))
        y = jnp.fft.irfft2(jnp.zeros_like(spectrum).at[:, :12, :12].set(low), x.shape[1:3], axes=(1, 2))
        return jnp.square(jax.nn.gelu(y + x @ pointwise)).mean()

    modes = (normal(12, 12, 32, 32, scale=0.1) for _ in range(2))
    return jax.grad(loss), (*modes, weight(32, 32, dtype=F32)), normal(32 // shrink, 64, 64, 32)


@sundry
def linear_attention_chunks(shrink: int) -> Built:
    def attend(q: Array, k: Array, v: Array) -> Array:
        def chunk(state: Array, qkv: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            q, k, v = qkv
            within = jnp.tril(jnp.einsum("bhtd,bhsd->bhts", q, k)) @ v
            return 0.9 * state + jnp.einsum("bhsd,bhse->bhde", k, v), within + q @ state

        return lax.scan(chunk, jnp.zeros((*q.shape[1:3], 64, 64), q.dtype), (q, k, v))[1]

    return attend, *(normal(32 // shrink, 8, 12, 128, 64, dtype=BF16, scale=0.2) for _ in range(3))


@sundry
def capsule_routing(shrink: int) -> Built:
    def route(x: Array, w: Array) -> Array:
        votes = jnp.einsum("bid,ijde->bije", x, w)
        logits = jnp.zeros(votes.shape[:3])
        for _ in range(3):
            s = (jax.nn.softmax(logits)[..., None] * votes).sum(1)
            norm = jnp.square(s).sum(-1, keepdims=True)
            v = s * jnp.sqrt(norm) / (1 + norm)
            logits += (votes * v[:, None]).sum(-1)
        return v

    return route, normal(128 // shrink, 1152, 8), normal(1152, 10, 8, 16, scale=0.05)


@sundry
def coupling_flow_grad(shrink: int) -> Built:
    def loss(layers: list[tuple[Array, Array]], x: Array) -> Array:
        volume = jnp.zeros(len(x))
        for first, second in layers:
            kept, moved = x[:, ::2], x[:, 1::2]
            scale, shift = jnp.split(jax.nn.silu(kept @ first) @ second, 2, -1)
            x = jnp.concatenate([moved * jnp.exp(jnp.tanh(scale)) + shift, kept], -1)
            volume += jnp.tanh(scale).sum(-1)
        return (0.5 * jnp.square(x).sum(-1) - volume).mean()

    layers = [(weight(21, 200, dtype=F32), weight(200, 42, dtype=F32)) for _ in range(4)]
    return jax.grad(loss), layers, normal(32_768 // shrink, 42)


@sundry
def quantile_regression_grad(shrink: int) -> Built:
    def loss(w: Array, features: Array, actions: Array, targets: Array) -> Array:
        quantiles = (features @ w).reshape(len(features), 18, 51)
        errors = targets[:, None] - jnp.take_along_axis(quantiles, actions[:, None, None], 1)[:, 0, :, None]
        huber = jnp.where(jnp.abs(errors) < 1, errors**2 / 2, jnp.abs(errors) - 0.5)
        return (jnp.abs((jnp.arange(51)[:, None] + 0.5) / 51 - (errors < 0)) * huber).mean()

    rows = 8192 // shrink
    return jax.grad(loss), weight(512, 918, dtype=F32), normal(rows, 512), integers(rows, below=18), normal(rows, 51)


@sundry
def bilateral_filter(shrink: int) -> Built:
    def smooth(image: Array) -> Array:
        padded = jnp.pad(image, ((2, 2), (2, 2), (0, 0)), "reflect")
        height, width, _ = image.shape
        around = jnp.stack([padded[i : i + height, j : j + width] for i in range(5) for j in range(5)])
        weights = jnp.exp(-jnp.square(around - image).sum(-1, keepdims=True))
        return (weights * around).sum(0) / weights.sum(0)

    return smooth, normal(1080 // shrink, 1920, 3, scale=0.5)


@sundry
def mesh_skinning_grad(shrink: int) -> Built:
    def loss(bones: Array, vertices: Array, shares: Array, faces: Array) -> Array:
        blended = jnp.einsum("vj,bjrc->bvrc", jax.nn.softmax(shares), bones)
        posed = jnp.einsum("bvrc,vc->bvr", blended, jnp.pad(vertices, ((0, 0), (0, 1)), constant_values=1))
        a, b, c = (posed[:, faces[:, corner]] for corner in range(3))
        return jnp.sqrt(jnp.square(jnp.cross(b - a, c - a)).sum(-1) + 1e-3).mean()

    mesh = normal(6890, 3), normal(6890, 24), integers(13_776, 3, below=6890)
    return jax.grad(loss), normal(128 // shrink, 24, 3, 4), *mesh


@sundry
def survival_loss_grad(shrink: int) -> Built:
    def loss(w: Array, x: Array, times: Array, events: Array) -> Array:
        order = jnp.argsort(-times)
        risks = (x @ w)[order]
        return -(events[order] * (risks - lax.cumlogsumexp(risks))).mean()

    rows = 500_000 // shrink
    return jax.grad(loss), normal(60, scale=0.1), normal(rows, 60), integers(rows, below=10**6), integers(rows, below=2)


@sundry
def video_convolutions_grad(shrink: int) -> Built:
    def loss(kernels: tuple[Array, Array], x: Array) -> Array:
        for kernel in kernels:
            y = lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC"))
            x = jax.nn.silu(jax.nn.standardize(y.astype(F32), (1, 2, 3))).astype(y.dtype)
        return jnp.square(x.astype(F32) - 1).mean()

    kernels = normal(3, 3, 3, 16, 48, dtype=BF16, scale=0.05), normal(3, 3, 3, 48, 32, dtype=BF16, scale=0.03)
    return jax.grad(loss), kernels, normal(2, 16, 64 // shrink, 64, 16, dtype=BF16)


@sundry
def pixel_shuffle_upsampling(shrink: int) -> Built:
    def upsample(x: Array, first: Array, second: Array) -> Array:
        y = lax.conv(jax.nn.leaky_relu(lax.conv(x, first, (1, 1), "SAME")), second, (1, 1), "SAME")
        batch, _, height, width = y.shape
        y = y.reshape(batch, 3, 3, 3, height, width).transpose(0, 1, 4, 2, 5, 3).reshape(batch, 3, 3 * height, -1)
        return jnp.asarray(y + jax.image.resize(x, y.shape, "nearest"))

    return upsample, normal(4, 3, 272 // shrink, 480), normal(32, 3, 5, 5, scale=0.1), normal(27, 32, 3, 3, scale=0.1)


@sundry
def spiking_network_grad(shrink: int) -> Built:
    def loss(weights: tuple[Array, Array], spikes: Array) -> Array:
        def step(potential: Array, current: Array) -> tuple[Array, Array]:
            potential = 0.9 * potential + current
            fired = jax.nn.sigmoid(4 * (potential - 1))
            return potential * (1 - fired), fired

        for w in weights:
            spikes = lax.scan(step, jnp.zeros((spikes.shape[1], w.shape[1])), spikes @ w)[1]
        return jax.nn.logsumexp(spikes.mean(0), -1).mean()

    weights = weight(700, 256, dtype=F32), weight(256, 20, dtype=F32)
    return jax.grad(loss), weights, normal(100, 256 // shrink, 700)


@sundry
def topic_model_step(shrink: int) -> Built:
    def step(topics: Array, counts: Array) -> Array:
        def expected(x: Array) -> Array:
            return jnp.exp(lax.digamma(x) - lax.digamma(x.sum(-1, keepdims=True)))

        words, shares = expected(jnp.exp(topics)), jnp.ones((len(counts), len(topics)))
        for _ in range(4):
            shares = 0.1 + expected(shares) * ((counts / (expected(shares) @ words + 1e-9)) @ words.T)
        return expected(shares).T @ (counts / (expected(shares) @ words + 1e-9)) * words

    return step, normal(50, 5000, scale=0.3), integers(4096 // shrink, 5000, below=3)


@sundry
def portfolio_statistics(shrink: int) -> Built:
    def statistics(returns: Array, weights: Array) -> tuple[Array, Array, Array]:
        gains = returns @ jax.nn.softmax(weights, 0)
        wealth = jnp.cumprod(1 + gains, 0)
        drawdown = (1 - wealth / lax.cummax(wealth, 0)).max(0)
        return drawdown, jnp.sort(gains, 0)[: len(gains) // 20].mean(0), gains.mean(0) / gains.std(0)

    return statistics, normal(2520, 300, scale=0.02), normal(300, 2000 // shrink)


@sundry
def tensor_train_contraction(shrink: int) -> Built:
    def amplitudes(cores: Array, spins: Array) -> Array:
        def site(left: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            core, spin = inputs
            left = jnp.einsum("ba,asc,bs->bc", left, core, jax.nn.softmax(spin))
            norm = jnp.linalg.norm(left, axis=1)
            return left / norm[:, None], jnp.log(norm)

        return lax.scan(site, jnp.ones((spins.shape[1], 48)), (cores, spins))[1].sum(0)

    return amplitudes, normal(40, 48, 3, 48, scale=0.2), normal(40, 16_384 // shrink, 3)


@sundry
def hash_grid_encoding_grad(shrink: int) -> Built:
    def loss(tables: Array, points: Array) -> Array:
        corners = (jnp.arange(8)[:, None] >> jnp.arange(3)) & 1

        def level(table: Array, resolution: Array) -> Array:
            place = points * resolution
            cells = (jnp.floor(place).astype(jnp.int32)[:, None] + corners) * jnp.array([1, 19_349_663, 83_492_791])
            weights = jnp.where(corners, (place % 1)[:, None], 1 - (place % 1)[:, None]).prod(-1)
            return (weights[..., None] * table[(cells[..., 0] ^ cells[..., 1] ^ cells[..., 2]) % len(table)]).sum(1)

        return jnp.square(jnp.tanh(jax.vmap(level)(tables, 2.0 ** jnp.arange(3, 11)).sum(0))).mean()

    return jax.grad(loss), normal(8, 2**16, 2, scale=0.3), normal(131_072 // shrink, 3)


@sundry
def distillation_loss_grad(shrink: int) -> Built:
    def loss(w: Array, hidden: Array, teacher: Array, mask: Array) -> Array:
        student = jax.nn.log_softmax((hidden @ w).astype(F32) / 2)
        target = jax.nn.log_softmax(teacher.astype(F32) / 2)
        return ((jnp.exp(target) * (target - student)).sum(-1) * mask).sum() / mask.sum()

    rows = 2048 // shrink
    logits = normal(rows, 30_522 // shrink, dtype=BF16)
    return jax.grad(loss), weight(384, 30_522 // shrink), normal(rows, 384, dtype=BF16), logits, integers(rows, below=2)
