"""What a report says is true of the whole call: repeats, split kernels, loops, hosted ops and the user's own names."""

import importlib
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo
from hlo.backends.interface import load_native
from hlo.backends.runtime.program import launches
from tests.tools.reported import HIDDEN_LINE, LAYER_SHAPES, STACKED_SHAPES, f32, layers, on_host, stacked

MB = 1 << 20


def on_gpu(function, *arguments, **options):
    return hlo.explain(function, backend="triton", mode="fast-compile", **options)(*arguments)


def test_repeated_layers_are_one_kernel_with_their_scopes():
    report = on_gpu(stacked, *STACKED_SHAPES)
    slowest = max(report.kernels, key=lambda kernel: kernel.floor_seconds * kernel.calls)
    assert (slowest.kind, slowest.calls) == ("matmul", 8)
    assert slowest.scopes == tuple(f"layer{number}" for number in range(8))
    assert all(word in str(report).splitlines()[4] for word in (slowest.name, "layer0 and 7 more"))


def test_a_scope_is_shown_without_what_jax_adds_to_it():
    def loss(x):
        with jax.named_scope("encoder"), jax.named_scope("mlp"):
            return jnp.tanh(jnp.einsum("ij,jk->ik", x, x)).sum()

    scopes = {scope for kernel in on_gpu(jax.value_and_grad(loss), f32(512, 512)).kernels for scope in kernel.scopes}
    assert scopes == {"encoder/mlp", "encoder/mlp (backward)"}


def test_a_scope_reaches_into_the_functions_and_loops_under_it():
    @jax.jit
    def block(x):
        with jax.named_scope("steps"):
            return lax.scan(lambda x, _: (x @ x, None), x, length=3)[0]

    def twice(x):
        return jax.named_call(block, name="second")(jax.named_call(block, name="first")(x))

    products = [kernel for kernel in on_gpu(twice, f32(512, 512)).kernels if kernel.kind == "matmul"]
    assert {scope for kernel in products for scope in kernel.scopes} == {"first/steps", "second/steps"}


def test_a_combining_step_is_not_given_the_work_of_other_results():
    report = hlo.explain(lambda x: (x - x.mean(0), x.sum()), backend="cpu")(f32(2048, 256))
    (combining,) = (kernel for kernel in report.kernels if kernel.name.endswith("combine"))
    assert combining.flops <= combining.bytes


SPLIT = {
    "centring": (lambda x: x - x.mean(0), [f32(1 << 16, 64)]),
    "one long softmax": (jax.nn.softmax, [f32(1 << 22)]),
    "deep product": (jnp.dot, [f32(64, 1 << 16), f32(1 << 16, 64)]),
    "product that repacks": (lambda a, b: a.T @ b, [f32(4096, 1024)] * 2),
    "sum of a slice": (lambda x: x[: 1 << 21].sum(), [f32(1 << 23)]),
}


