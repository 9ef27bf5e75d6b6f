"""Loops with wide state and small products run as one kernel and agree with JAX."""

import math

import jax
import numpy as np
import pytest

from hlo import marks
from hlo.backends.compile import compile_module
from hlo.backends.runtime.program import Launch
from hlo.backends.triton import loop_cost
from hlo.backends.triton.tuning import choose
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.loops.ir import LoopKernel
from hlo.passes.loops import fusion
from hlo.passes.options import Options
from hlo.text.parser import parse
from tests.memory.tiled_cases import CASES
from tests.properties.wide_loops import wide_loop


def compiled(name: str, sizes: tuple[int, int, int], backend: str = "triton-interpreter", precision: str = "default"):
    fn, args = CASES[name](*sizes)
    with jax.default_matmul_precision(precision):
        return compile_module(parse(trace_to_hlo(fn, *args)), backend, Options(mode="fast-compile"))


def is_one_kernel(executable) -> bool:
    return all(isinstance(step, Launch) for step in executable.program.steps)


def loop_kernels(executable) -> list[LoopKernel]:
    fusions = (op for op in executable.module.entry.instructions if marks.FUSION_KIND.of(op) == fusion.LOOP_KIND)
    return [fusion.loop_kernel(op, executable.options) for op in fusions]


def assert_agrees(name: str, sizes: tuple[int, int, int], executable, tolerance: float) -> None:
    fn, args = CASES[name](*sizes)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(fn)(*args))
    for got, want in zip(executable(*args), expected, strict=True):
        limit = {"bfloat16": 2e-2, "float32": tolerance}.get(want.dtype.name, 0)
        got, want = got.astype(float), np.asarray(want, float)
        np.testing.assert_allclose(got, want, rtol=0, atol=limit * np.abs(want).max())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("backend", "sizes", "precision", "tolerance"),
    [
        ("triton-interpreter", (19, 40, 3), "default", 5e-3),
        pytest.param("triton", (37, 40, 11), "default", 5e-3, marks=pytest.mark.gpu),
        pytest.param("triton", (300, 24, 5), "highest", 2e-5, marks=pytest.mark.gpu),
    ],
)
def test_a_tiled_loop_agrees_with_jax(name, backend, sizes, precision, tolerance, monkeypatch):
    monkeypatch.setattr(fusion, "separate_seconds", lambda *_: math.inf)
    monkeypatch.setattr(loop_cost, "_MAX_NODES", 0)  # rules out the unrolled forms, which suit the smallest sizes
    monkeypatch.setattr(loop_cost, "_MAX_WIDE_REGISTERS", 0)
    executable = compiled(name, sizes, backend, precision)
    assert_agrees(name, sizes, executable, tolerance)
    assert is_one_kernel(executable)
    assert any(kernel.tiled for kernel in loop_kernels(executable))


@pytest.mark.parametrize("seed", [3, 7, 11, 12, 28])
@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_random_loop_agrees_with_the_interpreter(seed, backend, monkeypatch):
    monkeypatch.setattr(fusion, "separate_seconds", lambda *_: math.inf)
    monkeypatch.setattr(loop_cost, "_MAX_NODES", 0)  # rules out the unrolled forms
    monkeypatch.setattr(loop_cost, "_MAX_WIDE_REGISTERS", 0)
    _, fn, args = wide_loop(seed)
    with jax.default_matmul_precision("highest"):
        text = trace_to_hlo(fn, *args)
    executable = compile_module(parse(text), backend, Options(mode="fast-compile"))
    assert any(kernel.tiled for kernel in loop_kernels(executable))
    for got, want in zip(executable(*args), compile_module(parse(text), "interpreter")(*args), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_a_small_network_is_worth_a_kernel():
    assert is_one_kernel(compiled("policy_rollout", (4096, 64, 20)))


def test_few_items_with_much_work_are_left_to_kernels_that_fill_the_machine():
    def fn(w, x):
        return jax.lax.fori_loop(0, 9, lambda _, w: w - jax.numpy.tanh(w @ x.T) @ x, w)

    def steps(rows):
        shapes = (jax.ShapeDtypeStruct(dims, np.float32) for dims in ((16, 20), (rows, 20)))
        return compile_module(parse(trace_to_hlo(fn, *shapes)), "triton-interpreter")

    assert is_one_kernel(steps(100))
    assert not is_one_kernel(steps(100_000))


@pytest.mark.parametrize(("name", "is_raced"), [("policy_rollout", True), ("until_each_settles", False)])
def test_a_loop_that_might_not_end_on_random_data_is_never_raced(name, is_raced):
    executable = compiled(name, (64, 40, 20))
    (op,) = (x for x in executable.module.entry.instructions if marks.FUSION_KIND.of(x) == fusion.LOOP_KIND)
    assert choose.may_race(op, executable.options) == is_raced
