"""Loops agree with JAX, and run inside one kernel where they should."""

import jax
import numpy as np
import pytest

from hlo.backends.compile import compile_module
from hlo.backends.runtime.program import Launch, While, launches
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.loops import batching
from hlo.passes.options import Options
from hlo.passes.pipeline import simplify
from hlo.text.parser import parse
from hlo.verifier import verify
from tests.memory.loop_cases import CASES, Case, normal
from tests.options import for_h100

LARGE = 100_003  # too many items to cooperate, so they must be shown to be independent


def compiled(case: Case, backend: str, options: Options | None = None):
    return compile_module(parse(trace_to_hlo(case.fn, *case.args)), backend, options)


def assert_agrees(case: Case, executable) -> None:
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(case.fn)(*case.args))
    for got, want in zip(executable(*jax.tree.leaves(case.args)), expected, strict=True):
        tolerance = {"bfloat16": 1e-2, "float32": 2e-4}.get(want.dtype.name, 0)
        np.testing.assert_allclose(got.astype(float), np.asarray(want, float), rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("backend", "items"),
    [
        ("triton-interpreter", 37),
        ("cpu", 1003),
        pytest.param("triton", 37, marks=pytest.mark.gpu),
        pytest.param("triton", LARGE, marks=pytest.mark.gpu),
    ],
)
def test_loop_agrees_with_jax(name, backend, items):
    case = CASES[name](items)
    executable = compiled(case, backend)
    assert_agrees(case, executable)
    in_kernel = case.in_kernel and not (backend == "cpu" and case.cooperates)
    assert all(isinstance(step, Launch) for step in executable.program.steps) == in_kernel


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name](2).in_kernel])
def test_a_large_batch_still_runs_in_a_kernel(name):
    program = compiled(CASES[name](LARGE), "triton-interpreter").program
    assert all(isinstance(step, Launch) for step in program.steps)


def test_strict_numerics_keep_the_order_of_a_running_sum():
    case = CASES["gradient_with_shared_parameters"](37)
    executable = compiled(case, "triton-interpreter", Options(numerics="strict"))
    assert not any(code.name.endswith("_sum") for code in executable.program.codes)
    assert_agrees(case, executable)


def test_a_stacked_output_is_not_cleared_first():
    assert len(compiled(CASES["scalar_scan"](1), "triton-interpreter").program.steps) == 1


def test_a_loop_of_kernels_copies_nothing_on_a_trip():
    steps = compiled(CASES["matrix_state_is_unrolled"](1), "triton-interpreter").program.steps
    (loop,) = (step for step in steps if isinstance(step, While))
    assert loop.trip_count == 4
    assert not any("copy" in launch.code.name for launch in launches(loop.body))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_batches_its_products_a_chunk_at_a_time(reverse, monkeypatch):
    def fn(w, xs):
        return jax.lax.scan(
            lambda h, x: (0.5 * h + x @ w, h * x[0, 0]), np.zeros((2, 5), np.float32), xs, reverse=reverse
        )

    monkeypatch.setattr(batching, "_CHUNK_BYTES", 10 * 2 * 5 * 4)
    case = Case(fn, (normal(3, 5), normal(27, 2, 3)))
    module = parse(trace_to_hlo(case.fn, *case.args))
    simplify(module, for_h100())
    verify(module)
    assert [op.dims for c in module.computations() for op in c.instructions if op.opcode == "dot"] in (
        [(9, 2, 5)],
        [(18, 5)],
    )
    assert_agrees(case, compile_module(module, "interpreter", optimize=False))


def test_a_data_dependent_loop_makes_several_trips_for_each_test():
    steps = compiled(CASES["large_items_stop_by_themselves"](1), "triton-interpreter").program.steps
    (loop,) = (step for step in steps if isinstance(step, While))
    assert not loop.condition
    assert len(loop.body) >= 4 * len(set(loop.body))
