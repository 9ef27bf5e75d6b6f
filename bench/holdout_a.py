"""Ten programs from machine learning and ten from fields such as optics, radar, economics and graphics."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from bench.assorted import register
from bench.newcomers import Array, Built, Params
from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
holdout_a = partial(register, WORKLOADS, 16)


@holdout_a
def differential_attention_grad(shrink: int) -> Built:
    """Causal attention that subtracts one softmax map from another and normalises each head."""

    def loss(p: Params, x: Array, target: Array) -> Array:
        batch, length, _ = x.shape
        q = (x @ p["q"]).reshape(batch, length, 6, 2, 48)
        k = (x @ p["k"]).reshape(batch, length, 6, 2, 48)
        v = (x @ p["v"]).reshape(batch, length, 6, 96)
        scores = jnp.einsum("bqhmd,bkhmd->bhmqk", q, k).astype(F32) * 48**-0.5
        position = jnp.arange(length)
        maps = jax.nn.softmax(scores + jnp.where(position[:, None] >= position, 0, -1e30))
        balance = jnp.exp(p["lambdas"][0] @ p["lambdas"][1]) - jnp.exp(p["lambdas"][2] @ p["lambdas"][3]) + 0.3
        heads = jnp.einsum("bhqk,bkhd->bqhd", (maps[:, :, 0] - balance * maps[:, :, 1]).astype(v.dtype), v).astype(F32)
        heads = 0.7 * heads / jnp.sqrt(jnp.mean(heads**2, -1, keepdims=True) + 1e-5)
        y = x + heads.astype(x.dtype).reshape(x.shape) @ p["out"]
        return jnp.square(y - target).astype(F32).sum(-1).mean()

    params = {name: weight(576, 576) for name in ("q", "k", "v", "out")} | {"lambdas": normal(4, 48, scale=0.05)}
    shape = max(14 // shrink, 1), 448, 576
    return jax.grad(loss), params, normal(*shape, dtype=BF16), normal(*shape, dtype=BF16)


@holdout_a
def gated_delta_rule(shrink: int) -> Built:
    """A fast-weight memory for each head, which decays and is corrected towards each new value."""

    def head(q: Array, k: Array, v: Array, gates: Array) -> tuple[Array, Array]:
        def write(memory: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            q, k, v, (keep, rate) = token
            memory = keep * memory
            memory += rate * jnp.outer(k, v - k @ memory)
            return memory, q @ memory

        q, k = (a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (q, k))
        return lax.scan(write, jnp.zeros((k.shape[-1], v.shape[-1])), (q, k, v, gates))

    def layer(p: Params, x: Array) -> tuple[Array, Array]:
        projected = jax.nn.silu(jnp.einsum("btd,dhe->bhte", x, p["qkv"])).astype(F32)
        gates = jax.nn.sigmoid(jnp.einsum("btd,dhg->bhtg", x, p["gates"]) + jnp.array([3.0, 0.0]))
        q, k, v = jnp.split(projected, [48, 96], axis=-1)
        memory, read = jax.vmap(jax.vmap(head))(q, k, v, gates)
        return x + jnp.einsum("bhte,hed->btd", read.astype(x.dtype), p["out"]), memory

    params = {
        "qkv": normal(480, 6, 176, dtype=BF16, scale=0.045),
        "gates": normal(480, 6, 2, dtype=BF16, scale=0.04),
        "out": normal(6, 80, 480, dtype=BF16, scale=0.2),
    }
    return layer, params, normal(36 // shrink, 90, 480, dtype=BF16)


@holdout_a
def soft_experts_grad(shrink: int) -> Built:
    """A soft mixture of experts, whose slots are weighted averages of the tokens of an image."""

    def unit(x: Array, axis: int) -> Array:
        return x * lax.rsqrt(jnp.square(x).sum(axis, keepdims=True) + 1e-6)

    def expert(up: Array, down: Array, slots: Array) -> Array:
        return jax.nn.gelu(slots @ up) @ down

    def loss(p: Params, x: Array, target: Array) -> Array:
        logits = 12 * jnp.einsum("bmd,dnp->bmnp", unit(x, -1), unit(p["slots"], 0))
        dispatch, combine = jax.nn.softmax(logits, axis=1), jax.nn.softmax(logits, axis=(2, 3))
        slots = jnp.einsum("bmd,bmnp->bnpd", x, dispatch)
        results = jax.vmap(expert, (0, 0, 1), 1)(p["up"], p["down"], slots)
        y = x + jnp.einsum("bnpd,bmnp->bmd", results, combine)
        return jnp.square(y.astype(F32) - target).sum(-1).mean()

    params = {
        "slots": normal(384, 24, 5, dtype=BF16),
        "up": normal(24, 384, 960, dtype=BF16, scale=0.2),
        "down": normal(24, 960, 384, dtype=BF16, scale=0.04),
    }
    shape = 76 // shrink, 197, 384
    return jax.grad(loss, (0, 1)), params, normal(*shape, dtype=BF16), normal(*shape, dtype=BF16)


@holdout_a
def implicit_long_filter_grad(shrink: int) -> Built:
    """A Hyena operator: gates around a convolution as long as the sequence, whose filter a small network makes."""

    def loss(p: Params, x: Array) -> Array:
        length = x.shape[1]
        t = jnp.linspace(0, 1, length)[:, None]
        features = jnp.concatenate([t, jnp.sin(6.283 * t * jnp.arange(1, 5)), jnp.cos(6.283 * t * jnp.arange(1, 5))], 1)
        taps = jnp.sin(features @ p["first"]) @ p["second"] * jnp.exp(-t * jnp.linspace(3, 40, 160)) / length**0.5
        z = jnp.pad(x @ p["in"], ((0, 0), (2, 0), (0, 0)))
        z = p["short"][0] * z[:, :-2] + p["short"][1] * z[:, 1:-1] + p["short"][2] * z[:, 2:]
        before, after, v = jnp.split(z, 3, axis=-1)
        u = before * v
        spectrum = jnp.fft.rfft(u, 2 * length, axis=1) * jnp.fft.rfft(taps, 2 * length, axis=0)
        y = after * (jnp.fft.irfft(spectrum, axis=1)[:, :length] + u * p["skip"])
        return jnp.mean(jnp.sum((y[:, :-1] @ p["out"] - x[:, 1:]) ** 2, -1))

    shapes = {"first": (9, 32), "second": (32, 160), "in": (160, 480), "short": (3, 480), "out": (160, 160)}
    params = {name: weight(*shape, dtype=F32) for name, shape in shapes.items()} | {"skip": normal(160)}
    return jax.value_and_grad(loss), params, normal(10, 3200 // shrink, 160)


@holdout_a
def sparse_dictionary_step(shrink: int) -> Built:
    """A momentum step for a sparse autoencoder of activations, which keeps its decoder's rows at unit length."""

    def loss(p: Params, x: Array) -> tuple[Array, Array]:
        codes = jax.nn.relu((x - p["centre"]) @ p["encoder"] + p["bias"])
        residual = codes @ p["decoder"] + p["centre"] - x
        sparsity = jnp.tanh(codes * jnp.linalg.norm(p["decoder"], axis=1)) ** 2
        return (residual**2).sum(1).mean() + 0.4 * sparsity.sum(1).mean(), codes.mean(0)

    def step(p: Params, velocity: Params, x: Array) -> tuple[Params, Params, Array, Array]:
        (value, usage), g = jax.value_and_grad(loss, has_aux=True)(p, x)
        g["decoder"] -= jnp.sum(g["decoder"] * p["decoder"], 1, keepdims=True) * p["decoder"]
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, g)
        p = jax.tree.map(lambda w, v: w - 0.01 * v, p, velocity)
        p["decoder"] /= jnp.linalg.norm(p["decoder"], axis=1, keepdims=True)
        return p, velocity, value, usage

    features = 7200 // shrink
    decoder = normal(features, 448, scale=448**-0.5)
    params = {
        "centre": normal(448, scale=0.1),
        "encoder": decoder.T,
        "bias": normal(features, scale=0.1) - 1.5,
        "decoder": decoder,
    }
    return step, params, {name: normal(*w.shape, scale=0.01) for name, w in params.items()}, normal(3000 // shrink, 448)


@holdout_a
def transducer_loss_grad(shrink: int) -> Built:
    """The joint network of a speech transducer, and the sum over its alignments one frame at a time."""

    def utterance(p: Params, audio: Array, text: Array, labels: Array, frames: Array) -> Array:
        joint = jnp.tanh(audio[:, None] + text[None]) @ p["joint"]
        log_probs = jax.nn.log_softmax(joint.astype(F32) + p["bias"])
        blank, emit = log_probs[..., 0], log_probs[:, jnp.arange(len(labels)), labels]
        emitted = jnp.pad(jnp.cumsum(emit, axis=1), ((0, 0), (1, 0)))

        def frame(arriving: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            emitted, blank = row
            leaving = emitted + lax.cumlogsumexp(arriving - emitted) + blank
            return leaving, leaving[-1]

        start = jnp.full(len(text), -100.0).at[0].set(0)
        return -lax.scan(frame, start, (emitted, blank))[1][frames - 1]

    def loss(p: Params, audio: Array, text: Array, labels: Array, frames: Array) -> Array:
        return jax.vmap(partial(utterance, p))(audio, text, labels, frames).mean()

    batch = 40 // shrink
    encoded = normal(batch, 38, 320, dtype=BF16), normal(batch, 23, 320, dtype=BF16)
    targets = 1 + integers(batch, 22, below=499), 28 + integers(batch, below=11)
    return jax.value_and_grad(loss, (0, 1, 2)), {"joint": weight(320, 500), "bias": normal(500)}, *encoded, *targets


@holdout_a
def point_transformer_grad(shrink: int) -> Built:
    """Vector attention over the listed neighbours of each point of a cloud, for part segmentation."""

    def logits(p: Params, xyz: Array, features: Array, neighbours: Array) -> Array:
        q, k, v = (features @ p[name] for name in "qkv")
        offsets = jax.nn.silu((xyz[:, None] - xyz[neighbours]) @ p["lift"]) @ p["place"]
        weights = jax.nn.softmax(jax.nn.silu(q[:, None] - k[neighbours] + offsets) @ p["score"], axis=1)
        values = (v[neighbours] + offsets).reshape(*neighbours.shape, 6, 8)
        return (features + (weights[..., None] * values).sum(1).reshape(-1, 48)) @ p["parts"]

    def loss(p: Params, xyz: Array, features: Array, neighbours: Array, parts: Array) -> Array:
        log_probs = jax.nn.log_softmax(jax.vmap(logits, (None, 0, 0, 0))(p, xyz, features, neighbours))
        return -jnp.mean(jnp.sum(jax.nn.one_hot(parts, 13) * log_probs, -1))

    shapes = dict.fromkeys("qkv", (48, 48)) | {"lift": (3, 12), "place": (12, 48), "score": (48, 6), "parts": (48, 13)}
    params = {name: weight(m, n, F32) for name, (m, n) in shapes.items()}
    points = 3500 // shrink
    neighbours = (jnp.arange(points)[:, None] + integers(12, points, 14, below=120) - 60) % points
    cloud = normal(12, points, 3), normal(12, points, 48), neighbours
    return jax.grad(loss), params, *cloud, integers(12, points, below=13)


@holdout_a
def variance_covariance_loss_grad(shrink: int) -> Built:
    """The VICReg objective on a projector's outputs for two views of the same images."""

    def project(p: Params, x: Array) -> Array:
        h = jax.nn.standardize((x @ p["hidden"]).astype(F32), axis=0) * p["gain"] + p["shift"]
        return (jax.nn.gelu(h).astype(x.dtype) @ p["out"]).astype(F32)

    def loss(p: Params, first: Array, second: Array) -> Array:
        views = project(p, first), project(p, second)
        total = 25 * jnp.mean((views[0] - views[1]) ** 2)
        for z in views:
            centred = (z - z.mean(0)).astype(first.dtype)
            covariance = jnp.matmul(centred.T, centred, preferred_element_type=F32) / (len(z) - 1)
            total += 12.5 * jax.nn.relu(1 - jnp.sqrt(z.var(0) + 1e-4)).mean()
            total += jnp.square(covariance - jnp.diag(jnp.diag(covariance))).sum() / z.shape[1]
        return total

    width, rows = 3000 // shrink, 2400 // shrink
    params = {
        "hidden": weight(768, width),
        "gain": 1 + normal(width, scale=0.05),
        "shift": normal(width, scale=0.05),
        "out": weight(width, width),
    }
    first = normal(rows, 768, dtype=BF16)
    return jax.value_and_grad(loss), params, first, first + normal(rows, 768, dtype=BF16, scale=0.6)


@holdout_a
def rotation_embeddings_grad(shrink: int) -> Built:
    """RotatE embeddings of a knowledge graph, trained with self-adversarial negative samples."""

    def loss(entities: Array, phases: Array, triples: Array, negatives: Array) -> Array:
        head, angle = entities[triples[:, 0]], phases[triples[:, 1]]
        re = head[..., 0] * jnp.cos(angle) - head[..., 1] * jnp.sin(angle)
        im = head[..., 0] * jnp.sin(angle) + head[..., 1] * jnp.cos(angle)
        tails = entities[jnp.concatenate([triples[:, 2:], negatives], axis=1)]
        distance = jnp.sqrt((re[:, None] - tails[..., 0]) ** 2 + (im[:, None] - tails[..., 1]) ** 2 + 1e-6).sum(-1)
        score = 9 - distance
        hardness = lax.stop_gradient(jax.nn.softmax(score[:, 1:]))
        return -jnp.mean(jax.nn.log_sigmoid(score[:, 0]) + (hardness * jax.nn.log_sigmoid(-score[:, 1:])).sum(1))

    count, batch = 41_000 // shrink, 2500 // shrink
    triples = jnp.stack([integers(batch, below=n) for n in (count, 237, count)], axis=1)
    tables = normal(count, 125, 2, scale=0.04), normal(237, 125, scale=2)
    return jax.value_and_grad(loss, (0, 1)), *tables, triples, integers(batch, 60, below=count)


@holdout_a
def focal_detection_head_grad(shrink: int) -> Built:
    """A detector's head, shared over three pyramid levels, with focal and Huber losses."""

    def conv(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def loss(p: Params, pyramid: list[Array], classes: Array, boxes: Array) -> Array:
        levels = [conv(jax.nn.silu(conv(x, p["tower"])), p["predict"]).reshape(len(x), -1, 24) for x in pyramid]
        out = jnp.concatenate(levels, axis=1).astype(F32)
        logits, error = out[..., :20] + p["prior"], jnp.abs(out[..., 20:] - boxes)
        wanted, positive = classes[..., None] == jnp.arange(20), classes < 20
        log_right = jax.nn.log_sigmoid(jnp.where(wanted, logits, -logits))
        focal = -jnp.where(wanted, 0.25, 0.75) * (1 - jnp.exp(log_right)) ** 2 * log_right
        huber = jnp.where(error < 1, 0.5 * error**2, error - 0.5).sum(-1)
        return (focal.sum() + jnp.sum(huber, where=positive)) / jnp.maximum(positive.sum(), 1)

    params = {
        "tower": normal(3, 3, 112, 112, dtype=BF16, scale=0.03),
        "predict": normal(3, 3, 112, 3 * 24, dtype=BF16, scale=0.04),
        "prior": jnp.full(20, -3.0),
    }
    batch, sizes = 20 // shrink, ((52, 76), (26, 38), (13, 19))
    anchors = 3 * sum(h * w for h, w in sizes)
    pyramid = [normal(batch, h, w, 112, dtype=BF16) for h, w in sizes]
    return jax.value_and_grad(loss), params, pyramid, integers(batch, anchors, below=600), normal(batch, anchors, 4)


@holdout_a
def spherical_harmonic_synthesis(shrink: int) -> Built:
    """Turns spectral coefficients into global fields, by the Legendre recurrence and a Fourier transform."""
    Pair = tuple[Array, Array]

    def synthesise(real: Array, imaginary: Array, latitudes: Array) -> Pair:
        size = real.shape[-1]
        m, x = jnp.arange(size, dtype=F32)[:, None], jnp.sin(latitudes)
        diagonal = jnp.cumprod(
            jnp.where(m == 0, 0.5**0.5, jnp.sqrt(1 + 0.5 / jnp.maximum(m, 1)) * jnp.cos(latitudes)), 0
        )

        def coupling(n: Array) -> Array:
            return jnp.sqrt((n**2 - m**2) / (4 * n**2 - 1))

        def raise_degree(state: Pair, offset: Array) -> tuple[Pair, Array]:
            older, old = state
            return (old, (x * old - coupling(m + offset) * older) / coupling(m + offset + 1)), old

        _, legendre = lax.scan(raise_degree, (jnp.zeros_like(diagonal), diagonal), jnp.arange(size))
        kept = jnp.arange(size)[:, None] + jnp.arange(size) < size
        re, im = (jnp.einsum("fnm,nmy->fym", c * kept, legendre) for c in (real, imaginary))
        fields = jnp.fft.irfft(lax.complex(re, im.at[..., 0].set(0)), n=2 * len(latitudes), norm="forward")
        return fields, jnp.average(jnp.mean(fields**2, -1), axis=1, weights=jnp.cos(latitudes))

    fields = 274 // shrink
    spectrum = 1 / (1 + jnp.arange(107)[:, None] + jnp.arange(107))
    coefficients = normal(fields, 107, 107) * spectrum, normal(fields, 107, 107) * spectrum
    return synthesise, *coefficients, jnp.linspace(-1.56, 1.56, 160)


@holdout_a
def ptychography_grad(shrink: int) -> Built:
    """The misfit between measured diffraction patterns and those of a probe scanned over a specimen."""

    def misfit(specimen: Array, probe: Array, corners: Array, measured: Array) -> Array:
        transmission = jnp.exp(-jax.nn.softplus(specimen[0]) + 1j * specimen[1])
        beam = probe[..., 0] + 1j * probe[..., 1]

        def pattern(corner: Array) -> Array:
            wave = jnp.fft.fft2(beam * lax.dynamic_slice(transmission, (corner[0], corner[1]), (72, 72)), norm="ortho")
            return jnp.fft.fftshift(jnp.sum(wave.real**2 + wave.imag**2, axis=0))

        return jnp.sum((jnp.sqrt(jax.vmap(pattern)(corners) + 0.01) - jnp.sqrt(measured)) ** 2) / len(corners)

    shots = 1100 // shrink
    data = integers(shots, 2, below=600 - 72), jnp.exp(normal(shots, 72, 72, scale=0.4))
    return jax.value_and_grad(misfit, (0, 1)), normal(2, 600, 600, scale=0.4), normal(2, 72, 72, 2), *data


@holdout_a
def credit_portfolio_shortfall(shrink: int) -> Built:
    """Losses on a loan book under a Gaussian factor model, their tail, and each sector's share of the mean."""

    def risk(book: Params, factors: Array) -> tuple[Array, Array, Array]:
        systematic = factors @ book["loadings"].T
        own = jnp.sqrt(1 - jnp.sum(book["loadings"] ** 2, axis=1))
        defaults = jax.scipy.special.ndtr((jax.scipy.special.ndtri(book["probability"]) - systematic) / own)
        losses = defaults * book["exposure"] * jax.nn.sigmoid(0.2 - 0.5 * systematic)
        totals = jnp.sort(losses.sum(1))
        tail = totals[-(len(totals) // 40) :]
        sectors = jax.ops.segment_sum(losses.mean(0), book["sector"], num_segments=17)
        return jnp.quantile(totals, jnp.array([0.9, 0.95, 0.99])), tail.mean(), sectors

    loans = 4700 // shrink
    book = {
        "loadings": 0.25 * jnp.tanh(normal(loans, 7) + 0.5),
        "probability": jax.nn.sigmoid(normal(loans, scale=0.7) - 4),
        "exposure": jnp.exp(normal(loans)),
        "sector": integers(loans, below=17),
    }
    return risk, book, normal(20_000 // shrink, 7)


@holdout_a
def block_bootstrap_autocorrelation(shrink: int) -> Built:
    """Confidence bands for the autocorrelations and skewness of a series, from resampled blocks of it."""

    def statistics(series: Array, starts: Array) -> Array:
        sample = series[(starts[:, None] + jnp.arange(25)).ravel() % len(series)]
        z = (sample - sample.mean()) / sample.std()
        return jnp.stack([jnp.mean(z[lag:] * z[:-lag]) for lag in (1, 2, 3, 5, 10)] + [jnp.mean(z**3)])

    def bands(series: Array, starts: Array) -> tuple[Array, Array]:
        replicates = jax.vmap(statistics, (None, 0))(series, starts)
        return jnp.percentile(replicates, jnp.array([2.5, 97.5]), axis=0), jnp.cov(replicates, rowvar=False)

    series = jnp.exp(0.3 * jnp.convolve(normal(6250), 0.75 ** jnp.arange(20), "same"))
    return bands, series, integers(5000 // shrink, 250, below=6250)


@holdout_a
def differentiable_jpeg_grad(shrink: int) -> Built:
    """Tunes the quantisation tables of a JPEG codec with soft rounding, for distortion and rate."""

    def code(plane: Array, table: Array) -> tuple[Array, Array]:
        n, h, w = plane.shape
        k = jnp.arange(8)
        basis = jnp.cos(jnp.pi * (2 * k + 1) * k[:, None] / 16) * jnp.where(k == 0, 8**-0.5, 0.5)[:, None]
        blocks = plane.reshape(n, h // 8, 8, w // 8, 8).transpose(0, 1, 3, 2, 4)
        levels = basis @ blocks @ basis.T / table
        levels -= jnp.sin(2 * jnp.pi * levels) / (2 * jnp.pi)
        restored = (basis.T @ (levels * table) @ basis).transpose(0, 1, 3, 2, 4).reshape(n, h, w)
        return restored, jnp.log1p(levels**2).mean()

    def objective(tables: Array, images: Array) -> Array:
        n, h, w, _ = images.shape
        r, g, b = jnp.moveaxis(images.astype(F32) - 128, -1, 0)
        y = 0.299 * r + 0.587 * g + 0.114 * b
        luma, rate = code(y, tables[0])
        distortion = jnp.mean((luma - y) ** 2)
        for chroma in (0.564 * (b - y), 0.713 * (r - y)):
            coarse, bits = code(chroma.reshape(n, h // 2, 2, w // 2, 2).mean((2, 4)), tables[1])
            distortion += 0.5 * jnp.mean((coarse.repeat(2, 1).repeat(2, 2) - chroma) ** 2)
            rate += bits / 4
        return distortion + 40 * rate

    tables = 24 + 5.0 * (jnp.arange(8)[:, None] + jnp.arange(8)) + normal(2, 8, 8)
    return (
        jax.value_and_grad(objective),
        tables,
        (64 + integers(36 // shrink, 368, 496, 3, below=128)).astype(jnp.uint8),
    )


@holdout_a
def range_doppler_detection(shrink: int) -> Built:
    """A radar's range and Doppler transforms, and each cell's power against the ring of cells around it."""

    def detect(samples: Array) -> tuple[Array, Array]:
        cube = lax.complex(samples[..., 0].astype(F32), samples[..., 1].astype(F32)) / 2048
        cube -= cube.mean(axis=2, keepdims=True)
        ranges = jnp.fft.fft(cube * jnp.hanning(cube.shape[3]), axis=3)
        doppler = jnp.fft.fftshift(jnp.fft.fft(ranges * jnp.hamming(cube.shape[2])[:, None], axis=2), axes=2)
        power = jnp.sum(jnp.abs(doppler) ** 2, axis=1)
        padded = jnp.pad(jnp.pad(power, ((0, 0), (4, 4), (0, 0)), "wrap"), ((0, 0), (0, 0), (6, 6)), "edge")
        outer = lax.reduce_window(padded, 0.0, lax.add, (1, 9, 13), (1, 1, 1), "VALID")
        inner = lax.reduce_window(padded[:, 3:-3, 4:-4], 0.0, lax.add, (1, 3, 5), (1, 1, 1), "VALID")
        decibels = 10 * jnp.log10(power * (9 * 13 - 3 * 5) / (outer - inner))
        return decibels, decibels.max(axis=1)

    return detect, normal(40 // shrink, 6, 120, 400, 2, scale=300).astype(jnp.int16)


@holdout_a
def terrain_insolation(shrink: int) -> Built:
    """Slope, curvature and shaded sunlight for an elevation model, with the sun in each of four directions."""

    def analyse(height: Array) -> tuple[Array, Array, Array]:
        south, east = jnp.gradient(height, 30.0)
        steepness = jnp.hypot(south, east)
        curvature = jnp.asarray(jnp.gradient(south, 30.0, axis=0)) + jnp.asarray(jnp.gradient(east, 30.0, axis=1))
        light = jnp.zeros_like(height)
        for axis, sign, altitude in ((0, 1, 0.1), (0, -1, 0.6), (1, 1, 0.25), (1, -1, 0.25)):
            along = lax.broadcasted_iota(F32, height.shape, axis) - height.shape[axis] / 2
            tilted = height + sign * 30 * jnp.tan(altitude) * along
            shadow = lax.cummax(tilted, axis=axis, reverse=sign < 0) - tilted
            facing = (jnp.sin(altitude) + sign * jnp.cos(altitude) * (south, east)[axis]) / jnp.sqrt(1 + steepness**2)
            light += jnp.maximum(facing, 0) * jnp.exp(-shadow / 25)
        return jnp.degrees(jnp.arctan(steepness)), curvature, light

    rows = 3601 // shrink
    hills = 200 * jnp.sin(jnp.arange(rows) / 23)[:, None] * jnp.cos(jnp.arange(2701) / 31)
    return analyse, 600 + hills + normal(rows, 2701, scale=4)


@holdout_a
def household_savings_policy(shrink: int) -> Built:
    """Solves a life-cycle savings problem backwards by the endogenous grid method, for many kinds of household."""

    def solve(patience: Array, aversion: Array, assets: Array, wages: Array, transition: Array) -> tuple[Array, Array]:
        cash = 1.03 * assets + wages[:, None]

        def earlier(consumption: Array, _: None) -> tuple[Array, Array]:
            chosen = (1.03 * patience * transition @ consumption**-aversion) ** (-1 / aversion)
            unconstrained = jax.vmap(jnp.interp)(cash, chosen + assets, chosen)
            consumption = jnp.minimum(unconstrained, cash)
            return consumption, jnp.mean(1 - consumption / cash)

        return lax.scan(earlier, cash, length=14)

    kinds = 420 // shrink
    tastes = 0.94 + 0.02 * jnp.tanh(normal(kinds)), 2 + 0.5 * jnp.tanh(normal(kinds))
    transition = jax.nn.softmax(-1.5 * jnp.abs(jnp.arange(7)[:, None] - jnp.arange(7)))
    economy = 40 * jnp.linspace(0, 1, 250) ** 2, jnp.exp(jnp.linspace(-0.9, 0.9, 7)), transition
    return jax.vmap(solve, (0, 0, None, None, None)), *tastes, *economy


@holdout_a
def cloth_constraints(shrink: int) -> Built:
    """A step of position-based cloth: Jacobi sweeps over its edges, with a pinned row and a ball in the way."""

    def advance(x: Array, velocity: Array, edges: Array, rest: Array, free: Array) -> tuple[Array, Array]:
        a, b = edges.T
        degree = jnp.bincount(edges.ravel(), length=len(x))[:, None]

        def relax(_: int, move: Array) -> Array:
            span = (x[b] - x[a]) + (move[b] - move[a])
            pull = 0.5 * span * (1 - rest / jnp.linalg.norm(span, axis=1))[:, None]
            move += free[:, None] * jnp.zeros_like(x).at[a].add(pull).at[b].add(-pull) / degree
            outward = x + move - jnp.array([2.0, 0.2, -0.98])
            distance = jnp.linalg.norm(outward, axis=1, keepdims=True)
            return jnp.where(distance < 1, move + outward * (1 / distance - 1), move)

        guess = free[:, None] * (velocity + jnp.array([0, 0, -9.8]) / 60) / 60
        move = lax.fori_loop(0, 12, relax, guess)
        return x + move, 0.99 * 60 * move

    rows, columns = 640 // shrink, 450
    index = jnp.arange(rows * columns).reshape(rows, columns)
    pairs = (index[:, :-1], index[:, 1:]), (index[:-1], index[1:]), (index[:-1, :-1], index[1:, 1:])
    edges = jnp.concatenate([jnp.stack(pair, -1).reshape(-1, 2) for pair in pairs])
    flat = 0.01 * jnp.stack([index % columns, index // columns, 0 * index], -1).reshape(-1, 3)
    rest = jnp.linalg.norm(flat[edges[:, 0]] - flat[edges[:, 1]], axis=1)
    state = flat + normal(*flat.shape, scale=5e-4), normal(*flat.shape, scale=0.03)
    return advance, *state, edges, rest, index.ravel() >= columns


@holdout_a
def crystal_structure_factors_grad(shrink: int) -> Built:
    """Refines the sites and thermal motion of atoms against the intensities of X-ray reflections."""

    def residual(atoms: Params, elements: Array, gaussians: Array, hkl: Array, observed: Array) -> Array:
        s2 = jnp.sum((hkl / jnp.array([38.0, 45.0, 52.0])) ** 2, axis=1) / 4
        form = jnp.sum(gaussians[..., 0] * jnp.exp(-gaussians[..., 1] * s2[:, None, None]), axis=-1)
        strength = form[:, elements] * atoms["occupancy"] * jnp.exp(-jnp.outer(s2, atoms["thermal"]))
        phase = 2 * jnp.pi * jnp.sum(hkl[:, None] * atoms["sites"], axis=-1)
        intensity = (jnp.sum(strength * jnp.cos(phase), 1) ** 2 + jnp.sum(strength * jnp.sin(phase), 1) ** 2) / len(
            elements
        )
        return jnp.sum((intensity - observed) ** 2 / (1 + observed)) / observed.sum()

    count, reflections = 1350 // shrink, 26_000 // shrink
    atoms = {
        "sites": normal(count, 3) % 1,
        "occupancy": jax.nn.sigmoid(3 + normal(count)),
        "thermal": 15 * jnp.exp(normal(count, scale=0.3)),
    }
    gaussians = jnp.exp(normal(5, 4, 2, scale=0.3)) * jnp.array([1.7, 12.0])
    hkl = (integers(reflections, 3, below=32) - jnp.array([-1, 16, 16])).astype(F32)
    return jax.value_and_grad(residual), atoms, integers(count, below=5), gaussians, hkl, jnp.exp(normal(reflections))
