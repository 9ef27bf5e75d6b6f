"""No launch leaves a few CTAs with a long way to go, whatever fusion and splitting have put in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.triton import generate
from hlo.backends.triton.targets import H100
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.analysis.accesses import traffic
from hlo.kernel.analysis.structure import work

BACKENDS = ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def columns_less_their_greatest(x):
    sums = (x - x.max(1, keepdims=True)).sum(0)
    return sums - sums.max()


def centred_maxima(x):
    peaks = x.max(1)
    return jnp.abs(peaks - peaks.max(0)).sum(0)


def sum_beside_a_repeated_window(x):
    window = jax.lax.reduce_window(jnp.tile(x, (1, 2, 1)), 0.0, jax.lax.add, (1, 5, 1), (1, 1, 1), "SAME")
    rows = jnp.where(jnp.arange(len(x))[:, None, None] % 3 > 0, jnp.broadcast_to(window.max(), x.shape), 0)
    return rows - rows.sum(2, keepdims=True)


def depthwise_gradient(x, w):
    def loss(w):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), x.shape[-1])
        return jnp.square(jax.nn.standardize(y, (0, 1, 2)) * w[0, 0, 0]).mean()

    return jax.grad(loss)(w)


PROGRAMS = {
    "a reduction of column sums": (columns_less_their_greatest, (4096, 768)),
    "a total that fills another shape": (lambda x, y: x.sum() * y[:, None] * jnp.arange(300.0), (3_000_000,), (9000,)),
    "passes around a short reduction": (centred_maxima, (5000, 3, 300)),
    "long sums reduced twice more": (lambda x: jnp.repeat(x.max(1), 2, 0).max(0).sum(), (33, 300, 500)),
    "a small product beside a long axis": (
        lambda x, s, w: (x * (s @ w)[:, None]).max(0),
        (50, 4000, 14),
        (50, 14),
        (14, 14),
    ),
    "the greatest spread of a column": (lambda x: jnp.abs(x - x.sum(0) % 2).sum(0).max(), (300_000, 7)),
    "pooling before a product": (lambda x, w: x.sum((1, 2)) @ w, (16, 32, 32, 64), (64, 8)),
    "a scan of a broadcast": (lambda x: jnp.cumsum(jnp.broadcast_to(x[:, None], (100, 30000)), 0), (100,)),
    "a sum of sorted rows": (lambda x: (jnp.sort(x, 1) * jnp.arange(100.0)).sum(), (8000, 100)),
    "a jammed sum beside other rows": (sum_beside_a_repeated_window, (16, 64, 2000)),
}


def module_of(fn, *shapes):
    return hlo.parse(trace_to_hlo(fn, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)))


@pytest.fixture
def stages(monkeypatch):
    found, code_of = [], generate._code_of
    monkeypatch.setattr(generate, "_code_of", lambda plan, *rest: found.extend(plan.stages) or code_of(plan, *rest))
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_launch_shares_out_its_work(stages, name):
    compile_module(module_of(*PROGRAMS[name]), "triton-interpreter")
    assert stages
    for kernel, schedule in stages:
        assert sum(map(traffic, kernel.accesses)) / min(schedule.ctas, H100.units) < 600_000
        for node in kernel.axis_ops:
            sharing = np.prod([schedule.count(axis) for axis in schedule.grid if axis in {node.axis, *node.axes}])
            parts = kernel.split.part.size if kernel.split else 1
            assert work(node) / sharing / parts < 300_000


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_shared_out_work_adds_up(backend, name):
    fn, *shapes = PROGRAMS[name]
    arguments = [np.random.default_rng(0).integers(-1, 2, shape).astype(np.float32) for shape in shapes]
    results = jax.tree.leaves(hlo.hlo_jit(fn, backend=backend)(*arguments))
    for got, wanted in zip(results, jax.tree.leaves(fn(*map(jnp.asarray, arguments))), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


def test_a_large_sum_is_not_repeated_for_each_tap_of_a_window(stages):
    compile_module(module_of(depthwise_gradient, (24, 24, 96, 200), (5, 5, 1, 200)), "triton-interpreter")
    for kernel, schedule in stages:
        part = {kernel.split.part} if kernel.split else set()
        assert all({*schedule.grid} <= node.axes | part for node in kernel.axis_ops if work(node) > 1e6)


def test_few_rows_are_split_if_their_terms_are_costly(stages):
    def launches(term):
        stages.clear()
        compile_module(module_of(lambda x: term(x).sum(1), (33, 14000)), "triton-interpreter")
        return len(stages)

    assert launches(lambda x: x) == 1
    assert launches(lambda x: jnp.expm1(jnp.exp(x) / jnp.log1p(x * x))) == 2


def line_shapes(x, centres, widths):
    return (1 / (1 + jnp.square((x[:, None] - centres) / widths))).sum(1)


def test_rows_that_share_their_loads_go_many_to_a_thread(stages):
    compile_module(module_of(line_shapes, (100_000,), (560,), (560,)), "triton-interpreter")
    ((_, schedule),) = stages
    assert (list(schedule.blocks.values()), schedule.num_warps) == ([64, 32], 4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_sums_of_many_rows_to_a_thread(backend):
    x, centres, widths = (np.linspace(1, 3, size, dtype=np.float32) for size in (65_599, 130, 130))
    got = hlo.hlo_jit(line_shapes, backend=backend)(x, centres, widths)
    np.testing.assert_allclose(got, line_shapes(x.astype(np.float64), centres, widths), rtol=1e-5)
