"""Sizes and orders of dimensions that are not the usual ones still get lanes and layouts that follow memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from bench import suite
from hlo import marks
from hlo.backends.compile import compile_module
from hlo.backends.triton import generate
from hlo.backends.triton.schedule import plain, ranking
from hlo.frontends.jax.tracing import trace_to_hlo
from tests.options import for_h100

BACKENDS = ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


def compiled(fn, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return compile_module(hlo.parse(trace_to_hlo(fn, *arguments)), "triton-interpreter")


def fusions(executable):
    return [op for op in executable.module.entry.instructions if op.opcode == "fusion"]


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def test_an_einsum_reads_its_operands_in_order_whatever_its_letters():
    def sources(spec):
        executable = compiled(lambda x, w: jnp.einsum(spec, x, w), (4096, 12, 64), (12, 64, 768))
        return [step.code.source for step in executable.program.steps]

    assert sources("bhd,hdm->bm") == sources("bij,ijm->bm")


def test_a_small_array_follows_the_large_ones_that_it_is_read_with():
    def fn(x, w, large):
        small = jax.lax.optimization_barrier(x @ w)
        return jax.lax.optimization_barrier(jnp.tanh(small)[:, :, None] * jnp.arange(9.0)).T + large

    product, spread, _ = fusions(compiled(fn, (30000, 64), (64, 60), (9, 60, 30000)))
    assert product.shape.layout[0] == spread.shape.layout[0] == 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "fn, shape",
    [(lambda x: x[:, ::2].sum(1), (600, 154)), (lambda x: x.max(1), (40, 30, 77)), (lambda x: x[::-1].T, (90, 70))],
)
def test_lanes_follow_memory_where_triton_cannot_tell(backend, fn, shape):
    x = whole_numbers(*shape)
    np.testing.assert_array_equal(hlo.hlo_jit(fn, backend=backend)(x), fn(x))


def test_only_a_hidden_order_is_pointed_out():
    def has_hint(width):
        (step,) = compiled(lambda x: x.max(1), (400, 300, width)).program.steps
        return "tl.max_contiguous" in step.code.source

    assert has_hint(77) and not has_hint(76)


def test_an_odd_window_costs_even_channels_no_vectors():
    def convolve(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC"))

    steps = compiled(convolve, (2, 16, 64, 64, 48), (3, 3, 3, 48, 32)).program.steps
    assert not any("tl.max_contiguous" in step.code.source for step in steps)


def test_several_short_sums_are_each_made_by_one_thread():
    def fn(a, b, c):
        return a.sum(0) * b.max(0) + c.sum(0)

    (step,) = compiled(fn, (9, 1 << 20), (10, 1 << 20), (11, 1 << 20)).program.steps
    assert step.code.source.count("tl.arange") == 1


def test_rows_that_would_be_mostly_padding_are_offered_in_several_trips():
    (fusion,) = fusions(compiled(lambda x: jax.nn.softplus(jax.nn.elu(x)).sum(1), (100_000, 136)))
    first, *others = (code.calls[0].code.source for code in generate.candidates(fusion, for_h100()))
    assert "range(0, 9)" in first and any("tl.arange(0, 256)" in source for source in others)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_sums_of_rows_in_several_trips(monkeypatch, backend):
    monkeypatch.setattr(plain, "_choices", lambda *_: [plain._Choice(tile=1024, per_thread=8, snug=1024)])
    monkeypatch.setattr(ranking, "FAMILIES", [plain.offers])
    x = whole_numbers(1201, 150)
    executable = compile_module(hlo.parse(trace_to_hlo(lambda x: (x * x).sum(1), x)), backend)
    assert "range(0, 5)" in executable.program.steps[0].code.source
    np.testing.assert_array_equal(executable(x)[0], (x * x).sum(1))


def test_a_loop_whose_live_tiles_would_spill_is_left_to_separate_kernels():
    workload = suite.abstract("meta_learning_grad")
    executable = compile_module(hlo.parse(trace_to_hlo(workload.fn, *workload.args)), "triton-interpreter")
    assert not any(marks.FUSION_KIND.of(op) == "loop" for op in fusions(executable))


def test_a_kernel_that_holds_many_tiles_gets_more_warps():
    def warps(count):
        def fn(x):
            powers = [jnp.sin(x * (n + 1)) for n in range(count)]
            scaled = sum(power * sum(powers).sum(1, keepdims=True) for power in powers)
            return scaled, scaled.sum(0)

        return compiled(fn, (20_000, 1024)).program.steps[0].code.num_warps

    assert warps(2) == 1 < warps(9)
