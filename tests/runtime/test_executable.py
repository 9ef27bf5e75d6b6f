"""Calling, caching and saving executables."""

from dataclasses import replace

import numpy as np
import pytest

from hlo.backends.compile import compile_module, compile_text, from_bytes
from hlo.backends.runtime import cache, serialize
from hlo.backends.runtime.executable import Source
from hlo.backends.runtime.launcher import vendor
from hlo.backends.runtime.program import Launch, MatmulCode, Matrix
from hlo.errors import ArgumentError, LimitError
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.ir import Alias
from hlo.passes import pipeline
from hlo.passes.options import Options
from hlo.text.parser import parse

TEXT = """
HloModule m, entry_computation_layout={(f32[2,3]{0,1}, s32[])->(f32[2,3]{0,1}, f32[3,2]{1,0})}
ENTRY main {
  x = f32[2,3]{0,1} parameter(0)
  n = s32[] parameter(1)
  table = f32[2,3] constant({{1, 2, 3}, {4, 5, 6}})
  scale = f32[] convert(n)
  scales = f32[2,3] broadcast(scale), dimensions={}
  scaled = f32[2,3] multiply(x, scales)
  y = f32[2,3]{0,1} add(scaled, table)
  t = f32[3,2]{1,0} transpose(x), dimensions={1,0}
  ROOT both = (f32[2,3]{0,1}, f32[3,2]{1,0}) tuple(y, t)
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_right(executable):
    x = X.copy()
    y, t = executable(x, 2)
    np.testing.assert_array_equal(y, 3 * X + 1)
    np.testing.assert_array_equal(t, X.T)
    np.testing.assert_array_equal(x, X)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def forbid_compiling(monkeypatch):
    return lambda: monkeypatch.setattr(Source, "module", lambda source: pytest.fail("it compiled again"))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "backend", ["interpreter", "xla", "cpu", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_arrays_are_logical_whatever_the_layouts(backend, optimize):
    module = parse(TEXT)
    before = str(module)
    assert_right(compile_module(module, backend, optimize=optimize))
    assert str(module) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), r"takes 2 arrays \(f32\[2,3\], s32\[\]\), but got 1"),
        ((X.T, 1), r"argument 0 must be f32\[2,3\].* float32\[3, 2\]"),
        ((X.astype(np.float64), 1), "argument 0 .* float64"),
        ((X, 1.5), r"argument 1 must be s32\[\]"),
        ((X, 2**40), r"argument 1 must be s32\[\]"),
        ((X, "two"), r"argument 1 must be s32\[\]"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        compile_module(parse(TEXT), "interpreter", optimize=False)(*arguments)


def test_unknown_back_end_is_refused():
    with pytest.raises(ArgumentError, match=r"no back end 'cuda'.*triton"):
        compile_module(parse(TEXT), "cuda")


def test_a_run_that_cannot_fit_is_refused():
    text = "ENTRY main { x = f32[] parameter(0)\n ROOT y = f32[1000000,1000000,100] broadcast(x), dimensions={} }"
    with pytest.raises(LimitError, match="400,000,000,000,000 bytes"):
        compile_module(parse(text), "interpreter", optimize=False)(1.0)


def test_the_memory_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("HLO_MAX_RUN_BYTES", "47")
    with pytest.raises(LimitError, match="at least 48 bytes"):
        compile_module(parse(TEXT), "interpreter", optimize=False)(X, 1)


def test_a_warm_start_compiles_nothing(empty_cache, forbid_compiling):
    cold = compile_text(TEXT, "triton-interpreter", aliases=(Alias((0,), 0),))
    forbid_compiling()
    warm = compile_text(TEXT, "triton-interpreter", aliases=(Alias((0,), 0),))
    assert warm.program == cold.program and warm.program.aliases == ((0, 0),)
    assert str(warm.module) == str(cold.module)
    assert_right(warm)


def test_moved_source_lines_compile_nothing_and_are_still_reported(empty_cache, monkeypatch):
    def traced(blank_lines):
        function = eval(compile("\n" * blank_lines + "(lambda x: x * x + 1)", "model.py", "eval"))
        return trace_to_hlo(function, np.float32([1, 2]))

    first = compile_text(traced(0), "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "optimize", lambda *_: pytest.fail("it ran the passes again"))
        moved = compile_text(traced(6), "cpu")
        np.testing.assert_array_equal(moved(np.float32([1, 2]))[0], [2, 5])
    assert [e.module.entry.root.metadata.source.line for e in (first, moved)] == [1, 7]
    assert moved.program.steps[0].instruction == moved.module.entry.root.name


def test_the_cache_tells_options_and_aliases_apart(empty_cache):
    compile_text(TEXT, "interpreter")
    compile_text(TEXT, "interpreter", Options(numerics="strict"))
    compile_text(TEXT, "interpreter", aliases=(Alias((0,), 0),))
    compile_text(TEXT, "xla")
    compile_text(TEXT, "interpreter")
    assert len(list((cache.folder() / "executable").iterdir())) == 4


def test_a_damaged_cache_entry_is_rebuilt(empty_cache):
    compile_text(TEXT, "interpreter")
    (entry,) = (cache.folder() / "executable").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert_right(compile_text(TEXT, "interpreter"))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_saved_bytes_bring_their_machine_code(backend, tmp_path, monkeypatch, forbid_compiling):
    executable = compile_text(TEXT, backend)
    data = serialize.to_bytes(executable)
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    forbid_compiling()
    assert from_bytes(data).program == executable.program
    entries = serialize._cache_entries(executable)
    assert entries and all(cache.read(*entry) for entry in entries)


def test_another_release_or_back_end_rebuilds_from_the_text(empty_cache, monkeypatch):
    data = serialize.to_bytes(compile_text(TEXT, "interpreter", Options(numerics="strict"), (Alias((0,), 0),)))
    assert from_bytes(data, "triton-interpreter").program.aliases == ((0, 0),)
    monkeypatch.setattr(serialize, "release", lambda: "later")
    monkeypatch.setattr(serialize, "restore", lambda *_: pytest.fail("it trusted another release's program"))
    rebuilt = from_bytes(data)
    assert rebuilt.options.strict
    assert_right(rebuilt)


def test_a_program_that_calls_a_missing_library_is_rebuilt(empty_cache, monkeypatch):
    executable = compile_text(TEXT, "triton-interpreter")
    call = Launch(MatmulCode("product", (), (Matrix(2, 2, 2),) * 3, 1, False, 0), (), "product")
    executable.program = replace(executable.program, steps=(call,))
    data = serialize.to_bytes(executable)
    monkeypatch.setattr(vendor, "path", lambda library: "present")
    assert from_bytes(data).program == executable.program
    monkeypatch.setattr(vendor, "path", lambda library: None)
    assert_right(from_bytes(data))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a saved executable"),
        (lambda data: TEXT.encode(), "not a saved executable"),
        (lambda data: data[:30], "damaged"),
        (lambda data: data[:-1] + b"?", "damaged"),
        (lambda data: data.replace(b"executable 1", b"executable 2", 1), "format version 2"),
    ],
)
def test_damaged_bytes_are_refused(damage, message):
    with pytest.raises(ArgumentError, match=message):
        from_bytes(damage(serialize.to_bytes(compile_text(TEXT, "interpreter"))))
