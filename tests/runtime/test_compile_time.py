"""What keeps compiling short, and what shows and stops it. Work is counted here; bench/ times it."""

import contextlib
import io
import logging
import os
import re
import threading
import time
from collections import Counter
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hlo
from hlo.attributes import Literal
from hlo.backends.compile import compile_text
from hlo.backends.cpu import backend as cpu_backend
from hlo.backends.runtime import activity, native
from hlo.backends.runtime.program import TritonCode
from hlo.backends.triton.toolchain import build
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.kernel.loops import reader
from hlo.kernel.loops.unrolling import Batch
from hlo.passes.fusion import concatenations, estimator, reasons
from hlo.passes.memo import fingerprint

X = np.linspace(-1, 1, 96, dtype=np.float32).reshape(8, 12)


def three_kernels(rate):
    return lambda x: (jnp.tanh(x @ x.T), jnp.sort(x[0]), x[:5, :7].T.copy() * rate)


def test_an_edit_rebuilds_only_the_kernel_that_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    sources, usual = [], native.compile_library
    monkeypatch.setattr(native, "compile_library", lambda source, *rest: sources.append(source) or usual(source, *rest))
    counts = []
    for rate in (0.25, 0.75, 0.25):
        sources.clear()
        results = hlo.hlo_jit(three_kernels(rate), backend="cpu")(X)
        for ours, theirs in zip(results, three_kernels(rate)(X), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
        counts.append(len(re.findall(r"void \*const kernel", "".join(sources))))
    assert counts[0] >= 3
    assert counts[1:] == [1, 0]


def test_an_edit_repeats_little_work_and_gives_what_an_empty_cache_would(tmp_path, monkeypatch):
    work = Counter()
    for module, name in ((estimator, "lower_counting"), (cpu_backend, "generate")):
        usual = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, usual=usual, name=name: work.update([name]) or usual(*args))

    def compiled(rate, cache):
        def step(w, x):
            for width in range(5, 12):
                x = jax.nn.softmax(x[:, :width] @ w[:width])
            return x, w * rate

        monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path / cache))
        work.clear()
        return compile_text(trace_to_hlo(step, X.T @ X, X), "cpu").program, work.copy()

    compiled(0.25, "used")
    (edited, little), (cold, much) = compiled(0.75, "used"), compiled(0.75, "empty")
    assert edited == cold
    assert little["generate"] == 1 < much["generate"]
    assert 5 * little["lower_counting"] < much["lower_counting"]


def test_fingerprints_tell_apart_what_prints_alike():
    values = np.zeros((3, 100), np.float32)
    values[1:, 50] = -0.0, 1
    assert len({fingerprint(("constant", Literal(row))) for row in (*values, values[0].view(np.int32))}) == 4


def test_the_logger_and_explain_say_where_the_time_went(tmp_path, monkeypatch, caplog):
    rate = time.time() % 1  # so that no cache has it
    x = jax.device_put(X, jax.devices("cpu")[0])  # from a GPU, C kernels are a callback and are built on the first call
    with caplog.at_level(logging.INFO, "hlo"):
        hlo.hlo_jit(three_kernels(rate), backend="cpu")(x)
    (message,) = (record.getMessage() for record in caplog.records if record.getMessage().startswith("compiling"))
    assert re.search(r"took [\d.]+ s: .*building kernels [\d.]+.*; slowest kernels: \w+_kernel", message)

    began = time.perf_counter()
    report = hlo.explain(three_kernels(rate / 3), backend="cpu", profile=True)(x)
    assert {"parsing", "priority-fusion", "generating kernels", "building kernels"} <= set(report.compile_seconds)
    assert 0 < sum(report.compile_seconds.values()) < time.perf_counter() - began
    assert report.build_seconds
    assert re.search(r"Compile time.*\n(.*\n)*.*building kernels", str(report))


def test_explain_says_when_fusion_ran_out_of_budget(monkeypatch, tmp_path):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(estimator, "_FREE_STEPS", -1000)
    monkeypatch.setattr(estimator, "_STEPS_PER_INSTRUCTION", -1)
    assert reasons.OVER_BUDGET in str(hlo.explain(jax.nn.softmax, backend="interpreter")(X))
    np.testing.assert_allclose(hlo.hlo_jit(jax.nn.softmax, backend="interpreter")(X), jax.nn.softmax(X), rtol=1e-5)


