"""Ten programs from machine learning and ten from fields such as aerodynamics, radio, optics and genetics."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import lax

from bench.assorted import register
from bench.newcomers import Array, Built, Params
from bench.workloads import BF16, F32, Workload, integers, normal, weight

WORKLOADS: dict[str, Callable[[bool], Workload]] = {}
holdout_c = partial(register, WORKLOADS, 16)


def _uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Array:
    return low + (high - low) * jax.scipy.special.ndtr(normal(*shape))


@holdout_c
def matrix_lstm_grad(shrink: int) -> Built:
    """An LSTM with a matrix memory and exponential gates, computed for all positions at once."""

    def loss(p: Params, x: Array, target: Array) -> Array:
        batch, length, _ = x.shape
        q, k, v = jnp.einsum("btd,dchf->cbhtf", x, p["qkv"])
        write, forget = jnp.einsum("btd,dch->cbht", x, p["gates"]).astype(F32)
        kept = jnp.cumsum(jax.nn.log_sigmoid(forget + 3), axis=-1)
        log_decay = kept[..., :, None] - kept[..., None, :] + write[..., None, :]
        log_decay = jnp.where(jnp.tri(length, dtype=bool), log_decay, -jnp.inf)
        peak = lax.stop_gradient(log_decay.max(-1, keepdims=True))
        scores = jnp.einsum("bhtf,bhsf->bhts", q, k) * q.shape[-1] ** -0.5 * jnp.exp(log_decay - peak)
        scores /= jnp.maximum(jnp.abs(scores.sum(-1, keepdims=True)), jnp.exp(-peak)) + 1e-6
        h = jnp.einsum("bhts,bhsf->bthf", scores.astype(v.dtype), v).astype(F32)
        h = jax.nn.standardize(h, epsilon=1e-3).astype(x.dtype).reshape(batch, length, -1)
        y = x + (h * jax.nn.sigmoid(x @ p["output_gate"])) @ p["down"]
        return jnp.square((y - target).astype(F32)).sum(-1).mean()

    params = {
        "qkv": weight(576, 1728).reshape(576, 3, 6, 96),
        "gates": 0.5 * weight(576, 12).reshape(576, 2, 6),
        "output_gate": weight(576, 576),
        "down": weight(576, 576),
    }
    shape = 24 // shrink, 360, 576
    return jax.grad(loss, (0, 1)), params, normal(*shape, dtype=BF16), normal(*shape, dtype=BF16)


@holdout_c
def invariant_point_attention(shrink: int) -> Built:
    """Attention between a protein's residues by features, by pair biases and by distances between local points."""

    def attend(p: Params, single: Array, pair: Array, quaternions: Array, origins: Array) -> Array:
        n = len(single)
        w, x, y, z = (quaternions / jnp.linalg.norm(quaternions, axis=1, keepdims=True)).T
        rotations = 2 * jnp.array(
            [
                [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
                [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
                [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
            ]
        )
        q, k, v = jnp.split((single @ p["scalars"]).reshape(n, 12, 48), 3, axis=-1)
        local = (single @ p["points"]).reshape(n, 12, 16, 3).astype(origins.dtype)
        placed = jnp.einsum("abn,nhpb->nhpa", rotations, local) + origins[:, None, None]
        q_points, k_points, v_points = jnp.split(placed, [4, 8], axis=2)
        distances = jnp.square(q_points[:, None] - k_points[None]).sum((-2, -1))
        logits = jnp.einsum("ihd,jhd->ijh", q, k) / 4 + pair @ p["bias"] - 0.12 * jax.nn.softplus(p["pull"]) * distances
        weights = jax.nn.softmax(logits / 3**0.5, axis=1)
        points = jnp.einsum("ijh,jhpa->ihpa", weights, v_points) - origins[:, None, None]
        points = jnp.einsum("abn,nhpa->nhpb", rotations, points)
        parts = [
            jnp.einsum("ijh,jhd->ihd", weights.astype(v.dtype), v),
            jnp.einsum("ijh,ijc->ihc", weights.astype(pair.dtype), pair),
            points,
            jnp.linalg.norm(points, axis=-1),
        ]
        return single + jnp.concatenate([a.reshape(n, -1) for a in parts], axis=1, dtype=single.dtype) @ p["out"]

    params = {
        "scalars": weight(384, 576),
        "points": weight(384, 576),
        "bias": weight(128, 12),
        "pull": normal(12, scale=0.3),
        "out": weight(2112, 384),
    }
    n = 410 // shrink
    features = normal(5, n, 384, dtype=BF16), normal(5, n, n, 128, dtype=BF16)
    return jax.vmap(attend, (None, 0, 0, 0, 0)), params, *features, normal(5, n, 4), normal(5, n, 3, scale=1.5)


@holdout_c
def listwise_ranking_step(shrink: int) -> Built:
    """An Adagrad step for a search ranker, on a smooth version of normalised discounted cumulative gain."""

    def loss(p: Params, features: Array, grades: Array, counts: Array) -> Array:
        slots = jnp.arange(grades.shape[1])
        real = slots < counts[:, None]
        h = jnp.sign(features) * jnp.log1p(jnp.abs(features))
        scores = jax.nn.silu(jax.nn.silu(h @ p["first"] + p["bias"]) @ p["second"]) @ p["score"]
        ahead = jax.nn.sigmoid((scores[:, None, :] - scores[:, :, None]) / 0.3)
        ranks = 0.5 + jnp.sum(ahead * real[:, None, :], axis=2)
        gains = jnp.where(real, 2.0**grades - 1, 0)
        ideal = jnp.sum(jnp.sort(gains, axis=1, descending=True) / jnp.log2(slots + 2), axis=1)
        return -jnp.mean(jnp.sum(gains / jnp.log2(1 + ranks), axis=1) / (ideal + 1e-6))

    def step(p: Params, squares: Params, *batch: Array) -> tuple[Params, Params, Array]:
        value, grads = jax.value_and_grad(loss)(p, *batch)
        squares = jax.tree.map(lambda s, g: s + g * g, squares, grads)
        return jax.tree.map(lambda w, g, s: w - 0.05 * g * lax.rsqrt(s), p, grads, squares), squares, value

    params = {
        "first": weight(136, 144, F32),
        "bias": normal(144, scale=0.1),
        "second": weight(144, 72, F32),
        "score": normal(72, scale=0.2),
    }
    squares = {name: jnp.full_like(w, 1e-5) for name, w in params.items()}
    queries = 700 // shrink
    judged = integers(queries, 180, below=5), 60 + integers(queries, below=121)
    return step, params, squares, normal(queries, 180, 136, scale=3), *judged


@holdout_c
def pointer_generator_grad(shrink: int) -> Built:
    """A summariser's output layer that either generates a word or copies one, with a penalty for repeated attention."""

    def example(p: Params, encoded: Array, decoded: Array, source: Array, summary: Array) -> Array:
        energies = jnp.tanh((decoded @ p["query"])[:, None] + encoded @ p["key"]) @ p["energy"]
        attention = jax.nn.softmax(jnp.where(source > 0, energies.astype(F32), -1e9))
        state = jnp.concatenate([decoded, attention.astype(encoded.dtype) @ encoded], axis=1)
        generate = jax.nn.sigmoid((state @ p["switch"]).astype(F32))
        words = generate * jax.nn.softmax((state @ p["hidden"] @ p["vocabulary"]).astype(F32))
        words = jnp.pad(words, ((0, 0), (0, 50))).at[:, source].add((1 - generate) * attention)
        coverage = jnp.cumsum(attention, axis=0) - attention
        likelihood = jnp.log(words[jnp.arange(len(summary)), summary] + 1e-9)
        return jnp.mean(jnp.minimum(attention, coverage).sum(1) - likelihood)

    def loss(p: Params, *batch: Array) -> Array:
        return jax.vmap(partial(example, p))(*batch).mean()

    batch, vocabulary = max(20 // shrink, 2), 30_000 // shrink
    params = {
        "query": weight(320, 160),
        "key": weight(480, 160),
        "energy": normal(160, dtype=BF16, scale=0.15),
        "switch": weight(800, 1),
        "hidden": weight(800, 320),
        "vocabulary": weight(320, vocabulary),
    }
    source = integers(batch, 350, below=vocabulary + 50) * (jnp.arange(350) < 200 + integers(batch, 1, below=151))
    summary = jnp.where(integers(batch, 55, below=3) == 0, source[:, :55], integers(batch, 55, below=vocabulary))
    states = normal(batch, 350, 480, dtype=BF16), normal(batch, 55, 320, dtype=BF16)
    return jax.value_and_grad(loss, (0, 1, 2)), params, *states, source, summary


@holdout_c
def skeleton_action_grad(shrink: int) -> Built:
    """Classifies actions from moving joints, by convolutions over the skeleton's graph and over time."""

    def loss(layers: list[Params], head: Array, poses: Array, bones: Array, labels: Array) -> Array:
        x = poses
        for stride, p in enumerate(layers, start=1):
            y = jnp.einsum("ntvc,kcd->ntvkd", x, p["spatial"])
            y = jnp.einsum("ntvkd,kvw->ntwd", y, bones * p["importance"])
            y = jax.nn.silu(jax.nn.standardize(y.astype(F32), axis=(0, 1, 2)).astype(x.dtype))
            y = lax.conv_general_dilated(
                y, p["temporal"], (stride, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.silu(y + x[:, ::stride] @ p["skip"])
        log_probs = jax.nn.log_softmax((x.mean((1, 2)) @ head).astype(F32))
        return -jnp.mean(jnp.sum((0.9 * jax.nn.one_hot(labels, 60) + 0.1 / 60) * log_probs, axis=1))

    layers = [
        {
            "spatial": normal(3, before, after, dtype=BF16, scale=before**-0.5),
            "importance": 1 + normal(3, 25, 25, dtype=BF16, scale=0.1),
            "temporal": normal(9, 1, after, after, dtype=BF16, scale=(9 * after) ** -0.5),
            "skip": weight(before, after),
        }
        for before, after in ((3, 64), (64, 96))
    ]
    inward = jnp.eye(25, k=-1) * (jnp.arange(25) % 5 != 4) + jnp.eye(25, k=-5) * (jnp.arange(25) % 5 == 0)
    bones = jnp.stack([jnp.eye(25), inward, inward.T]).astype(BF16)
    batch = 44 // shrink
    data = normal(batch, 150, 25, 3, dtype=BF16), bones, integers(batch, below=60)
    return jax.value_and_grad(loss, (0, 1)), layers, weight(96, 60), *data


@holdout_c
def birds_eye_view_pooling(shrink: int) -> Built:
    """Spreads six cameras' features along their rays by predicted depth, and sums them on a map of the ground."""

    def perceive(p: Params, features: Array, cells: Array) -> Array:
        def splat(views: Array) -> Array:
            depth, context = jnp.split(views @ p["lift"], [41], axis=-1)
            frustum = jax.nn.softmax(depth.astype(F32))[..., None] * context[..., None, :]
            ground = jax.ops.segment_sum(frustum.reshape(-1, 56), cells.ravel(), 150 * 150)
            return ground.reshape(150, 150, 56).astype(views.dtype)

        ground = jax.vmap(splat)(features)
        x = lax.conv_general_dilated(ground, p["encode"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.sigmoid(jax.nn.relu(x) @ p["classes"])

    rows = 18 // min(shrink, 6)
    bearing = jnp.arange(6)[:, None, None, None] * jnp.pi / 3 + jnp.linspace(-0.6, 0.6, 50)[:, None]
    reach = 2 * jnp.arange(4, 45) * jnp.cos(jnp.linspace(-0.3, 0.3, rows))[:, None, None]
    east, north = (jnp.floor(75 + reach * turn(bearing)).astype(jnp.int32) for turn in (jnp.cos, jnp.sin))
    cells = jnp.where((jnp.minimum(east, north) >= 0) & (jnp.maximum(east, north) < 150), 150 * north + east, 150 * 150)
    params = {
        "lift": weight(320, 97),
        "encode": normal(3, 3, 56, 80, dtype=BF16, scale=0.08),
        "classes": weight(80, 7),
    }
    return perceive, params, normal(max(6 // shrink, 2), 6, rows, 50, 320, dtype=BF16), cells


@holdout_c
def inducing_point_classifier_grad(shrink: int) -> Built:
    """The evidence bound of a sparse variational Gaussian process classifier, with quadrature for the likelihood."""

    def loss(p: Params, x: Array, signs: Array) -> Array:
        def matern(a: Array, b: Array) -> Array:
            r = jnp.sqrt(3 * jnp.sum(jnp.square((a[:, None] - b) * jnp.exp(-p["log_lengths"])), axis=-1) + 1e-6)
            return jnp.exp(p["log_variance"] - r) * (1 + r)

        z, root = p["inducing"], jnp.tril(p["root"])
        factor = jnp.linalg.cholesky(matern(z, z) + 0.01 * jnp.eye(len(z)))
        a = jax.scipy.linalg.solve_triangular(factor, matern(z, x), lower=True)
        variance = jnp.exp(p["log_variance"]) - jnp.sum(a * a, axis=0) + jnp.sum(jnp.square(root.T @ a), axis=0)
        nodes = jnp.array([-2.85697, -1.355626, 0, 1.355626, 2.85697])
        masses = jnp.array([0.011257, 0.222076, 0.533333, 0.222076, 0.011257])
        latent = (p["mean"] @ a)[:, None] + jnp.sqrt(variance)[:, None] * nodes
        fit = jnp.sum(masses * jax.scipy.special.log_ndtr(signs[:, None] * latent))
        divergence = (jnp.sum(root**2) + jnp.sum(p["mean"] ** 2) - len(z)) / 2 - jnp.log(jnp.diag(root)).sum()
        return (divergence - fit) / len(x)

    params = {
        "inducing": normal(150, 7),
        "mean": normal(150),
        "root": 0.6 * jnp.eye(150) + normal(150, 150, scale=0.02),
        "log_lengths": 0.5 + normal(7, scale=0.1),
        "log_variance": jnp.zeros(()),
    }
    x = normal(36_000 // shrink, 7)
    return jax.value_and_grad(loss), params, x, jnp.sign(x[:, 0] * x[:, 1] + normal(len(x), scale=0.3))


@holdout_c
def character_highway_encoder(shrink: int) -> Built:
    """Embeds words from their letters, by filters of five widths, a maximum over positions and two highway layers."""

    def encode(p: Params, filters: list[Array], letters: Array) -> Array:
        x = p["alphabet"][letters.reshape(-1, letters.shape[-1])].swapaxes(1, 2)
        h = jnp.concatenate([jnp.tanh(lax.conv(x, w, (1,), "VALID").max(-1)) for w in filters], axis=1)
        for w in p["highways"]:
            change, gate = jnp.split(h @ w, 2, axis=1)
            gate = jax.nn.sigmoid(gate - 1)
            h = gate * jax.nn.relu(change) + (1 - gate) * h
        return (h @ p["out"]).reshape(*letters.shape[:2], -1) * (letters != 0).any(-1, keepdims=True)

    params = {
        "alphabet": normal(262, 16, dtype=BF16),
        "highways": normal(2, 720, 1440, dtype=BF16, scale=0.035),
        "out": weight(720, 300),
    }
    filters = [normal(48 * width, 16, width, dtype=BF16, scale=0.12 * width**-0.5) for width in range(1, 6)]
    batch = 280 // shrink
    letters = (1 + integers(batch, 45, 21, below=261)) * (jnp.arange(21) < integers(batch, 45, 1, below=18))
    return encode, params, filters, letters


@holdout_c
def gradient_penalty_critic_grad(shrink: int) -> Built:
    """A Wasserstein critic of table rows, with spectral normalisation and a penalty on its slope between samples."""

    def normalise(w: Array, u: Array) -> tuple[Array, Array]:
        v = lax.stop_gradient(w @ u)
        v /= jnp.linalg.norm(v)
        u = lax.stop_gradient(v @ w)
        u /= jnp.linalg.norm(u)
        return w / (v @ w @ u), u

    def loss(
        matrices: list[Array], vectors: list[Array], real: Array, fake: Array, mix: Array
    ) -> tuple[Array, list[Array]]:
        scaled, updated = zip(*map(normalise, matrices, vectors))

        def critic(row: Array) -> Array:
            for w in scaled[:-1]:
                row = jax.nn.mish(row @ w)
            return jnp.asarray(row @ scaled[-1])[0]

        slopes = jax.vmap(jax.grad(critic))(mix * real + (1 - mix) * fake)
        penalty = jnp.mean((jnp.linalg.norm(slopes, axis=1) - 1) ** 2)
        return jax.vmap(critic)(fake).mean() - jax.vmap(critic)(real).mean() + 10 * penalty, list(updated)

    widths = 230, 600, 400, 200, 1
    matrices = [weight(before, after, F32) for before, after in pairwise(widths)]
    rows = 9000 // shrink
    data = normal(rows, 230), 0.3 + normal(rows, 230, scale=1.2), _uniform(rows, 1)
    return jax.value_and_grad(loss, has_aux=True), matrices, [normal(n) for n in widths[1:]], *data


@holdout_c
def ensemble_model_planning(shrink: int) -> Built:
    """Improves a plan by rolling noisy copies of it through five learned models, and averaging them by reward."""

    def plan(models: Params, start: Array, goal: Array, nominal: Array, noise: Array) -> tuple[Array, Array]:
        actions = jnp.clip(nominal[:, None] + 0.4 * noise, -1, 1)

        def rollout(p: Params) -> Array:
            def advance(state: Array, action: Array) -> tuple[Array, Array]:
                h = jnp.concatenate([state, action], axis=1).astype(p["first"].dtype)
                h = jax.nn.swish(jax.nn.swish(h @ p["first"]) @ p["second"])
                state = state + 0.1 * (h @ p["change"]).astype(state.dtype)
                return state, -jnp.mean((state - goal) ** 2, axis=1) - 0.05 * jnp.sum(action**2, axis=1)

            _, rewards = lax.scan(advance, jnp.tile(start, (noise.shape[1], 1)), actions)
            return jnp.sum(0.97 ** jnp.arange(len(rewards))[:, None] * rewards, axis=0)

        returns = jax.vmap(rollout)(models)
        cautious = returns.mean(0) - 0.5 * returns.std(0)
        return jnp.einsum("n,tna->ta", jax.nn.softmax(cautious), actions), cautious

    shapes = {"first": (35, 200), "second": (200, 200), "change": (200, 27)}
    models = {name: normal(5, *shape, dtype=BF16, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
    return plan, models, normal(27), normal(27), normal(15, 8, scale=0.3), normal(15, 3500 // shrink, 8)


@holdout_c
def airfoil_vortex_panels(shrink: int) -> Built:
    """The pressure, lift and moment of cambered wings near the ground, from a row of vortices and their images."""

    def analyse(camber: Array, crest: Array, incidence: Array, height: Array) -> tuple[Array, Array, Array]:
        x = jnp.linspace(0, 1, 29)
        y = camber * jnp.where(x < crest, x * (2 * crest - x) / crest**2, 1 - ((x - crest) / (1 - crest)) ** 2)
        c, s = jnp.cos(incidence), jnp.sin(incidence)
        corners = jnp.stack([c * x + s * y, c * y - s * x + height], axis=1)
        panels = jnp.diff(corners, axis=0)
        lengths = jnp.hypot(panels[:, 0], panels[:, 1])
        normals = jnp.stack([-panels[:, 1], panels[:, 0]], axis=1) / lengths[:, None]
        vortices, controls = corners[:-1] + 0.25 * panels, corners[:-1] + 0.75 * panels

        def wash(centres: Array) -> Array:
            r = controls[:, None] - centres
            return (r[..., 1] * normals[:, :1] - r[..., 0] * normals[:, 1:]) / (2 * jnp.pi * jnp.sum(r * r, axis=-1))

        strengths = jnp.linalg.solve(wash(vortices) - wash(vortices * jnp.array([1, -1])), -normals[:, 0])
        return 2 * strengths / lengths, 2 * strengths.sum(), 2 * jnp.sum(strengths * (0.25 - vortices[:, 0]))

    ranges = (0, 0.06), (0.25, 0.6), (0, 0.15), (0.3, 2)
    return jax.vmap(analyse), *(_uniform(14_000 // shrink, low=low, high=high) for low, high in ranges)


@holdout_c
def ofdm_soft_receiver(shrink: int) -> Built:
    """Corrects a radio frame's frequency, combines two antennas, and gives the odds of each bit of 64-QAM symbols."""

    def receive(samples: Array, pilots: Array, noise: Array) -> tuple[Array, Array]:
        signal = lax.complex(samples[..., 0], samples[..., 1])
        offset = jnp.angle(jnp.sum(signal[..., :72].conj() * signal[..., -72:])) / 1024
        signal *= jnp.exp(-1j * offset * jnp.arange(14 * 1096).reshape(14, 1096))
        carriers = jnp.fft.fftshift(jnp.fft.fft(signal[..., 72:], norm="ortho"), axes=-1)[..., 212:812]
        rough = jnp.pad(carriers[:, 0] * pilots, ((0, 0), (1, 1)), mode="edge")
        channel = (rough[:, :-2] + 2 * rough[:, 1:-1] + rough[:, 2:]) / 4
        power = jnp.sum(jnp.abs(channel) ** 2, axis=0) + noise
        symbols = jnp.sum(channel.conj()[:, None] * carriers[:, 1:], axis=0) / power
        index = jnp.arange(8)
        bits = ((index ^ (index >> 1)) >> jnp.arange(3)[:, None]) & 1
        misses = jnp.stack([symbols.real, symbols.imag], axis=-1)[..., None, None] - (2 * index - 7) / 42**0.5
        zero, one = (jnp.where(bits == bit, misses**2, jnp.inf).min(-1) for bit in (0, 1))
        return ((one - zero) * (power / noise)[:, None, None]).reshape(13, -1), offset

    frames = 500 // shrink
    body = normal(frames, 2, 14, 1024, 2, scale=0.7)
    samples = jnp.concatenate([body[..., -72:, :], body], axis=3) + normal(frames, 2, 14, 1096, 2, scale=0.1)
    return jax.vmap(receive, (0, None, 0)), samples, jnp.sign(normal(600)), _uniform(frames, low=0.05, high=0.2)


@holdout_c
def parity_check_decoding(shrink: int) -> Built:
    """Six rounds of normalised min-sum decoding of a low-density parity-check code."""

    def decode(received: Array, checks: Array) -> tuple[Array, Array]:
        def exchange(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            beliefs, replies = state
            asked = beliefs[checks] - replies
            signs = jnp.where(asked < 0, -1, 1)
            weakest = jnp.where(jnp.eye(6, dtype=bool), jnp.inf, jnp.abs(asked)[:, None, :]).min(-1)
            replies = 0.8 * signs * signs.prod(1, keepdims=True) * weakest
            return received.at[checks].add(replies), replies

        beliefs, _ = lax.fori_loop(0, 6, exchange, (received, jnp.zeros(checks.shape, received.dtype)))
        return beliefs, jnp.mean(jax.nn.sigmoid(-jnp.abs(beliefs)))

    checks = jnp.argsort(normal(3, 1944), axis=1).reshape(972, 6)
    return jax.vmap(decode, (0, None)), 3.1 * (1 + normal(1500 // shrink, 1944, scale=0.8)), checks


@holdout_c
def thin_film_coating_grad(shrink: int) -> Built:
    """Tunes the layers of an optical filter for both polarisations, over wavelengths and angles."""
    Pair = tuple[Array, Array]

    def loss(thickness: Array, materials: Array, wavelengths: Array, angles: Array, wanted: Array) -> Pair:
        def medium(index: Array) -> Pair:
            along = jnp.sqrt(index**2 - jnp.sin(angles)[:, None] ** 2)
            return along, jnp.stack([along, index**2 / along])

        def cross(fields: Pair, layer: Pair) -> tuple[Pair, None]:
            (electric, magnetic), (depth, (base, dispersion, absorption)) = fields, layer
            along, admittance = medium(base + dispersion / wavelengths**2 - 1j * absorption)
            phase = 2 * jnp.pi * along * depth / wavelengths
            c, s = jnp.cos(phase), 1j * jnp.sin(phase)
            return (c * electric + s * magnetic / admittance, s * admittance * electric + c * magnetic), None

        air, glass = (medium(jnp.full(len(wavelengths), index + 0j))[1] for index in (1.0, 1.52))
        (electric, magnetic), _ = lax.scan(cross, (jnp.ones_like(glass), glass), (thickness, materials))
        reflectance = jnp.mean(jnp.abs((air * electric - magnetic) / (air * electric + magnetic)) ** 2, axis=0)
        return jnp.mean((reflectance - wanted) ** 2), reflectance

    materials = jnp.tile(jnp.array([[2.2, 0.04, 0.002], [1.45, 0.004, 0.0002]]), (9, 1))
    thickness = 0.14 / materials[:, 0] * (1 + normal(18, scale=0.1))
    wavelengths = jnp.linspace(0.4, 0.9, 2501 // shrink)
    grid = wavelengths, jnp.linspace(0, 1, 91), (wavelengths < 0.6).astype(F32)
    return jax.value_and_grad(loss, has_aux=True), thickness, materials, *grid


@holdout_c
def swap_exposure_profile(shrink: int) -> Built:
    """What counterparties may owe on interest-rate swaps along simulated short rates, and the cost of their default."""

    def exposure(shocks: Array, swaps: Params, owners: Array, hazards: Array) -> tuple[Array, Array]:
        quarters = jnp.arange(1, 41)
        dates = 0.25 * quarters

        def revert(rate: Array, shock: Array) -> tuple[Array, Array]:
            rate = 0.03 + (rate - 0.03) * 0.9632 + 0.0049 * shock
            return rate, rate

        _, rates = lax.scan(revert, jnp.full(shocks.shape[1], 0.025), shocks)
        left = dates - dates[:, None]
        b = -jnp.expm1(-0.15 * jnp.maximum(left, 0)) / 0.15
        log_a = (0.03 - 0.01**2 / (2 * 0.15**2)) * (b - left) - 0.01**2 * b**2 / 0.6
        bonds = jnp.where(left[:, None] > 0, jnp.exp(log_a[:, None] - b[:, None] * rates[..., None]), 0)
        maturity = swaps["maturity"][:, None]
        flows = 0.25 * swaps["coupon"][:, None] * (quarters <= maturity) + (quarters == maturity)
        book = jax.nn.one_hot(owners, len(hazards)).T * swaps["notional"]
        values = (book @ (quarters < maturity)).T[:, None] - bonds @ (book @ flows).T
        owed = jnp.clip(values, 0, 4) * jnp.exp(-0.25 * jnp.cumsum(rates, axis=0))[..., None]
        expected = owed.mean(1)
        defaults = -jnp.diff(jnp.exp(-dates[:, None] * hazards), axis=0, prepend=1.0)
        return expected + 1.65 * owed.std(1), 0.6 * jnp.sum(expected * defaults, axis=0)

    swaps = {
        "maturity": 4 + integers(2300, below=37),
        "coupon": 0.028 + normal(2300, scale=0.006),
        "notional": normal(2300, scale=5),
    }
    parties = integers(2300, below=75), _uniform(75, low=0.005, high=0.05)
    return exposure, normal(40, 25_000 // shrink), swaps, *parties


@holdout_c
def electron_correlation_energy(shrink: int) -> Built:
    """A molecule's second-order correlation energy and virtual density, from density-fitted integrals."""

    def correlate(integrals: Array, orbitals: Array, occupied: Array, virtual: Array) -> tuple[Array, Array, Array]:
        filled, empty = jnp.split(orbitals, [len(occupied)], axis=1)
        fitted = jnp.einsum("pmn,mi,na->pia", integrals, filled, empty)
        coulomb = jnp.einsum("pia,pjb->iajb", fitted, fitted)
        gaps = occupied[:, None] - virtual
        amplitudes = coulomb / (gaps[:, :, None, None] + gaps)
        adapted = 2 * amplitudes - amplitudes.transpose(0, 3, 2, 1)
        pairs = jnp.einsum("iajb,iajb->ij", adapted, coulomb)
        return pairs.sum(), pairs, 2 * jnp.einsum("iajc,ibjc->ab", adapted, amplitudes)

    occupied, virtual = max(31 // shrink, 5), 203 // shrink
    basis = occupied + virtual
    integrals = normal(610 // shrink, basis, basis, scale=0.003)
    energies = _uniform(occupied, low=-2, high=-0.3), _uniform(virtual, low=0.1, high=4)
    return correlate, integrals + integrals.swapaxes(1, 2), weight(basis, basis, F32), *energies


@holdout_c
def genome_association_scan(shrink: int) -> Built:
    """Tests each genetic variant against several traits, from two-bit genotypes with gaps, adjusting for covariates."""

    def scan(packed: Array, covariates: Array, traits: Array) -> tuple[Array, Array, Array]:
        codes = ((packed[..., None] >> jnp.arange(0, 8, 2, dtype=packed.dtype)) & 3).reshape(len(packed), -1)
        called = codes != 3
        frequency = jnp.mean(codes.astype(traits.dtype), axis=1, where=called) / 2
        dosage = jnp.where(called, codes - 2 * frequency[:, None], 0)
        factor = jnp.linalg.cholesky(covariates.T @ covariates)
        basis = jax.scipy.linalg.solve_triangular(factor, covariates.T, lower=True).T
        residuals = traits - basis @ (basis.T @ traits)
        spread = jnp.sum(dosage**2, axis=1, keepdims=True) - jnp.sum((dosage @ basis) ** 2, axis=1, keepdims=True)
        effects = dosage @ residuals / spread
        noise = (jnp.sum(residuals**2, axis=0) - effects**2 * spread) / (len(traits) - basis.shape[1] - 1)
        significance = -(jax.scipy.stats.norm.logsf(jnp.abs(effects) * jnp.sqrt(spread / noise)) + jnp.log(2))
        inbreeding = 1 - jnp.sum(codes == 1, axis=1) / (2 * frequency * (1 - frequency) * called.sum(1))
        return effects, significance / jnp.log(10), inbreeding

    packed = integers(21_000 // shrink, 1130, below=256).astype(jnp.uint8)
    return scan, packed, normal(4520, 11).at[:, 0].set(1), normal(4520, 6)


@holdout_c
def rational_patch_curvature(shrink: int) -> Built:
    """Tessellates rational bicubic patches, with the normal and the mean and Gaussian curvature at every vertex."""

    def surface(controls: Array, uv: Array) -> Array:
        u, v = (jnp.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]) for t in uv)
        point = jnp.sum(jnp.outer(u, v)[..., None] * controls, axis=(0, 1))
        return point[:3] / point[3]

    def vertex(controls: Array, uv: Array) -> tuple[Array, Array, Array, Array]:
        du, dv = jax.jacfwd(surface, 1)(controls, uv).T
        second = jax.jacfwd(jax.jacfwd(surface, 1), 1)(controls, uv)
        across = jnp.cross(du, dv)
        area = jnp.linalg.norm(across)
        (uu, mixed), (_, vv) = jnp.sum(second * (across / area)[:, None, None], axis=0)
        mean = (uu * jnp.sum(dv * dv) - 2 * mixed * jnp.sum(du * dv) + vv * jnp.sum(du * du)) / (2 * area**2)
        return surface(controls, uv), across / area, mean, (uu * vv - mixed**2) / area**2

    patches = 5200 // shrink
    flat = jnp.dstack([*jnp.mgrid[:4, :4], jnp.zeros((4, 4))])
    points = flat + normal(patches, 4, 4, 3) * jnp.array([0.08, 0.08, 0.5])
    weights = _uniform(patches, 4, 4, 1, low=0.7, high=1.4)
    controls = jnp.concatenate([weights * points, weights], axis=-1)
    return jax.vmap(jax.vmap(vertex, (None, 0)), (0, None)), controls, jnp.mgrid[:21, :21].reshape(2, -1).T / 20


@holdout_c
def orbital_debris_screening(shrink: int) -> Built:
    """Propagates satellites and debris by Kepler's equation, and finds how near each pair comes within one orbit."""

    def position(elements: Array, times: Array) -> Array:
        axis, eccentricity, inclination, node, perigee, phase = elements
        motion = jnp.sqrt(398_600.4 / axis**3)
        mean = phase + motion * times

        def newton(_: int, e: Array) -> Array:
            return jnp.asarray(e - (e - eccentricity * jnp.sin(e) - mean) / (1 - eccentricity * jnp.cos(e)))

        e = lax.fori_loop(0, 4, newton, mean)
        radius = axis * (1 - eccentricity * jnp.cos(e))
        angle = perigee + jnp.arctan2(jnp.sqrt(1 - eccentricity**2) * jnp.sin(e), jnp.cos(e) - eccentricity)
        node -= 1.624e-3 * motion * (6378.1 / (axis * (1 - eccentricity**2))) ** 2 * jnp.cos(inclination) * times
        x, y = radius * jnp.cos(angle), radius * jnp.sin(angle)
        level, z = y * jnp.cos(inclination), y * jnp.sin(inclination)
        return jnp.stack([x * jnp.cos(node) - level * jnp.sin(node), x * jnp.sin(node) + level * jnp.cos(node), z], -1)

    def screen(satellites: Array, debris: Array, times: Array) -> tuple[Array, Array]:
        ours, theirs = (jax.vmap(position, (0, None))(objects, times) for objects in (satellites, debris))
        apart = ours[:, None] - theirs
        start, move = apart[:, :, :-1], jnp.diff(apart, axis=2)
        when = jnp.clip(-jnp.sum(start * move, -1) / jnp.sum(move * move, -1), 0, 1)
        nearest = jnp.linalg.norm(start + when[..., None] * move, axis=-1).min(-1)
        return nearest, jnp.exp(-0.5 * (nearest / 150) ** 2).sum(1)

    def orbits(count: int) -> Array:
        return jnp.array([6900, 0, 0.5, 0, 0, 0]) + _uniform(count, 6) * jnp.array([600, 0.05, 1.3, 6.28, 6.28, 6.28])

    return screen, orbits(36), orbits(11_000 // shrink), jnp.linspace(0, 6000, 101)


@holdout_c
def combustion_source_terms(shrink: int) -> Built:
    """The rates at which reversible reactions make each species and release heat, in every cell of a flame."""

    def sources(mechanism: Params, temperature: Array, fractions: Array) -> tuple[Array, Array]:
        t = temperature / 1000
        a = jnp.where(t < 1, mechanism["cold"], mechanism["hot"])
        enthalpy = a[0] + t * (a[1] / 2 + t * (a[2] / 3 + t * a[3] / 4)) + a[4] / t
        entropy = a[0] * jnp.log(t) + t * (a[1] + t * (a[2] / 2 + t * a[3] / 3)) + a[5]
        moles = fractions / mechanism["masses"]
        concentrations = 12.2 / t * moles / moles.sum()
        reactants, products = mechanism["reactants"], mechanism["products"]
        change = (jax.nn.one_hot(products, len(moles)) - jax.nn.one_hot(reactants, len(moles))).sum(1)
        log_factor, exponent, activation = mechanism["arrhenius"]
        forward = jnp.exp(log_factor - activation / t) * t**exponent
        pressure = mechanism["efficiencies"] @ concentrations
        forward *= jnp.where(mechanism["falls_off"], pressure / (1 + pressure), 1)
        backward = forward * jnp.exp(change @ (enthalpy - entropy))
        progress = forward * concentrations[reactants].prod(1) - backward * concentrations[products].prod(1)
        made = progress @ change
        return made * mechanism["masses"], -8.314 * temperature * jnp.sum(made * enthalpy)

    cold = normal(6, 53) * jnp.array([0.3, 0.1, 0.03, 0.01, 0.5, 0.3])[:, None]
    mechanism = {
        "cold": cold,
        "hot": cold * (1 + normal(6, 53, scale=0.05)),
        "masses": _uniform(53, low=2, high=44),
        "reactants": integers(325, 2, below=53),
        "products": integers(325, 2, below=53),
        "arrhenius": jnp.stack([3 + normal(325), normal(325, scale=0.7), _uniform(325, high=8)]),
        "efficiencies": _uniform(325, 53, high=0.3),
        "falls_off": integers(325, below=8) == 0,
    }
    cells = 110_000 // shrink
    flame = _uniform(cells, low=700, high=2300), jax.nn.softmax(normal(cells, 53))
    return jax.vmap(sources, (None, 0, 0)), mechanism, *flame
