"""Generated C against the oracle, and what the generator decides."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlo
from hlo.frontends.jax.tracing import trace_to_hlo
from tests.cpu.programs import PROGRAMS, compiled, problem

ON_EVERY_WIDTH = ("bias", "argmax", "product", "cumulative")


def assert_agrees(name, **machine):
    module, arguments = problem(name)
    expected = hlo.compile(module, "interpreter", optimize=False)(*arguments)
    for got, want in zip(compiled(module, **machine)(*arguments), expected, strict=True):
        tolerance = 2e-5 if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize(
    "threads", [3, pytest.param(1, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_result(name, threads):
    assert_agrees(name, threads=threads)


@pytest.mark.parametrize("vector_bits", [128, 512])
@pytest.mark.parametrize(
    "name", [n if n in ON_EVERY_WIDTH else pytest.param(n, marks=pytest.mark.long) for n in PROGRAMS]
)
def test_result_with_other_vectors(name, vector_bits):
    assert_agrees(name, threads=2, vector_bits=vector_bits)


def codes(fn, *shapes, threads=4):
    text = trace_to_hlo(fn, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    return compiled(hlo.parse(text), threads=threads).program.codes


def test_few_rows_read_transposed_weights_where_they_are():
    (code,) = codes(lambda x, w: x @ w.T, (4, 1024), (4096, 1024), threads=2)
    assert ".left = in" in code.source and ".left_row = 1024," in code.source


def test_a_product_stays_out_of_one_whose_batch_is_its_columns():
    def update(z, w, left):
        return jnp.einsum("ikc,jkc->ijc", left, jnp.tanh(z @ w))

    found = codes(update, (320, 320, 96), (96, 96), (320, 320, 96), threads=2)
    assert [code.source.count("hlo_multiply") for code in found if "hlo_multiply" in code.source] == [1, 1]


def test_a_chain_whose_steps_are_all_joined_is_computed_once():
    def grow(y):
        for _ in range(12):
            y = jnp.concatenate([y, jnp.tanh(y[-2:])])
        return y

    assert sum(code.source.count("tanh_f32(") for code in codes(grow, (4,))) == 12


def test_the_runs_of_a_split_sum_do_not_each_repeat_other_work():
    def loss(x):
        x -= jax.nn.logsumexp(x, (1, 2), keepdims=True)
        x -= jax.nn.logsumexp(x, (0, 2), keepdims=True)
        return jnp.sin(x.reshape(4096, 64, 3, 2).max(3)).mean()

    module = hlo.parse(trace_to_hlo(jax.value_and_grad(loss), jax.ShapeDtypeStruct((4096, 64, 6), jnp.float32)))
    codes = compiled(module, threads=1, vector_bits=256).program.codes
    split = [code.source for code in codes if f"{code.name}_combine" in {other.name for other in codes}]
    assert any("sin_f32" in source for source in split)
    assert not any("sin_f32" in source and "cos_f32" in source for source in split)


def test_only_large_kernels_use_threads():
    assert [code.grid for size in (1000, 10**6) for code in codes(jnp.tanh, (size,))] == [1, 4]


def test_a_reduction_of_reductions_uses_every_thread():
    assert codes(lambda w, x: jnp.argmax(w @ (x - x.mean())), (50_257, 768), (768,))[-2].grid == 4


@pytest.mark.parametrize("name", ["bias", "transpose", "softmax", "column_softmax", "rows_and_columns", "product"])
def test_no_element_is_moved_on_its_own(name):
    fn, shapes = PROGRAMS[name]
    for threads in (1, 4):
        source = "".join(code.source for code in codes(fn, *shapes, threads=threads))
        assert "load32(" in source
        assert not any(slow in source for slow in ("unrolled(", "lanewise(", "each_lane("))


def test_attention_never_holds_its_scores():
    text = trace_to_hlo(PROGRAMS["attention"][0], *[jax.ShapeDtypeStruct((8, 4096, 64), jnp.float32)] * 3)
    assert compiled(hlo.parse(text), threads=2).program.arena_bytes < 8 * 4096 * 4096 * 4 / 32


def test_a_long_sum_and_scan_stay_accurate():
    x = np.full(1 << 22, 0.1, np.float32)
    total, running = hlo.compile(trace_to_hlo(lambda x: (x.sum(), x.cumsum()), x), "cpu")(x)
    np.testing.assert_allclose([total, running[-1]], x.sum(dtype=np.float64), rtol=5e-5)


@pytest.mark.parametrize("name", ["segment_sum", "product", "rows_and_columns"])
def test_bits_do_not_depend_on_which_thread_takes_a_tile(name):
    module, arguments = problem(name)
    run = compiled(module, threads=3)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: b"".join(array.tobytes() for array in run(*arguments)), range(12))
        assert len(set(results)) == 1
