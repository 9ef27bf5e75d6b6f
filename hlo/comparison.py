"""Whether two runs of a module agree, and where they differ most."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.evaluate import Array
from hlo.ir import Module

_TF32_EPSILON = 2.0**-10


class Mismatch(NamedTuple):
    result: int
    position: tuple[int, ...]  # of the worst element
    actual: Any
    expected: Any
    wrong: int
    size: int

    def __str__(self) -> str:
        return (
            f"result {self.result} differs in {self.wrong} of {self.size} elements; the worst is at "
            f"{list(self.position)}: got {self.actual!s}, expected {self.expected!s}"
        )


def default_tolerance(module: Module, *, uses_tf32: bool = False) -> float:
    """Room for reordered sums and for rounding at other points, in the narrowest float type that the module uses."""
    instructions = [member for computation in module.computations() for member in computation.instructions]
    types = {dtypes.component(instruction.dtype) for instruction in instructions}
    epsilons = [float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in types if dtype.is_float]
    if uses_tf32 and dtypes.F32 in types and any(member.opcode in ("dot", "convolution") for member in instructions):
        epsilons.append(_TF32_EPSILON)
    epsilon = max(epsilons, default=0.0)
    return epsilon * (256 if epsilon < 1e-6 else 4 if epsilon < 0.1 else 1)


def find_mismatch(actual: Sequence[Array], expected: Sequence[Array], tolerance: float) -> Mismatch | None:
    """The worst element of the first result that differs.

    A finite float may be off by `tolerance` times its own magnitude plus the median magnitude in its array, since a
    sum that cancels keeps the error of its terms. Everything else must be equal, where NaN equals NaN.
    """
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        excess = _excess(ours, theirs, tolerance)
        if wrong := int(np.count_nonzero(excess > 0)):
            position = tuple(map(int, np.unravel_index(np.argmax(excess), excess.shape)))
            return Mismatch(number, position, ours[position], theirs[position], wrong, excess.size)
    return None


def relative_error(actual: Array, exact: Array) -> float:
    """The least tolerance at which `find_mismatch` would pass `actual`. `exact` may have a wider type."""
    distance = _excess(actual, exact, 0)
    with np.errstate(all="ignore"):
        errors = distance / (distance - _excess(actual, exact, 1))
    return float(np.max(np.where(distance == 0, 0, np.where(np.isnan(errors), np.inf, errors)), initial=0))


def _excess(actual: Array, expected: Array, tolerance: float) -> Array:
    """For each element, how far it is past what is allowed."""
    dtype = dtypes.from_numpy(expected.dtype)
    if dtype is None:  # a token
        return np.zeros(())
    with np.errstate(all="ignore"):
        ours, theirs = (array.astype(np.complex128 if dtype.is_complex else np.float64) for array in (actual, expected))
        distance = np.abs(ours - theirs)
        if not (dtype.is_float or dtype.is_complex):
            return np.where(actual == expected, 0, np.maximum(distance, 1))
        finite = np.isfinite(ours) & np.isfinite(theirs)
        magnitudes = np.abs(theirs[finite & (theirs != 0)])
        typical = np.median(magnitudes) if magnitudes.size else 1.0
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return np.where(finite, distance - tolerance * (np.abs(theirs) + typical), np.where(same, 0, np.inf))
