"""Twenty programs in the idioms of as many authors: ten from machine learning and ten from other fields."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.signal import convolve2d

from bench.assorted import register
from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
Array = jax.Array
Built = tuple[Any, ...]
Params = dict[str, Array]
strangers = partial(register, WORKLOADS, 16)


@strangers
def masked_patches_grad(shrink: int) -> Built:
    """Reconstructs the hidden patches of an image from the quarter that is visible."""

    def loss(p: Params, images: Array, noise: Array) -> Array:
        n = images.shape[0]
        patches = jnp.einsum("nchpwq->nhwpqc", images.reshape(n, 3, 14, 16, 14, 16)).reshape(n, 196, 768)
        shuffle = jnp.argsort(noise, axis=1)
        restore = jnp.argsort(shuffle, axis=1)
        visible = jax.nn.gelu(jnp.take_along_axis(patches, shuffle[:, :49, None], axis=1) @ p["embed"])
        blanks = jnp.repeat(p["mask_token"] + visible.mean(1, keepdims=True), 147, axis=1)
        tokens = jnp.take_along_axis(jnp.concatenate([visible, blanks], 1), restore[..., None], axis=1)
        predicted = (tokens + p["position"]) @ p["decode"]
        errors = jnp.mean((predicted - jax.nn.standardize(patches.astype(F32))) ** 2, axis=-1)
        return jnp.mean(errors, where=restore >= 49)

    params = {
        "embed": weight(768, 384),
        "mask_token": normal(384, dtype=BF16, scale=0.1),
        "position": normal(196, 384, dtype=BF16, scale=0.5),
        "decode": weight(384, 768),
    }
    batch = 96 // shrink
    return jax.grad(loss), params, normal(batch, 3, 224, 224, dtype=BF16), integers(batch, 196, below=2**30)


@strangers
def conformer_convolution_grad(shrink: int) -> Built:
    """The convolution module of a speech encoder, over padded utterances."""

    def loss(p: Params, x: Array, lengths: Array) -> Array:
        valid = (jnp.arange(x.shape[1]) < lengths[:, None])[..., None]
        h = jnp.where(valid, jax.nn.glu(x @ p["expand"]), 0)
        h = lax.conv_general_dilated(
            h, p["depthwise"], (1,), [(14, 0)], dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=144
        ).astype(F32)
        h = (h - h.mean((0, 1), where=valid)) / jnp.sqrt(h.var((0, 1), where=valid) + 1e-5)
        y = x + jax.nn.swish(h * p["gain"]).astype(x.dtype) @ p["project"]
        return jnp.sum(valid * y.astype(F32) ** 2) / lengths.sum()

    params = {
        "expand": weight(144, 288),
        "depthwise": normal(15, 1, 144, dtype=BF16, scale=0.25),
        "gain": 1 + normal(144, scale=0.1),
        "project": weight(144, 144),
    }
    batch = 48 // shrink
    return jax.grad(loss), params, normal(batch, 750, 144, dtype=BF16), 400 + integers(batch, below=351)


@strangers
def guided_diffusion_sampling(shrink: int) -> Built:
    """Twelve DDIM steps with classifier-free guidance."""

    def sample(p: Params, x: Array, labels: Array) -> Array:
        def predict(x: Array, t: Array, label: Array) -> Array:
            angles = 10 * t * jnp.geomspace(1.0, 1e-3, 48)
            context = jnp.hstack([jnp.sin(angles), jnp.cos(angles)]) + p["classes"][label]
            scale, shift = jnp.split(jax.nn.silu(context) @ p["film"], 2, axis=-1)
            return jax.nn.mish(x @ p["up"] * (1 + scale) + shift) @ p["down"]

        def step(x: Array, times: Array) -> tuple[Array, None]:
            signal, noise = jnp.cos(times), jnp.sin(times)
            both = jnp.stack([labels, jnp.full_like(labels, 100)])
            conditional, plain = jax.vmap(predict, (None, None, 0))(x, times[0], both)
            eps = plain + 1.5 * (conditional - plain)
            return signal[1] * jnp.clip((x - noise[0] * eps) / signal[0], -3, 3) + noise[1] * eps, None

        grid = jnp.linspace(1.2, 0.0, 13)
        return lax.scan(step, x, jnp.column_stack([grid[:-1], grid[1:]]))[0]

    params = {
        "classes": normal(101, 96, scale=0.5),
        "film": weight(96, 800, dtype=F32),
        "up": weight(112, 400, dtype=F32),
        "down": 0.5 * weight(400, 112, dtype=F32),
    }
    return sample, params, normal(3000 // shrink, 112), integers(3000 // shrink, below=100)


@strangers
def actor_critic_update(shrink: int) -> Built:
    """An RMSProp step for a Gaussian policy and its value head."""

    def loss(p: Params, batch: Params) -> tuple[Array, Array]:
        h = jnp.tanh(jnp.tanh(batch["obs"] @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"])
        log_prob = jax.scipy.stats.norm.logpdf(batch["action"], h @ p["mean"], jnp.exp(p["log_std"])).sum(-1)
        advantage = batch["return"] - h @ p["value"]
        weights = jnp.minimum(jnp.exp(lax.stop_gradient(advantage) / 2), 20.0)
        critic = 0.5 * jnp.mean(advantage**2)
        return critic - jnp.mean(weights * log_prob) - 0.01 * p["log_std"].sum(), critic

    def update(p: Params, squares: Params, batch: Params) -> tuple[Params, Params, Array]:
        grads, critic = jax.grad(loss, has_aux=True)(p, batch)
        squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, squares, grads)
        return jax.tree.map(lambda w, g, s: w - 7e-3 * g * lax.rsqrt(s + 1e-5), p, grads, squares), squares, critic

    params = {
        "w1": weight(105, 400, dtype=F32),
        "b1": normal(400, scale=0.1),
        "w2": weight(400, 300, dtype=F32),
        "b2": normal(300, scale=0.1),
        "mean": weight(300, 17, dtype=F32),
        "log_std": normal(17, scale=0.1),
        "value": normal(300, scale=0.05),
    }
    rows = 40_000 // shrink
    batch = {"obs": normal(rows, 105), "action": normal(rows, 17), "return": 1 + normal(rows)}
    return update, params, jax.tree.map(lambda w: jnp.full_like(w, 1e-3), params), batch


@strangers
def pairwise_ranking_grad(shrink: int) -> Built:
    """A logistic loss over each query's pairs of documents, weighted by their difference in gain."""

    def query_loss(p: Params, documents: Array, grades: Array, count: Array) -> Array:
        real = jnp.arange(len(grades)) < count
        scores = jax.nn.elu(documents @ p["hidden"]) @ p["score"]
        gains = jnp.where(real, 2.0**grades - 1, 0)
        ideal = jnp.sum(jnp.sort(gains)[::-1] / jnp.log2(jnp.arange(len(grades)) + 2.0))
        better = jnp.maximum(gains[:, None] - gains[None, :], 0) * jnp.outer(real, real)
        return jnp.sum(better * jax.nn.softplus(scores[None, :] - scores[:, None])) / (ideal + 1)

    def loss(p: Params, documents: Array, grades: Array, counts: Array) -> Array:
        return jax.vmap(query_loss, in_axes=(None, 0, 0, 0))(p, documents, grades, counts).mean()

    queries = 800 // shrink
    params = {"hidden": weight(136, 72, dtype=F32), "score": normal(72, scale=0.15)}
    data = normal(queries, 150, 136), integers(queries, 150, below=5), 30 + integers(queries, below=121)
    return jax.value_and_grad(loss), params, *data


