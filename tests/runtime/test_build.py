"""Kernels compile for a GPU on a machine with none, and what is missing is named."""

import dataclasses

import pytest

from hlo.backends.runtime import native
from hlo.backends.runtime.launcher import library
from hlo.backends.triton.targets import gpu_target
from hlo.backends.triton.toolchain import build
from hlo.errors import InternalError, SetupError
from tests.runtime.programs import descriptor_matmul, elementwise, triton_code


def floats(expression):
    body = f"i = tl.arange(0, 1024)\nx = tl.load(source + i)\ntl.store(out + i, {expression})"
    return triton_code(body, source="f32", out="f32!")


def test_loads_are_wide_and_denormals_are_kept():
    (binary,) = build.build([floats("libdevice.floor(x) + libdevice.sqrt(x)")])
    assert "ld.global.v4" in binary.ptx
    assert ".ftz" not in binary.ptx
    assert binary.cubin.startswith(b"\x7fELF")
    assert (binary.threads, binary.spill_bytes) == (128, 0)
    assert binary.registers > 0


def test_contraction_follows_the_code():
    code = floats("x * x + x")
    fused, apart = build.build([code, dataclasses.replace(code, contract=False)])
    assert "fma." in fused.ptx
    assert "fma." not in apart.ptx


def test_descriptors_use_tma():
    (binary,) = build.build(descriptor_matmul(100, 200, 72).codes)
    assert "cp.async.bulk.tensor" in binary.ptx
    assert "wgmma" in binary.ptx
    assert [list(form.box) for form in binary.tensor_maps] == [[64, 64]] * 3
    assert binary.shared_bytes > 0


def test_equal_kernels_compile_once_and_then_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    code = elementwise("triton", "a + b", 100)
    codes = [code, elementwise("triton", "a - b", 100), dataclasses.replace(code, grid=7)]
    asked, ask = [], build.workers.ask
    monkeypatch.setattr(build.workers, "ask", lambda request, *rest: asked.append(request) or ask(request, *rest))
    first = build.try_build(codes, 90)
    assert build.try_build(codes, 90) == first
    assert len(asked) == 2
    assert first[0] == first[2] != first[1]


def test_a_compile_error_names_its_cause():
    with pytest.raises(InternalError, match="missing is not defined"):
        build.build([floats("missing")])


def test_a_crash_of_the_compiler_is_an_error_and_later_builds_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_CACHE_DIR", str(tmp_path))
    code = floats("x")
    with pytest.raises(InternalError, match="ended with status 3"):
        build.build([dataclasses.replace(code, source="import os\nos._exit(3)\n")])
    assert build.build([code])[0].cubin


def test_the_cuda_launcher_builds_without_a_gpu():
    assert library.launcher("cuda").hlo_run


def test_a_missing_compiler_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"no-such-compiler.*apt install"):
        native.find_compiler("c++")


def test_a_missing_gpu_is_named_with_the_remedy():
    with pytest.raises(SetupError, match=r"Install version 570|CUDA_VISIBLE_DEVICES"):
        gpu_target(99)


@pytest.mark.parametrize(
    ("shape", "accesses", "is_skipped"),
    [("128", 2, True), ("256", 200, False), ("4x32", 2, False), ("4x32", 200, True), ("8x32", 200, False)],
)
def test_coalescing_is_skipped_only_with_one_element_a_thread(shape, accesses, is_skipped):
    from hlo.backends.triton.toolchain import worker

    ttir = f"%1 = tt.load %0 : tensor<{shape}x!tt.ptr<f32>>\n" * accesses
    assert worker._needs_no_coalescing(ttir, warps=4) == is_skipped
