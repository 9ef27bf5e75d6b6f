"""The same programs run in Triton's interpreter, through the CPU launcher and through the CUDA launcher."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytest

from hlo.backends.runtime.program import Program
from tests.runtime.programs import load


class Runner(NamedTuple):
    language: str
    run: Callable[[Program, Sequence[np.ndarray]], list[Any]]


def _interpret(program: Program, arrays: Sequence[np.ndarray]) -> list[Any]:
    from hlo.backends.triton.interpreter.run import interpret

    return interpret(program, arrays)


def _launch(program: Program, arrays: Sequence[np.ndarray]) -> list[Any]:
    return load(program).run(arrays)


INTERPRETER = pytest.param(Runner("triton", _interpret), id="interpreter")
GPU = pytest.param(Runner("triton", _launch), id="gpu", marks=pytest.mark.gpu)
CPU = pytest.param(Runner("c", _launch), id="cpu")


@pytest.fixture(params=[INTERPRETER, CPU, GPU])
def runner(request: pytest.FixtureRequest) -> Runner:
    return request.param


@pytest.fixture(params=[INTERPRETER, GPU])
def triton_runner(request: pytest.FixtureRequest) -> Runner:
    return request.param


@pytest.fixture(params=["c", pytest.param("triton", marks=pytest.mark.gpu)])
def language(request: pytest.FixtureRequest) -> str:
    """Of the kernels for each native launcher."""
    return request.param
