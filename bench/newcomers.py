"""Twenty more programs in varied idioms: ten from machine learning and ten from other fields."""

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
Params = dict[str, Array]
newcomers = partial(register, WORKLOADS, 16)


@newcomers
def relative_attention_grad(shrink: int) -> Built:
    """Transformer-XL attention over a segment and its memory, with shifted position scores."""

    def shift(scores: Array) -> Array:
        b, h, q, k = scores.shape
        padded = jnp.pad(scores, ((0, 0), (0, 0), (0, 0), (1, 0)))
        return padded.reshape(b, h, k + 1, q)[:, :, 1:].reshape(b, h, q, k)

    def loss(p: Params, x: Array, memory: Array) -> Array:
        context = jnp.concatenate([memory, x], axis=1)
        q, k, v = ((context @ p["qkv"]).reshape(len(x), 300, 3, 10, 40)[:, :, i] for i in range(3))
        q = q[:, 150:]
        content = jnp.einsum("bihd,bjhd->bhij", q + p["u"], k)
        position = shift(jnp.einsum("bihd,jhd->bhij", q + p["v"], p["relative"]))
        scores = jnp.where(jnp.tri(150, 300, 150, dtype=bool), (content + position).astype(F32) / 40**0.5, -1e9)
        mixed = jnp.einsum("bhij,bjhd->bihd", jax.nn.softmax(scores).astype(BF16), v)
        return jnp.square((x + mixed.reshape(x.shape)).astype(F32)).sum(-1).mean()

    params = {
        "qkv": weight(400, 1200),
        "u": normal(10, 40, dtype=BF16, scale=0.1),
        "v": normal(10, 40, dtype=BF16, scale=0.1),
        "relative": normal(300, 10, 40, dtype=BF16, scale=0.5),
    }
    batch = 30 // shrink
    return jax.grad(loss), params, normal(batch, 150, 400, dtype=BF16), normal(batch, 150, 400, dtype=BF16)


@newcomers
def compressed_interactions_step(shrink: int) -> Built:
    """An Adagrad step for a click model with outer products of its field embeddings."""

    def loss(p: Params, ids: Array, clicked: Array) -> Array:
        ids = ids + vocabulary * jnp.arange(22)
        fields = jnp.take(p["table"], ids, axis=0)
        pairs = 0.5 * (fields.sum(1) ** 2 - (fields**2).sum(1)).sum(-1)
        crossed = jnp.einsum("bid,bjd->bdij", fields, fields).reshape(-1, 10, 22 * 22) @ p["compress"]
        logit = p["linear"][ids].sum(1) + pairs + jnp.tanh(crossed).sum(1) @ p["out"]
        return -jnp.mean(clicked * jax.nn.log_sigmoid(logit) + (1 - clicked) * jax.nn.log_sigmoid(-logit))

    def step(p: Params, sums: Params, ids: Array, clicked: Array) -> tuple[Params, Params, Array]:
        value, grads = jax.value_and_grad(loss)(p, ids, clicked)
        sums = {name: sums[name] + g**2 for name, g in grads.items()}
        return {name: p[name] - 0.05 * g / jnp.sqrt(sums[name]) for name, g in grads.items()}, sums, value

    vocabulary, batch = 9000 // shrink, 6000 // shrink
    params = {
        "table": normal(22 * vocabulary, 10, scale=0.15),
        "linear": normal(22 * vocabulary, scale=0.05),
        "compress": normal(22 * 22, 100, scale=0.3),
        "out": normal(100, scale=0.1),
    }
    sums = {name: jnp.full_like(w, 1e-4) for name, w in params.items()}
    return step, params, sums, integers(batch, 22, below=vocabulary), (integers(batch, below=4) == 0).astype(F32)


