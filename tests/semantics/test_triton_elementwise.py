"""The forms of Triton's elementwise ops that the table of all ops on all types does not reach."""

import ml_dtypes
import numpy as np
import pytest

import hlo
from hlo import dtypes
from hlo.dtypes import DType
from hlo.evaluate import Array
from hlo.evaluate.values import widen
from tests.semantics.backends import ON_GPU, run
from tests.semantics.special_values import awkward_values

pytestmark = pytest.mark.parametrize("backend", ["triton-interpreter", ON_GPU])

_WITH_CONSTANTS = ("divide", "remainder", "power", "shift-left", "shift-right-logical", "shift-right-arithmetic")


def _compare(backend: str, x: Array, lines: list[str], results: list[str]) -> list[tuple[Array, Array]]:
    shape = f"{dtypes.from_numpy(x.dtype)}[{x.size}]"
    body = "\n".join([f"x = {shape} parameter(0)", *lines, *(f"r{n} = {line}" for n, line in enumerate(results))])
    shapes, names = ", ".join(line.split()[0] for line in results), ", ".join(f"r{n}" for n in range(len(results)))
    module = hlo.parse(f"main {{\n{body}\nROOT all = ({shapes}) tuple({names})\n}}")
    with np.errstate(invalid="ignore"):
        return [
            (widen(a), widen(b)) for a, b in zip(run(module, backend, [x]), run(module, "oracle", [x]), strict=True)
        ]


def _every(dtype: DType) -> Array:
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


@pytest.mark.parametrize("dtype", [dtypes.S8, dtypes.U32, dtypes.S64], ids=str)
def test_integer_ops_with_a_constant_operand(backend: str, dtype: DType) -> None:
    x = awkward_values(dtype)
    shape = f"{dtype}[{x.size}]"
    constants = np.array([0, 3, dtype.bits - 1, dtype.bits, -1]).astype(dtype.numpy)
    lines = [
        f"c{n} = {dtype}[] constant({c})\nb{n} = {shape} broadcast(c{n}), dimensions={{}}"
        for n, c in enumerate(constants)
    ]
    results = [f"{shape} {opcode}(x, b{n})" for opcode in _WITH_CONSTANTS for n in range(len(constants))]
    for line, (ours, theirs) in zip(results, _compare(backend, x, lines, results)):
        np.testing.assert_array_equal(ours, theirs, line)


@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.BF16, dtypes.F8E4M3FN, dtypes.F8E5M2], ids=str)
def test_every_narrow_float_converts_exactly(backend: str, dtype: DType) -> None:
    x = _every(dtype)
    results = [f"{target}[{x.size}] convert(x)" for target in ("f8e4m3fn", "f8e5m2", "f16", "bf16", "f32", "s8", "u16")]
    for line, (ours, theirs) in zip(results, _compare(backend, x, [], results)):
        np.testing.assert_array_equal(ours, theirs, line)


@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.BF16], ids=str)
def test_approximate_functions_are_within_their_stated_error(backend: str, dtype: DType) -> None:
    x, limits = _every(dtype), ml_dtypes.finfo(dtype.numpy)
    absolute = {"exponential": 2.0**-126, "logistic": 2.0**-126, "tanh": 0, "erf": 2.0**-14}
    results = [f"{dtype}[{x.size}] {opcode}(x)" for opcode in absolute]
    for opcode, (ours, theirs) in zip(absolute, _compare(backend, x, [], results)):
        room = max(absolute[opcode], float(limits.smallest_subnormal))
        np.testing.assert_allclose(ours, theirs, rtol=float(limits.eps), atol=room, err_msg=opcode)
