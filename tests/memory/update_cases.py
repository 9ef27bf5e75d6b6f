"""Loops that change a little of a large array on each trip. Each takes the array's length and a number of trips."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.memory.loop_cases import Case, normal

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def places(*shape, below):
    """With repeats, and with some that are negative or out of range."""
    found = np.random.default_rng(below).integers(0, min(below, 6), shape, dtype=np.int32)
    found.flat[::5] = below - 1
    found.flat[3::7] = -2
    found.flat[4::9] = below + 3
    return found


@case
def in_a_nested_loop(n):
    def fn(x, table):
        def row(i, t):
            t = t.at[i, 0].add(t[i - 1, 3])
            t = lax.fori_loop(1, 5, lambda j, t: t.at[i, j].set(0.5 * t[i, j - 1] + x[j] * t[i - 1, j]), t)
            t = t.at[i, 5].set(t[i, 4] - t[i, 0])
            t = lax.fori_loop(0, i, lambda j, t: t.at[j, 6].add(t[i, 5]), t)
            return t.at[0, 7].add(t[i - 1, 6])

        return lax.fori_loop(1, 7, row, table)

    return Case(fn, (normal(8), normal(n, 8)))


@case
def with_a_read_from_before_an_inner_loop(n):
    def fn(x):
        def outer(i, state):
            t, total = state
            before = t[i + 1]
            t = lax.fori_loop(0, 4, lambda j, t: t.at[i + j].add(1), t)
            return t, total * 0.5 + before * t[i + 1]

        return lax.fori_loop(0, 6, outer, (x, 0.0))

    return Case(fn, (normal(n),))


@case
def under_a_cond(n):
    def fn(x):
        def step(i, state):
            count, kept = state
            return lax.cond(x[i] > 0, lambda: (count + 1, kept.at[count].set(x[i])), lambda: state)

        return lax.fori_loop(0, 20, step, (0, jnp.zeros(n)))

    return Case(fn, (normal(20),))


@case
def under_a_switch(n):
    def fn(x, which):
        def step(i, t):
            t = t.at[0].add(1)
            cases = [lambda: t.at[i].set(t[0]), lambda: t, lambda: t.at[i + 1].multiply(2).at[2].add(t[i])]
            t = lax.switch(which[i], cases)
            return t.at[1].add(t[i + 1])

        return lax.fori_loop(0, 20, step, x)

    return Case(fn, (normal(n), places(20, below=3)))


@case
def under_a_where(n):
    def fn(x, at):
        return lax.fori_loop(0, 20, lambda i, t: jnp.where(x[i] > 0, t, t.at[at[i]].add(x[i])), x)

    return Case(fn, (normal(n), places(20, below=n)))


@case
def twice_in_a_trip(n):
    def fn(at):
        return lax.fori_loop(0, 20, lambda i, t: t.at[at[i]].add(1).at[i].multiply(3), jnp.ones(n, int))

    return Case(fn, (places(20, below=n),))


@case
def at_places_that_may_repeat(n):
    def fn(x, at):
        return lax.fori_loop(0, 9, lambda i, t: t.at[at[i]].add(t[i] + x[:4]), x)

    return Case(fn, (normal(n), places(9, 4, below=n)))


@case
def through_a_reshape(n):
    def fn(x, at):
        def step(i, t):
            t = t.at[i].multiply(0.5)
            return t.reshape(-1).at[at[i]].add(t[1, 2]).reshape(t.shape)

        return lax.fori_loop(0, 20, step, x)

    return Case(fn, (normal(n, 3), places(20, below=3 * n)))


@case
def in_a_mapped_while(n):
    def fn(count, t):
        return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1].at[s[0]].add(s[1][s[0] - 1])), (0, t))

    return Case(jax.vmap(fn), (np.arange(37, dtype=np.int32) % 9, normal(37, n)))


def _lookup(read, n, ids):
    def loss(table, ids):
        def step(h, i):
            return (lax.scan(step, h, i)[0] if i.ndim > 0 else jnp.tanh(read(h, table, i))), None

        return lax.scan(step, jnp.zeros(4), ids)[0].sum()

    return Case(jax.grad(loss), (normal(n, 4) / 4, ids))


@case
def gradient_of_a_lookup(n):
    return _lookup(lambda h, table, i: h + table[i], n, places(12, below=n))


@case
def gradient_of_several_lookups(n):
    def read(h, table, i):
        return (
            h + jnp.take(table, i, 0, mode="clip") * table[3] + table.reshape(-1)[i] + table[jnp.stack([i, 2])].sum(0)
        )

    return _lookup(read, n, places(12, below=n))._replace(cooperates=True)


@case
def gradient_of_a_lookup_in_a_nested_loop(n):
    return _lookup(lambda h, table, i: h + table[i], n, places(4, 3, below=n))


@case
def gradient_of_a_lookup_under_a_cond(n):
    def read(h, table, i):
        return lax.cond(i % 2 == 0, lambda: h + table[i], lambda: 0.9 * h)

    return _lookup(read, n, places(12, below=n))


@case
def beside_a_large_product(n):
    def fn(h, w, t, at):
        def step(i, state):
            h = jnp.tanh(jnp.dot(state[0], w, precision="highest"))
            t = jnp.where(h[0, 0] > 0, state[1].at[i].set(h[0]).at[at[i]].add(h).at[i + 2].multiply(h[1]), state[1])
            return h + t[i - 1], t.reshape(-1).at[i].add(t[3, 3]).reshape(t.shape)

        return lax.fori_loop(0, 9, step, (h, t))

    return Case(fn, (normal(2, 300), normal(300, 300) / 20, normal(n, 300), places(9, 2, below=n)), in_kernel=False)
