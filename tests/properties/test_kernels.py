"""Generated kernels agree with the oracle. Triton's interpreter runs them in an arena that starts out poisoned."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlo.backends.triton.schedule import coalescing, ranking
from hlo.ir import Module
from hlo.kernel.ir import Kernel, Reduce
from hlo.kernel.transform import jamming
from hlo.text.parser import parse
from tests.properties.checks import assert_agrees
from tests.properties.generator import Case, random_arguments
from tests.properties.generator.scope import LARGE, MEDIUM
from tests.properties.strategies import cases, examples

NUMERICS = st.sampled_from(["--numerics=default", "--numerics=strict"])


@examples(60)
@given(cases(), NUMERICS)
def test_triton_kernels_in_the_interpreter(case: Case, numerics: str) -> None:
    assert_agrees(case, "--backend=triton-interpreter", numerics)


@examples(15)
@given(cases(MEDIUM))
def test_triton_kernels_of_several_tiles_in_the_interpreter(case: Case) -> None:
    assert_agrees(case, "--backend=triton-interpreter")


@contextmanager
def jamming_anything(choice: int) -> Iterator[None]:
    """Unrolls some digit of every kernel that has one, whether or not that pays."""

    def any_digit(kernel: Kernel) -> jamming.Digit | None:
        if max(len(kernel.stores), len(kernel.nodes) / 50) > 3 or not all(
            isinstance(node, Reduce) for node in kernel.axis_ops
        ):
            return None
        loads = jamming._plain_loads(kernel)
        digits = [d for axis in jamming._free_axes(kernel) for d in jamming._digits(axis, jamming._bounds(loads, axis))]
        return digits[choice % len(digits)] if digits else None

    with mock.patch.multiple(jamming, _best_digit=any_digit, _WORTHWHILE=math.inf):
        yield


@examples(25)
@given(cases(), NUMERICS, st.integers(0, 1000))
def test_jammed_kernels_in_the_interpreter(case: Case, numerics: str, choice: int) -> None:
    with jamming_anything(choice):
        assert_agrees(case, "--backend=triton-interpreter", numerics)


@contextmanager
def runners_up_first() -> Iterator[None]:
    """Writes out a short axis of every kernel that has one, and takes no vectors."""
    with (
        mock.patch.multiple(jamming, _FEWEST_POSITIONS=1, _best_digit=lambda kernel: None),
        mock.patch.multiple(ranking, _WORTH_WRITING_OUT=0, _takes_lanes_in_vain=lambda kernel, axis: True),
        mock.patch.multiple(coalescing, _DOUBTFUL=0, _LIKELY=0, _CLEAR_GAIN=math.inf, _SHORTEST=0),
    ):
        yield


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@examples(25)
@given(cases(), NUMERICS)
def test_kernels_with_short_axes_written_out(backend: str, case: Case, numerics: str) -> None:
    with runners_up_first():
        assert_agrees(case, f"--backend={backend}", "--mode=fast-compile", numerics)


@examples(20)
@given(cases(MEDIUM), NUMERICS)
def test_c_kernels(case: Case, numerics: str) -> None:
    assert_agrees(case, "--backend=cpu", numerics)


@pytest.mark.gpu
@examples(50)
@given(st.one_of(cases(MEDIUM), cases(LARGE)), NUMERICS)
def test_triton_kernels_on_a_gpu(case: Case, numerics: str) -> None:
    assert_agrees(case, "--backend=triton", "--mode=fast-compile", numerics)


FOUND = [parse(text) for text in Path(__file__).with_name("found.hlo").read_text("utf-8").split("// -----")]


@pytest.mark.parametrize("backend", ["triton-interpreter", "cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("module", FOUND, ids=lambda module: module.name)
def test_faults_that_were_found_stay_fixed(module: Module, backend: str) -> None:
    assert_agrees(Case(module, random_arguments(module, 2)), f"--backend={backend}")
