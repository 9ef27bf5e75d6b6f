"""Each row of the table of toolchain faults has a reproducer, in which its repair must find what it looks for.

CI runs this file with the oldest and the newest Triton. The results of these kernels are checked in test_hazards.py.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import hlo
from bench import newcomers, suite
from hlo.backends.compile import compile_module, compile_text
from hlo.backends.runtime.program import Launch
from hlo.backends.triton import generate, loading
from hlo.backends.triton.targets import H100
from hlo.backends.triton.toolchain import build, environment, faults, hazards, repairs
from hlo.backends.triton.tuning import choose, trial
from hlo.errors import InternalError
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes import pipeline
from hlo.passes.options import Options
from tests.options import for_h100
from tests.runtime.hazardous import PROGRAMS, TWO_LAYOUTS_CODE
from tests.runtime.kernel_kinds import BF16, E4M3, F32
from tests.runtime.programs import program, result, triton_code


def kernels_of(function, *shapes):
    text = trace_to_hlo(function, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in shapes))
    return loading.kernels_of(compile_text(text, "triton", Options(mode="fast-compile")).program)


SUM_OF_MAXIMA = """\
total, rows = tl.zeros((32,), tl.float32), tl.arange(0, 32)
for trip in range(16):
    total += tl.max(tl.load(x + trip * 4096 + rows[:, None] * 128 + tl.arange(0, 128)[None, :]), 1)
