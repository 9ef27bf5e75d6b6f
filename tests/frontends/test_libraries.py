"""Programs on real libraries give what `jax.jit` gives, with only the decorator changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hlo import hlo_jit
from tests.frontends.support import assert_close, noise


def on_cpu(initialise, *args):
    """Setting up is not under test, and is quickest as one program for the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(initialise)(*args))


def flax_linen(jit):
    """A convolutional network with batch norm and dropout, under AdamW with clipping and a schedule."""
    from flax import linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), use_bias=False)(x)))
            x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
            return nn.Dense(3)(nn.Dropout(0.2, deterministic=False)(x))

    images, labels, key = noise(4, 6, 6, 2), jnp.array([0, 2, 1, 2]), jax.random.key(0)
    variables = on_cpu(Network().init, {"params": key, "dropout": key}, images)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, 10)))

    @jit
    def step(params, statistics, state, key):
        def loss(params):
            variables = {"params": params, **statistics}
            logits, updated = Network().apply(variables, images, rngs={"dropout": key}, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), statistics, state, value

    params = variables.pop("params")
    carried = params, variables, on_cpu(optimizer.init, params)
    for step_key in jax.random.split(key, 3):
        *carried, value = step(*carried, step_key)
    return carried, value


def flax_nnx(jit):
    """An embedding, causal attention and a recurrent layer, under SGD with momentum."""
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(11, 8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.norm = nnx.LayerNorm(8, rngs=rngs)
            self.recurrent = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs), rngs=False)

        def __call__(self, tokens):
            x = self.embed(tokens)
            x = self.norm(x + self.attention(x, mask=nnx.make_causal_mask(tokens)))
            return self.embed.attend(self.recurrent(x, initial_carry=x[:, 0]))

    def initialise():
        model = Network(nnx.Rngs(0))
        return nnx.split((model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)))

    graph, state = on_cpu(initialise)

    @jit
    def step(state, tokens):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

        model, optimizer = nnx.merge(graph, state)
        value, gradient = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradient)
        return nnx.state((model, optimizer)), value

    for _ in range(2):
        state, value = step(state, jnp.arange(12).reshape(2, 6) * 7 % 11)
    return jax.tree.leaves(state), value


def equinox(jit):
    import equinox as eqx

    params, static = eqx.partition(eqx.nn.MLP(3, 2, 16, 2, jax.nn.gelu, key=jax.random.key(0)), eqx.is_array)

    @jit
    def step(params, x):
        value, gradient = eqx.filter_value_and_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(
            eqx.combine(params, static)
        )
        return eqx.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, gradient)), value

    return step(params, noise(5, 3))


def predator_and_prey(rates):
    import diffrax

    def field(_, y, rates):
        return jnp.stack([y[0] * (rates[0] - y[1]), y[1] * (y[0] - rates[1])])

    controller, times = diffrax.PIDController(rtol=1e-5, atol=1e-5), diffrax.SaveAt(ts=jnp.linspace(0, 3, 4))
    start, term = jnp.array([2.0, 1.0]), diffrax.ODETerm(field)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 3, None, start, rates, saveat=times, stepsize_controller=controller, max_steps=64
    ).ys


def diffrax_solve(jit):
    return jit(predator_and_prey)(jnp.array([1.1, 0.9]))


def diffrax_gradient(jit):
    return jit(jax.grad(lambda rates: predator_and_prey(rates).sum()))(jnp.array([1.1, 0.9]))


def diffrax_implicit_batch(jit):
    """Each item takes its own number of steps, and of Newton's iterations in each."""
    import diffrax

    def solve(rate):
        term, start = diffrax.ODETerm(lambda _, y, __: rate * (y[::-1] - y**3)), jnp.array([2.0, 0.5])
        controller = diffrax.PIDController(rtol=1e-5, atol=1e-5)
        return diffrax.diffeqsolve(term, diffrax.Kvaerno3(), 0, 1, 0.01, start, stepsize_controller=controller).ys

    return jit(jax.vmap(solve))(jnp.geomspace(0.01, 10, 37))


def numpyro_nuts(jit):
    import numpyro
    from numpyro import distributions
    from numpyro.infer import NUTS

    def model(x, y):
        slope = numpyro.sample("slope", distributions.Normal(0, 1).expand([2]))
        spread = numpyro.sample("spread", distributions.Gamma(2.0, 2.0))
        numpyro.sample("y", distributions.Normal(x @ slope, spread), obs=y)

    data, kernel = (noise(20, 2), noise(20, seed=1)), NUTS(model, step_size=0.05, max_tree_depth=4)
    state = on_cpu(lambda: kernel.init(jax.random.PRNGKey(0), 10, model_args=data))
    state = jit(lambda state: kernel.sample(state, data, {}))(state)
    assert state.num_steps > 1
    return state.z, state.num_steps, state.potential_energy, state.adapt_state.step_size


SLOW = [
    pytest.param(p, marks=pytest.mark.slow)
    for p in (flax_linen, flax_nnx, diffrax_gradient, diffrax_implicit_batch, numpyro_nuts)
]


@pytest.mark.parametrize("program", [equinox, diffrax_solve, *SLOW])
def test_same_as_jax(program):
    with jax.default_matmul_precision("highest"):  # TF32 would hide a small fault
        assert_close(program(hlo_jit), program(jax.jit), tolerance=5e-4)
