"""The GPU kernels of sorts and scans at full size, checked without a GPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pytest

import hlo
from hlo.backends.runtime.program import TritonCode, launches
from hlo.backends.triton.toolchain.build import build
from hlo.frontends.jax.tracing import trace_to_hlo


def _kernels(function: Callable[..., Any], *dims: int) -> list[TritonCode]:
    program = hlo.compile(trace_to_hlo(function, jax.ShapeDtypeStruct(dims, jnp.float32)), "triton").program
    assert program is not None
    return [launch.code for launch in launches(program.steps) if isinstance(launch.code, TritonCode)]


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (lambda x: jnp.cumsum(jax.nn.softmax(x), 1) < 0.9, (4096, 1000)),
        (lambda x: jnp.sort(abs(x)) * 2, (65536, 16)),
    ],
    ids=["scan", "sort"],
)
def test_a_short_row_is_one_kernel_with_its_neighbours(function: Callable[..., Any], dims: tuple[int, ...]) -> None:
    (binary,) = build(_kernels(function, *dims))
    assert "ld.global.v4" in binary.ptx
    assert not binary.spill_bytes


def test_the_levels_of_a_long_sort_share_kernels() -> None:
    sorts = [code for code in _kernels(jnp.sort, 1 << 20) if "sort" in code.name]
    assert len(sorts) == 9
    assert len(set(sorts)) <= 4


def test_a_long_scan_makes_two_passes_over_its_input() -> None:
    assert sum(code.grid > 1000 for code in _kernels(jnp.cumsum, 1 << 26)) == 2
