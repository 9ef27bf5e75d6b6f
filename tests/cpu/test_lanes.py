"""Accesses whose lanes are not consecutive in memory: permutations of a window, gathers and scatters."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.cpu.lanes import window
from hlo.dtypes import F32
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.indexing import Var
from hlo.kernel.ir import Buffer
from tests.cpu.programs import compiled


def irregular(x, table, places):
    return (
        x.ravel()[1::2],
        x.ravel()[::-3],
        x.ravel()[::-9],
        x + x[:, :1],
        x[:, 1:4] * table[:3],
        jnp.pad(x[:, :2], ((0, 0), (3, 2)), constant_values=7) + x[:, :1],
        table[places % len(table)],
        x.ravel()[places],
        x.reshape(-1, 7, 5).at[:, 2].set(x[::7] + 1),
    )


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64])
def test_every_lane_gets_its_own_element(dtype, vector_bits):
    random = np.random.default_rng(0)
    x, table = (random.integers(0, 120, shape).astype(dtype) for shape in ((203, 5), (11,)))
    arguments = x, table, random.integers(0, x.size, 301, np.int32)
    with jax.enable_x64():
        module, expected = hlo.parse(trace_to_hlo(irregular, *arguments)), irregular(*map(jnp.asarray, arguments))
    executable = compiled(module, threads=1, vector_bits=vector_bits)
    for got, want in zip(executable(*arguments), expected, strict=True):
        np.testing.assert_array_equal(got, np.asarray(want), strict=True)
    source = "".join(code.source for code in executable.program.codes)
    assert vector_bits == 128 or all(f"{verb}{8 * x.itemsize}(" in source for verb in ("pick", "gather"))


def test_a_window_holds_the_element_of_every_lane():
    random, lane, trip = Random(0), Var("lane", 0, 15), Var("trip", 0, 99)
    windows = 0
    for _ in range(300):
        position = trip.expr * 16 + lane.expr * random.choice([1, 1, 2, -1]) + random.randrange(15, 30)
        digits = position % random.randrange(2, 9), position // random.randrange(2, 9), position // 3 % 4, position
        address = sum((digit * random.randrange(-2, 4) for digit in digits), trip.expr)
        if near := window(address, Buffer("operand", 0, F32, 1 << 20), lane, [lane], 16):
            places = address.evaluate({trip: np.arange(100)[:, None], lane: np.arange(16)})
            offsets = places - places[:, :1] - near.below
            assert offsets.min() >= 0 and offsets.max() < near.length
            windows += 1
    assert windows > 100
