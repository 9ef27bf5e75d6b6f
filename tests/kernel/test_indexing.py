"""The index algebra against enumeration."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hlo.indexing import Division, Var, constant, delinearize, linearize

VARIABLES = Var("a", 0, 11), Var("b", 0, 3), Var("c", -2, 4)
GRID = dict(zip(VARIABLES, np.meshgrid(*(np.arange(v.low, v.high + 1) for v in VARIABLES), indexing="ij")))
SMALL = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)


def both(operation):
    """Applies one operation to a pair of an expression and its values, for each operand."""
    return lambda *pairs: tuple(operation(*side) for side in zip(*pairs))


def grow(pairs):
    numbers = SMALL.map(lambda n: (n, n))
    return st.one_of(
        st.builds(both(lambda x, y: x + y), pairs, pairs),
        st.builds(both(lambda x, y: x - y), pairs, pairs),
        st.builds(both(lambda x, n: x * n), pairs, numbers),
        st.builds(both(lambda x, n: x // n), pairs, numbers),
        st.builds(both(lambda x, n: x % n), pairs, numbers),
        st.builds(both(lambda x, n: x // n * n + x % n), pairs, numbers),
        st.builds(both(lambda x, n, m: x // n % m * n + x % n), pairs, numbers, numbers),
    )


LEAVES = st.sampled_from(VARIABLES).map(lambda v: (v.expr, GRID[v])) | st.integers(-9, 30).map(
    lambda n: (constant(n), n)
)
EXPRESSIONS = st.recursive(LEAVES, grow, max_leaves=8)


def values(expr, grid=GRID):
    total = expr.offset
    for atom, coefficient in expr.terms:
        if isinstance(atom, Division):
            base = values(atom.base, grid)
            assert np.min(base) >= 0
            total = total + coefficient * (base % atom.divisor if atom.remainder else base // atom.divisor)
        else:
            total = total + coefficient * grid[atom]
    return total


@seeded
@given(EXPRESSIONS)
def test_simplified_form_has_the_same_values_within_its_range(pair):
    expr, expected = pair
    assert np.all(values(expr) == expected)
    assert np.all(expr.evaluate(GRID) == expected)
    assert expr.low <= np.min(expected) and np.max(expected) <= expr.high


@seeded
@given(EXPRESSIONS, EXPRESSIONS)
def test_substitution(outer, inner):
    a, replacement = VARIABLES[0], inner[0] % 12
    assert np.all(values(outer[0].substitute({a: replacement})) == values(outer[0], GRID | {a: inner[1] % 12}))


@seeded
@given(st.lists(st.integers(1, 7), max_size=5))
def test_reshape_and_its_inverse_cancel(dims):
    position = Var("i", 0, math.prod(dims) - 1).expr
    assert linearize(delinearize(position, dims), dims) == position


def test_blocks_and_lanes_leave_divisions():
    block, lane = Var("block", 0, 99), Var("lane", 0, 63)
    position = block.expr * 64 + lane.expr
    for expr, stride in zip((position // 256, position % 256), (0, 1)):
        assert expr.stride(lane) == stride


def test_delinearize_is_row_major():
    dims = 2, 1, 3, 2
    for position, expected in enumerate(itertools.product(*map(range, dims))):
        assert tuple(expr.offset for expr in delinearize(constant(position), dims)) == expected
