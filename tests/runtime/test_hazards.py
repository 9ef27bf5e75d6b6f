"""The matrix units read their A operand from registers while later instructions run, so nothing may write those."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import hlo
from bench.workloads import attend
from hlo.backends.compile import compile_module
from hlo.backends.runtime.program import Launch
from hlo.backends.triton import generate
from hlo.backends.triton.loading import load
from hlo.backends.triton.toolchain import build, hazards, repairs
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.options import Options
from tests.attention.programs import causal, with_gradient
from tests.runtime import hazardous
from tests.runtime.hazardous import TWO_LAYOUTS_CODE
from tests.runtime.programs import parameter, program, result

BF16, F32 = jnp.bfloat16, jnp.float32


PROGRAMS = {**hazardous.PROGRAMS, "attention": (with_gradient(causal), *[(2, 1024, 4, 64, BF16)] * 3)}
READ_TWICE = ("also stored", "also summed")


def test_a_write_in_the_next_trip_is_found_unless_all_products_were_waited_for():
    loop = [".L_x_0:", "LDS.128 R88, [R7] ;", "HGMMA.64x128x16.F32.BF16 R24, R88, gdesc[UR20], R24, gsb0 ;"]
    for pending, expected in (("0x1", [loop[1]]), ("0x0", [])):
        assert hazards.find([*loop, f"WARPGROUP.DEPBAR.LE gsb0, {pending} ;", "@P0 BRA `(.L_x_0) ;"]) == expected


def test_a_write_to_a_side_from_before_the_loop_is_found():
    product = ["HGMMA.64x64x16.F32.BF16 R24, R100, gdesc[UR4], RZ, !UPT, gsb0 ;", "WARPGROUP.DEPBAR.LE gsb0, 0x0 ;"]
    for register, faults in ((103, 1), (104, 0)):
        loop = [".L_x_4:", *product, f"F2FP.BF16.F32.PACK_AB R{register}, R15, R12 ;", "@P0 BRA `(.L_x_4) ;"]
        assert len(hazards.find(loop)) == faults


def test_descriptors_of_two_layouts_at_one_address_are_built_from_their_words():
    def ptx(second):
        sums = f"cvt.u64.u32 %rd1, %r1; or.b64 %rd2, %rd1, {1 << 62}; add.s64 %rd3, %rd1, {second};"
        return f"{sums} add.s64 %rd4, %rd1, {1 << 40}; wgmma.mma_async.m64n16k16 {{%r2}}, %rd2, %rd3, 0;"

    assert repairs.with_descriptors_apart(ptx((1 << 62) + 2)) == ptx((1 << 62) + 2)
    repaired = repairs.with_descriptors_apart(ptx(2 - (1 << 63)))
    assert f"or.b32 low, low, 0; mov.b64 %rd2, {{low, {1 << 30}}};" in repaired
    assert f"add.u32 low, low, 2; mov.b64 %rd3, {{low, {1 << 31}}};" in repaired
    assert "add.s64 %rd4" in repaired


def test_no_descriptor_comes_from_a_register_that_was_never_written():
    (binary,) = build.build([TWO_LAYOUTS_CODE])
    written = set()
    for line in hazards.disassemble(binary.cubin, triton.knobs.nvidia.nvdisasm.path):
        if found := re.match(r"(\S+) UR(\d+),(.*)", line):
            assert written.issuperset(map(int, re.findall(r"UR(\d+)", found[3]))), line
            written.update(range(int(found[2]), int(found[2]) + (2 if re.search(r"\.64|WIDE", found[1]) else 1)))
    assert written


@pytest.mark.gpu
def test_products_of_two_layouts_at_one_address_are_exact():
    rng = np.random.default_rng(0)
    transposed, plain, weights = (rng.integers(-3, 4, dims) for dims in ((32, 128), (2, 128, 32), (3, 16, 32)))
    arrays = [array.astype(BF16) for array in (transposed, plain, weights)]
    launch = Launch(TWO_LAYOUTS_CODE, (*map(parameter, range(3)), result(0)), "kernel")
    (got,) = load(program([launch], [array.nbytes for array in arrays], [128 * 16 * 4])).run(arrays)
    expected = np.einsum("prd,pcd->rc", np.stack([transposed.T, *plain]), weights)
    np.testing.assert_array_equal(got.view(F32).reshape(128, 16), expected)


def compiled(name, backend, candidate, monkeypatch):
    function, *shapes = PROGRAMS[name]
    module = hlo.parse(trace_to_hlo(function, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in shapes)))
    candidates = generate.candidates
    monkeypatch.setattr(
        generate, "candidates", lambda *args: iter([*itertools.islice(candidates(*args), candidate + 1)][::-1])
    )
    return compile_module(module, backend, Options(mode="fast-compile"))


@pytest.mark.parametrize("candidate", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - READ_TWICE))
def test_the_repaired_kernels_pass_the_check(name, candidate, monkeypatch):
    binaries = build.build(compiled(name, "triton", candidate, monkeypatch).program.codes)
    assert candidate or any(repairs.reads_registers(binary.ptx) for binary in binaries)
    assert not any(hazards.find(hazards.disassemble(b.cubin, triton.knobs.nvidia.nvdisasm.path)) for b in binaries)


@pytest.mark.parametrize("name", READ_TWICE)
def test_no_product_outlasts_its_trip_if_its_operand_has_no_spare_buffer(name, monkeypatch):
    (code,) = (code for code in compiled(name, "triton", 0, monkeypatch).program.codes if "tl.dot" in code.source)
    assert set(re.findall(r"wgmma.wait_group.sync.aligned (\d)", build.build([code])[0].ptx)) == {"0"}


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", range(3))
@pytest.mark.parametrize("name", ["converted", "scaled", "transposed", *READ_TWICE])
def test_large_products_through_registers_are_exact(name, candidate, monkeypatch):
    function, *shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, dims).astype(dtype) for *dims, dtype in shapes]
    results = compiled(name, "triton", candidate, monkeypatch)(*arrays)
    for got, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", range(3))
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_over_many_trips_with_each_tile(is_causal, size, candidate, monkeypatch):
    function = with_gradient(partial(attend, causal=is_causal))
    monkeypatch.setitem(PROGRAMS, "long", (function, *[(2, 512, 2, size, BF16)] * 3))
    arrays = list(np.random.default_rng(0).normal(size=(3, 2, 512, 2, size)).astype(BF16))
    expected = jax.jit(function)(*(x.astype(F32) for x in arrays))
    for got, want in zip(
        compiled("long", "triton", candidate, monkeypatch)(*arrays), jax.tree.leaves(expected), strict=True
    ):
        assert np.linalg.norm(got.astype(F32) - want) < 0.01 * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("threads", "after", "barriers"),
    [
        (256, "st.shared.b32 [a], b;", 1),
        (256, "bar.sync 0; st.shared.b32 [a], b;", 1),
        (128, "st.shared.b32 [a], b;", 0),
    ],
)
def test_a_barrier_parts_the_products_of_several_warp_groups_from_writes_to_shared_memory(threads, after, barriers):
    repaired = repairs.with_barriers(f".reqntid {threads}\nwgmma.wait_group.sync.aligned 0;\n{after}")
    assert repaired.partition("st.shared")[0].count("bar.sync") == barriers
