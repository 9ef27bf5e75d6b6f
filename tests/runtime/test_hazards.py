"""The matrix units read their left side from registers while later instructions run, so nothing may write those."""

import itertools
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import hlo
from hlo.backends.compile import compile_module
from hlo.backends.triton import build, generate
from hlo.frontends.tracing import trace_to_hlo
from hlo.passes.options import Options
from tests.attention.programs import causal, with_gradient

BF16, F32 = jnp.bfloat16, jnp.float32
PROGRAMS = {
    "converted": (lambda x, w: x.astype(BF16) @ w, (8192, 4096, F32), (4096, 128, BF16)),
    "scaled": (lambda x, s, w: (x * s) @ w, (8192, 2048, BF16), (2048, BF16), (2048, 128, BF16)),
    "turned": (lambda x, dy: x.T @ dy, (8192, 1536, F32), (8192, 384, F32)),
    "attention": (with_gradient(causal), *[(2, 1024, 4, 64, BF16)] * 3),
}


def disassemble(cubin, folder):
    (path := folder / "kernel.cubin").write_bytes(cubin)
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    text = subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
    return [re.sub(r"/\*\w+\*/", "", line).strip() for line in text.splitlines()]


def with_loops_twice(lines):
    for number, line in enumerate(lines):
        yield line
        if (jump := re.match(r"@\S+ BRA.*\((\.L\w+)\)", line)) and f"{jump[1]}:" in lines[:number]:
            yield from lines[lines.index(f"{jump[1]}:") : number]


def overwrites(lines):
    """The instructions that write a register which a product in flight may still read."""
    committed, issued = [], set()
    for line in with_loops_twice(lines):
        if "GMMA" in line:
            if left := re.search(r"GMMA\S* R\d+, R(\d+),", line):
                issued |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in line:
                committed, issued = [*committed, issued], set()
        elif wait := re.search(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", line):
            committed = committed[max(len(committed) - int(wait[1], 16), 0) :]
        elif write := re.match(r"(?:@\S+ )?(?!ST|RED|SHFL)(\S+) R(\d+),", line):
            width = 4 if re.search(r"\.128|LDSM.*\.4", write[1]) else 2 if re.search(r"\.64|WIDE|CS2R", write[1]) else 1
            if issued.union(*committed) & set(range(int(write[2]), int(write[2]) + width)):
                yield line


def test_the_check_sees_an_overwrite_across_a_loop():
    loop = [".L_x_0:", "LDS.64 R90, [R7] ;", "HGMMA.64x128x16.F32.BF16 R24, R88, gdesc[UR20], R24, gsb0 ;"]
    for pending, expected in (("0x1", [loop[1]]), ("0x0", [])):
        assert list(overwrites([*loop, f"WARPGROUP.DEPBAR.LE gsb0, {pending} ;", "@P0 BRA `(.L_x_0) ;"])) == expected


def compiled(name, backend, candidate, monkeypatch):
    function, *shapes = PROGRAMS[name]
    module = hlo.parse(trace_to_hlo(function, *(jax.ShapeDtypeStruct(dims, dtype) for *dims, dtype in shapes)))
    candidates = generate.candidates
    monkeypatch.setattr(
        generate, "candidates", lambda *args: iter([*itertools.islice(candidates(*args), candidate + 1)][::-1])
    )
    return compile_module(module, backend, Options(mode="fast-compile"))


@pytest.mark.parametrize("candidate", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_register_is_written_while_a_product_reads_it(name, candidate, tmp_path, monkeypatch):
    binaries = build.build(compiled(name, "triton", candidate, monkeypatch).program.codes)
    listings = [disassemble(binary.cubin, tmp_path) for binary in binaries]
    assert candidate or any(re.search(r"GMMA\S* R\d+, R\d+,", line) for lines in listings for line in lines)
    assert [line for lines in listings for line in overwrites(lines)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", range(3))
@pytest.mark.parametrize("name", ["converted", "scaled", "turned"])
def test_large_products_through_registers_are_exact(name, candidate, monkeypatch):
    function, *shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, dims).astype(dtype) for *dims, dtype in shapes]
    (got,) = compiled(name, "triton", candidate, monkeypatch)(*arrays)
    np.testing.assert_array_equal(got, jax.jit(function)(*arrays))
