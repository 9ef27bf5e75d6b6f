"""Ten programs from machine learning and ten from fields such as robotics, audio, epidemiology and search."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from bench.assorted import register
from bench.newcomers import Array, Built, Params
from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
holdout_b = partial(register, WORKLOADS, 16)


@holdout_b
def perceiver_resampler_grad(shrink: int) -> Built:
    """A few learned queries attend to padded visual features and to themselves, over two layers."""

    def norm(x: Array) -> Array:
        return jax.nn.standardize(x.astype(F32)).astype(x.dtype)

    def loss(queries: Array, layers: list[Params], media: Array, lengths: Array, target: Array) -> Array:
        batch, tokens, _ = media.shape
        x = jnp.broadcast_to(queries, (batch, *queries.shape))
        visible = jnp.pad(jnp.arange(tokens) < lengths[:, None], ((0, 0), (0, len(queries))), constant_values=True)
        for p in layers:
            context = jnp.concatenate([norm(media), norm(x)], axis=1)
            k, v = (a.reshape(batch, -1, 7, 64).transpose(0, 2, 1, 3) for a in jnp.split(context @ p["kv"], 2, -1))
            q = (norm(x) @ p["q"]).reshape(batch, -1, 7, 64).transpose(0, 2, 1, 3)
            weights = jax.nn.softmax((q @ k.swapaxes(-1, -2)).astype(F32) / 8, where=visible[:, None, None])
            x += (weights.astype(v.dtype) @ v).transpose(0, 2, 1, 3).reshape(batch, -1, 448) @ p["out"]
            x += jnp.square(jax.nn.relu(norm(x) @ p["up"])) @ p["down"]
        return jnp.square((x - target).astype(F32)).sum(-1).mean()

    shapes = {"q": (640, 448), "kv": (640, 896), "out": (448, 640), "up": (640, 1600), "down": (1600, 640)}
    layers = [{name: weight(*shape) for name, shape in shapes.items()} for _ in range(2)]
    batch = 26 // shrink
    data = normal(batch, 729, 640, dtype=BF16), 400 + integers(batch, below=330), normal(batch, 40, 640, dtype=BF16)
    return jax.grad(loss, (0, 1)), normal(40, 640, dtype=BF16), layers, *data


@holdout_b
def speculative_verification(shrink: int) -> Built:
    """Checks drafted tokens against the large model, and gives the distribution to draw the next one from."""

    def verify(target: Array, draft: Array, tokens: Array, temperature: Array, draws: Array) -> tuple[Array, ...]:
        p, q = (jax.nn.softmax(logits.astype(F32) / temperature) for logits in (target, draft))
        steps = jnp.arange(len(tokens))
        chance = jnp.minimum(1, p[steps, tokens] / q[steps, tokens])
        accepted = jnp.cumprod(draws < chance).sum()
        leftover = jnp.maximum(p[accepted] - jnp.pad(q, ((0, 1), (0, 0)))[accepted], 0)
        return accepted, leftover / leftover.sum(), jnp.minimum(p[:-1], q).sum(-1)

    batch, vocabulary = 72 // shrink, 100_277 // shrink
    target = normal(batch, 6, vocabulary, dtype=BF16, scale=2)
    draft = target[:, :5] + normal(batch, 5, vocabulary, dtype=BF16, scale=0.5)
    sampling = 0.9 + 0.2 * jnp.tanh(normal(batch)), jax.scipy.special.ndtr(normal(batch, 5))
    return jax.vmap(verify), target, draft, integers(batch, 5, below=vocabulary), *sampling


@holdout_b
def convolutional_gru_grad(shrink: int) -> Built:
    """A convolutional GRU that predicts each next frame of rainfall, with more weight on heavy rain."""

    def loss(p: Params, frames: Array) -> Array:
        def conv(name: str, *inputs: Array) -> Array:
            return lax.conv(jnp.concatenate(inputs, axis=1), p[name], (1, 1), "SAME")

        def cell(h: Array, frame: Array) -> tuple[Array, Array]:
            reset, update = jnp.split(jax.nn.sigmoid(conv("gates", frame, h)), 2, axis=1)
            h = (1 - update) * h + update * jnp.tanh(conv("candidate", frame, reset * h))
            return h, conv("readout", h)

        _, batch, _, height, width = frames.shape
        _, predicted = lax.scan(cell, jnp.zeros((batch, 44, height, width), frames.dtype), frames[:-1])
        wanted = frames[1:].astype(F32)
        return jnp.mean(jnp.clip(1 + 2 * wanted, 1, 6) * (predicted - wanted) ** 2)

    params = {
        "gates": normal(88, 48, 3, 3, dtype=BF16, scale=0.06),
        "candidate": normal(44, 48, 3, 3, dtype=BF16, scale=0.08),
        "readout": normal(4, 44, 1, 1, dtype=BF16, scale=0.15),
    }
    return jax.value_and_grad(loss), params, jnp.abs(normal(6, max(6 // shrink, 2), 4, 84 // shrink, 100, dtype=BF16))


@holdout_b
def logistic_mixture_pixels_grad(shrink: int) -> Built:
    """The likelihood of 8-bit colours under a mixture of discretised logistics with coupled channels."""

    def bits(head: Array, features: Array, pixels: Array) -> Array:
        out = features @ head
        x = pixels[..., None] / 127.5 - 1
        means, log_scales, coupling = jnp.moveaxis(out[..., 10:].reshape(*pixels.shape, 3, 10), -2, 0)
        coupling = jnp.tanh(coupling)
        means = means.at[..., 1, :].add(coupling[..., 0, :] * x[..., 0, :])
        means = means.at[..., 2, :].add(coupling[..., 1, :] * x[..., 0, :] + coupling[..., 2, :] * x[..., 1, :])
        precision = jnp.exp(-jnp.maximum(log_scales - 1, -7))
        below = jax.nn.log_sigmoid(precision * (x - means + 1 / 255))
        above = jax.nn.log_sigmoid(-precision * (x - means - 1 / 255))
        inside = below + above + jnp.log(-jnp.expm1(-precision * 2 / 255))
        log_probs = jnp.select([pixels[..., None] == 0, pixels[..., None] == 255], [below, above], inside)
        return -jax.nn.logsumexp(log_probs.sum(-2) + jax.nn.log_softmax(out[..., :10]), -1).mean() / (3 * jnp.log(2))

    batch = 60 // shrink
    pixels = integers(batch, 56, 56, 3, below=256).astype(jnp.uint8)
    return jax.value_and_grad(bits, (0, 1)), 0.4 * weight(80, 100, F32), normal(batch, 56, 56, 80), pixels


@holdout_b
def shampoo_update(shrink: int) -> Built:
    """Blocked Shampoo: inverse fourth roots by coupled Newton iterations, grafted onto the gradient's length."""

    def inverse_root(a: Array) -> Array:
        eye = jnp.eye(len(a))
        bound = jnp.abs(a).sum(1).max()

        def iterate(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            root, m = state
            t = 1.25 * eye - 0.25 * m
            return root @ t, jnp.linalg.matrix_power(t, 4) @ m

        return jnp.asarray(lax.fori_loop(0, 7, iterate, (eye, a / bound + 1e-3 * eye))[0] * bound**-0.25)

    def update(w: Array, grad: Array, left: Array, right: Array) -> tuple[Array, Array, Array, Array]:
        blocks = grad.reshape(-1, 160, 6, 120).swapaxes(1, 2).reshape(-1, 160, 120)
        left = 0.95 * left + 0.05 * jnp.einsum("bij,bkj->bik", blocks, blocks)
        right = 0.95 * right + 0.05 * jnp.einsum("bji,bjk->bik", blocks, blocks)
        direction = jax.vmap(inverse_root)(left) @ blocks @ jax.vmap(inverse_root)(right)
        length = partial(jnp.linalg.norm, axis=(1, 2), keepdims=True)
        step = (direction * length(blocks) / length(direction)).reshape(-1, 6, 160, 120).swapaxes(1, 2).reshape(w.shape)
        return 0.999 * w - 0.02 * step, step, left, right

    rows = 22 // shrink
    statistics = (jnp.eye(n) * jnp.exp(normal(6 * rows, n, 1, scale=0.3)) * 0.2 for n in (160, 120))
    return update, normal(160 * rows, 720, scale=0.03), normal(160 * rows, 720, scale=0.1), *statistics


@holdout_b
def addressable_memory_grad(shrink: int) -> Built:
    """A neural Turing machine that addresses its memory by content and by shifting, then writes and reads."""
    State = tuple[Array, Array, Array]

    def episode(p: Params, inputs: Array) -> Array:
        def tick(state: State, x: Array) -> tuple[State, Array]:
            memory, focus, read = state
            h = jnp.tanh(jnp.concatenate([x, read]) @ p["controller"])
            key, erase, add, shift, knobs = jnp.split(h @ p["interface"], [20, 40, 60, 63])
            similarity = memory @ key / (jnp.linalg.norm(memory, axis=1) * jnp.linalg.norm(key) + 1e-3)
            gate, shift = jax.nn.sigmoid(knobs[0]), jax.nn.softmax(shift)
            focus = gate * jax.nn.softmax(3 * jax.nn.softplus(knobs[1]) * similarity) + (1 - gate) * focus
            focus = shift[0] * jnp.roll(focus, -1) + shift[1] * focus + shift[2] * jnp.roll(focus, 1)
            focus = (focus + 1e-6) ** (1 + 0.5 * jax.nn.sigmoid(knobs[2]))
            focus /= focus.sum()
            memory = memory * (1 - jnp.outer(focus, jax.nn.sigmoid(erase))) + jnp.outer(focus, jnp.tanh(add))
            read = focus @ memory
            return (memory, focus, read), jnp.concatenate([h, read]) @ p["out"]

        return lax.scan(tick, (p["memory"], jax.nn.one_hot(0, 100), jnp.zeros(20)), inputs)[1]

    def loss(p: Params, bits: Array) -> Array:
        logits = jax.vmap(episode, (None, 0))(p, jnp.concatenate([bits, jnp.zeros_like(bits)], axis=1))[:, 6:]
        return jnp.mean(jax.nn.softplus(logits) - bits * logits)

    shapes = {"controller": (29, 100), "interface": (100, 66), "out": (120, 9)}
    params = {name: weight(*shape, dtype=F32) for name, shape in shapes.items()} | {"memory": normal(100, 20)}
    return jax.value_and_grad(loss), params, integers(800 // shrink, 6, 9, below=2).astype(F32)


@holdout_b
def biaffine_parser_grad(shrink: int) -> Built:
    """A dependency parser's biaffine scores for the head of each word and for the label of its arc."""

    def loss(p: Params, words: Array, heads: Array, labels: Array, lengths: Array) -> Array:
        def view(name: str) -> Array:
            return jnp.concatenate([jax.nn.elu(words @ p[name]), jnp.ones_like(words[..., :1])], axis=-1)

        real = jnp.arange(words.shape[1]) < lengths[:, None]
        arcs = jnp.einsum("bxi,ij,byj->bxy", view("arc_child"), p["arc"], view("arc_head")).astype(F32)
        arcs = jax.nn.log_softmax(jnp.where(real[:, None], arcs, -1e9))
        governors = jnp.take_along_axis(view("label_head"), heads[..., None], axis=1)
        kinds = jax.nn.log_softmax(
            jnp.einsum("bxi,lij,bxj->bxl", view("label_child"), p["label"], governors).astype(F32)
        )
        picked = jnp.take_along_axis(arcs, heads[..., None], -1) + jnp.take_along_axis(kinds, labels[..., None], -1)
        return -jnp.sum(picked[..., 0] * real) / real.sum()

    widths = {"arc_child": 500, "arc_head": 500, "label_child": 100, "label_head": 100}
    params = {name: weight(800, width) for name, width in widths.items()}
    params |= {"arc": normal(501, 501, dtype=BF16, scale=0.003), "label": normal(37, 101, 101, dtype=BF16, scale=0.01)}
    batch = 150 // shrink
    lengths = 20 + integers(batch, below=51)
    gold = integers(batch, 70, below=70) % lengths[:, None], integers(batch, 70, below=37), lengths
    return jax.grad(loss, (0, 1)), params, normal(batch, 70, 800, dtype=BF16), *gold


@holdout_b
def involution_block_grad(shrink: int) -> Built:
    """A residual block whose 3x3 kernels are generated at each pixel, followed by global response normalisation."""

    def loss(p: Params, x: Array, target: Array) -> Array:
        n, h, w, c = x.shape
        kernels = (jax.nn.hard_swish(x @ p["reduce"]) @ p["span"]).reshape(n, h, w, 9, c // 16, 1)
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        patches = jnp.stack([padded[:, i : i + h, j : j + w] for i in range(3) for j in range(3)], axis=3)
        mixed = (kernels * patches.reshape(n, h, w, 9, c // 16, 16)).sum(3).reshape(x.shape)
        y = jax.nn.gelu(mixed @ p["up"], approximate=False)
        energy = jnp.sqrt(jnp.square(y.astype(F32)).sum((1, 2), keepdims=True))
        y += p["gain"] * y * (energy / (energy.mean(-1, keepdims=True) + 1e-6)).astype(y.dtype)
        return jnp.square((x + y @ p["down"] - target).astype(F32)).sum(-1).mean()

    params = {
        "reduce": weight(96, 24),
        "span": 0.5 * weight(24, 54),
        "up": weight(96, 288),
        "gain": normal(288, dtype=BF16, scale=0.3),
        "down": weight(288, 96),
    }
    shape = 30 // shrink, 52, 60, 96
    return jax.grad(loss, (0, 1)), params, normal(*shape, dtype=BF16), normal(*shape, dtype=BF16)


@holdout_b
def speaker_embedding(shrink: int) -> Built:
    """Embeds utterances of different lengths by dilated convolutions and attentive statistics pooling."""

    def moments(x: Array, weights: Array) -> Array:
        mean = jnp.sum(weights * x, axis=1)
        return jnp.concatenate([mean, jnp.sqrt(jnp.sum(weights * (x - mean[:, None]) ** 2, axis=1) + 1e-4)], axis=-1)

    def embed(p: Params, features: Array, lengths: Array) -> Array:
        conv = partial(lax.conv_general_dilated, window_strides=(1,), padding="SAME")
        valid = (jnp.arange(features.shape[1]) < lengths[:, None])[..., None]
        x = jax.nn.relu(conv(features, p["stem"], dimension_numbers=("NWC", "WIO", "NWC"))) * valid
        groups = jnp.split(x, 4, axis=-1)
        for i, w in enumerate(p["scales"], start=1):
            y = conv(groups[i] + groups[i - 1], w, rhs_dilation=(i + 1,), dimension_numbers=("NWC", "WIO", "NWC"))
            groups[i] = jax.nn.relu(y) * valid
        x = jnp.concatenate(groups, axis=-1)
        context = moments(x, valid / lengths[:, None, None]).astype(x.dtype) @ p["context"]
        scores = jnp.tanh(x @ p["attend"] + context[:, None]) @ p["channels"]
        pooled = moments(x, jax.nn.softmax(jnp.where(valid, scores.astype(F32), -jnp.inf), axis=1))
        embedding = (pooled.astype(x.dtype) @ p["out"]).astype(F32)
        return jnp.asarray(embedding / jnp.linalg.norm(embedding, axis=1, keepdims=True))

    params = {
        "stem": normal(5, 80, 448, dtype=BF16, scale=0.06),
        "scales": normal(3, 3, 112, 112, dtype=BF16, scale=0.05),
        "context": weight(896, 128),
        "attend": weight(448, 128),
        "channels": weight(128, 448),
        "out": weight(896, 192),
    }
    batch = 110 // shrink
    return embed, params, normal(batch, 601, 80, dtype=BF16), 250 + integers(batch, below=352)


@holdout_b
def late_interaction_scores(shrink: int) -> Built:
    """Scores passages for queries by the best match of each query token, and gives the in-batch retrieval loss."""

    def encode(projection: Array, hidden: Array) -> Array:
        z = jnp.dot(hidden, projection, preferred_element_type=F32)
        return jnp.asarray(z / jnp.linalg.norm(z, axis=-1, keepdims=True), hidden.dtype)

    def rank(projection: Array, queries: Array, passages: Array, asked: Array, lengths: Array) -> tuple[Array, Array]:
        q, d = encode(projection, queries), encode(projection, passages)
        matches = jnp.einsum("qid,pjd->qpij", q, d, preferred_element_type=F32)
        best = jnp.max(matches, axis=-1, where=(jnp.arange(d.shape[1]) < lengths[:, None])[:, None], initial=-1)
        scores = jnp.sum(best * (jnp.arange(q.shape[1]) < asked[:, None])[:, None], axis=-1)
        return scores, -jnp.diagonal(jax.nn.log_softmax(scores)).mean()

    queries, passages = 66 // shrink, 330 // shrink
    hidden = normal(queries, 28, 384, dtype=BF16), normal(passages, 170, 384, dtype=BF16)
    return rank, weight(384, 96), *hidden, 8 + integers(queries, below=21), 60 + integers(passages, below=111)


@holdout_b
def local_kriging(shrink: int) -> Built:
    """Ordinary kriging of each site from its twelve listed stations, with a Matern covariance."""

    def covariance(a: Array, b: Array) -> Array:
        r = 3**0.5 * jnp.linalg.norm(a - b, axis=-1) / 0.8
        return jnp.asarray((1 + r) * jnp.exp(-r))

    def predict(stations: Array, readings: Array, site: Array, nearby: Array) -> tuple[Array, Array]:
        xy = stations[nearby]
        factor = jax.scipy.linalg.cho_factor(covariance(xy[:, None], xy[None]) + 0.2 * jnp.eye(12), lower=True)
        cross = covariance(xy, site)
        simple, ones = jax.scipy.linalg.cho_solve(factor, jnp.column_stack([cross, jnp.ones(12)])).T
        multiplier = (1 - simple.sum()) / ones.sum()
        weights = simple + multiplier * ones
        return jnp.vdot(weights, readings[nearby]), 1 - jnp.vdot(weights, cross) + multiplier

    sites = 75_000 // shrink
    survey = normal(5000, 2), 12 + normal(5000, scale=3)
    return jax.vmap(predict, (None, None, 0, 0)), *survey, normal(sites, 2), integers(sites, 12, below=5000)


@holdout_b
def spectral_element_helmholtz(shrink: int) -> Built:
    """Applies a Helmholtz operator on curved hexahedra of order five, and sums over the nodes that they share."""

    def apply(u: Array, nodes: Array, derivative: Array, metric: Array, mass: Array) -> tuple[Array, Array]:
        local = u[nodes]
        r = jnp.einsum("il,eljk->eijk", derivative, local)
        s = jnp.einsum("jl,eilk->eijk", derivative, local)
        t = jnp.einsum("kl,eijl->eijk", derivative, local)
        rr, ss, tt, rs, rt, st = metric
        result = (
            jnp.einsum("li,eljk->eijk", derivative, rr * r + rs * s + rt * t)
            + jnp.einsum("lj,eilk->eijk", derivative, rs * r + ss * s + st * t)
            + jnp.einsum("lk,eijl->eijk", derivative, rt * r + st * s + tt * t)
            + 0.3 * mass * local
        )
        assembled = jnp.zeros_like(u).at[nodes].add(result)
        return assembled, u @ assembled

    layers = 45 // shrink
    x, y, z = (5 * jnp.arange(n)[:, None] + jnp.arange(6) for n in (layers, 26, 26))
    nodes = 131 * 131 * x.reshape(-1, 1, 1, 6, 1, 1) + 131 * y.reshape(26, 1, 1, 6, 1) + z.reshape(26, 1, 1, 6)
    nodes = nodes.reshape(-1, 6, 6, 6)
    metric = normal(6, *nodes.shape, scale=0.1).at[:3].add(1)
    return apply, normal((5 * layers + 1) * 131 * 131), nodes, normal(6, 6), metric, 1 + normal(*nodes.shape, scale=0.1)


@holdout_b
def line_by_line_radiance(shrink: int) -> Built:
    """The infrared spectrum that leaves a layered atmosphere, with pseudo-Voigt absorption lines."""

    def radiance(wavenumbers: Array, lines: Params, pressure: Array, temperature: Array) -> tuple[Array, Array]:
        def depth(p: Array, t: Array) -> Array:
            strength = lines["strength"] * (296 / t) ** 1.5 * jnp.exp(-1.439 * lines["energy"] * (1 / t - 1 / 296))
            lorentz, doppler = lines["width"] * p * (296 / t) ** 0.7, 0.02 * jnp.sqrt(t / 296)
            width = 0.535 * lorentz + jnp.sqrt(0.217 * lorentz**2 + doppler**2)
            share = lorentz / width
            x = (wavenumbers[:, None] - lines["centre"]) / width
            shape = share / (jnp.pi * (1 + x**2)) + (1 - share) * 0.47 * jnp.exp(-0.693 * x**2)
            return p * jnp.sum(strength / width * shape, axis=1)

        def planck(t: Array) -> Array:
            return 1.191e-5 * wavenumbers**3 / jnp.expm1(1.439 * wavenumbers / t)

        tau = jax.vmap(depth)(pressure, temperature)
        overhead = jnp.cumsum(tau[::-1], axis=0)[::-1]
        contribution = jnp.exp(tau - overhead) * -jnp.expm1(-tau)
        top = planck(temperature[0]) * jnp.exp(-overhead[0]) + jnp.sum(contribution * planck(temperature[:, None]), 0)
        return top, jnp.trapezoid(contribution, wavenumbers, axis=1)

    count = 560 // shrink
    lines = {
        "centre": 700 + 20 * jnp.tanh(normal(count)),
        "strength": 0.01 * jnp.exp(normal(count)),
        "energy": 300 * jnp.abs(normal(count)),
        "width": 0.07 + normal(count, scale=0.005),
    }
    atmosphere = jnp.exp(-jnp.linspace(0, 4, 33)), 220 + 70 * jnp.exp(-jnp.linspace(0, 4, 33))
    return radiance, jnp.linspace(680, 720, 14_000 // shrink), lines, *atmosphere


@holdout_b
def wavelet_shrinkage(shrink: int) -> Built:
    """Denoises images by three levels of a lifted wavelet transform and a soft threshold for each band."""

    def split(x: Array, axis: int) -> tuple[Array, Array]:
        even, odd = (lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1))
        detail = odd - (even + jnp.roll(even, -1, axis)) / 2
        return even + (detail + jnp.roll(detail, 1, axis)) / 4, detail

    def merge(smooth: Array, detail: Array, axis: int) -> Array:
        even = smooth - (detail + jnp.roll(detail, 1, axis)) / 4
        odd = detail + (even + jnp.roll(even, -1, axis)) / 2
        return jnp.stack([even, odd], axis + 1).reshape(*even.shape[:axis], -1, *even.shape[axis + 1 :])

    def soften(band: Array, noise: Array) -> Array:
        threshold = noise**2 / jnp.sqrt(jnp.maximum(band.var() - noise**2, 0.1 * noise**2))
        return jnp.sign(band) * jnp.maximum(jnp.abs(band) - threshold, 0)

    def denoise(image: Array, noise: Array, levels: int = 3) -> Array:
        if levels == 0:
            return image
        (ll, lh), (hl, hh) = (split(half, 1) for half in split(image, 0))
        low = merge(denoise(ll, 0.7 * noise, levels - 1), soften(lh, noise), 1)
        return merge(low, merge(soften(hl, noise), soften(hh, noise), 1), 0)

    images = 26 // shrink
    scene = jnp.sin(jnp.arange(760) / 9)[:, None] * jnp.sign(jnp.cos(jnp.arange(1000) / 17))
    return jax.vmap(denoise), scene + normal(images, 760, 1000, scale=0.2), jnp.full(images, 0.17)


@holdout_b
def subband_echo_canceller(shrink: int) -> Built:
    """Normalised least-mean-squares filters that remove a loudspeaker's echo from each band of many calls."""
    Pair = tuple[Array, Array]

    def cancel(far: Array, microphone: Array) -> Pair:
        def adapt(state: Pair, frame: Pair) -> tuple[Pair, Array]:
            (taps, history), (played, heard) = state, frame
            history = jnp.concatenate([played[:, None], history[:, :-1]], axis=1)
            error = heard - jnp.sum(taps.conj() * history, axis=1)
            power = jnp.sum(jnp.abs(history) ** 2, axis=1) + 1
            return (taps + (0.5 * error.conj() / power)[:, None] * history, history), error

        far, microphone = (a[..., 0] + 1j * a[..., 1] for a in (far, microphone))
        empty = jnp.zeros((far.shape[1], 10), far.dtype)
        _, errors = lax.scan(adapt, (empty, empty), (far, microphone))
        gain = 10 * jnp.log10(jnp.mean(jnp.abs(microphone) ** 2, 0) / jnp.mean(jnp.abs(errors) ** 2, 0))
        return jnp.stack([errors.real, errors.imag], -1), gain

    far = normal(190 // shrink, 100, 161, 2)
    microphone = 0.6 * jnp.roll(far, 2, 1) - 0.3 * jnp.roll(far, 5, 1) + normal(*far.shape, scale=0.1)
    return jax.vmap(cancel), far, microphone


@holdout_b
def regional_epidemic_grad(shrink: int) -> Built:
    """Fits an age-structured SEIR model with travel between regions to overdispersed counts of cases."""
    State = tuple[Array, Array, Array]

    def loss(p: Params, contacts: Array, travel: Array, people: Array, cases: Array) -> Array:
        def day(state: State, log_rate: Array) -> tuple[State, Array]:
            s, e, i = state
            pressure = jnp.exp(log_rate)[:, None] * p["susceptibility"] * ((0.9 * i + 0.1 * travel @ i) @ contacts)
            infected, onset = -s * jnp.expm1(-pressure), e / 4
            return (s - infected, e + infected - onset, i + onset - i / 6), onset

        seed = jax.nn.sigmoid(p["seed"])
        _, onsets = lax.scan(day, (1 - 2 * seed, seed, seed), jnp.repeat(p["weekly"], 7, axis=0))
        mean = 0.4 * people * onsets.reshape(-1, 7, *people.shape).sum(1)
        k, gammaln = jnp.exp(p["dispersion"]), jax.scipy.special.gammaln
        likelihood = gammaln(cases + k) - gammaln(k) - k * jnp.log1p(mean / k) + cases * jnp.log(mean / (mean + k))
        return -likelihood.mean() + jnp.mean(jnp.diff(p["weekly"], axis=0) ** 2)

    regions = 1900 // shrink
    params = {
        "seed": normal(regions, 9, scale=0.3) - 6,
        "weekly": normal(6, regions, scale=0.15) - 1.4,
        "susceptibility": jnp.linspace(0.6, 1.3, 9),
        "dispersion": jnp.ones(9),
    }
    mixing = jax.nn.softmax(normal(9, 9), axis=0), jax.nn.softmax(normal(regions, regions, scale=2))
    data = jnp.exp(9 + normal(regions, 9, scale=0.4)), integers(6, regions, 9, below=60).astype(F32)
    return jax.value_and_grad(loss), params, *mixing, *data


@holdout_b
def item_response_calibration(shrink: int) -> Built:
    """EM rounds for a two-parameter model of exam answers with gaps, integrating ability on a grid."""

    def calibrate(items: Array, answers: Array) -> tuple[Array, Array]:
        ability = jnp.linspace(-4, 4, 41)
        right, wrong = (answers == 1).astype(F32), (answers == 0).astype(F32)

        def posterior(items: Array) -> tuple[Array, Array]:
            logits = items[:, :1] * ability + items[:, 1:]
            evidence = right @ jax.nn.log_sigmoid(logits) + wrong @ jax.nn.log_sigmoid(-logits)
            return jax.nn.softmax(evidence - ability**2 / 2), jax.nn.sigmoid(logits)

        def improve(_: int, items: Array) -> Array:
            weights, chance = posterior(items)
            correct, seen = right.T @ weights, (right + wrong).T @ weights
            miss, information = correct - seen * chance, seen * chance * (1 - chance)
            g, h = (miss * ability).sum(1), miss.sum(1)
            a, b, c = (jnp.sum(information * ability**n, axis=1) for n in (2, 1, 0))
            return items + 0.7 * jnp.stack([c * g - b * h, a * h - b * g], axis=1) / (a * c - b * b)[:, None]

        items = lax.fori_loop(0, 4, improve, items)
        return items, posterior(items)[0] @ ability

    people = 130_000 // shrink
    solved = normal(people, 1) + normal(135, scale=0.7) + normal(people, 135, scale=1.7) > 0
    answers = jnp.where(integers(people, 135, below=3) == 0, -1, solved).astype(jnp.int8)
    return calibrate, jnp.tile(jnp.array([1.0, 0.0]), (135, 1)), answers


@holdout_b
def ambient_occlusion(shrink: int) -> Built:
    """Screen-space ambient occlusion from a depth buffer, with a tiled pattern of samples and a box blur."""

    def shade(depth: Array, pattern: Array) -> Array:
        h, w = depth.shape
        row, column = jnp.mgrid[:h, :w]
        position = jnp.dstack([(column - w / 2) / w, (row - h / 2) / w, jnp.ones((h, w))]) * depth[..., None]
        normals = jnp.cross(jnp.roll(position, -1, 0) - position, jnp.roll(position, -1, 1) - position)
        normals /= jnp.linalg.norm(normals, axis=-1, keepdims=True) + 1e-12

        def sample(offsets: Array) -> Array:
            jump = offsets[row % 4, column % 4]
            to = position[jnp.clip(row + jump[..., 0], 0, h - 1), jnp.clip(column + jump[..., 1], 0, w - 1)] - position
            return jnp.maximum(jnp.sum(to * normals, -1) - 0.002, 0) / (jnp.sum(to * to, -1) + 0.01)

        light = jnp.exp(-0.8 * jax.vmap(sample)(pattern).mean(0))
        return jax.scipy.signal.convolve2d(light, jnp.full((4, 4), 1 / 16), mode="same")

    rows = 1080 // shrink
    bumps = 0.3 * jnp.abs(jnp.sin(jnp.arange(rows) / 40)[:, None] * jnp.sin(jnp.arange(1920) / 55))
    return shade, 4 + bumps + normal(rows, 1920, scale=2e-4), integers(11, 4, 4, 2, below=41) - 20


@holdout_b
def arm_inverse_kinematics(shrink: int) -> Built:
    """Damped least-squares steps that move the tips of six-jointed arms towards their goals."""

    def tip(angles: Array, links: Array) -> Array:
        point = jnp.array([0.0, 0.0, 0.1])
        for joint in reversed(range(6)):
            length, twist, offset = links[joint]
            c, s, ct, st = jnp.cos(angles[joint]), jnp.sin(angles[joint]), jnp.cos(twist), jnp.sin(twist)
            rotation = jnp.array([[c, -s * ct, s * st], [s, c * ct, -c * st], [0, st, ct]])
            point = jnp.sum(rotation * point, axis=1) + jnp.array([length * c, length * s, offset])
        return point

    def reach(angles: Array, move: Array, links: Array) -> tuple[Array, Array]:
        goal = tip(angles, links) + move

        def step(q: Array, _: None) -> tuple[Array, Array]:
            error, jacobian = goal - tip(q, links), jax.jacfwd(tip)(q, links)
            force = jnp.linalg.solve(jacobian @ jacobian.T + 0.05 * jnp.eye(3), error)
            return jnp.clip(q + force @ jacobian, -2.9, 2.9), jnp.linalg.norm(error)

        return lax.scan(step, angles, length=4)

    links = jnp.array([[0, 1.57, 0.2], [0.45, 0, 0], [0.4, 0, 0], [0, 1.57, 0.12], [0, -1.57, 0.1], [0.05, 0, 0.08]])
    arms = 90_000 // shrink
    return jax.vmap(reach, (0, 0, None)), 2 * jnp.tanh(normal(arms, 6)), normal(arms, 3, scale=0.05), links


@holdout_b
def keyword_search(shrink: int) -> Built:
    """Counts the terms of tokenised documents, and gives each query's best BM25 scores."""

    def search(documents: Array, lengths: Array, queries: Array) -> tuple[Array, Array]:
        count, width = documents.shape
        terms = jnp.sort(jnp.where(jnp.arange(width) < lengths[:, None], documents, 30_000), axis=1)
        first = jnp.diff(terms, axis=1, prepend=-1) != 0
        holders = jnp.zeros(30_000, jnp.int32).at[terms].add(first.astype(jnp.int32), mode="drop")
        rarity = jnp.log1p((count - holders + 0.5) / (holders + 0.5))
        damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())

        def score(query: Array) -> Array:
            frequency = jnp.count_nonzero(terms[:, :, None] == query, axis=1)
            return jnp.sum(rarity[query] * 2.2 * frequency / (frequency + damping[:, None]), axis=1)

        return lax.top_k(jax.vmap(score)(queries), 10)[0], rarity

    def words(*shape: int) -> Array:
        return (30_000 ** jax.scipy.special.ndtr(normal(*shape))).astype(jnp.int32) - 1

    count = 36_000 // shrink
    return search, words(count, 120), 30 + integers(count, below=91), words(14, 5)