@pytest.mark.parametrize("case", SPLIT)
def test_each_launch_of_a_fusion_has_its_own_work(case):
    function, shapes = SPLIT[case]
    report = on_gpu(function, *shapes)
    spans = {each.code.name: sum(each.sizes) for each in launches(report._analyses[0].executable.program.steps)}
    assert len(report.kernels) > 1
    assert all(0 < kernel.bytes <= spans[kernel.name] for kernel in report.kernels)
    products = [kernel for kernel in report.kernels if kernel.kind == "matmul"]
    assert all("tl.dot(" in kernel.code and kernel.flops >= 2 * 64 * 64 * (1 << 16) for kernel in products)
    assert len(products) == ("product" in case)
    if case == "sum of a slice":
        assert [kernel.bytes // MB for kernel in report.kernels] == [8, 0]


@pytest.mark.parametrize("case", SPLIT)
@pytest.mark.parametrize(
    ("backend", "cache_speedup"), [("cpu", 8), pytest.param("triton", 3, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_no_roofline_passes_its_peak_by_more_than_the_cache_explains(backend, cache_speedup, case):
    """A busy machine can only lower a roofline."""
    function, shapes = SPLIT[case]
    report = hlo.explain(function, backend=backend, mode="fast-compile", profile=True)(*shapes)
    large = [kernel for kernel in report.kernels if kernel.bytes > MB]
    assert large and all(0 < kernel.roofline < cache_speedup for kernel in large)


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: jnp.cumsum(x, 1), 4 * MB),
        (lambda x: lax.cummax(x, 0, reverse=True), 4 * MB),
        (lambda x: jnp.exp(x * x)[jnp.argmax(x[0, :8]) + jnp.arange(4) ** 2], MB // 16),
    ],
    ids=["running sum", "running maximum", "a few rows"],
)
def test_only_the_arithmetic_that_a_kernel_does_is_counted(function, most):
    assert 0 < sum(kernel.flops * kernel.calls for kernel in on_gpu(function, f32(1024, 1024)).kernels) <= most


def test_sums_that_are_picked_from_read_only_their_own_rows():
    (kernel,) = on_gpu(lambda x, rows: x.sum(1)[rows], f32(1 << 16, 16), np.zeros(64, np.int32)).kernels
    assert 64 * 16 * 4 <= kernel.bytes < 2 * 64 * 16 * 4 and 64 * 16 <= kernel.flops < 2 * 64 * 16


def test_an_update_that_is_not_in_place_reads_its_target():
    (kernel,) = on_gpu(lambda x, i: 2 * lax.dynamic_update_slice(jnp.exp(x), x[:2], (i, 0)), f32(1024, 1024), 1).kernels
    assert kernel.bytes // MB == 8 and kernel.flops // MB == 2


def halve_until_small(x):
    return lax.while_loop(lambda x: x.max() > 1, lambda x: jnp.sort(x) / 2, x)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["plain", "donated", "hosted", "beside a shape", "in a reference"])
def test_a_profile_runs_on_the_values_that_it_is_given(backend, case):
    x = jnp.full(1 << 14, 2.0**20)
    function, *arguments = {
        "hosted": (lambda x: halve_until_small(on_host(x)), x),
        "beside a shape": (lambda x, y: (halve_until_small(x), y + 1), x, f32(4)),
        "in a reference": (lambda ref: halve_until_small(ref[...]), jax.new_ref(x)),
    }.get(case, (halve_until_small, x))
    options = {"donate_argnums": 0} if case == "donated" else {}
    profiled = hlo.explain(function, backend=backend, profile=True, **options)
    assert max(kernel.calls for kernel in profiled(*arguments).kernels if kernel.kind == "sort") >= 20
    assert x[0] == 2**20


def test_each_timed_run_starts_from_the_donated_value():
    compiled = hlo.hlo_jit(lambda x: x + 1, backend="cpu", donate_argnums=0).lower(f32(4)).survey().parts[0].compile()
    with load_native("cpu", compiled.program).session([np.zeros(4, np.float32)]) as session:
        for _ in range(3):
            session.reset()
            session.launch()
        assert session.result(0).view(np.float32).tolist() == [1] * 4


def test_a_hosted_loop_counts_its_trips():
    def fixed(x):
        return lax.scan(lambda x, _: (jnp.tanh(on_host(x)), None), x, length=7)[0]

    def open_ended(x):
        return lax.while_loop(lambda x: x[0] > 1, lambda x: on_host(x) / 2, x)

    assert [kernel.calls for kernel in on_gpu(fixed, f32(8)).kernels if "tanh" in kernel.name] == [7]
    profiled = hlo.explain(open_ended, backend="cpu", profile=True)(jnp.full(8, 32.0))
    assert sorted(kernel.calls for kernel in profiled.kernels) == [5, 6]


def test_a_hosted_op_counts_its_time():
    def slowly(x):
        time.sleep(0.02)
        return x

    report = hlo.explain(lambda x: jax.pure_callback(slowly, x, x + 1) * 2, backend="cpu", profile=True)(jnp.ones(8))
    assert report.seconds >= 0.02 and 0 < report.hosted_seconds < report.seconds and "in hosted ops" in str(report)


def test_a_hosted_op_counts_its_memory():
    def function(x):
        kept = jnp.cumsum(x)
        wide = jax.pure_callback(lambda x: np.tile(x, 16), f32(16 * x.size), kept)
        return on_host(jax.pure_callback(lambda x: x[:8], f32(8), wide))[0] + kept

    report = on_gpu(function, f32(MB))
    assert report.temp_bytes == pytest.approx(68 * MB, rel=0.01) and report.peak_bytes == pytest.approx(
        72 * MB, rel=0.01
    )
    assert (report.largest_values[0].name, report.largest_values[0].bytes) == ("result of pure_callback", 64 * MB)


def test_the_values_inside_a_loop_are_listed():
    def repeated(x, first, second):
        return lax.fori_loop(0, 50, lambda _, x: layers(x, first, second), x)

    report = on_gpu(repeated, f32(2048, 1024), f32(1024, 8192), f32(8192, 1024))
    largest = report.largest_values[0]
    assert (largest.name, largest.shape, largest.source.line) == ("result of tanh", "f32[2048,8192]", HIDDEN_LINE)


def test_a_note_names_its_value_and_its_reader():
    note = on_gpu(layers, *LAYER_SHAPES).notes[0]
    assert note.subject == "f32[2048,4096] result of tanh" and [at.line for at in note.readers] == [HIDDEN_LINE + 1]


@pytest.mark.parametrize("cut", [lambda x: x, on_host], ids=["whole", "cut"])
def test_arguments_go_by_their_own_names(cut):
    scale = np.arange(8, dtype=np.float32)

    def step(params, batch):
        return cut(batch["image"] * scale) @ params[1]

    report = on_gpu(step, [f32(4), f32(8, 8)], {"label": f32(4), "image": f32(64, 8)})
    assert {"batch['image']", "params[1]"} <= {value.name for value in report.largest_values}


def test_the_source_is_that_of_the_reloaded_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    reports = []
    for body in ("x + 1  # early", "x * x * x  # later"):
        (tmp_path / "edited_model.py").write_text(f"def model(x):\n    return {body}\n")
        module = importlib.reload(importlib.import_module("edited_model"))
        reports.append(on_gpu(module.model, f32(8)))
    early, later = (report.to_html() for report in reports)
    assert "# early" in early and "# later" not in early and "# later" in later and "# early" not in later


def test_a_narrow_network_is_not_called_attention():
    report = on_gpu(layers, f32(8192, 64), f32(64, 1024), f32(1024, 64))
    assert [(k.name, k.kind) for k in report.kernels if k.flops] == [("matmul_chain_kernel", "matmul")]


def test_a_loop_of_several_kernels_says_why():
    (note,) = on_gpu(halve_until_small, f32(1 << 14)).notes
    assert note.subject == "loop" and note.source.line == halve_until_small.__code__.co_firstlineno + 1


def test_a_line_with_a_lambda_is_listed_once():
    (kernel,) = on_gpu(lambda x: (lambda y: y * y)(x + 1), f32(8)).kernels
    assert len(kernel.sources) == 1