@newcomers
def slot_attention(shrink: int) -> Built:
    """Seven slots compete for the pixels of an image over three rounds."""

    def bind(p: Params, pixels: Array, slots: Array) -> tuple[Array, Array]:
        keys, values = jnp.split(jax.nn.standardize(pixels) @ p["kv"], 2, axis=1)

        def refine(slots: Array, _: None) -> tuple[Array, Array]:
            attention = jax.nn.softmax(jax.nn.standardize(slots) @ keys.T / 8, axis=0) + 1e-8
            updates = attention / attention.sum(1, keepdims=True) @ values
            gate, candidate = jnp.hsplit(jnp.hstack([slots, updates]) @ p["cell"], 2)
            return slots + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - slots), attention

        slots, masks = lax.scan(refine, slots, None, length=3)
        return slots, masks[-1].reshape(7, 60, 80)

    params = {"kv": weight(48, 128, dtype=F32), "cell": weight(128, 128, dtype=F32)}
    batch = 56 // shrink
    return jax.vmap(bind, (None, 0, 0)), params, normal(batch, 60 * 80, 48), normal(batch, 7, 64)


@newcomers
def rwkv_time_mixing(shrink: int) -> Built:
    """An RWKV layer: a token shift, then a decaying weighted average that carries its own exponent."""
    State = tuple[Array, Array, Array]

    def layer(p: Params, x: Array) -> Array:
        previous = jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0)))
        r, k, v = ((x * mix + previous * (1 - mix)) @ w for mix, w in zip(p["mix"], p["rkv"], strict=True))

        def step(state: State, token: tuple[Array, Array]) -> tuple[State, Array]:
            (top, bottom, exponent), (k, v) = state, token
            peak = jnp.maximum(exponent, p["bonus"] + k)
            old, new = jnp.exp(exponent - peak), jnp.exp(p["bonus"] + k - peak)
            out = (old * top + new * v) / (old * bottom + new)
            decayed = exponent - jnp.exp(p["decay"])
            peak = jnp.maximum(decayed, k)
            old, new = jnp.exp(decayed - peak), jnp.exp(k - peak)
            return (old * top + new * v, old * bottom + new, peak), out

        zeros = jnp.zeros(x[:, 0].shape)
        _, averages = lax.scan(step, (zeros, zeros, zeros - 1e30), (k.swapaxes(0, 1), v.swapaxes(0, 1)))
        return (jax.nn.sigmoid(r) * averages.swapaxes(0, 1).astype(BF16)) @ p["out"]

    params = {
        "mix": jax.nn.sigmoid(normal(3, 640, dtype=BF16)),
        "rkv": normal(3, 640, 640, dtype=BF16, scale=0.04),
        "bonus": normal(640, scale=0.3),
        "decay": normal(640) - 2,
        "out": weight(640, 640),
    }
    return layer, params, normal(48 // shrink, 140, 640, dtype=BF16)


@newcomers
def preference_loss_grad(shrink: int) -> Built:
    """A length-normalised preference loss on the language model head, for chosen and rejected answers."""

    def loss(head: Array, hidden: Array, tokens: Array, prompt_lengths: Array) -> tuple[Array, Array]:
        logits = jnp.einsum("sbtd,vd->sbtv", hidden[:, :, :-1], head).astype(F32)
        picked = jnp.take_along_axis(logits, tokens[:, :, 1:, None], -1).squeeze(-1)
        log_probs = picked - jax.nn.logsumexp(logits, -1)
        answer = jnp.arange(1, tokens.shape[-1]) >= prompt_lengths[:, None]
        chosen, rejected = rewards = 2.0 * (log_probs * answer).sum(-1) / answer.sum(-1)
        return -jax.nn.log_sigmoid(chosen - rejected - 0.5).mean(), rewards

    vocabulary, pairs = 20_500 // shrink, max(6 // shrink, 1)
    head, hidden = normal(vocabulary, 576, dtype=BF16, scale=0.04), normal(2, pairs, 260, 576, dtype=BF16)
    data = integers(2, pairs, 260, below=vocabulary), 20 + integers(pairs, below=100)
    return jax.grad(loss, argnums=(0, 1), has_aux=True), head, hidden, *data


@newcomers
def continuous_filter_forces(shrink: int) -> Built:
    """SchNet energies of small molecules, and the forces on their atoms."""

    def softplus(x: Array) -> Array:
        return jnp.logaddexp(x, 0) - jnp.log(2)

    def energy(positions: Array, species: Array, p: Params) -> Array:
        others = 1 - jnp.eye(len(species))
        r = jnp.sqrt(jnp.sum((positions[:, None] - positions) ** 2, -1) + 1e-4)
        radial = jnp.exp(-4 * (r[..., None] - jnp.linspace(0, 5, 25)) ** 2)
        envelope = others * jnp.where(r < 5, 0.5 + 0.5 * jnp.cos(jnp.pi * r / 5), 0)
        h = p["embed"][species]
        for i in range(2):
            filters = softplus(radial @ p["filter"][i]) * envelope[..., None]
            h += softplus(jnp.sum(filters * (h @ p["mix"][i]), axis=1))
        return jnp.sum(h @ p["readout"])

    params = {
        "embed": normal(10, 96),
        "filter": normal(2, 25, 96, scale=0.3),
        "mix": normal(2, 96, 96, scale=0.1),
        "readout": normal(96, scale=0.1),
    }
    molecules = 280 // shrink
    atoms = normal(molecules, 29, 3, scale=1.8), integers(molecules, 29, below=10)
    return jax.vmap(jax.value_and_grad(energy), (0, 0, None)), *atoms, params


@newcomers
def distributional_critic_grad(shrink: int) -> Built:
    """A dueling C51 critic, whose target is projected back onto 51 atoms."""

    def log_probs(p: Params, observations: Array) -> Array:
        h = jax.nn.silu(observations @ p["torso"])
        advantages = (h @ p["advantage"]).reshape(-1, 9, 51)
        return jax.nn.log_softmax((h @ p["value"])[:, None] + advantages - advantages.mean(1, keepdims=True))

    def project(probs: Array, returns: Array) -> Array:
        place = (jnp.clip(returns, -10, 10) + 10) / 0.4
        lower = jnp.minimum(place.astype(jnp.int32), 49)
        return jnp.zeros(51).at[lower].add(probs * (lower + 1 - place)).at[lower + 1].add(probs * (place - lower))

    def loss(online: Params, target: Params, batch: Params) -> tuple[Array, Array]:
        atoms = jnp.linspace(-10, 10, 51)
        following = jnp.exp(log_probs(target, batch["next"]))
        mixture = jnp.sum(jax.nn.softmax(following @ atoms)[..., None] * following, axis=1)
        wanted = jax.vmap(project)(mixture, batch["reward"][:, None] + 0.97 * ~batch["done"][:, None] * atoms)
        taken = log_probs(online, batch["now"])[jnp.arange(rows), batch["action"]]
        priorities = -jnp.sum(wanted * taken, axis=-1)
        return priorities.mean(), priorities

    shapes = {"torso": (84, 256), "advantage": (256, 9 * 51), "value": (256, 51)}
    online, target = ({name: weight(*shape, dtype=F32) for name, shape in shapes.items()} for _ in range(2))
    rows = 24_000 // shrink
    batch = {
        "now": normal(rows, 84),
        "next": normal(rows, 84),
        "action": integers(rows, below=9),
        "reward": normal(rows),
        "done": integers(rows, below=20) == 0,
    }
    return jax.grad(loss, has_aux=True), online, target, batch


@newcomers
def stein_particles(shrink: int) -> Built:
    """Stein variational gradient descent on the posterior of a Poisson regression."""

    def log_posterior(w: Array, x: Array, counts: Array) -> Array:
        return jax.scipy.stats.poisson.logpmf(counts, jnp.exp(x @ w)).sum() - 0.5 * w @ w

    def transport(particles: Array, x: Array, counts: Array) -> Array:
        def step(_: int, w: Array) -> Array:
            scores = jax.vmap(jax.grad(log_posterior), (0, None, None))(w, x, counts)
            norms = jnp.einsum("ij,ij->i", w, w)
            squared = jnp.maximum(norms[:, None] + norms - 2 * jnp.inner(w, w), 0)
            bandwidth = squared.mean() / jnp.log(len(w))
            kernel = jnp.exp(-squared / bandwidth)
            repulsion = 2 / bandwidth * (kernel.sum(1, keepdims=True) * w - kernel @ w)
            return jnp.asarray(w + 0.005 * (kernel @ scores + repulsion) / kernel.sum(1, keepdims=True))

        return jnp.asarray(lax.fori_loop(0, 6, step, particles))

    rows = 5000 // shrink
    data = normal(rows, 54, scale=0.1), integers(rows, below=4)
    return transport, normal(2200 // shrink, 54, scale=0.5), *data


@newcomers
def meta_learning_grad(shrink: int) -> Built:
    """Differentiates through three steps of adaptation to each of many regression tasks."""
    Layers = list[tuple[Array, Array]]

    def error(layers: Layers, x: Array, y: Array) -> Array:
        for w, b in layers[:-1]:
            x = jnp.tanh(jnp.dot(x, w) + b)
        w, b = layers[-1]
        return jnp.mean(jnp.square(jnp.dot(x, w) + b - y))

    def adapted_error(layers: Layers, x: Array, y: Array) -> Array:
        def adapt(layers: Layers, _: None) -> tuple[Layers, None]:
            grads = jax.grad(error)(layers, x[:50], y[:50])
            return jax.tree.map(lambda w, g: w - 0.02 * g, layers, grads), None

        return error(lax.scan(adapt, layers, length=3)[0], x[50:], y[50:])

    def loss(layers: Layers, xs: Array, ys: Array) -> Array:
        return jax.vmap(partial(adapted_error, layers))(xs, ys).mean()

    layers = [(weight(m, n, dtype=F32), normal(n, scale=0.1)) for m, n in ((40, 40), (40, 40), (40, 1))]
    tasks = 900 // shrink
    xs = normal(tasks, 100, 40)
    return jax.value_and_grad(loss), layers, xs, jnp.sin(xs[..., :1] + normal(tasks, 1, 1))


@newcomers
def anti_aliased_generator(shrink: int) -> Built:
    """A StyleGAN block: upsampling by a binomial filter, a modulated convolution, noise and an RGB output."""

    def synthesise(p: Params, x: Array, latents: Array, noise: Array) -> tuple[Array, Array]:
        styles = 1 + latents @ p["affine"]
        taps = jnp.array([1, 3, 3, 1], x.dtype) / 4
        blur = jnp.tile(jnp.outer(taps, taps), (96, 1, 1, 1))
        x = x * styles.astype(x.dtype)[:, :, None, None]
        x = lax.conv_general_dilated(x, blur, (1, 1), [(2, 1), (2, 1)], lhs_dilation=(2, 2), feature_group_count=96)
        x = lax.conv(x, p["filters"], (1, 1), "SAME")
        gain = lax.rsqrt(jnp.sum((p["filters"] * styles[:, None, :, None, None]) ** 2, axis=(2, 3, 4)) + 1e-8)
        x = x * gain[..., None, None] + 0.1 * noise + p["bias"].reshape(1, -1, 1, 1)
        x = (2**0.5 * jax.nn.leaky_relu(x, 0.2)).clip(-256, 256).astype(p["rgb"].dtype)
        return x, jnp.tanh(jnp.einsum("nchw,cr->nhwr", x, p["rgb"]))

    params = {
        "affine": 0.3 * weight(200, 96, dtype=F32),
        "filters": normal(64, 96, 3, 3, dtype=BF16),
        "bias": normal(64, scale=0.1),
        "rgb": weight(64, 3),
    }
    rows = 80 // shrink
    return synthesise, params, normal(12, 96, rows, 48, dtype=BF16), normal(12, 200), normal(12, 1, 2 * rows - 1, 95)


@newcomers
def alternating_direction_heat(shrink: int) -> Built:
    """Implicit diffusion through plates of varying conductivity, by the Thomas algorithm along each axis."""
    Pair = tuple[Array, Array]

    def solve(r: Array, rhs: Array) -> Array:
        def eliminate(above: Pair, row: Pair) -> tuple[Pair, Pair]:
            (c, d), (r, b) = above, row
            pivot = 1 + 2 * r + r * c
            reduced = -r / pivot, (b + r * d) / pivot
            return reduced, reduced

        def substitute(below: Array, row: Pair) -> Pair:
            x = row[1] - row[0] * below
            return x, x

        edge = jnp.zeros_like(rhs[0])
        return lax.scan(substitute, edge, lax.scan(eliminate, (edge, edge), (r, rhs))[1], reverse=True)[1]

    def half_step(u: Array, r: Array) -> Array:
        return solve(r, u + r * jnp.diff(jnp.pad(u, ((0, 0), (1, 1))), n=2, axis=1))

    def step(u: Array, r: Array) -> Array:
        return half_step(half_step(u, r).T, r.T).T

    plates = 600 // shrink
    return jax.vmap(step), 20 + 5 * normal(plates, 60, 90), 0.4 * jnp.exp(normal(plates, 60, 90, scale=0.2))


@newcomers
def bundle_adjustment_blocks(shrink: int) -> Built:
    """The diagonal blocks of the normal equations for cameras and points, with Cauchy weights."""

    def reproject(camera: Array, point: Array) -> Array:
        angle = jnp.linalg.norm(camera[:3])
        axis = camera[:3] / angle
        turned = point * jnp.cos(angle) + jnp.cross(axis, point) * jnp.sin(angle)
        seen = turned + axis * jnp.sum(axis * point) * (1 - jnp.cos(angle)) + camera[3:6]
        flat = seen[:2] / seen[2]
        return jnp.asarray(camera[6] * flat * (1 + camera[7] * jnp.sum(flat**2)))

    def blocks(cameras: Array, points: Array, camera_of: Array, point_of: Array, pixels: Array) -> list[Array]:
        pairs = cameras[camera_of], points[point_of]
        residuals = jax.vmap(reproject)(*pairs) - pixels
        weights = 1 / (1 + jnp.sum(residuals**2, axis=1))
        jacobians = jax.vmap(jax.jacfwd(reproject, (0, 1)))(*pairs)
        results = []
        for j, owner, count in zip(jacobians, (camera_of, point_of), (len(cameras), len(points)), strict=True):
            weighted = weights[:, None, None] * j
            results.append(jax.ops.segment_sum((weighted[..., None] * j[:, :, None]).sum(1), owner, count))
            results.append(jax.ops.segment_sum((weighted * residuals[..., None]).sum(1), owner, count))
        return results

    sightings, points = 450_000 // shrink, 70_000 // shrink
    cameras = jnp.array([0.3, -0.3, 0.2, 0, 0, 10, 5, 0]) + normal(350, 8, scale=0.05)
    links = integers(sightings, below=350), jnp.sort(integers(sightings, below=points))
    return blocks, cameras, normal(points, 3), *links, normal(sightings, 2, scale=0.5)


@newcomers
def split_step_fibre(shrink: int) -> Built:
    """Sends pulses down an optical fibre with dispersion, loss and a weak Kerr effect."""

    def propagate(symbols: Array, powers: Array) -> tuple[Array, Array]:
        pulse = jnp.hanning(12)
        field = jnp.kron(lax.complex(symbols[0], symbols[1]), pulse[None]) * jnp.sqrt(powers)[:, None]
        omega = 2 * jnp.pi * jnp.fft.fftfreq(field.shape[1])
        linear = jnp.exp(0.8j * omega**2 - 0.01)

        def span(field: Array, _: None) -> tuple[Array, Array]:
            field = jnp.fft.ifft(linear * jnp.fft.fft(field))
            intensity = jnp.real(field * field.conj())
            return field * jnp.exp(0.02j * intensity), intensity.max(1)

        field, peaks = lax.scan(span, field, length=10)
        return jnp.abs(field) ** 2, peaks

    launches = 500 // shrink
    return propagate, (2.0 * integers(2, launches, 320, below=4) - 3) / 3, jnp.exp(normal(launches, scale=0.3))


@newcomers
def phylogeny_likelihood_grad(shrink: int) -> Built:
    """Felsenstein's pruning over a balanced tree of 32 taxa, with four rates of evolution."""

    def log_likelihood(lengths: Array, frequencies: Array, alignment: Array) -> Array:
        rates = jnp.array([0.14, 0.48, 1.0, 2.38])
        partials = jnp.where(alignment[..., None] == 4, 1.0, jax.nn.one_hot(alignment, 4))[:, None]
        scale = jnp.zeros(alignment.shape[1])
        for nodes in (32, 16, 8, 4, 2):
            kept = jnp.exp(-jnp.outer(lengths[nodes - 2 : 2 * nodes - 2], rates))[..., None, None]
            messages = kept * partials + (1 - kept) * jnp.sum(partials * frequencies, -1, keepdims=True)
            partials = messages[::2] * messages[1::2]
            largest = lax.stop_gradient(partials.max((1, 3), keepdims=True))
            partials, scale = partials / largest, scale + jnp.log(largest).sum((0, 1, 3))
        return jnp.sum(scale + jnp.log(jnp.sum(partials[0].mean(0) * frequencies, -1)))

    alignment = integers(32, 70_000 // shrink, below=5).astype(jnp.int8)
    lengths = 0.2 * jnp.exp(normal(62, scale=0.3))
    return jax.value_and_grad(log_likelihood, (0, 1)), lengths, jnp.array([0.3, 0.2, 0.2, 0.3]), alignment


@newcomers
def mortgage_pool_yields(shrink: int) -> Built:
    """Projects the monthly cash flows of loans that prepay, and finds each yield by Newton's method."""

    def analyse(coupon: Array, term: Array, price: Array, market: Array) -> tuple[Array, Array, Array]:
        month, rate = jnp.arange(1, 361), coupon[:, None] / 12
        left = jnp.maximum(term[:, None] - month + 1, 1)
        scheduled = rate / jnp.expm1(left * jnp.log1p(rate))
        annual = jnp.minimum(month / 30, 1) * (0.2 + 0.1 * jnp.arctan(80 * (coupon[:, None] - market)))
        staying = jnp.where(left > 1, (1 - scheduled) * (1 - annual) ** (1 / 12), 0)
        balance = jnp.cumprod(jnp.insert(staying[:, :-1], 0, 1.0, axis=1), axis=1)
        flows = balance * (rate + 1 - staying)

        def value(yields: Array) -> Array:
            return jnp.sum(flows * jnp.exp(-yields[:, None] * month / 12), axis=1)

        def newton(_: int, yields: Array) -> Array:
            worth, slope = jax.jvp(value, (yields,), (jnp.ones_like(yields),))
            return jnp.asarray(yields - (worth - price) / slope)

        return lax.fori_loop(0, 5, newton, coupon), balance.sum(1) / 12, flows.sum(0)

    loans = 55_000 // shrink
    book = 0.055 * jnp.exp(normal(loans, scale=0.15)), 120 + integers(loans, below=241), 1 + normal(loans, scale=0.02)
    return analyse, *book, 0.05 + jnp.cumsum(normal(360, scale=5e-4))


@newcomers
def quantile_normalisation(shrink: int) -> Built:
    """Gives each sample of gene counts the same distribution, then compares two groups of samples."""

    def compare(counts: Array, treated: Array) -> tuple[Array, Array, Array]:
        order = jnp.argsort(counts, axis=0, stable=True)
        reference = jnp.log2(1.0 + jnp.take_along_axis(counts, order, axis=0)).mean(axis=1)
        levels = jnp.zeros(counts.shape).at[order, jnp.arange(counts.shape[1])].set(reference[:, None])
        means = [jnp.mean(levels, axis=1, where=group) for group in (treated, ~treated)]
        errors = [jnp.var(levels, axis=1, ddof=1, where=group) / group.sum() for group in (treated, ~treated)]
        t = (means[0] - means[1]) / jnp.sqrt(errors[0] + errors[1])
        return levels, 2 * jax.scipy.stats.norm.sf(jnp.abs(t)), jnp.percentile(levels, jnp.array([25, 50, 75]), axis=1)

    counts = jnp.exp(5 + normal(19_000 // shrink, 150)).astype(jnp.int32)
    return compare, counts, jnp.arange(150) % 3 == 0


@newcomers
def camera_raw_pipeline(shrink: int) -> Built:
    """Develops a Bayer mosaic: hot pixels, demosaicing, colour correction and a tone curve."""

    def develop(raw: Array, colour: Array, curve: Array) -> Array:
        h, w = raw.shape
        x = (raw.astype(F32) - 64) / 4031
        p = jnp.pad(x, 2, mode="reflect")
        around = jnp.stack([p[:-4, 2:-2], p[4:, 2:-2], p[2:-2, :-4], p[2:-2, 4:]])
        x = jnp.clip(x, around.min(0), around.max(0))
        rows, columns = jnp.indices((h, w), sparse=True)
        site = rows % 2 + columns % 2
        planes = []
        for channel, gain in enumerate((1.9, 1.0, 1.6)):
            s = jnp.pad(jnp.where(site == channel, gain * x, 0), 1, mode="reflect")
            cross = s[:-2, 1:-1] + s[2:, 1:-1] + s[1:-1, :-2] + s[1:-1, 2:]
            corners = s[:-2, :-2] + s[:-2, 2:] + s[2:, :-2] + s[2:, 2:]
            planes.append(s[1:-1, 1:-1] + (cross / 4 if channel == 1 else cross / 2 + corners / 4))
        rgb = jnp.clip(jnp.stack(planes, axis=-1) @ colour.T, 0, 1)
        return jnp.interp(rgb, jnp.linspace(0, 1, len(curve)), curve)

    raw = (200 + integers(2 * (760 // shrink), 2028, below=2000)).astype(jnp.uint16)
    colour = jnp.array([[1.6, -0.4, -0.2], [-0.3, 1.5, -0.2], [0.0, -0.5, 1.5]])
    return develop, raw, colour, jnp.linspace(0, 1, 33) ** (1 / 2.2)


@newcomers
def water_surface_shading(shrink: int) -> Built:
    """Marches a ray from each pixel down to a sum of waves, and shades the point that it reaches."""

    def render(waves: Array, phases: Array) -> Array:
        def height(xy: Array) -> Array:
            return 0.02 * jnp.sum(jnp.exp(jnp.sin(waves[:, 0] * xy[0] + waves[:, 1] * xy[1] + phases) - 1))

        def pixel(u: Array, v: Array) -> Array:
            ray = jnp.array([u, 1 + v, v - 1.5])
            ray /= jnp.linalg.norm(ray)

            def march(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
                t, _, count = state
                gap = 3 + t * ray[2] - height(t * ray[:2])
                return t - gap / ray[2], gap, count + 1

            start = -3 / ray[2], jnp.ones(()), 0
            t = lax.while_loop(lambda s: (jnp.abs(s[1]) > 1e-5) & (s[2] < 24), march, start)[0]
            up = jnp.append(-jax.grad(height)(t * ray[:2]), 1)
            up /= jnp.linalg.norm(up)
            facing = -jnp.sum(up * ray)
            fresnel = 0.02 + 0.98 * (1 - facing) ** 5
            glint = jnp.maximum(jnp.sum((ray + 2 * facing * up) * jnp.array([0.0, 0.6, 0.8])), 0) ** 24
            return (1 - fresnel) * jnp.array([0.0, 0.1, 0.2]) + fresnel * jnp.array([0.5, 0.7, 1.0]) + glint

        across, down = jnp.linspace(-0.8, 0.8, 1600), jnp.linspace(0.45, -0.45, 900 // shrink)
        return jax.vmap(jax.vmap(pixel, (0, None)), (None, 0))(across, down) ** (1 / 2.2)

    return render, 2 * jnp.tanh(normal(12, 2)), normal(12, scale=3)


@newcomers
def total_variation_denoising(shrink: int) -> Built:
    """Chambolle-Pock iterations that smooth a volume and keep its edges."""
    State = tuple[Array, Array, Array]

    def gradient(u: Array) -> Array:
        return jnp.stack([jnp.diff(u, axis=a, append=lax.slice_in_dim(u, -1, None, axis=a)) for a in range(3)])

    def denoise(noisy: Array) -> tuple[Array, Array]:
        adjoint = jax.linear_transpose(gradient, noisy)

        def iterate(_: int, state: State) -> State:
            u, extrapolated, dual = state
            dual += 0.28 * gradient(extrapolated)
            dual /= jnp.maximum(1, jnp.linalg.norm(dual, axis=0) / 0.15)
            new = (u - 0.28 * adjoint(dual)[0] + 0.28 * noisy) / 1.28
            return new, 2 * new - u, dual

        u = lax.fori_loop(0, 10, iterate, (noisy, noisy, jnp.zeros((3, *noisy.shape))))[0]
        return u, jnp.linalg.norm(gradient(u), axis=0).mean()

    slices = 91 // shrink
    return denoise, (jnp.arange(182) // 26 % 2) + normal(slices, 218, 182, scale=0.2)


@newcomers
def seasonal_demand_forecast(shrink: int) -> Built:
    """Holt-Winters smoothing of daily sales with missing days, for a grid of smoothing constants."""
    State = tuple[Array, Array, Array]

    def fit(constants: Array, sales: Array, recorded: Array) -> tuple[Array, Array]:
        alpha, beta, gamma = constants

        def observe(state: State, day: State) -> tuple[State, Array]:
            (level, trend, season), (weekday, sold, known) = state, day
            expected = level + 0.95 * trend
            miss = jnp.where(known, sold - expected - season[weekday], 0)
            return (expected + alpha * miss, 0.95 * trend + beta * miss, season.at[weekday].add(gamma * miss)), miss

        start = sales[:7].mean(), jnp.zeros(()), sales[:7] - sales[:7].mean()
        (level, trend, season), misses = lax.scan(observe, start, (jnp.arange(len(sales)) % 7, sales, recorded))
        forecast = level + trend * jnp.cumsum(0.95 ** jnp.arange(1, 29)) + jnp.tile(season, 4)
        return forecast, jnp.sqrt(jnp.sum(misses**2) / recorded.sum())

    def blend(sales: Array, recorded: Array) -> tuple[Array, Array]:
        axes = jnp.meshgrid(jnp.array([0.05, 0.2, 0.4]), jnp.array([0.002, 0.02]), jnp.array([0.05, 0.2]))
        forecasts, errors = jax.vmap(fit, (0, None, None))(jnp.stack(axes, -1).reshape(-1, 3), sales, recorded)
        return jnp.average(forecasts, axis=0, weights=errors**-2), errors.min()

    products = 15_000 // shrink
    sales = 40 + jnp.tile(normal(products, 7, scale=5), 18) + normal(products, 126, scale=3)
    return jax.vmap(blend), sales, integers(products, 126, below=20) > 0
