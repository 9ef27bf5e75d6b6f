"""Kernels over arrays with a few coordinates to a point: what goes to one thread, and what to neighbouring ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.triton.schedule import ranking
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.analysis.structure import points
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes import pipeline
from hlo.passes.fusion.kinds import PLAIN, kind_of
from tests.options import for_h100


def floats(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.float32)


def integers(*dims, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(dims, dtype)


def stages(fn, *shapes, having=lambda kernel: True):
    """The main launch of the first candidates, for the largest such kernel."""
    module, options = hlo.parse(trace_to_hlo(fn, *shapes)), for_h100()
    pipeline.optimize(module, options)
    kernels = [lower_fusion(op) for op in module.entry.instructions if op.opcode == "fusion" and kind_of(op) is PLAIN]
    kernel = max(filter(having, kernels), key=lambda kernel: points(kernel.axes))
    plans = ranking.plans(kernel, options.target, strict=False)
    return [plan.stages[plan.preparing] for plan in itertools.islice(plans, 4)]


def sizes(stage):
    return [axis.size for axis in stage.kernel.axes]


def mixture(means, x):
    return jax.nn.logsumexp(-jnp.square(x[:, None] - means).sum(-1), axis=1).mean()


def test_coordinates_that_many_results_share_are_written_out():
    first, second, *_ = stages(jax.grad(mixture), floats(24, 10), floats(100_000, 10))
    assert 10 not in sizes(first) and 10 in sizes(second)
    assert [*first.schedule.blocks][-1].size == 24


def test_gathered_rows_are_read_by_neighbouring_threads():
    def scores(table, left, right):
        return (table[left] * table[right]).sum(-1)

    first, *_ = stages(scores, floats(50_000, 16), integers(2_000_000), integers(2_000_000))
    assert 16 in first.schedule.blocks.values()


def test_strided_loads_beside_bytes_are_tried_without_vectors():
    def weighted(x, counts):
        return (x[:, 0] * x[:, 2] * counts).sum()

    found = stages(weighted, floats(4_000_000, 4), integers(4_000_000, dtype=jnp.int8))
    assert sorted(stage.schedule.is_scalar for stage in found[:2]) == [False, True]


def test_a_plain_stream_keeps_its_vectors():
    assert not any(stage.schedule.is_scalar for stage in stages(lambda x: jnp.tanh(x).sum(1), floats(4096, 4096)))


def test_a_warp_updates_the_coordinates_of_a_point_together():
    def energy(positions, neighbours):
        return jnp.exp(-jnp.square(positions[:, None] - positions[neighbours]).sum(-1)).sum()

    def is_atomic(kernel):
        return any(store.atomic for store in kernel.stores)

    (kernel, schedule), *_ = stages(jax.grad(energy), floats(65_536, 3), integers(65_536, 40), having=is_atomic)
    (store,), (axis,) = kernel.stores, (axis for axis in kernel.axes if axis.size == 3)
    assert store.address.stride(axis) == 1 and schedule.block(axis) == 4


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_gradient_with_its_coordinates_written_out(backend, monkeypatch):
    monkeypatch.setattr(ranking, "_WORTH_WRITING_OUT", 0)
    rng = np.random.default_rng(0)
    means, x = rng.standard_normal((24, 10), np.float32), rng.standard_normal((701, 10), np.float32)
    got = hlo.hlo_jit(jax.grad(mixture), backend=backend, mode="fast-compile")(means, x)
    np.testing.assert_allclose(got, jax.jit(jax.grad(mixture))(means, x), atol=1e-6, rtol=1e-4)