@strangers
def latent_attention_decode(shrink: int) -> Built:
    """One token attends to a compressed cache that all the heads share."""

    def decode(p: Params, x: Array, cache: Array, positions: Array) -> tuple[Array, Array]:
        cache = cache.at[jnp.arange(len(x)), positions].set(x @ p["compress"])
        q = jnp.einsum("bd,dhk->bhk", x, p["query"])
        absorbed = jnp.einsum("bhk,chk->bhc", q, p["key"])
        scores = jnp.einsum("bhc,btc->bht", absorbed, cache, preferred_element_type=F32) / 96**0.5
        seen = jnp.arange(cache.shape[1]) <= positions[:, None, None]
        probs = jax.nn.softmax(jnp.where(seen, 30 * jnp.tanh(scores / 30), -1e30)).astype(x.dtype)
        heads = jnp.einsum("bhc,chk->bhk", probs @ cache, p["value"])
        return jnp.tensordot(heads, p["out"], 2), cache

    params = {
        "compress": weight(2560, 256),
        "query": normal(2560, 20, 96, dtype=BF16, scale=0.02),
        "key": normal(256, 20, 96, dtype=BF16, scale=0.06),
        "value": normal(256, 20, 96, dtype=BF16, scale=0.06),
        "out": normal(20, 96, 2560, dtype=BF16, scale=0.02),
    }
    batch, length = 40 // shrink, 1500
    cache = normal(batch, length, 256, dtype=BF16)
    return decode, params, normal(batch, 2560, dtype=BF16), cache, 500 + integers(batch, below=length - 500)


