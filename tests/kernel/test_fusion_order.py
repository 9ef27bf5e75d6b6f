"""A merge that saves much is not lost to the order in which fusion takes its moves."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from bench import suite
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.fusion.groups import Groups
from tests.options import for_h100


@jax.value_and_grad
def capped_cross_entropy(logits, labels):
    x = 30 * jnp.tanh(logits.astype(jnp.float32) / 30)
    total = jax.nn.logsumexp(x, 1)
    return (total - jnp.take_along_axis(x, labels[:, None], 1)[:, 0] + 1e-4 * total**2).mean()


def test_one_kernel_reads_the_logits_though_short_ones_lay_between_its_passes():
    arguments = jax.ShapeDtypeStruct((8192, 32000), jnp.bfloat16), jax.ShapeDtypeStruct((8192,), jnp.int32)
    executable = compile_module(hlo.parse(trace_to_hlo(capped_cross_entropy, *arguments)), "triton-interpreter")
    assert len(executable.module.entry.parameters[0].users) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_results_of_that_kernel(monkeypatch, backend):
    asked, paths = [], Groups.paths
    monkeypatch.setattr(Groups, "paths", lambda *arguments: asked.append(None) or paths(*arguments))
    random = np.random.default_rng(0)
    arguments = jnp.asarray(random.standard_normal((900, 32000)), jnp.bfloat16), random.integers(0, 32000, 900)
    loss, gradient = hlo.hlo_jit(capped_cross_entropy, backend=backend)(*arguments)
    wanted = capped_cross_entropy(*arguments)
    assert asked
    np.testing.assert_allclose(loss, wanted[0], rtol=1e-5)
    np.testing.assert_allclose(gradient.astype(jnp.float32), wanted[1].astype(jnp.float32), rtol=2**-7)


@pytest.mark.parametrize("bytes_per_second", [2e12, 3e12, 4.3e12, 8e12])
def test_a_gather_takes_in_its_indices_before_it_is_copied(bytes_per_second):
    workload = suite.abstract("block_bootstrap_autocorrelation")
    module = hlo.parse(trace_to_hlo(workload.fn, *workload.args))
    options = for_h100()
    pipeline.optimize(module, replace(options, target=replace(options.target, bytes_per_second=bytes_per_second)))
    stored = (shape for op in module.entry.instructions for shape in op.shape.elements or [op.shape])
    assert not any(shape.dtype.is_integer and shape.size > 1e7 for shape in stored)
