"""Every other op and attribute: the oracle against XLA, and the expansions and back ends against the oracle."""

import pytest

from hlo.comparison import default_tolerance, find_mismatch
from hlo.passes import pipeline
from hlo.passes.fuel import Fuel
from hlo.verifier import verify
from tests.options import for_h100
from tests.semantics.backends import run
from tests.semantics.core import outside_core
from tests.semantics.programs import NAMES, program


def sampled(every: int, first: int) -> list[object]:
    return [pytest.param(name, marks=pytest.mark.long if k % every != first else ()) for k, name in enumerate(NAMES)]


def assert_agrees(name: str, backend: str) -> None:
    module, arguments = program(name).module, program(name).arguments
    actual, expected = (run(module, way, arguments) for way in (backend, "oracle"))
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    assert find_mismatch(actual, expected, default_tolerance(module)) is None


@pytest.mark.parametrize("name", NAMES)
def test_the_oracle_agrees_with_xla(name: str) -> None:
    assert_agrees(name, "xla")


@pytest.mark.parametrize("optional_rewrites", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_expansion_leaves_core_hlo_with_the_same_value(name: str, optional_rewrites: bool) -> None:
    original, module, arguments = program(name).module, program(name).module, program(name).arguments
    options = for_h100(fuel=None if optional_rewrites else Fuel(0))
    pipeline.to_core(module, options)
    verify(module)
    assert outside_core(module) == []
    assert not pipeline.run_passes(module, ["complex-expander"], options), "it must recognise its own result"
    actual, expected = run(module, "oracle", arguments), run(original, "oracle", arguments)
    assert find_mismatch(actual, expected, default_tolerance(original)) is None


@pytest.mark.parametrize("name", sampled(3, 0))
def test_triton_kernels_in_the_interpreter(name: str) -> None:
    assert_agrees(name, "triton-interpreter")


@pytest.mark.parametrize("name", sampled(6, 1))
def test_c_kernels(name: str) -> None:
    assert_agrees(name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_triton_kernels(name: str) -> None:
    assert_agrees(name, "triton")
