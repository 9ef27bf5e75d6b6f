import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import hlo
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.ir import Dot
from hlo.kernel.lower.kernel import lower_fusion
from hlo.passes import pipeline
from hlo.passes.fusion.kinds import PACK, kind_of
from tests.attention.programs import PROGRAMS, causal, qkv, scored, with_gradient
from tests.options import for_h100

QUICK = {"causal", "hidden_rows", "softmax_where", "decoding", "grouped_heads", "length_in_an_array", "long_f32"}
QUICK |= {"repeated_heads", "learned_bias", "paged", "shared_rotary_keys", "shared_keys", "crossed_batches"}


def cases():
    for name in PROGRAMS:
        yield pytest.param(name, "triton", marks=pytest.mark.gpu)
        yield pytest.param(name, "triton-interpreter", marks=() if name in QUICK else pytest.mark.long)
        yield pytest.param(name, "cpu")


def exact(fn, args):
    wide = [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in args]
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda *args: fn(*args))(*wide)


@pytest.mark.parametrize(("name", "backend"), list(cases()))
def test_result_is_as_close_as_its_types_allow(name, backend):
    fn, args = PROGRAMS[name]()
    results = hlo.hlo_jit(fn, backend=backend)(*args)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(exact(fn, args)), strict=True):
        error = np.linalg.norm(np.asarray(got, np.float32) - want) / np.linalg.norm(want)
        assert error < (0.02 if got.dtype == jnp.bfloat16 else 0.003)


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"returns_weights"}))
def test_scores_never_reach_memory(name):
    fn, args = PROGRAMS[name]()
    (_, queries, heads, _), keys = args[0].shape, args[1].shape[1]
    module = hlo.parse(trace_to_hlo(fn, *args))
    pipeline.optimize(module, for_h100())
    stored = [shape for op in module.entry.instructions if op.opcode == "fusion" for _, shape in op.shape.leaves()]
    assert stored
    assert all(shape.size != heads * queries * keys for shape in stored)


@pytest.mark.parametrize("name", ["paged", "quantised"])
def test_a_cache_is_read_where_it_lies(name):
    fn, args = PROGRAMS[name]()
    report = hlo.explain(fn, backend="triton")(*args)
    assert report.temp_bytes < args[1].size


def test_heads_that_share_part_of_their_keys_use_the_matrix_units_throughout():
    fn, args = PROGRAMS["shared_rotary_keys"]()
    module = hlo.parse(trace_to_hlo(fn, *args))
    pipeline.optimize(module, for_h100())
    fusions = [op for op in module.entry.instructions if op.opcode == "fusion" and kind_of(op) is not PACK]
    stated = [sum(op.opcode == "dot" for op in fusion.attributes["calls"].instructions) for fusion in fusions]
    assert [sum(isinstance(node, Dot) for node in lower_fusion(fusion).nodes) for fusion in fusions] == stated


def test_causal_mask_bounds_the_loop_and_needs_three_kernels():
    shape = jax.ShapeDtypeStruct((2, 1024, 4, 64), jnp.bfloat16)
    report = hlo.explain(with_gradient(causal), backend="triton")(shape, shape, shape)
    kernels = [kernel for kernel in report.kernels if kernel.name.startswith("attention")]
    assert len(kernels) == 3
    assert all("in range(0," not in kernel.code for kernel in kernels)
    assert report.temp_bytes < 2 * 4 * 1024 * 1024 // 4


def test_f32_operands_that_are_summed_along_their_rows_are_transposed_once():
    shape = jax.ShapeDtypeStruct((2, 1024, 4, 128), jnp.float32)
    report = hlo.explain(with_gradient(causal), backend="triton")(shape, shape, shape)
    assert sum(kernel.name.endswith("_pack") for kernel in report.kernels) == 4  # values; keys; queries and cotangents


def test_strict_numerics_say_why_attention_is_not_fused():
    assert "strict" in str(hlo.explain(causal, backend="triton", numerics="strict")(*qkv()))


@pytest.mark.parametrize(("length", "is_fused"), [(4096, False), (32768, True)])
def test_very_wide_heads_are_fused_only_where_memory_would_run_short(length, is_fused):
    shape = jax.ShapeDtypeStruct((1, length, 1, 512), jnp.bfloat16)
    assert (hlo.explain(causal, backend="triton")(shape, shape, shape).temp_bytes < length**2) == is_fused


def test_huge_scores_stay_finite():
    q, k, v = qkv(20, 20, dtype=jnp.float32)
    got = hlo.hlo_jit(causal, backend="triton-interpreter")(q * 1e12, k, v)
    np.testing.assert_allclose(got, causal(q * 1e12, k, v), atol=1e-5)


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_scores_that_grow_along_the_keys_at_every_rate(dtype, backend):
    """The shift lags behind the running maximum, by different amounts in the rows of one tile."""

    def attend(rates, positions, values):
        scores = jnp.einsum("qd,kd->qk", rates, positions, preferred_element_type=jnp.float32)
        return jax.nn.softmax(scores).astype(dtype) @ values

    rates = (
        jnp.zeros((128, 64)).at[:, 0].set(jnp.concatenate([jnp.linspace(-4, 40, 64), jnp.zeros(63), jnp.array([9])]))
    )
    positions = jnp.zeros((384, 64)).at[:, 0].set(jnp.linspace(0, 2, 384))
    args = [x.astype(dtype) for x in (rates, positions, 1 + jax.random.uniform(jax.random.key(0), (384, 64)))]
    assert "SCALED" in "".join(
        kernel.code for kernel in hlo.explain(attend, backend="triton", mode="fast-compile")(*args).kernels
    )
    got = np.asarray(hlo.hlo_jit(attend, backend=backend, mode="fast-compile")(*args), np.float64)
    rates, positions, values = (np.asarray(x, np.float64) for x in args)
    np.testing.assert_allclose(got, softmax(rates @ positions.T, axis=1) @ values, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("fill", [-jnp.inf, -1e30])
@pytest.mark.parametrize("keep", [lambda i, j: i >= j, lambda i, j: (i >= j) & (i - j < 70), lambda i, j: j > i + 200])
def test_the_cpu_skips_masked_keys_and_goes_back_for_wholly_masked_rows(keep, fill, monkeypatch):
    monkeypatch.setattr("hlo.backends.cpu.tiling.choose_split", lambda *_: None)  # one head would else be split
    fn = with_gradient(scored(lambda s, i, j: jnp.where(keep(i, j), s, fill)))
    args = qkv(450, 500, 1, 1, dtype=jnp.float32)
    kernels = [kernel for kernel in hlo.explain(fn, backend="cpu")(*args).kernels if "hlo_multiply" in kernel.code]
    assert kernels and all("hidden" in kernel.code for kernel in kernels)
    results = hlo.hlo_jit(fn, backend="cpu")(*args)
    for got, want in list(zip(jax.tree.leaves(results), jax.tree.leaves(exact(fn, args))))[: 1 if fill < -1e38 else 4]:
        np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-4)
