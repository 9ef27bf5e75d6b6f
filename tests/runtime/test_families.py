"""Kernels for each family of GPUs: they build and fit with no GPU at hand, and older ones run on a newer GPU."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import hlo
from hlo.backends.compile import compile_text
from hlo.backends.runtime.program import Call, FusionCode
from hlo.backends.triton import loading, targets
from hlo.backends.triton.toolchain import build, fitting
from hlo.frontends.jax.tracing import trace_to_hlo
from hlo.passes.options import Options
from tests.runtime.kernel_kinds import BF16, E4M3, E5M2, F32, KINDS, arrays_for, casts, causal, compiled_for, product

QUICK = [("f8 casts", 80), ("f8 product", 86), ("attention", 120)]


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        pytest.param(kind, architecture, marks=[] if (kind, architecture) in QUICK else pytest.mark.slow)
        for architecture in targets.FAMILIES
        for kind in KINDS
    ],
)
def test_the_first_choice_builds_fits_and_hardly_spills(kind, architecture):
    """Tensor memory is checked as each kernel is built."""
    binaries = build.build(loading.kernels_of(compiled_for(kind, architecture).program), architecture)
    assert binaries and all(f".target sm_{architecture}" in binary.ptx for binary in binaries)
    assert max(binary.shared_bytes for binary in binaries) <= targets.FAMILIES[architecture].local_bytes
    assert max(binary.spill_bytes for binary in binaries) <= fitting.MOST_SPILL_BYTES


def test_a_candidate_that_spills_or_does_not_fit_is_passed_over():
    (roomy,) = compiled_for("s8 product", 80).program.codes
    cramped, greedy = dataclasses.replace(roomy, num_warps=1), dataclasses.replace(roomy, num_stages=16)
    spilling, unfit, good = (FusionCode((Call(code, ()),)) for code in (cramped, greedy, roomy))
    a100 = targets.target_for(80)
    assert fitting.best_fit([unfit, spilling, good], a100) == good
    assert fitting.best_fit([unfit, spilling], a100) == spilling
    assert fitting.best_fit([unfit], a100) is None


def interpreted_for_sm_80(function, *arrays):
    options = Options(target=targets.target_for(80))
    return compile_text(trace_to_hlo(function, *arrays), "triton-interpreter", options)(*arrays)


def test_every_f8_value_is_widened_exactly_without_f8_instructions():
    x = np.arange(256, dtype=np.uint8).view(E4M3)
    (wide,) = interpreted_for_sm_80(lambda x: x.astype(F32), x)
    np.testing.assert_array_equal(wide, x.astype(F32))
    np.testing.assert_array_equal(np.signbit(wide[~np.isnan(wide)]), np.signbit(x.astype(F32)[~np.isnan(wide)]))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_an_f8_product_is_exact_without_f8_instructions(dtype):
    x, w = np.random.default_rng(0).integers(-4, 5, (2, 96, 96)).astype(dtype)
    np.testing.assert_array_equal(interpreted_for_sm_80(product, x, w)[0], x.astype(F32) @ w.astype(F32))


def test_explain_takes_a_target():
    shapes = [jax.ShapeDtypeStruct((2, 1024, 4, 64), BF16)] * 3
    old, new = (hlo.explain(causal, target=name)(*shapes) for name in ("sm_80", "sm_90a"))
    assert "on sm_80" in str(old) and "gdc_wait()" not in old.kernels[0].code and "gdc_wait()" in new.kernels[0].code
    for options in ({"target": "sm_70"}, {"target": "sm_80", "profile": True}, {"target": "sm_80", "backend": "cpu"}):
        with pytest.raises(hlo.HloError, match="target"):
            hlo.explain(causal, **options)


@pytest.fixture
def from_ptx(monkeypatch):
    """Makes this GPU's driver compile the PTX of an older architecture."""

    def use(architecture):
        if targets.gpu_target().architecture < architecture:
            pytest.skip(f"needs sm_{architecture} or later")
        real = build.build

        def as_ptx(codes, _, **__):
            return [dataclasses.replace(each, cubin=each.ptx.encode() + b"\0") for each in real(codes, architecture)]

        monkeypatch.setattr(build, "build", as_ptx)

    return use


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [80, 89])
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_of_an_older_family_give_the_right_results(kind, architecture, from_ptx):
    executable, arrays = compiled_for(kind, architecture), arrays_for(kind)
    from_ptx(architecture)
    assert not any(re.search("wgmma", each.ptx) for each in build.build(loading.kernels_of(executable.program), 0))
    wide = [x.astype(F32) if x.dtype == BF16 else x for x in arrays]
    with jax.default_matmul_precision("highest"):
        expected = jax.tree.leaves(jax.jit(KINDS[kind][0])(*wide))
    for got, want in zip(executable(*arrays), expected, strict=True):
        got, want = got.astype(np.float64), np.asarray(want).astype(np.float64)
        assert np.linalg.norm(got - want) <= (0.02 if arrays[0].dtype == BF16 else 1e-5) * np.linalg.norm(want)


@pytest.mark.gpu
def test_every_f8_value_on_the_code_of_sm_80(from_ptx):
    x, y = np.arange(256, dtype=np.uint8).view(E4M3), np.linspace(-500, 500, 256, dtype=F32)
    from_ptx(80)
    got = compile_text(trace_to_hlo(casts, x, y), "triton", Options(target=targets.target_for(80)))(x, y)
    for ours, expected in zip(got, hlo.compile(trace_to_hlo(casts, x, y), "interpreter", False)(x, y), strict=True):
        np.testing.assert_array_equal(ours.astype(F32), expected.astype(F32))