tl.store(out + rows, total)"""

SMALL_SUMS = "i = tl.arange(0, 1024)\ntl.store(out + i, (i * 5 + 3) % 300)"  # which newer releases of Triton pair up


def scatter_after_a_tree_of_sums():
    """Under Triton 3.6 one of its candidates lost a term of an index, and so read outside its array."""
    workload = suite.abstract("survival_loss_grad")
    module, options = hlo.parse(trace_to_hlo(workload.fn, *workload.args)), for_h100()
    pipeline.optimize(module, options)
    fusions = (op for op in module.entry.instructions if op.opcode == "fusion")
    (fusion,) = (op for op in fusions if op.attributes["calls"].root.opcode == "scatter")
    return fusion, list(generate.candidates(fusion, options)), trial.index_limits(fusion, options)


def with_small_sums():
    _, candidates, _ = scatter_after_a_tree_of_sums()
    return [triton_code(SMALL_SUMS, out="s32!"), *(call.code for each in candidates for call in each.calls)]


REPRODUCERS = {
    "dropped negation": lambda: kernels_of(lambda x, y, z: jnp.maximum(jnp.maximum(-x, y), z), *[(256, jnp.int32)] * 3),
    "lost constant": with_small_sums,
    "unwritten descriptor": lambda: [TWO_LAYOUTS_CODE],
    "missing barrier": lambda: kernels_of(lambda x, w: x @ w, (8192, 1024, BF16), (1024, 4096, BF16)),
    "missing buffer": lambda: kernels_of(*PROGRAMS["also stored"]),
    "registers in flight": lambda: kernels_of(*PROGRAMS["scaled"]),
    "reused registers": lambda: kernels_of(*PROGRAMS["unmasked"]),
    "lost f8 byte": lambda: kernels_of(lambda x: x.astype(E4M3), (1024, F32)),
    "sum of maxima": lambda: [triton_code(SUM_OF_MAXIMA, x="f32", out="f32!")],
}
# For the faults that our code avoids: whether a kernel's PTX does.
AVOIDS = {
    "lost f8 byte": lambda ptx: "e4m3x2" not in ptx,
    "sum of maxima": lambda ptx: re.search(r"Loop Header.*shfl\.sync.*bra\s+\$L__BB", ptx, re.DOTALL),
}


@pytest.fixture(scope="module", autouse=True)
def _with_the_ptxas_of_an_old_driver():
    """It has the most faults, and each Triton brings it."""

    def start_afresh():
        build.workers.stop()
        build.toolchain.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_PTXAS_BLACKWELL_PATH", environment.cuda_12_ptxas())
        start_afresh()
        yield
    start_afresh()


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.name)
def test_each_repair_finds_its_pattern(fault):
    texts = [binary.ptx for binary in build.build(REPRODUCERS[fault.name]())]
    assert all(re.search(r"^\.version 8\.", ptx, re.MULTILINE) for ptx in texts)  # which a driver of CUDA 12 loads
    assert any(faults.signature(fault) in ptx if fault.repair else AVOIDS[fault.name](ptx) for ptx in texts)


def test_the_assembler_does_not_pair_up_integers_again():
    for binary in build.build(with_small_sums()):
        assert not any("16x2" in line for line in hazards.disassemble(binary.cubin, triton.knobs.nvidia.nvdisasm.path))


@pytest.mark.gpu
def test_sums_of_small_indices_keep_their_constants():
    launch = Launch(triton_code(SMALL_SUMS, out="s32!"), (result(0),), "kernel")
    (got,) = loading.load(program([launch], [], [4096])).run([])
    np.testing.assert_array_equal(got.view(np.int32), (np.arange(1024) * 5 + 3) % 300)
    fusion, candidates, limits = scatter_after_a_tree_of_sums()
    assert all(outcome.agrees for outcome in trial.Trial(fusion, candidates, cold=False, limits=limits).run(0))


def test_a_program_builds_although_the_layout_pass_of_triton_3_6_fails_on_one_of_its_fusions(monkeypatch):
    monkeypatch.setattr(choose, "start_building", lambda platform: None)
    workload = newcomers.WORKLOADS["bundle_adjustment_blocks"](False)
    module = hlo.parse(trace_to_hlo(workload.fn, *workload.args))
    executable = compile_module(module, "triton", Options(replace(H100, device=0), mode="fast-compile"))
    assert all(binary.cubin for binary in build.build(loading.kernels_of(executable.program)))


def test_the_manual_has_the_same_table():
    manual = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text()
    assert all(f"| {fault.tool} {fault.seen_in} | {fault.description} |" in manual for fault in faults.FAULTS)


def test_code_that_the_checks_cannot_read_is_noticed():
    (binary,) = (each for each in build.build(REPRODUCERS["reused registers"]()) if "wgmma" in each.ptx)
    lines = hazards.disassemble(binary.cubin, triton.knobs.nvidia.nvdisasm.path)
    assert not hazards.unreadable(lines) and not repairs.unknown_products(binary.ptx)
    for old, new in [("gdesc[", "desc["), ("GMMA.", "MMA4."), ("LE gsb0", "LT gsb1"), ("`(.L", "(L")]:
        assert hazards.unreadable([line.replace(old, new) for line in lines])


def test_a_kernel_with_an_unknown_product_is_refused():
    block = (
        'tl.inline_asm_elementwise("/* wgmma.mma_async.new $0 */ mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)'
    )
    with pytest.raises(InternalError, match="a form that our repairs do not know"):
        build.build([triton_code(f"x = tl.load(out)\ntl.store(out, {block})", out="f32!")])


def test_only_a_trial_may_run_a_kernel_that_has_not_passed_the_check(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    codes, ask, checks = REPRODUCERS["reused registers"](), build.workers.ask, []

    def refusing(request, activity):
        if "check" not in json.loads(request):
            return ask(request, activity)
        checks.append(request)
        return {"error": "it overwrites an operand"}

    monkeypatch.setattr(build.workers, "ask", refusing)
    unchecked = build.build(codes, checked=False)
    assert not checks
    for _ in range(2):
        with pytest.raises(InternalError, match="it overwrites an operand"):
            build.build(codes)
    monkeypatch.setattr(build.workers, "ask", ask)
    assert build.build(codes) == unchecked
    monkeypatch.setattr(build.workers, "ask", refusing)  # the cache now holds that they passed
    assert build.build(codes) == unchecked
