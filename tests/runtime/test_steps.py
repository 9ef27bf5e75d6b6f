"""Launches, loops and conditionals mean the same wherever a program runs."""

import random

import numpy as np
import pytest

from hlo.backends.runtime.launcher import graph
from hlo.backends.runtime.program import Conditional, Place, While
from hlo.errors import ArgumentError
from tests.runtime.programs import arena, assign, parameter, program, random_dataflow, result


def s32(*values):
    return np.array(values, np.int32)


def test_parameters_constants_arena_and_donation(runner):
    size = 1000
    x, y, table = (np.arange(size, dtype=np.int32) * step for step in (1, 3, 7))
    steps = [
        assign(runner.language, arena(256), "a + b", parameter(0), Place("constants", 0, 256), size),
        assign(runner.language, result(0), "a - b", arena(256), parameter(1), size),
        assign(runner.language, result(1), "a + b", result(0), parameter(1), size),
    ]
    described = program(steps, [4000] * 2, [4000] * 2, 4256, bytes(256) + table.tobytes(), aliases=[(1, 1)])
    first, second = runner.run(described, [x, y])
    np.testing.assert_array_equal(first.view(np.int32), x + table - y)
    np.testing.assert_array_equal(second.view(np.int32), x + table)
    np.testing.assert_array_equal(y, 3 * x)  # the caller's array survives its donation


def test_no_kernels_and_empty_arrays(runner):
    empty, same = runner.run(program([], [0, 4], [0, 4], aliases=[(1, 1)]), [s32(), s32(5)])
    assert empty.size == 0
    assert same.view(np.int32) == 5


def test_wrong_argument_size_is_refused(runner):
    steps = [assign(runner.language, result(0), "a + b", parameter(0), parameter(0))]
    with pytest.raises(ArgumentError, match="bytes"):
        runner.run(program(steps, [4], [4]), [s32(1, 2)])


def count_up(language, counter, by=None):
    return assign(language, counter, "a + b" if by else "a + 1", counter, by or counter)


def in_place(steps, count, arena_bytes=1024):
    """A program whose scalar parameters are all donated."""
    return program(steps, [4] * count, [4] * count, arena_bytes, aliases=[(i, i) for i in range(count)])


def scalars(runner, steps, *values):
    return [int(data.view(np.int32)[0]) for data in runner.run(in_place(steps, len(values)), [s32(v) for v in values])]


@pytest.mark.parametrize("trips", [0, 1, 5, 11, 12, 13])
def test_counted_loop(runner, trips, monkeypatch):
    monkeypatch.setattr(graph, "UNROLLED_NODES", 10)
    monkeypatch.setattr(graph, "NODES_PER_TRIP", 6)
    body = (count_up(runner.language, result(0)), count_up(runner.language, result(1), result(0)))
    assert scalars(runner, [While((), arena(0), body, trips)], 0, 0) == [trips, trips * (trips + 1) // 2]


def less_than(language, counter, limit, body, flag):
    return While((assign(language, flag, "a < b", counter, limit, result="pred"),), flag, tuple(body))


@pytest.mark.parametrize("limit", [-1, 0, 1, 9])
def test_while_loop(runner, limit):
    loop = less_than(runner.language, result(0), result(1), [count_up(runner.language, result(0))], arena(0))
    assert scalars(runner, [loop], 0, limit) == [max(limit, 0), limit]


@pytest.mark.parametrize(("selector", "expected"), [(0, 11), (1, 10), (2, 20), (3, 20), (-1, 20)])
def test_indexed_conditional(runner, selector, expected):
    branches = ((count_up(runner.language, result(1)),), (), (count_up(runner.language, result(1), result(1)),))
    assert scalars(runner, [Conditional(result(0), False, branches)], selector, 10) == [selector, expected]


def test_nested_control_flow(runner, monkeypatch):
    monkeypatch.setattr(graph, "UNROLLED_NODES", 4)
    monkeypatch.setattr(graph, "NODES_PER_TRIP", 2)
    language = runner.language
    outer, inner, total, limit = map(result, range(4))
    five_more = While((), arena(0), (count_up(language, total),), 5)
    inner_body = [
        count_up(language, inner),
        assign(language, arena(512), "a < b", limit, total, result="pred"),
        Conditional(arena(512), True, ((count_up(language, total, inner),), (five_more,))),
    ]
    outer_body = (
        count_up(language, outer),
        assign(language, inner, "a - b", outer, outer),
        less_than(language, inner, outer, inner_body, arena(256)),
    )
    expected = 0
    for i in range(1, 5):
        for j in range(1, i + 1):
            expected += j if expected > 17 else 5
    assert scalars(runner, [While((), arena(0), outer_body, 4)], 0, 0, 0, 17) == [4, 4, expected, 17]


@pytest.mark.parametrize("seed", range(3))
def test_branches_side_by_side_keep_the_order_of_reads_and_writes(runner, seed):
    described, values, expected = random_dataflow(runner.language, random.Random(seed))
    np.testing.assert_array_equal(runner.run(described, [values])[0].view(np.int32), expected)
