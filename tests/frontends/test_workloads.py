"""The bench's workloads: accurate at small size, and their full-size kernels compile for an H100."""

import json

import jax
import pytest

from bench import estimates, suite, workloads
from hlo import hlo_jit
from hlo.backends.runtime.program import TritonCode, launches
from hlo.backends.triton.toolchain.build import build
from tests.frontends.support import output_of, python

FULL_F32 = 1e-5  # an error below this shows that no operand was rounded to TF32
SLOW = ["adamw_update", "gpt2_forward", "gpt2_train_step"]
MARKS = dict.fromkeys(suite.SETS["memory"], ()) | dict.fromkeys(SLOW, pytest.mark.slow)
EVERY = [pytest.param(name, marks=MARKS.get(name, pytest.mark.long)) for name in suite.BUILDERS]


def compiled(workload, backend):
    return hlo_jit(workload.fn, backend=backend, donate_argnums=(0,) if workload.carries else ())


def result_of_jax_jit(workload):
    try:
        return jax.jit(workload.fn)(*workload.args)
    except jax.errors.JaxRuntimeError:  # on a GPU, XLA cannot compile some of the products that it gives to Triton
        return jax.jit(workload.fn, compiler_options={"xla_gpu_enable_triton_gemm": False})(*workload.args)


def assert_accurate(name, backend):
    workload = suite.BUILDERS[name](False)
    exact = workloads.exact_result(workload)
    theirs = workloads.error(result_of_jax_jit(workload), exact)
    # Either side may take TF32 for a product. Where XLA took none, as it may at these sizes, we are to take none.
    with jax.default_matmul_precision("highest" if theirs < FULL_F32 and backend != "cpu" else None):
        ours = workloads.error(compiled(workload, backend)(*workload.args), exact)
    assert workloads.accurate(ours, theirs), (ours, theirs)


@pytest.mark.parametrize("name", EVERY)
def test_small_in_the_triton_interpreter(name):
    assert_accurate(name, "triton-interpreter")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", suite.BUILDERS)
def test_small_natively(name, backend):
    assert_accurate(name, backend)


@pytest.mark.parametrize("name", EVERY)
def test_full_size_kernels_compile_for_sm_90(name):
    workload = suite.abstract(name)
    (part,) = compiled(workload, "triton").lower(*workload.args).survey().parts
    program = part.compile().program
    codes = [code for code in program.codes if isinstance(code, TritonCode)]
    assert all(binary.cubin for binary in build(codes, 90))
    assert 0 < len(list(launches(program.steps))) <= {"softmax": 1, "adamw_update": 8}.get(name, float("inf"))


@pytest.mark.slow
def test_the_bench_prints_and_records_a_row(tmp_path):
    printed = output_of(python("-m", "bench", "--small", "--profile", f"--json={tmp_path}/rows.json", "softmax"))
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    assert (row["accurate"], row["kernels"], len(row["profile"])) == (True, 1, 1)
    assert row["speedup"] == row["times_us"]["jax.jit"] / row["times_us"]["hlo_jit"]
    assert row["profile"][0]["name"] in printed
    (sample,) = estimates.samples(row | {"profile": [row["profile"][0] | {"us": 100.0}]})
    assert sample.ratio == 100 / row["profile"][0]["estimate_us"]
    assert "softmax" in list(estimates.report([sample], 1))[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse_pagerank", "equinox_autoencoder_f32", "diffrax_neural_ode"])
def test_real_programs_are_accurate_at_small_size(name, tmp_path):
    """Each in its own process, as the bench runs them. These need only what the `dev` extra installs."""
    printed = output_of(python("-m", "bench", "--small", "--warm", f"--json={tmp_path}/rows.json", name))
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    assert row["accurate"] is True
    assert set(row["compile_seconds"]) == {"hlo_jit", "jax.jit"}
    assert "first calls take" in printed


@pytest.mark.slow
def test_the_bench_compiles_several_at_once_and_reports_those_that_run_out_of_time(tmp_path):
    names, path = ["softmax", "small_mlp", "activation_chain"], tmp_path / "rows.json"
    output_of(python("-m", "bench", "--small", "--jobs=2", f"--json={path}", *names))
    assert {row["name"]: row["accurate"] for row in json.loads(path.read_text())} == dict.fromkeys(names, True)
    assert python("-m", "bench", "--small", "--patience=0.01", f"--json={path}", *names).wait() == 1
    assert ["--patience ran out" in row["failure"] for row in json.loads(path.read_text())] == [True] * 3
