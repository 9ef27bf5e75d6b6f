"""Loops whose items have wide arrays and small products. Each takes the items, the width and the trips."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def normal(*shape, dtype=np.float32):
    """Matrices keep the size of what they multiply."""
    values = np.random.default_rng(shape).standard_normal(shape)
    return (values / np.sqrt(shape[-2]) if len(shape) > 1 else values).astype(dtype)


def rows(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@case
def gru(items, width, trips, dtype=np.float32):
    def fn(h, xs, w, u):
        def step(h, x):
            (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w, 3, -1), jnp.split(h @ u, 3, -1)
            z = jax.nn.sigmoid(xz + hz)
            h = z * h + (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            return h, h

        return lax.scan(step, h, xs)

    arrays = rows(items, width), rows(trips, items, 12), normal(12, 3 * width), normal(width, 3 * width)
    return fn, tuple(x.astype(dtype) for x in arrays)


@case
def gru_bf16(items, width, trips):
    return gru(items, width, trips, jnp.bfloat16)


@case
def rnn_gradient(items, width, trips):
    def loss(u, h, xs):
        return (lax.scan(lambda h, x: (jnp.tanh(h @ u + x),) * 2, h, xs)[1] ** 2).sum()

    return jax.grad(loss, (0, 1)), (normal(width, width), rows(items, width), rows(trips, items, width))


@case
def policy_rollout(items, width, trips):
    def fn(state, a, b, c):
        def step(state, _):
            logits = jnp.tanh(jnp.tanh(state @ a) @ b) @ c
            push = jax.nn.softmax(logits) @ jnp.array([-1.0, 0.0, 1.0])
            return 0.9 * state + 0.1 * jnp.sin(state[:, ::-1] + push[:, None]), logits.max(1)

        return lax.scan(step, state, length=trips)

    return fn, (rows(items, 4), normal(4, width), normal(width, width), normal(width, 3))


@case
def langevin_chains(items, width, trips):
    """A logistic regression, whose data are too long for a tile."""

    def fn(w, x, y):
        def energy(w):
            return jnp.mean(jnp.logaddexp(0.0, x @ w) - y * (x @ w))

        def step(w, _):
            value, slope = jax.vmap(jax.value_and_grad(energy))(w)
            return w - slope, value

        return lax.scan(step, w, length=trips)

    return fn, (rows(items, width) / 4, rows(300, width), rows(300) > 0)


@case
def runge_kutta(items, width, trips):
    """The field takes the time beside the state."""

    def fn(y, a, b):
        def field(t, y):
            return jnp.tanh(jnp.concatenate([jnp.full((items, 1), t), y], 1) @ a) @ b

        def step(i, y):
            return y + 0.1 * field(0.1 * i + 0.05, y + 0.05 * field(0.1 * i, y))

        return lax.fori_loop(0, trips, step, y)

    return fn, (rows(items, 20), normal(21, width), normal(width, 20))


@case
def own_matrices(items, width, trips):
    def fn(a, v):
        return lax.fori_loop(0, trips, lambda _, v: (u := jnp.tanh(a @ v)) / jnp.linalg.norm(u), v)

    return jax.vmap(fn), (normal(items, width, width), rows(items, width))


@case
def newton_schulz(items, width, trips):
    def fn(x):
        return lax.fori_loop(0, trips, lambda _, x: 1.5 * x - 0.5 * (x @ x.T) @ x, x / 3)

    return jax.vmap(fn), (normal(items, width, width),)


@case
def viterbi(items, width, trips):
    def fn(scores, moves):
        def step(best, score):
            options = best[:, None] + moves
            return options.max(0) + score, options.argmax(0)

        return lax.scan(step, scores[0], scores)

    return jax.vmap(fn, (0, None)), (rows(items, trips, width), rows(width, width))


@case
def one_sequence(items, width, trips):
    def fn(h, u, xs):
        def step(h, x):
            h = jnp.tanh(h @ u + x) + 0.1 * jnp.roll(h, 1) + 0.1 * h[3]
            return h, h.sum()

        return lax.scan(step, h, xs)

    return fn, (rows(width), normal(width, width), rows(trips, width))


@case
def until_each_settles(items, width, trips):
    def fn(x, u):
        def step(state):
            count, h, _ = state
            new = jnp.tanh(h @ u / 3 + x)
            return count + 1, new, jnp.abs(new - h).max()

        return lax.while_loop(lambda state: state[2] > 1e-5, step, (0, x, 1.0))[1]

    return jax.vmap(fn, (0, None)), (rows(items, width), normal(width, width))


@case
def crf_gradient(items, width, trips):
    """All the sequences add to the gradient of one table."""

    def partition(moves, scores):
        def step(alpha, score):
            return jax.nn.logsumexp(alpha[:, :, None] + moves, axis=1) + score, None

        return jax.nn.logsumexp(lax.scan(step, scores[0], scores)[0], axis=1).sum()

    return jax.grad(partition, (0, 1)), (rows(width, width), rows(trips, items, width))


@case
def running_loss(items, width, trips):
    def fn(h, u, ys):
        def step(state, y):
            h = jnp.tanh(state[0] @ u)
            return (h, state[1] + jnp.mean((h - y) ** 2), state[2] + h.sum(0)), None

        return lax.scan(step, (h, 1.0, u[0]), ys)[0]

    return fn, (rows(items, width), normal(width, width), rows(trips, items, width))
