"""Products that feed products with no plain softmax between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_module
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.attention import cost
from tests.attention.programs import F32, normal, qkv, scored, with_gradient
from tests.attention.test_attention import exact
from tests.options import for_h100

QUERIES, KEYS = 140, 300


def weighted(weights):
    return with_gradient(scored(weights, softmax=lambda x: x))


def with_sink(s, i, j):
    """The first rows are wholly masked, and give everything to the sink."""
    s = jnp.where(i - 3 >= j, s, -jnp.inf)
    shift = jax.lax.stop_gradient(jnp.maximum(s.max(-1, keepdims=True), 0.5))
    return jnp.exp(s - shift) / (jnp.exp(s - shift).sum(-1, keepdims=True) + jnp.exp(0.5 - shift))


def by_total(weights):
    return weights / weights.sum(-1, keepdims=True)


def network(x, up, bias, down):
    return jnp.sin(jnp.tanh(x @ up + bias) @ down).sum()


def kernel_method(x, y, coefficients):
    return jnp.exp(-((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T) / 16) @ coefficients


def pairwise_loss(a, b):
    return jax.nn.softplus(a @ b.T).mean()


def floats(*shapes):
    return [normal(seed, *shape, dtype=F32) / 2 for seed, shape in enumerate(shapes)]


FUSED = {
    "sigmoid": lambda: (weighted(lambda s, i, j: jax.nn.sigmoid(s - 2)), qkv(QUERIES, KEYS)),
    "decay": lambda: (weighted(lambda s, i, j: s * jnp.where(i >= j, 0.97 ** abs(i - j), 0)), qkv(QUERIES, KEYS)),
    "sink": lambda: (weighted(with_sink), qkv(QUERIES, KEYS)),
    "no shift": lambda: (weighted(lambda s, i, j: by_total(jnp.exp(s))), qkv(QUERIES, KEYS, dtype=F32)),
    "squares": lambda: (weighted(lambda s, i, j: by_total(s * s)), qkv(QUERIES, KEYS, dtype=jnp.float16)),
    "network": lambda: (jax.grad(network, range(4)), floats((QUERIES, 12), (12, KEYS), (KEYS,), (KEYS, 3))),
    "pairwise loss": lambda: (jax.value_and_grad(pairwise_loss, (0, 1)), floats((QUERIES, 16), (KEYS, 16))),
    "kernel method": lambda: (kernel_method, floats((QUERIES, 9), (KEYS, 9), (KEYS, 2))),
    "kernel times a vector": lambda: (kernel_method, floats((QUERIES, 9), (KEYS, 9), (KEYS,))),
}
STORED = {
    "divided by the largest": lambda s, v: jnp.floor(s / s.max(-1, keepdims=True)) @ v,
    "returned": lambda s, v: (jnp.tanh(s) @ v, jnp.tanh(s)),
    "keys in the batch": lambda s, v: jnp.einsum(
        "qab,aqd->abd", jnp.tanh(s).reshape(-1, 3, 100), jnp.tile(v[:QUERIES], (3, 1, 1))
    ),
    "into a wide product": lambda s, v: jnp.tanh(s) @ jnp.tile(v, 20),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(cost, "_LEAST_GAIN", 0)


def stores_scores(fn, args, **options):
    module = hlo.parse(trace_to_hlo(fn, *args))
    pipeline.optimize(module, for_h100(**options))
    stored = [shape for op in module.entry.instructions if op.opcode == "fusion" for _, shape in op.shape.leaves()]
    heads = args[0].shape[2] if args[0].ndim == 4 else 1
    return any(shape.size == heads * QUERIES * KEYS for shape in stored)


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FUSED)
def test_result_is_as_close_as_its_types_allow(name, backend):
    fn, args = FUSED[name]()
    results = hlo.hlo_jit(fn, backend=backend)(*args)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(exact(fn, args)), strict=True):
        error = np.linalg.norm(np.asarray(got, np.float32) - want) / np.linalg.norm(want)
        assert error < (0.02 if got.dtype == jnp.bfloat16 else 0.003)


@pytest.mark.parametrize("name", FUSED)
def test_scores_never_reach_memory(name):
    assert not stores_scores(*FUSED[name]())


def test_strict_numerics_compute_each_score_once():
    assert stores_scores(*FUSED["sigmoid"](), numerics="strict")


@pytest.mark.parametrize("name", STORED)
def test_scores_stay_in_memory_where_recomputing_them_is_unsafe_or_no_gain(name):
    assert stores_scores(lambda q, k, v: STORED[name](q @ k.T, v), floats((QUERIES, 16), (KEYS, 16), (KEYS, 16)))


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_gathered_factors_of_the_scores_are_multiplied_before_they_are_stored(backend):
    def rates(x, w, v, picks):
        return (jnp.tanh(x @ w) * x[:, picks].prod(-1)) @ v

    args = *floats((QUERIES, 16), (16, KEYS), (KEYS, 16)), np.random.default_rng(0).integers(0, 16, (KEYS, 3), np.int32)
    report = hlo.explain(rates, backend=backend, mode="fast-compile")(*args)
    assert any(kernel.name == "matmul_chain_kernel" for kernel in report.kernels)
    assert report.temp_bytes < 1.5 * 4 * QUERIES * KEYS
    got, want = hlo.hlo_jit(rates, backend=backend, mode="fast-compile")(*args), exact(rates, args)
    assert np.linalg.norm(got - want) < 0.003 * np.linalg.norm(want)


def on_channels(x, w, bias):
    return jnp.sin(jnp.tanh(jnp.tensordot(x, w, (1, 0)) + bias)).mean()


def gated(x, w, bias):
    y = jnp.tanh(x @ w + bias)
    return jnp.sin(y * jax.nn.sigmoid(y.mean(0))).mean()


@pytest.mark.parametrize(("fn", "shape"), [(on_channels, (1000, 64, 640)), (gated, (160_000, 64))])
def test_the_scores_of_a_long_batch_are_shared_out_and_stay_on_the_matrix_units(fn, shape):
    shapes = (jax.ShapeDtypeStruct(dims, F32) for dims in (shape, (64, 256), (256,)))
    module = hlo.parse(trace_to_hlo(jax.value_and_grad(fn, (0, 1, 2)), *shapes))
    codes = compile_module(module, "triton-interpreter").program.codes
    making_scores = [code for code in codes if code.name.startswith("matmul") and code.name.endswith("kernel")]
    assert making_scores
    assert all("tl.dot" in code.source and code.grid >= 64 for code in making_scores)


def test_scores_are_stored_if_each_pass_would_read_another_array_of_their_size():
    def backward(dy, w2, w1, x, saved):
        hidden = (dy @ w2) * jnp.tanh(saved)
        return hidden @ w1, hidden.T @ x

    def is_fused(saved):
        dims = (200_000, 128), (128, 512), (512, 128), (200_000, 128)
        module = hlo.parse(trace_to_hlo(backward, *(jax.ShapeDtypeStruct(d, jnp.bfloat16) for d in dims), saved))
        pipeline.optimize(module, for_h100())
        return all(op.shape.nbytes < 200_000 * 512 for op in module.entry.instructions if op.opcode == "fusion")

    assert is_fused(jax.ShapeDtypeStruct((512,), jnp.bfloat16))
    assert not is_fused(jax.ShapeDtypeStruct((200_000, 512), jnp.bfloat16))


@pytest.mark.parametrize(("dtype", "is_fused"), [(jnp.bfloat16, True), (F32, False)])
def test_the_gradient_of_a_narrow_network_stores_its_scores_in_f32(dtype, is_fused):
    def loss(x, first, second):
        return jnp.square(jax.nn.silu(x @ first) @ second).sum()

    shapes = (jax.ShapeDtypeStruct(dims, dtype) for dims in ((131_072, 24), (24, 200), (200, 48)))
    module = hlo.parse(trace_to_hlo(jax.grad(loss, (0, 1, 2)), *shapes))
    pipeline.optimize(module, for_h100())
    sizes = (shape.size for op in module.entry.instructions for _, shape in op.shape.leaves())
    assert (max(sizes) < 131_072 * 200) == is_fused
