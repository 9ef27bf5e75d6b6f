"""Factorisations as loops over whole matrices. They serve any size and type, where no routine does."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlo import dtypes
from hlo.passes.expand.expression import Expr, concatenate, counted_loop, where, while_loop
from hlo.passes.expand.linear_algebra import conjugate, matrix_product, real_part
from hlo.passes.expand.matrices.scalars import (
    Rotation,
    binade,
    nan_where,
    over,
    reflector,
    rotation,
    size_of,
    squared,
)

MOST_SWEEPS = 40  # Jacobi's method usually takes under 10


def _beside(value: Expr, like: Expr) -> Expr:
    """`value`, which has the leading dimensions of `like`, in all of them."""
    return value.broadcast(like.dims, range(value.rank))


def _outer(column: Expr, row: Expr) -> Expr:
    return column.repeat(-1, row.dims[-1]) * row.repeat(-2, column.dims[-1])


def _picked(mask: Expr, x: Expr, dimension: int) -> Expr:
    return where(mask, x, 0).reduce("add", 0, [dimension])


def _is_diagonal(a: Expr) -> Expr:
    return a.positions(-1).equals(a.positions(-2))


def _identity(a: Expr) -> Expr:
    return where(_is_diagonal(a), a.like(1), 0)


def lu(a: Expr) -> Sequence[Expr]:
    rows, rank = a.dims[-2], min(a.dims[-2:])

    def step(k: Expr, a: Expr, pivots: Expr, order: Expr) -> Sequence[Expr]:
        number, size = order.positions(-1), size_of(a.at(-1, k))
        size = where((number >= k) & size.equals(size), size, -1)
        is_largest = size.equals(_beside(size.reduce("maximum", -1, [-1]), size)) & (number >= k)
        chosen = where(is_largest, number, rows).reduce("minimum", rows, [-1])

        def swapped(x: Expr, dimension: int) -> Expr:
            is_chosen = x.positions(dimension).equals(_beside(chosen, x))
            old, new = (y.repeat(dimension, rows) for y in (x.at(dimension, k), _picked(is_chosen, x, dimension)))
            return where(x.positions(dimension).equals(k), new, where(is_chosen, old, x))

        a = swapped(a, -2)
        column, row = a.at(-1, k), a.at(-2, k)
        pivot = _beside(row.at(-1, k), column)
        column = column / where(pivot.equals(0), 1, pivot)
        below = where(a.positions(-1).equals(k), column.repeat(-1, a.dims[-1]), a - _outer(column, row))
        a = where((a.positions(-2) > k) & (a.positions(-1) >= k), below, a)
        return a, pivots.set_at(-1, k, chosen), swapped(order, -1)

    order = a.at(-1, 0).positions(-1)
    return counted_loop(rank, [a, order.slice(-1, 0, rank), order], step)


def _reflected(a: Expr, k: Expr, tail: Expr, scale: Expr) -> Expr:
    vector = where(tail.positions(-1) > k, tail, tail.positions(-1).equals(k).convert(tail.dtype))
    weights = _picked(a.positions(-2) >= k, conjugate(vector).repeat(-1, a.dims[-1]) * a, -2)
    return where(a.positions(-2) >= k, a - _outer(vector, weights * _beside(scale, weights)), a)


def qr(a: Expr) -> Sequence[Expr]:
    def step(k: Expr, a: Expr, scales: Expr) -> Sequence[Expr]:
        column = a.at(-1, k)
        number = column.positions(-1)
        unit = binade(where(number >= k, size_of(column), 0).reduce("maximum", 0, [-1]))
        tail_squares = _picked(number > k, squared(over(column, _beside(unit, column))), -1)
        head, scale, divisor = reflector(column.at(-1, k), tail_squares, unit)
        tail = column / _beside(divisor, column)
        a = where(a.positions(-1) > k, _reflected(a, k, tail, conjugate(scale)), a)
        column = where(number > k, tail, where(number.equals(k), _beside(head, column), column))
        return a.set_at(-1, k, column), scales.set_at(-1, k, scale)

    rank = min(a.dims[-2:])
    return counted_loop(rank, [a, a.at(-1, 0).slice(-1, 0, rank).like(0)], step)


def householder_product(a: Expr, scales: Expr) -> Expr:
    def step(done: Expr, q: Expr, a: Expr, scales: Expr) -> Sequence[Expr]:
        k = (scales.dims[-1] - 1) - done
        return _reflected(q, k, a.at(-1, k), scales.at(-1, k)), a, scales

    return counted_loop(scales.dims[-1], [_identity(a), a, scales], step)[0]


def _partners(x: Expr, step: Expr, dimension: int = -1) -> Expr:
    """In each step of a sweep, i is paired with (step - i) mod n. So each pair meets once."""
    size, dimension = x.dims[dimension], dimension % x.rank
    backwards = x.apply("reverse", dimensions=(dimension,))
    starts = [(size - 1) - step if dim == dimension else step.scalar(0) for dim in range(x.rank)]
    return concatenate([backwards, backwards], dimension).apply("dynamic-slice", *starts, dynamic_slice_sizes=x.dims)


def _rotation(step: Expr, diagonal: Expr, coupling: Expr) -> Rotation:
    """For each column, with its partner. Both work from one value of the coupling, so that they agree."""
    own = diagonal.positions(-1)
    other = _partners(own, step)
    coupling = where(own < other, coupling, where(own > other, conjugate(_partners(coupling, step)), 0))
    return rotation(diagonal, _partners(diagonal, step), coupling, own < other)


def _rotated(a: Expr, step: Expr, turn: Rotation) -> Expr:
    return Rotation(*(x.repeat(-2, a.dims[-2]) for x in turn)).first(a, _partners(a, step))


def _swept(state: Sequence[Expr], step: Callable[..., Sequence[Expr]], goes_on: Callable[[Expr], Expr]) -> list[Expr]:
    """Sweeps while `goes_on` is true anywhere for the first matrix of the state."""

    def proceed(count: Expr, a: Expr, *_: Expr) -> Expr:
        return (count < MOST_SWEEPS) & goes_on(a).reduce("or", False, range(a.rank))

    def sweep(count: Expr, *state: Expr) -> Sequence[Expr]:
        return count + 1, *counted_loop(state[0].dims[-1], state, step)

    return while_loop([state[0].scalar(0, dtypes.S32), *state], proceed, sweep)[1:]


def _sorted(keys: Expr, values: Expr, matrices: Sequence[Expr]) -> Sequence[Expr]:
    """The values and the matrices' columns in the order of their keys. All are NaN if a key is not finite."""
    size = keys.dims[-1]
    other, own = keys.repeat(-1, size), keys.repeat(-2, size)
    is_before = (other < own) | (other.equals(own) & (own.positions(-2) < own.positions(-1)))
    moves = is_before.convert(dtypes.S32).reduce("add", 0, [-2]).repeat(-1, size).equals(own.positions(-1))
    results = [
        _picked(moves, values.repeat(-1, size), -2),
        *(matrix_product(x, moves.convert(x.dtype)) for x in matrices),
    ]
    return list(map(partial(nan_where, ~keys.apply("is-finite").reduce("and", True, [-1])), results))


