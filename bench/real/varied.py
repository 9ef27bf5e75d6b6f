"""More programs from third-party packages and from JAX's own library, at sizes that take a CPU milliseconds.

They were written to try the compiler on code that it was not tuned for. A builder is given what to divide its long
dimensions by, and returns a function and its arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.real.ml import Random, import_transformers

Array = jax.Array
Built = tuple[Any, ...]
PROGRAMS: dict[str, Callable[[bool], tuple[Callable[..., Any], tuple[Any, ...]]]] = {}


def program(build: Callable[[int, Random], Built]) -> None:
    def sized(full: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        fn, *args = build(1 if full else 8, Random())
        return fn, tuple(args)

    PROGRAMS[build.__name__] = sized


def _logistic_loss(w: Array, x: Array, y: Array) -> Array:
    return jnp.mean(jax.nn.softplus(x @ w) - y * (x @ w)) + 1e-2 * w @ w


@program
def numpyro_nuts(shrink: int, random: Random) -> Built:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import NUTS

    def model(x: Array, group: Array, y: Array) -> None:
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        offsets = numpyro.sample("offsets", dist.Normal().expand([40]))
        w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]))
        numpyro.sample("y", dist.StudentT(4.0, scale * offsets[group] + x @ w, 1.0), obs=y)

    rows = 20_000 // shrink
    data = random.normal((rows, 12)), random.ints((rows,), 40), random.normal((rows,))
    kernel = NUTS(model, step_size=1e-3, adapt_step_size=False, adapt_mass_matrix=False, max_tree_depth=5)

    def sample(state: Any, *data: Array) -> Any:
        return lax.fori_loop(0, 4, lambda _, state: kernel.sample(state, data, {}), state).z

    return sample, kernel.init(jax.random.PRNGKey(0), 0, model_args=data), *data


@program
def blackjax_mala(shrink: int, random: Random) -> Built:
    import blackjax

    def funnel(z: Array) -> Array:
        return -(z[0] ** 2) / 18 - 0.5 * jnp.sum(z[1:] ** 2) * jnp.exp(-z[0]) - 0.5 * (len(z) - 1) * z[0]

    def chain(key: Array, start: Array) -> Array:
        sampler = blackjax.mala(funnel, 1e-4)
        step = lambda state, key: (sampler.step(key, state)[0], None)  # noqa: E731
        return lax.scan(step, sampler.init(start), jax.random.split(key, 100))[0].position

    chains = 1024 // shrink
    return jax.vmap(chain), jax.random.split(jax.random.PRNGKey(0), chains), random.normal((chains, 20))


@program
def optimistix_curve_fits(shrink: int, random: Random) -> Built:
    import optimistix

    times = jnp.linspace(0, 4, 64)

    def fit(y: Array) -> Array:
        residuals = lambda p, _: p[0] * jnp.exp(-p[1] * times) + p[2] - y  # noqa: E731
        solver: Any = optimistix.LevenbergMarquardt(1e-4, 1e-4)
        return optimistix.least_squares(residuals, solver, jnp.ones(3), max_steps=20, throw=False).value

    return jax.vmap(fit), 2 * jnp.exp(-1.5 * times) + 0.5 + random.normal((1024 // shrink, 64), std=0.01)


@program
def optax_lbfgs(shrink: int, random: Random) -> Built:
    import optax

    def fit(w: Array, x: Array, y: Array) -> Array:
        optimiser, loss = optax.lbfgs(), lambda w: _logistic_loss(w, x, y)

        def step(_: Array, carry: Any) -> Any:
            w, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
            updates, state = optimiser.update(grad, state, w, value=value, grad=grad, value_fn=loss)
            return w + updates, state

        return lax.fori_loop(0, 6, step, (w, optimiser.init(w)))[0]

    rows = 40_000 // shrink
    return fit, random.normal((200,), std=0.1), random.normal((rows, 200)), random.ints((rows,), 2)


@program
def optax_ctc_grad(shrink: int, random: Random) -> Built:
    import optax

    def loss(logits: Array, labels: Array) -> Array:
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)).mean()

    return jax.grad(loss), random.normal((32 // shrink, 300, 96)), random.ints((32 // shrink, 50), 96, 1)


@program
def linen_mobile_blocks_grad(shrink: int, random: Random) -> Built:
    import flax.linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x: Array) -> Array:
            for width, stride in (16, 1), (24, 2), (40, 2):
                x = nn.hard_swish(nn.BatchNorm(False)(nn.Conv(4 * width, (1, 1))(x)))
                x = nn.hard_swish(nn.Conv(4 * width, (5, 5), stride, feature_group_count=4 * width)(x))
                x *= nn.sigmoid(nn.Dense(4 * width)(nn.relu(nn.Dense(8)(x.mean((1, 2))))))[:, None, None]
                x = nn.Conv(width, (1, 1))(x)
            return nn.Dense(10)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))

    def loss(variables: Any, x: Array) -> Array:
        return jnp.mean(Network().apply(variables, x, mutable=True)[0] ** 2)

    x = random.normal((16 // shrink, 32, 32, 3))
    return jax.grad(loss, 1), random.weights(jax.eval_shape(Network().init, jax.random.key(0), x)), x


@program
def hf_whisper_forward(shrink: int, random: Random) -> Built:
    hf = import_transformers()
    sizes = {"d_model": 192, "encoder_ffn_dim": 768, "decoder_ffn_dim": 768, "max_source_positions": 400 // shrink}
    layers = {"encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 3, "decoder_attention_heads": 3}
    model = hf.FlaxWhisperModel(hf.WhisperConfig(**sizes, **layers), _do_init=False)

    def forward(params: Any, sound: Array, tokens: Array) -> Array:
        return model(sound, tokens, params=params).last_hidden_state

    sound = random.normal((2, 80, 800 // shrink))
    return forward, random.weights(model.params_shape_tree), sound, random.ints((2, 40), 5000)


@program
def hf_gpt2_beam_search(shrink: int, random: Random) -> Built:
    hf = import_transformers()
    config = hf.GPT2Config(vocab_size=8000 // shrink, n_embd=128, n_layer=2, n_head=4, eos_token_id=1, pad_token_id=0)
    model = hf.FlaxGPT2LMHeadModel(config)

    def generate(params: Any, prompt: Array) -> Array:
        return model.generate(prompt, params=params, num_beams=4, max_length=32).scores

    return generate, random.weights(model.params_shape_tree), random.ints((2, 8), 500, 2)


@program
def diffrax_sde(shrink: int, random: Random) -> Built:
    import diffrax

    def path(key: Array, y: Array) -> Array:
        noise = diffrax.VirtualBrownianTree(0, 1, 1e-3, (2,), key)
        drift = diffrax.ODETerm(lambda t, y, _: y - y**3)
        diffusion = diffrax.ControlTerm(lambda t, y, _: 0.3 * jnp.diag(jnp.cos(y)), noise)
        return diffrax.diffeqsolve(diffrax.MultiTerm(drift, diffusion), diffrax.Heun(), 0, 1, 1 / 32, y, throw=False).ys

    paths = 512 // shrink
    return jax.vmap(path), jax.random.split(jax.random.PRNGKey(0), paths), random.normal((paths, 2), std=0.5)


@program
def dynamax_hmm(shrink: int, random: Random) -> Built:
    from dynamax.hidden_markov_model import hmm_posterior_mode, hmm_smoother

    def infer(transitions: Array, likelihoods: Array) -> Any:
        model = jnp.full(len(transitions), 1 / len(transitions)), jax.nn.softmax(transitions), likelihoods
        posterior = hmm_smoother(*model)
        return posterior.smoothed_probs, posterior.trans_probs, hmm_posterior_mode(*model)

    return jax.vmap(infer, (None, 0)), random.normal((20, 20)), random.normal((64 // shrink, 500, 20))


@program
def ott_gromov_wasserstein(shrink: int, random: Random) -> Built:
    from ott.geometry.pointcloud import PointCloud
    from ott.problems.quadratic.quadratic_problem import QuadraticProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn
    from ott.solvers.quadratic.gromov_wasserstein import GromovWasserstein

    def cost(x: Array, y: Array) -> Array:
        solver = GromovWasserstein(Sinkhorn(threshold=-1.0, max_iterations=20), epsilon=0.5, max_iterations=5)
        return solver(QuadraticProblem(PointCloud(x), PointCloud(y))).matrix

    return cost, random.normal((600 // shrink, 3), std=0.4), random.normal((500 // shrink, 5), std=0.4)


@program
def tfp_mixture_grad(shrink: int, random: Random) -> Built:
    from tensorflow_probability.substrates.jax import bijectors, distributions

    def loss(params: tuple[Array, ...], x: Array) -> Array:
        logits, means, scales, skew = params
        parts = distributions.MultivariateNormalTriL(means, bijectors.FillScaleTriL()(scales))
        mixture = distributions.MixtureSameFamily(distributions.Categorical(logits), parts)
        return -jnp.mean(bijectors.SinhArcsinh(skew)(mixture).log_prob(x))

    params = tuple(random.normal(shape, std=0.3) for shape in ((10,), (10, 6), (10, 21), (6,)))
    return jax.grad(loss), params, random.normal((50_000 // shrink, 6))


@program
def gymnax_breakout(shrink: int, random: Random) -> Built:
    import gymnax

    env, params = gymnax.make("Breakout-MinAtar")

    def episode(key: Array) -> Any:
        def step(state: Any, key: Array) -> Any:
            seen, state, reward, *_ = env.step(key, state, jax.random.randint(key, (), 0, 3), params)
            return state, (seen.sum((0, 1)), reward)

        return lax.scan(step, env.reset(key, params)[1], jax.random.split(key, 64))[1]

    return jax.vmap(episode), jax.random.split(jax.random.key(0), 256 // shrink)


@program
def evosax_cma_es(shrink: int, random: Random) -> Built:
    from evosax.algorithms import Sep_CMA_ES

    start = random.normal((2000 // shrink,))
    es = Sep_CMA_ES(256, start)

    def generation(key: Array, start: Array) -> Array:
        members, state = es.ask(key, es.init(key, start, es.default_params), es.default_params)
        fitness = jnp.sum(members**2 - 10 * jnp.cos(2 * jnp.pi * members), 1)
        return es.tell(key, members, fitness, state, es.default_params)[0].mean

    return generation, jax.random.key(0), start


@program
def equinox_gru_grad(shrink: int, random: Random) -> Built:
    import equinox as eqx

    def step(cell: Any, h: Array, x: Array) -> Any:
        return (cell(x, h),) * 2

    def loss(cells: Any, x: Array) -> Array:
        for cell in cells:
            x = lax.scan(partial(step, cell), jnp.zeros(cell.hidden_size), x)[1]
        return jnp.mean(x**2)

    cells = [eqx.nn.GRUCell(width, 96, key=jax.random.key(width)) for width in (24, 96)]
    gradient = jax.grad(lambda cells, x: jax.vmap(loss, (None, 0))(cells, x).mean())
    return gradient, cells, random.normal((32 // shrink, 100, 24))


@program
def physics_informed_grad(shrink: int, random: Random) -> Built:
    def u(layers: list[Array], point: Array) -> Array:
        for w in layers[:-1]:
            point = jnp.tanh(point @ w)
        return point @ layers[-1]

    def residual(layers: list[Array], point: Array) -> Array:
        slope, curvature = jax.grad(u, 1)(layers, point), jax.hessian(u, 1)(layers, point)
        return slope[0] + u(layers, point) * slope[1] - 0.01 * jnp.trace(curvature[1:, 1:])

    gradient = jax.grad(lambda layers, points: jnp.mean(jax.vmap(residual, (None, 0))(layers, points) ** 2))
    layers = [random.normal(shape, std=shape[0] ** -0.5) for shape in ((3, 40), (40, 40), (40, 40), (40,))]
    return gradient, layers, random.normal((10_000 // shrink, 3))


@program
def odeint_adjoint(shrink: int, random: Random) -> Built:
    from jax.experimental.ode import odeint

    def field(y: Array, _: Array, k: Array) -> Array:
        return jnp.array([k[0] * y[0] - k[1] * y[0] * y[1], k[2] * y[0] * y[1] - k[3] * y[1]])

    def loss(k: Array) -> Array:
        return jnp.mean(odeint(field, jnp.array([1.5, 1.0]), jnp.linspace(0, 5, 12), k, rtol=1e-6, atol=1e-6) ** 2)

    return jax.vmap(jax.grad(loss)), random.normal((1024 // shrink, 4), std=0.1, mean=1.0)


@program
def matrix_exponential_grad(shrink: int, random: Random) -> Built:
    def loss(a: Array) -> Array:
        return jnp.sum(jax.scipy.linalg.expm(a - a.T)[0] ** 3)

    return jax.vmap(jax.grad(loss)), random.normal((256 // shrink, 12, 12), std=0.3)


@program
def mel_spectrogram(shrink: int, random: Random) -> Built:
    def features(sound: Array, filters: Array) -> Array:
        power = jnp.abs(jax.scipy.signal.stft(sound, nperseg=400, noverlap=240, nfft=512)[2]) ** 2
        return jax.scipy.fft.dct(jnp.log(jnp.einsum("bft,fm->btm", power, filters**2) + 1e-6), norm="ortho")

    return features, random.normal((32 // shrink, 48_000)), random.normal((257, 40))


@program
def image_augmentation(shrink: int, random: Random) -> Built:
    def augment(key: Array, image: Array) -> Array:
        corner = jax.random.randint(key, (2,), 0, 32)
        image = lax.dynamic_slice(image, (*corner, 0), (128, 128, 3)).astype(jnp.float32) / 255
        image = jax.image.resize(lax.cond(corner[0] % 2, jnp.fliplr, lambda x: x, image), (96, 96, 3), "cubic")
        blur = lambda plane: jax.scipy.signal.convolve2d(plane, jnp.full((5, 5), 0.04), "same")  # noqa: E731
        return jax.nn.standardize(jax.vmap(blur, 2, 2)(image), (0, 1))

    count = 64 // shrink
    images = random.ints((count, 160, 160, 3), 256).astype(jnp.uint8)
    return jax.vmap(augment), jax.random.split(jax.random.key(0), count), images


@program
def table_statistics(shrink: int, random: Random) -> Built:
    def describe(x: Array, labels: Array) -> Any:
        edges = jnp.quantile(x, jnp.linspace(0, 1, 17), axis=0)
        ranks = jax.vmap(jnp.interp, (1, 1, None), 1)(x, edges, jnp.linspace(0, 1, 17))
        _, groups, counts = jnp.unique(labels, size=500, return_inverse=True, return_counts=True)
        return jax.ops.segment_sum(ranks, groups, 500) / (counts[:, None] + 1), jnp.corrcoef(ranks.T)

    rows = 50_000 // shrink
    return describe, random.normal((rows, 10)), random.ints((rows,), 500)


@program
def special_functions(shrink: int, random: Random) -> Built:
    from jax.scipy import special

    def tails(a: Array, b: Array, x: Array) -> Any:
        a, b, p = jnp.exp(a), jnp.exp(b), jax.nn.sigmoid(x)
        return special.betainc(a, b, p), special.gammainc(a, b), special.log_ndtr(x), special.i0e(x), special.digamma(a)

    return tails, *(random.normal((100_000 // shrink,)) for _ in range(3))


@program
def random_variates(shrink: int, random: Random) -> Built:
    def draw(key: Array, x: Array) -> Any:
        keys, rates = jax.random.split(key, 4), jnp.exp(x)
        draws = [jax.random.gamma(keys[0], rates), jax.random.poisson(keys[1], 4 * rates)]
        draws += jax.random.truncated_normal(keys[2], x, x + 1), jax.random.permutation(keys[3], x)[: len(x) // 2]
        return [jnp.mean(values**2) for values in draws]

    return draw, jax.random.key(0), random.normal((100_000 // shrink,))


@program
def sequence_alignment(shrink: int, random: Random) -> Built:
    def distance(a: Array, b: Array) -> Array:
        def row(above: Array, letter: Array) -> Any:
            best = jnp.minimum(above[1:] + 1, above[:-1] + (b != letter))
            cell = lambda left, best: (jnp.minimum(left + 1, best),) * 2  # noqa: E731
            return jnp.append(above[0] + 1, lax.scan(cell, above[0] + 1, best)[1]), None

        return lax.scan(row, jnp.arange(len(b) + 1), a)[0][-1]

    return jax.vmap(distance), random.ints((256 // shrink, 200), 4), random.ints((256 // shrink, 180), 4)


@program
def particles_in_cells(shrink: int, random: Random) -> Built:
    def step(state: tuple[Array, Array], _: None) -> Any:
        x, v = state
        corners = jnp.floor(x).astype(int)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        shares, cells = jnp.prod(1 - jnp.abs(x[:, None] - corners), -1), tuple(jnp.moveaxis(corners % 128, -1, 0))
        force = jnp.stack(jnp.gradient(jnp.zeros((128, 128)).at[cells].add(shares)), -1)
        v -= 1e-3 * (force[cells] * shares[..., None]).sum(1)
        return (x + 0.1 * v, v), None

    count = 200_000 // shrink
    run = lambda x, v: lax.scan(step, (x, v), length=4)[0]  # noqa: E731
    return run, random.normal((count, 2), std=30, mean=64), random.normal((count, 2))
