"""Each family of ops on an array of more than 2**31 elements, which is made on the device and really stored."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo import parse
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Module

HEIGHT, WIDTH = 65_600, 32_800
SIZE = HEIGHT * WIDTH
DOWN, ACROSS = (np.arange(HEIGHT) % 113).astype(np.uint8), (np.arange(WIDTH) % 127).astype(np.uint8)
ROWS = np.array([HEIGHT - 1, 0, HEIGHT - 7])
PICKED = DOWN[ROWS, None] + ACROSS
TOTAL = int(DOWN.sum()) * WIDTH + int(ACROSS.sum()) * HEIGHT
stored = lax.optimization_barrier

# A function of the array and ROWS, and its value worked out from the two vectors.
CASES: dict[str, tuple[Callable[..., Any], Any]] = {
    "elementwise": (lambda x, i: stored(x * 3 + 1)[i], PICKED * 3 + 1),
    "transpose": (lambda x, i: stored(x.T)[-1], DOWN + ACROSS[-1]),
    "reverse": (lambda x, i: stored(x[::-1, ::-1])[0], PICKED[0, ::-1]),
    "pad": (lambda x, i: stored(jnp.pad(x, 1))[-2], np.pad(PICKED[0], 1)),
    "concatenate": (lambda x, i: stored(jnp.concatenate([x[:9], x]))[-1], PICKED[0]),
    "row_sum": (lambda x, i: x.sum(1, np.int64), DOWN.astype(np.int64) * WIDTH + int(ACROSS.sum())),
    "column_maximum": (lambda x, i: x.max(0), DOWN.max() + ACROSS),
    "whole_sum": (lambda x, i: x.sum(dtype=np.int64), TOTAL),
    "flat_argmax": (lambda x, i: stored(x.at[i[0], 5].set(255)).reshape(-1).argmax(), SIZE - WIDTH + 5),
    "flat_slice": (lambda x, i: lax.dynamic_slice(x.reshape(-1), (i[0] * WIDTH,), (WIDTH,)), PICKED[0]),
    "flat_gather": (lambda x, i: x.reshape(-1)[i * WIDTH + 3], PICKED[:, 3]),
    "scatter": (lambda x, i: stored(x.at[i].add(x[i], unique_indices=True))[i], PICKED * 2),
    "running_maximum": (lambda x, i: stored(lax.cummax(x, 1))[i], np.maximum.accumulate(PICKED, 1)),
    "window": (
        lambda x, i: stored(lax.reduce_window(x, np.uint8(0), lax.max, (1, 2), (1, 1), "VALID"))[i],
        np.maximum(PICKED[:, 1:], PICKED[:, :-1]),
    ),
    "dot": (
        lambda x, i: jnp.dot(x.astype(np.int8), jnp.ones((WIDTH, 16), np.int8), preferred_element_type=np.int32)[:, 0],
        np.array([(value + ACROSS).astype(np.int8).sum() for value in range(113)])[DOWN],
    ),
}


def module_of(name: str) -> Module:
    def function(down: Any, across: Any, rows: Any) -> Any:
        return CASES[name][0](stored(down[:, None] + across), rows)

    with jax.enable_x64(True):
        return parse(trace_to_hlo(function, DOWN, ACROSS, ROWS))


@pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", CASES)
def test_the_far_end_is_right(name: str, backend: str) -> None:
    executable = compile_module(module_of(name), backend)
    assert executable.program is not None
    assert executable.program.arena_bytes >= SIZE
    np.testing.assert_array_equal(executable(DOWN, ACROSS, ROWS)[0], CASES[name][1])