def _largest(a: Expr) -> Expr:
    return size_of(a).reduce("maximum", 0, [-2, -1])


def eigh(a: Expr, with_vectors: bool) -> Sequence[Expr]:
    epsilon = float(np.finfo(a.dtype.numpy).eps)

    def step(number: Expr, a: Expr, *vectors: Expr) -> Sequence[Expr]:
        is_pair = a.positions(-1).equals(_partners(a.positions(-2), number, -2))
        diagonal = _picked(_is_diagonal(a), real_part(a), -1)
        turn = _rotation(number, diagonal, _picked(is_pair, a, -1))
        rotated = _rotated(conjugate(_rotated(a, number, turn).swap(-1, -2)), number, turn)
        diagonal = (diagonal - turn.shift).convert(a.dtype).repeat(-1, a.dims[-1])
        return where(_is_diagonal(a), diagonal, where(is_pair, 0, rotated)), *(
            _rotated(x, number, turn) for x in vectors
        )

    def goes_on(a: Expr) -> Expr:
        return ~_is_diagonal(a) & (size_of(a) > _beside(_largest(a) * (epsilon / 4), a))

    a = where(a.positions(-2) >= a.positions(-1), a, conjugate(a.swap(-1, -2)))
    a = nan_where(~_largest(a).apply("is-finite"), a)
    a, *vectors = _swept([a, *[_identity(a)] * with_vectors], step, goes_on)
    values = _picked(_is_diagonal(a), real_part(a), -1)
    return _sorted(values, values, vectors)


def orthogonalize(a: Expr, with_vectors: bool) -> Sequence[Expr]:
    epsilon, (height, width) = float(np.finfo(a.dtype.numpy).eps), a.dims[-2:]

    def step(number: Expr, a: Expr, *vectors: Expr) -> Sequence[Expr]:
        coupling = (conjugate(a) * _partners(a, number)).reduce("add", 0, [-2])
        turn = _rotation(number, squared(a).reduce("add", 0, [-2]), coupling)
        return [_rotated(x, number, turn) for x in (a, *vectors)]

    def goes_on(a: Expr) -> Expr:
        norms = squared(a).reduce("add", 0, [-2]).apply("sqrt")
        gram = abs(matrix_product(conjugate(a.swap(-1, -2)), a))
        return ~_is_diagonal(gram) & (gram > _outer(norms, norms) * (2 * epsilon * math.sqrt(height)) + epsilon**3)

    unit = binade(_largest(a))
    a, *vectors = _swept([over(a, _beside(unit, a)), *[_identity(a.slice(-2, 0, width))] * with_vectors], step, goes_on)
    values = squared(a).reduce("add", 0, [-2]).apply("sqrt")
    return _sorted(-values, values * _beside(unit, values), [a, *vectors] if with_vectors else [])
