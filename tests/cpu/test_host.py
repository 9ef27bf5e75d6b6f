"""The CPU back end and the machine that it finds."""

import gc
import os
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import hlo
from hlo.backends.cpu import build, host
from hlo.backends.runtime import native
from tests.cpu.programs import compiled, problem
from tests.frontends.support import output_of, python

DOUBLE = "main { x = f32[3] parameter(0)\n ROOT y = f32[3] add(x, x) }"


def test_with_no_compiler_auto_warns_once_and_interprets(tmp_path):
    script = f"""
import warnings, numpy, hlo
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        print(hlo.hlo_jit(lambda x: x + 1)(1.0), hlo.compile({DOUBLE!r})(numpy.ones(3, "f"))[0])
print([str(warning.message) for warning in caught if "compiler" in str(warning.message)])
"""
    *results, warned = output_of(
        python("-c", script, PATH=str(tmp_path), CC="", CXX="", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    ).splitlines()
    assert results == ["2.0 [2. 2. 2.]"] * 2
    assert warned.count("apt install g++") == 1


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "apt install"), ("false", "working gcc or clang")]
)
def test_asking_for_cpu_without_a_working_compiler_gives_the_remedy(compiler, message, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(hlo.HloError, match=message):
        hlo.compile(DOUBLE, "cpu")(problem("bias")[1][1][:3])


def test_cache_keys_hold_the_processors_features(monkeypatch):
    codes = compiled(hlo.parse(DOUBLE), threads=1).program.codes
    here, features = list(build.cache_entries(codes)), host.features()
    assert any(feature in features for feature in ("__SSE2__", "__ARM_NEON"))
    monkeypatch.setattr(host, "features", lambda: features + "\n#define __ANOTHER_FEATURE__ 1")
    assert set(here).isdisjoint(build.cache_entries(codes))


def test_a_processor_named_in_cc_is_the_one_built_for(monkeypatch):
    if "__x86_64__" not in host.features():
        pytest.skip("names an x86 processor")
    monkeypatch.setenv("CC", shlex.join([*native.find_compiler("c"), "-march=x86-64"]))
    x = problem("bias")[1][1][:3]
    assert host.host_target().vector_bits == 128
    assert (hlo.compile(DOUBLE, "cpu")(x)[0] == 2 * x).all()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_keep_within_the_affinity():
    script = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy, hlo
run = hlo.compile("main { x = f32[4000000] parameter(0)\\n ROOT y = f32[4000000] tanh(x) }", "cpu")
print([code.grid for code in run.program.codes], run(numpy.zeros(4000000, "f"))[0].any())
"""
    assert output_of(python("-c", script)) == "[1] False\n"


def test_a_dropped_function_leaves_no_library_mapped():
    def libraries():
        jax.clear_caches()
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/hlo-" in line}

    def run(size):
        with jax.default_device(jax.devices("cpu")[0]):
            np.testing.assert_array_equal(hlo.hlo_jit(lambda x: x * 3)(np.ones(size, np.float32)), 3)
        np.testing.assert_array_equal(hlo.compile(DOUBLE.replace("[3]", f"[{size}]"), "cpu")(np.ones(size, "f")), 2)

    run(101)  # the launcher and the support routines stay
    before = libraries()
    for size in (102, 103, 102):
        run(size)
    assert before and libraries() <= before