@strangers
def deformable_sampling(shrink: int) -> Built:
    """Each query reads a feature map at four learned offsets for each head."""

    def attend(p: Params, features: Array, queries: Array, anchors: Array) -> Array:
        def read(plane: Array, points: Array) -> Array:
            coordinates = [points[..., 0], points[..., 1]]
            return jnp.asarray(jax.scipy.ndimage.map_coordinates(plane, coordinates, order=1, mode="nearest"))

        values = (features @ p["value"]).reshape(50, 76, 8, 24)
        points = anchors[:, None, None] + (queries @ p["offset"]).reshape(-1, 8, 4, 2)
        shares = jax.nn.softmax((queries @ p["share"]).reshape(-1, 8, 4))
        sampled = jax.vmap(jax.vmap(read, (2, None), -1), (2, 1), 1)(values, points)
        return queries + (shares[..., None] * sampled).sum(2).reshape(-1, 192) @ p["out"]

    widths = {"value": 192, "offset": 64, "share": 32, "out": 192}
    params = {name: weight(192, width, dtype=F32) for name, width in widths.items()}
    batch, count = max(8 // shrink, 1), 3800 // shrink
    anchors = jax.nn.sigmoid(normal(batch, count, 2)) * jnp.array([49.0, 75.0])
    return jax.vmap(attend, (None, 0, 0, 0)), params, normal(batch, 50, 76, 192), normal(batch, count, 192), anchors


@strangers
def spline_network_grad(shrink: int) -> Built:
    """A Kolmogorov-Arnold network with cubic B-splines on its edges."""

    def basis(x: Array) -> Array:
        knots = jnp.linspace(-2.2, 2.2, 12)
        x = x[..., None]
        b = ((x >= knots[:-1]) & (x < knots[1:])).astype(x.dtype)
        for k in (1, 2, 3):
            rising = (x - knots[: -k - 1]) / (knots[k:-1] - knots[: -k - 1])
            falling = (knots[k + 1 :] - x) / (knots[k + 1 :] - knots[1:-k])
            b = rising * b[..., :-1] + falling * b[..., 1:]
        return b

    def loss(layers: list[Array], x: Array, y: Array) -> Array:
        for coefficients in layers:
            x = jnp.einsum("big,oig->bo", basis(jnp.tanh(x)), coefficients)
        return jnp.mean((x - y) ** 2) + 1e-3 * sum(jnp.mean(jnp.diff(c) ** 2) for c in layers)

    rows = 30_000 // shrink
    layers = [normal(60, 28, 8, scale=0.2), normal(5, 60, 8, scale=0.2)]
    return jax.grad(loss), layers, normal(rows, 28), normal(rows, 5)


@strangers
def segmentation_head_grad(shrink: int) -> Built:
    """A transposed convolution and a dilated one, under a focal and a Dice loss."""

    def loss(p: Params, coarse: Array, skip: Array, labels: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        up = lax.conv_transpose(coarse, p["up"], (2, 2), "SAME", dimension_numbers=layout)
        h = jax.nn.gelu(jnp.concatenate([up, skip], axis=-1))
        logits = lax.conv_general_dilated(h, p["head"], (1, 1), "SAME", rhs_dilation=(2, 2), dimension_numbers=layout)
        log_p = jax.nn.log_softmax(logits.astype(F32))
        probs, truth = jnp.exp(log_p), jax.nn.one_hot(labels, 19)
        focal = -jnp.sum(truth * (1 - probs) ** 2 * log_p) / jnp.count_nonzero(labels < 19)
        dice = (2 * jnp.sum(probs * truth, (1, 2)) + 1) / (jnp.sum(probs + truth, (1, 2)) + 1)
        return focal + 1 - dice.mean()

    params = {"up": normal(2, 2, 96, 48, dtype=BF16, scale=0.1), "head": normal(3, 3, 72, 19, dtype=BF16, scale=0.05)}
    rows = 90 // shrink
    maps = normal(6, rows, 120, 96, dtype=BF16), normal(6, 2 * rows, 240, 24, dtype=BF16)
    return jax.grad(loss), params, *maps, integers(6, 2 * rows, 240, below=20)


@strangers
def angular_margin_grad(shrink: int) -> Built:
    """A face recognition loss that adds a margin to the angle of the true class."""

    def loss(centres: Array, embeddings: Array, labels: Array) -> Array:
        centres = centres / jnp.linalg.norm(centres, axis=0)
        embeddings = embeddings / jnp.linalg.norm(embeddings, axis=1, keepdims=True)
        cosines = jnp.dot(embeddings, centres)
        rows = jnp.arange(labels.size)
        target = jnp.cos(jnp.arccos(cosines[rows, labels].clip(-0.999, 0.999)) + 0.5)
        logits = 30 * cosines.at[rows, labels].set(target)
        return jnp.mean(jax.scipy.special.logsumexp(logits, axis=1) - 30 * target)

    classes, batch = 43_000 // shrink, 720 // shrink
    return jax.value_and_grad(loss, (0, 1)), normal(320, classes), normal(batch, 320), integers(batch, below=classes)


@strangers
def filtered_backprojection(shrink: int) -> Built:
    """Reconstructs slices of a CT scan from parallel projections."""

    def reconstruct(sinogram: Array) -> Array:
        views, detectors = sinogram.shape
        ramp = 2 * jnp.fft.rfftfreq(1024)
        filtered = jnp.fft.irfft(jnp.fft.rfft(sinogram, 1024) * ramp * jnp.sinc(ramp / 2))[:, :detectors]
        x, y = jnp.meshgrid(jnp.arange(size) - size / 2, jnp.arange(size) - size / 2)

        def smear(row: Array, angle: Array) -> Array:
            t = x * jnp.cos(angle) + y * jnp.sin(angle) + detectors / 2
            left = jnp.floor(t).astype(int)
            return row[left] + (t - left) * (row[left + 1] - row[left])

        angles = jnp.linspace(0, jnp.pi, views, endpoint=False)
        return jax.vmap(smear)(filtered, angles).sum(0) * jnp.pi / (2 * views)

    size = 350 // shrink
    profile = jnp.exp(-(jnp.linspace(-3, 3, 501) ** 2))
    return jax.vmap(reconstruct), 50 * profile + normal(4, 180, 501)


@strangers
def radial_velocity_fit(shrink: int) -> Built:
    """Scores candidate orbits against a star's velocities, solving Kepler's equation by Newton's method."""

    def chi_squared(orbit: Array, times: Array, observed: Array) -> Array:
        period, e, omega = 30 * jnp.exp(0.3 * orbit[0]), 0.7 * jax.nn.sigmoid(orbit[1]), orbit[2]
        mean = jnp.mod(2 * jnp.pi * times / period + orbit[3], 2 * jnp.pi)

        def newton(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            anomaly, _, count = state
            change = (anomaly - e * jnp.sin(anomaly) - mean) / (1 - e * jnp.cos(anomaly))
            return anomaly - change, jnp.abs(change).max(), count + 1

        start = mean + e * jnp.sin(mean), jnp.ones(()), 0
        half = lax.while_loop(lambda s: (s[1] > 1e-4) & (s[2] < 12), newton, start)[0] / 2
        true = 2 * jnp.arctan2(jnp.sqrt(1 + e) * jnp.sin(half), jnp.sqrt(1 - e) * jnp.cos(half))
        return jnp.sum((observed - 3 * (jnp.cos(true + omega) + e * jnp.cos(omega))) ** 2)

    return jax.vmap(chi_squared, (0, None, None)), normal(25_000 // shrink, 4), normal(340, scale=40), normal(340)


@strangers
def shallow_water_volumes(shrink: int) -> Built:
    """Finite volumes with minmod slopes and Rusanov fluxes on a periodic basin."""

    def outflow(q: Array, axis: int) -> Array:
        def flux(q: Array) -> tuple[Array, Array]:
            velocity = q[axis] / q[0]
            return (q * velocity).at[axis].add(4.905 * q[0] ** 2), jnp.abs(velocity) + jnp.sqrt(9.81 * q[0])

        behind, ahead = q - jnp.roll(q, 1, axis), jnp.roll(q, -1, axis) - q
        slope = 0.5 * (jnp.sign(behind) + jnp.sign(ahead)) * jnp.minimum(jnp.abs(behind), jnp.abs(ahead))
        left, right = q + slope / 2, jnp.roll(q - slope / 2, -1, axis)
        (f_left, c_left), (f_right, c_right) = flux(left), flux(right)
        face = 0.5 * (f_left + f_right - jnp.maximum(c_left, c_right) * (right - left))
        return face - jnp.roll(face, 1, axis)

    def simulate(q: Array) -> tuple[Array, Array]:
        def step(q: Array, _: None) -> tuple[Array, Array]:
            dt = 0.2 / jnp.max(jnp.hypot(q[1], q[2]) / q[0] + jnp.sqrt(9.81 * q[0]))
            return q - dt * (outflow(q, 1) + outflow(q, 2)), dt

        return lax.scan(step, q, length=8)

    return simulate, normal(3, 900 // shrink, 1200, scale=0.1).at[0].add(2)


@strangers
def american_put_lattice(shrink: int) -> Built:
    """Prices a book of American puts on binomial trees."""
    steps = 150

    def price(spot: Array, strike: Array, volatility: Array, maturity: Array) -> Array:
        dt = maturity / steps
        jump = volatility * jnp.sqrt(dt)
        up = 0.5 + 0.5 * (0.04 - volatility**2 / 2) * jnp.sqrt(dt) / volatility

        def exercise(level: Array | int) -> Array:
            return jnp.maximum(strike - spot * jnp.exp(jump * (2 * jnp.arange(steps + 1) - level)), 0)

        def back(values: Array, level: Array) -> tuple[Array, None]:
            held = jnp.exp(-0.04 * dt) * (up * jnp.append(values[1:], 0) + (1 - up) * values)
            return jnp.maximum(held, exercise(level)), None

        return lax.scan(back, exercise(steps), jnp.arange(steps), reverse=True)[0][0]

    book = (typical * jnp.exp(normal(6000 // shrink, scale=0.2)) for typical in (100, 100, 0.25, 1))
    return jnp.vectorize(price), *book


@strangers
def polyphase_correlator(shrink: int) -> Built:
    """Splits a radio array's voltages into channels and correlates each pair of antennas."""

    def correlate(samples: Array, delays: Array) -> tuple[Array, Array]:
        taps, channels = 4, 250
        window = jnp.sinc(jnp.linspace(-2, 2, taps * channels)) * jnp.hamming(taps * channels)
        volts = (samples[..., 0] + 1j * samples[..., 1]).reshape(len(samples), -1, channels) / 128
        frames = volts.shape[1] - taps + 1
        folded = sum(volts[:, i : i + frames] * w for i, w in enumerate(window.reshape(taps, channels)))
        spectra = jnp.fft.fftshift(jnp.fft.fft(folded), axes=-1)
        spectra *= jnp.exp(-2j * jnp.pi * jnp.outer(delays, jnp.linspace(-0.5, 0.5, channels)))[:, None]
        visibilities = jnp.einsum("atf,btf->fab", spectra, spectra.conj()) / frames
        first, second = jnp.triu_indices(len(samples))
        power = jnp.diagonal(visibilities, axis1=1, axis2=2).real
        return jnp.abs(visibilities[:, first, second]), 10 * jnp.log10(power)

    samples = (integers(27, 250 * (1200 // shrink), 2, below=255) - 127).astype(jnp.int8)
    return correlate, samples, normal(27)


@strangers
def clickstream_sessions(shrink: int) -> Built:
    """Cuts each user's events into sessions at gaps of half an hour, and summarises the sessions."""

    def summarise(user: Array, time: Array, cents: Array) -> Params:
        order = jnp.lexsort((time, user))
        user, time, cents = user[order], time[order], cents[order]
        starts = (jnp.diff(user, prepend=-1) != 0) | (jnp.diff(time, prepend=0) > 1800)
        session, size = jnp.cumsum(starts) - 1, len(user)
        began = lax.cummax(jnp.where(starts, jnp.arange(size), 0))
        events = jnp.bincount(session, length=size)
        return {
            "events": events,
            "seconds": jnp.zeros(size, int).at[session].max(time - time[began]),
            "revenue": jax.ops.segment_sum(cents / 100, session, size, indices_are_sorted=True),
            "visits": jnp.zeros(users, int).at[user].add(starts.astype(int)),
            "bounce_rate": jnp.sum(events == 1) / starts.sum(),
        }

    rows, users = 2_000_000 // shrink, 30_000 // shrink
    return summarise, integers(rows, below=users), integers(rows, below=86_400), integers(rows, below=5000)


@strangers
def trades_against_quotes(shrink: int) -> Built:
    """Joins each trade to the latest quote, then gathers the trades into bars of a minute."""

    def bars(quotes: Params, trades: Params) -> tuple[Array, Array, Array, Array]:
        latest = jnp.maximum(jnp.searchsorted(quotes["time"], trades["time"], side="right") - 1, 0)
        mid = ((quotes["bid"] + quotes["ask"]) / 2)[latest]
        fresh = trades["time"] - quotes["time"][latest] < 40
        spread = jnp.where(fresh, 2e4 * jnp.abs(trades["price"] - mid) / mid, 0)
        minute, size = trades["time"] // 60_000, trades["size"]
        columns = jnp.stack([size, size * trades["price"], size * spread], axis=1)
        volume, turnover, cost = jax.ops.segment_sum(columns, minute, 390).T
        high, low = jax.ops.segment_max(trades["price"], minute, 390), jax.ops.segment_min(trades["price"], minute, 390)
        smooth = jnp.convolve(cost / volume, jnp.ones(15) / 15, mode="valid")
        return turnover / volume, jnp.cumsum(turnover) / jnp.cumsum(volume), high - low, smooth

    n, m = 1_500_000 // shrink, 1_200_000 // shrink
    bid = 50 + normal(n, scale=0.2)
    quotes = {"time": jnp.cumsum(integers(n, below=30 * shrink + 2)), "bid": bid, "ask": bid + 0.02}
    trades = {
        "time": integers(m, below=390 * 60_000),
        "price": 50 + normal(m, scale=0.2),
        "size": 1 + integers(m, below=500),
    }
    return bars, quotes, trades


@strangers
def shortest_routes(shrink: int) -> Built:
    """Floyd-Warshall over several road networks, and the closeness of each junction."""

    def closeness(ends: Array, minutes: Array) -> tuple[Array, Array]:
        table = jnp.full((nodes, nodes), 1e4).at[ends[:, 0], ends[:, 1]].min(minutes)
        table = jnp.fill_diagonal(jnp.minimum(table, table.T), 0, inplace=False)
        table = lax.fori_loop(0, nodes, lambda k, d: jnp.minimum(d, d[:, k, None] + d[None, k, :]), table)
        return table, jnp.sum(1 / (1 + table), axis=1)

    nodes, networks = 190, 40 // shrink
    return jax.vmap(closeness), integers(networks, 1500, 2, below=nodes), jnp.exp(normal(networks, 1500, scale=0.5))


@strangers
def hyperelastic_forces(shrink: int) -> Built:
    """The neo-Hookean energy of a mesh of tetrahedra, and its gradient at the nodes."""

    def energy(displacement: Array, cells: Array, shape_gradients: Array, stiffness: Array) -> Array:
        def density(u: Array, gradients: Array) -> Array:
            f = jnp.eye(3) + (u[1:] - u[0]).T @ gradients
            log_j = jnp.log(jnp.dot(f[0], jnp.cross(f[1], f[2])))
            return 0.5 * (jnp.trace(f.T @ f) - 3) - log_j + 2 * log_j**2

        return jnp.vdot(stiffness, jax.vmap(density)(displacement[cells], shape_gradients))

    nodes, count = 150_000 // shrink, 750_000 // shrink
    cells = (jnp.arange(count)[:, None] // 5 + jnp.array([0, 1, 53, 2809]) + integers(count, 1, below=3)) % nodes
    mesh = cells, jnp.eye(3) + normal(count, 3, 3, scale=0.1), jnp.exp(normal(count, scale=0.3))
    return jax.value_and_grad(energy), 0.1 * jnp.tanh(normal(nodes, 3, scale=0.6)), *mesh


@strangers
def dense_optical_flow(shrink: int) -> Built:
    """Lucas-Kanade flow between consecutive frames, with a Gaussian window."""

    def flow(before: Array, after: Array) -> Array:
        bell = jnp.exp(-0.5 * (jnp.arange(-4, 5) / 2) ** 2)
        bell /= bell.sum()

        def window(image: Array) -> Array:
            return convolve2d(convolve2d(image, bell[:, None], mode="same"), bell[None, :], mode="same")

        dy, dx = jnp.gradient((before + after) / 2)
        dt = after - before
        xx, xy, yy, xt, yt = jax.vmap(window)(jnp.array([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt]))
        xx, yy = xx + 1e-3, yy + 1e-3
        return jnp.asarray(jnp.dstack([xy * yt - yy * xt, xy * xt - xx * yt]) / (xx * yy - xy**2)[..., None])

    def track(video: Array) -> Array:
        grey = jnp.sum(video / 255 * jnp.array([0.299, 0.587, 0.114]), axis=-1)
        return jax.vmap(flow)(grey[:-1], grey[1:])

    return track, integers(5, 480 // shrink, 854, 3, below=256).astype(jnp.uint8)
