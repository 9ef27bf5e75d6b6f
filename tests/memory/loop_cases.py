"""JAX loops of every kind that we treat specially. Each case gives a function, its arguments, and how it must run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Case(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    in_kernel: bool = True  # whether no loop is left for the launcher
    cooperates: bool = False  # its items need one another, which only GPU kernels provide for


CASES: dict[str, Callable[[int], Case]] = {}


def case(build):
    """`build` takes the size of the batch."""
    CASES[build.__name__] = build
    return build


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@case
def fixed_trips(n):
    def swing(angle, speed):
        return lax.fori_loop(0, 9, lambda _, s: (s[0] + 0.1 * s[1], s[1] - 0.1 * jnp.sin(s[0])), (angle, speed))

    return Case(jax.vmap(swing), (normal(n), normal(n)[::-1]))


@case
def trips_from_an_argument(n):
    def fn(a, b, count, none):
        def swap(_, s):
            return s[1], s[0] + s[1], s[3], s[2]

        return lax.fori_loop(0, count, swap, (a, b, a, b)), lax.fori_loop(0, none, swap, (a, b, a, b))

    return Case(fn, (np.arange(n, dtype=np.int32), np.ones(n, np.int32), np.int32(7), np.int32(0)))


@case
def each_item_stops_by_itself(n):
    def collatz(x):
        def step(s):
            return lax.cond(s[0] % 2 == 0, lambda x: x // 2, lambda x: 3 * x + 1, s[0]), s[1] + 1

        return lax.while_loop(lambda s: (s[0] > 1) & (s[1] < 12), step, (x, 0))

    return Case(jax.vmap(collatz), (np.arange(n, dtype=np.int32),))


def flagged(x, wants, first=None):
    """Collatz's map in the loop that Equinox writes: a flag for each item, and a count of trips for them all."""

    def step(s):
        trips, going, x = s
        new = jnp.where(x % 2 == 0, x // 2, 3 * x + 1)
        return trips + 1, going & wants(new), jnp.where(going, new, x)

    start = 0, wants(x) if first is None else first, x
    return lax.while_loop(lambda s: jnp.any(wants(s[2])) & (s[0] < 12), step, start)


def early_and_late(n):
    """Whole CTAs finish at once, before the last item does."""
    return np.int32([2] * (n - 3) + [1, 8, 27])


@case
def items_keep_their_own_flags(n):
    def fn(x):
        return lax.fori_loop(0, 2, lambda _, x: flagged(x, lambda x: x > 1)[2] + 3, x), flagged(x, lambda x: x > 2)[1:]

    return Case(fn, (early_and_late(n),))


@case
def trips_of_all_items_are_read(n):
    return Case(lambda x: flagged(x, lambda x: x > 1), (early_and_late(min(n, 3000)),), cooperates=True)


@case
def flags_start_as_something_else(n):
    def fn(x):
        return flagged(x, lambda x: x > 1, first=x > 0)[2]

    return Case(fn, (np.ones(min(n, 3000), np.int32),), cooperates=True)


@case
def flags_come_from_other_items(n):
    def fn(x):
        return flagged(x, lambda x: x[::-1] > 1)[2]

    return Case(fn, (early_and_late(min(n, 3000)),), cooperates=True)


@case
def two_batch_axes(n):
    def escape(re, im):
        def step(s):
            return s[0] * s[0] - s[1] * s[1] + re, 2 * s[0] * s[1] + im, s[2] + 1

        return lax.while_loop(lambda s: (s[0] * s[0] + s[1] * s[1] < 4) & (s[2] < 5), step, (re, im, 0))[2]

    quarters = np.arange(n, dtype=np.float32) % 16 / 4 - 2
    return Case(jax.vmap(jax.vmap(escape, (0, None)), (None, 0)), (quarters, np.float32([0, 0.5, 1])))


@case
def scalar_loop(n):
    def fn(x):
        def step(s):
            return lax.switch(s[1] % 3, [lambda x: x * 1.5, lambda x: x + 1, lambda x: x - 0.5], s[0]), s[1] + 1

        return lax.while_loop(lambda s: s[0] < 20, step, (x, 0))

    return Case(fn, (np.float32(1),))


@case
def scalar_scan(n):
    def smooth(level, x):
        level = 0.9 * level + 0.1 * jnp.abs(x - level)
        return level, level

    return Case(lambda xs: lax.scan(smooth, jnp.float32(0), xs), (normal(37),))


@case
def stacked_inputs_and_outputs(n):
    def fn(h, xs):
        def cell(s, x):
            return (0.5 * s[0] + x, s[1] + 0.25), (s[0] > 0, s[0].astype(jnp.bfloat16), s[1])

        return lax.scan(cell, (h, 0.0), xs, reverse=True)

    return Case(fn, (normal(n), normal(19, n)))


@case
def small_vectors(n):
    def lorenz(x, xs, mix):
        def step(x, noise):
            slope = jnp.stack([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - x[2]])
            x = x + 0.01 * slope + 0.1 * mix @ noise
            return x / jnp.linalg.norm(x), (x, jnp.argmax(noise), x[jnp.argmin(noise)])

        return lax.scan(step, x, xs)

    return Case(jax.vmap(lorenz, (0, 0, None)), (normal(n, 3), normal(n, 10, 3), normal(3, 3)))


@case
def gradient_with_shared_parameters(n):
    def loss(weights, h, xs):
        def cell(h, x):
            h = jnp.tanh(h @ weights[0] + weights[1][0] * x + weights[1][1])
            return h, h

        return jnp.mean(lax.scan(cell, h, xs)[1] ** 2)

    return Case(jax.value_and_grad(loss, (0, 1, 2)), ((normal(2, 2), normal(2)), normal(n, 2), normal(10, n, 2)))


@case
def nested_loops(n):
    def orbit(x):
        def save(x, _):
            x = lax.fori_loop(0, 3, lambda i, x: jnp.cos(x) + 0.1 * i, x)
            x = lax.while_loop(lambda x: x < 3, lambda x: x + 1.25, x)
            return x, x

        return lax.scan(save, x, length=9)

    return Case(jax.vmap(orbit), (normal(n),))


@case
def table_filled_from_itself(n):
    def fill(table):
        return lax.fori_loop(2, 11, lambda i, t: t.at[i].set(t[i - 1] + 2 * t[i - 2]).at[0].set(i), table)

    def histogram(bins):
        return lax.fori_loop(0, 6, lambda i, counts: counts.at[bins[i]].add(i), jnp.zeros(10, jnp.int32))

    table = np.arange(n * 12, dtype=np.int32).reshape(n, 12)
    return Case(lambda t: (jax.vmap(histogram)(t * t % 13), fill(t.T), t), (table,))


@case
def items_share_a_norm(n):
    def fn(x):
        return lax.while_loop(lambda x: jnp.linalg.norm(x) > 0.5, lambda x: x * 0.5 - 0.1 * x.mean(), x)

    return Case(fn, (normal(min(n, 3000)),), cooperates=True)


@case
def items_read_their_neighbours(n):
    def fn(u):
        return lax.fori_loop(0, 7, lambda _, u: 0.5 * u + 0.25 * (jnp.roll(u, 1) + jnp.pad(u[1:], (0, 1))), u)

    return Case(fn, (normal(min(n, 3000)),), cooperates=True)


@case
def insertion_sort(n):
    def insert(i, xs):
        def shift(s):
            xs, j = s
            return xs.at[j].set(xs[j - 1]).at[j - 1].set(xs[j]), j - 1

        return lax.while_loop(lambda s: (s[1] > 0) & (s[0][s[1] - 1] > s[0][s[1]]), shift, (xs, i))[0]

    return Case(lambda xs: lax.fori_loop(1, len(xs), insert, xs), (normal(10),))


@case
def matrix_state_is_unrolled(n):
    def fn(h, w, xs):
        def cell(s, x):
            h = jnp.tanh(jnp.dot(s[0], w, precision="highest") + x + s[1])
            return (h, s[0]), h[:, 0]

        return lax.scan(cell, (h, h), xs)

    return Case(fn, (normal(2, 260), normal(260, 260) / 40, normal(35, 2, 260)), in_kernel=False)


@case
def large_items_stop_by_themselves(n):
    def shrink(x, w):
        return lax.while_loop(lambda x: jnp.sum(x * x) > 1, lambda x: jnp.dot(x, w, precision="highest"), x)

    scales = np.float32([[1], [0.01], [30]])
    return Case(jax.vmap(shrink, (0, None)), (normal(3, 260) * scales, normal(260, 260) / 80), in_kernel=False)
