"""`hlo.explain`'s report: its figures, its text and the Graphviz graph."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import hlo
from hlo.frontends.report import Report
from tests.tools import reported
from tests.tools.reported import HIDDEN_LINE, LAYER_SHAPES, MARKUP, f32, layers, with_markup


@pytest.fixture(scope="module")
def report() -> Report:
    return hlo.explain(layers, backend="triton", mode="fast-compile")(*LAYER_SHAPES)


def test_kernels_have_their_work_and_their_lines(report: Report) -> None:
    first, second = (kernel for kernel in report.kernels if kernel.kind == "matmul" and kernel.flops)
    assert first.bytes == 4 * (2048 * 1024 + 1024 * 4096 + 2048 * 4096)
    assert first.flops == 2048 * 4096 * (2 * 1024 + 1)
    assert [(frame.file, frame.line) for frame in first.sources] == [(reported.__file__, HIDDEN_LINE)]
    assert second.sources[0].line == HIDDEN_LINE + 1
    assert first.seconds is None and first.name in first.code


def test_memory_and_the_reason_for_it(report: Report) -> None:
    hidden = 4 * 2048 * 4096
    assert report.temp_bytes >= hidden
    assert report.peak_bytes >= hidden + 4 * (sum(shape.size for shape in LAYER_SHAPES) + 2048 * 512)
    largest, note = report.largest_values[0], report.notes[0]
    assert (largest.bytes, largest.shape, largest.source.line) == (hidden, "f32[2048,4096]", HIDDEN_LINE)
    assert (note.bytes, note.source.line) == (hidden, HIDDEN_LINE) and "matrix product" in note.reason


def test_the_text_puts_the_slowest_kernel_first(report: Report) -> None:
    headline, _, _, _, slowest, *_ = str(report).splitlines()
    assert f"{len(report.kernels)} kernels for triton" in headline
    assert slowest.endswith(f"reported.py:{HIDDEN_LINE}")
    assert f"reported.py:{HIDDEN_LINE}</td>" in report._repr_html_()


@pytest.mark.parametrize(
    ("function", "kind", "moved"),
    [
        (lambda x, row: x[5] + row, "elementwise", 3 * 4096),
        (lambda x, row: x.sum(axis=1), "reduction", 4096 * 1024 + 4096),
        (lambda x, row: jax.lax.dynamic_update_index_in_dim(x, row, 5, 0), "update", 2 * 4096),
    ],
)
def test_only_what_is_touched_counts_as_moved(function, kind: str, moved: int) -> None:
    donated = (0,) if kind == "update" else ()
    [kernel] = hlo.explain(function, backend="triton", donate_argnums=donated)(f32(1024, 1024), f32(1024)).kernels
    assert (kernel.kind, kernel.bytes) == (kind, moved)


def attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    return jax.nn.softmax(queries @ keys.T) @ values


@pytest.mark.parametrize("numerics", ["default", "strict"])
def test_an_attention_is_named_or_its_absence_is_explained(numerics: str) -> None:
    explained = hlo.explain(attention, backend="triton", mode="fast-compile", numerics=numerics)(*[f32(1024, 64)] * 3)
    reasons = [note.reason for note in explained.notes if note.subject == "attention"]
    assert ("attention" in {kernel.kind for kernel in explained.kernels}) == (numerics == "default")
    assert reasons == ([] if numerics == "default" else ["strict numerics allow no online softmax"])


def repeat(x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, 50, lambda _, y: jnp.tanh(y @ x), x)


def test_a_value_that_fusion_never_weighed_has_a_reason_too() -> None:
    explained = hlo.explain(lambda x: repeat(x @ x), backend="triton", mode="fast-compile")(f32(1024, 1024))
    assert any("loop" in note.reason and note.bytes == 4 << 20 for note in explained.notes)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_profile_measures_each_kernel(backend: str) -> None:
    profiled = hlo.explain(repeat, backend=backend, profile=True)(jnp.ones((512, 512)))
    product = max(profiled.kernels, key=lambda kernel: kernel.flops * kernel.calls)
    assert product.kind == "matmul" and product.seconds > 0 and profiled.seconds > 0
    assert sum(kernel.calls for kernel in profiled.kernels if kernel.kind == "matmul" and kernel.flops) == 50
    assert product.roofline == product.floor_seconds / product.seconds
    assert "roofline" in str(profiled)


@pytest.mark.parametrize("backend", ["interpreter", "xla"])
def test_back_ends_without_kernels_report_but_do_not_profile(backend: str) -> None:
    plain = hlo.explain(repeat, backend=backend)(f32(8, 8))
    assert backend in str(plain) and backend in plain.to_html()
    with pytest.raises(hlo.HloError, match="needs the triton or the cpu back end"):
        hlo.explain(repeat, backend=backend, profile=True)(f32(8, 8))


@pytest.mark.parametrize("stage", ["triton", "c"])
def test_no_string_of_a_module_reaches_a_kernel(opt, stage: str) -> None:
    text = f"HloModule intruder\nintruder {{ {with_markup('intruder').replace('y =', 'intruder =')} }}"
    status, out, _ = opt(text, f"--stage={stage}")
    assert status == 0 and "intruder" not in out and "onerror" not in out


def test_a_page_quotes_only_python_files(opt) -> None:
    for name in ("notes.txt", "model.py"):
        Path(name).write_text(f"inside {name}")
    assert "inside notes.txt" not in opt(with_markup("notes.txt"), "--stage=html").out
    assert "inside model.py" in opt(with_markup("model.py"), "--stage=html").out


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")
def test_graphviz_draws_names_as_text(opt) -> None:
    name = MARKUP.replace("/", "")
    drawn = subprocess.run(
        ["dot", "-Tsvg"], input=opt(with_markup(name), "--stage=dot").out.encode(), capture_output=True
    )
    assert (drawn.returncode, drawn.stderr) == (0, b"")
    assert {f"{name}:1", "tanh"} <= set(ElementTree.fromstring(drawn.stdout).itertext())