def test_an_interrupt_kills_the_compilers_and_what_they_started(tmp_path, monkeypatch):
    compiler, pipe = tmp_path / "cc", tmp_path / "pipe"
    os.mkfifo(pipe)
    compiler.write_text(f"#!/bin/sh\n(echo started; exec sleep 60) > '{pipe}' &\nwait\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(KeyboardInterrupt), activity.compiling() as current:
            job = current.start("slow", lambda: native.compile_library("", "c", []))
            output = stack.enter_context(pipe.open())
            assert output.readline() == "started\n"
            raise KeyboardInterrupt
        assert isinstance(job.exception(timeout=20), hlo.HloError)
        assert output.read() == ""  # the pipe closes when the compiler's child ends


def test_an_interrupt_kills_a_triton_worker_and_what_it_started(tmp_path):
    pytest.importorskip("triton")
    os.mkfifo(pipe := tmp_path / "pipe")
    source = f"import os\nos.system('(echo started; exec sleep 60) > {pipe}')\n"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(KeyboardInterrupt), activity.compiling():
            (job,) = build.start([TritonCode("slow", source, (), 1, 1, 1)], 90).values()
            output = stack.enter_context(pipe.open())
            assert output.readline() == "started\n"
            raise KeyboardInterrupt
        assert b"ended" in job.result(timeout=20)
        began = time.monotonic()
        assert output.read() == ""
        assert time.monotonic() - began < 50  # or else it ended by itself


def test_a_terminal_shows_progress_through_the_passes(monkeypatch):
    shown = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "passes done" in text:
                shown.set()
            return super().write(text)

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(activity, "_QUIET_SECONDS", 0)
    module = hlo.parse("ENTRY main { x = f32[3] parameter(0)  ROOT y = f32[3] add(x, x) }")
    hlo.backends.compile.compile_in_place(module, "interpreter", observer=lambda *_: shown.wait(20))
    assert "hlo-jit: optimising, 1 passes done" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


def test_a_loop_of_products_is_given_up_before_all_its_terms_are_written_out(monkeypatch, tmp_path):
    def power(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: reduce(lambda y, _: y @ y.T @ y, range(8), y), x)

    sizes, dot = [], Batch.dot
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        Batch, "dot", lambda self, lowering, *rest: sizes.append(lowering.graph.size) or dot(self, lowering, *rest)
    )
    monkeypatch.setattr(reader, "_MAX_NODES_MADE", 500)
    hlo.explain(power, backend="triton-interpreter")(X[:6, :6])
    assert 400 < max(sizes) <= 500


def test_a_c_kernel_with_many_elementary_functions_calls_them():
    def chain(x, length):
        for _ in range(length):
            x = jnp.tanh(jnp.exp(-x)) + jnp.sin(x) / 4
        return x

    for length, is_called in (1, False), (20, True):
        fn = partial(chain, length=length)
        (kernel,) = hlo.explain(fn, backend="cpu")(X).kernels
        assert ("OUT_OF_LINE" in kernel.code) == is_called
        np.testing.assert_allclose(hlo.hlo_jit(fn, backend="cpu")(X), fn(X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("count", "rows"), [(600, 3), (40, 5000)], ids=["small parts", "large parts"])
def test_no_kernel_chooses_among_many_concatenated_arrays(count, rows):
    leaves = [np.full((rows + number % 3, 7), number, np.float32) for number in range(count)]
    flatten = hlo.hlo_jit(lambda leaves: 2 * ravel_pytree(leaves)[0], backend="interpreter")
    np.testing.assert_array_equal(flatten(leaves), 2 * np.concatenate([leaf.ravel() for leaf in leaves]))
    (part,) = flatten.lower(leaves).survey().parts
    computations = part.compile().module.computations()
    assert max(concatenations.branches(each.instructions) for each in computations) <= concatenations.MOST_BRANCHES
