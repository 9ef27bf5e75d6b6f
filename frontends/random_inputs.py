"""Seeded inputs for a module that is run without any."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.backends.runtime.executable import host_memory_limit
from hlo.errors import LimitError
from hlo.evaluate import Array
from hlo.shape import Shape

_INTEGERS = (-2, 15)  # small, so that they serve as indices and trip counts, with a few out of bounds


def random_inputs(shapes: Sequence[Shape], seed: int) -> list[Array]:
    needed, limit = sum(shape.nbytes for shape in shapes), host_memory_limit()
    if needed > limit:
        raise LimitError(f"the inputs take {needed:,} bytes, and the limit on a run's memory is {limit:,}")
    generator = np.random.default_rng(seed)
    return [np.asarray(_random(generator, shape)).astype(shape.dtype.numpy, copy=False) for shape in shapes]


def _random(generator: np.random.Generator, shape: Shape) -> Array:
    dtype, dims = shape.dtype, shape.dims
    if dtype.kind == "other":
        return np.zeros((), dtype.numpy)
    if dtype is dtypes.PRED:
        return generator.integers(0, 2, dims, np.int8)
    if dtype.is_integer:
        bounds = ml_dtypes.iinfo(dtype.numpy)
        return generator.integers(max(_INTEGERS[0], bounds.min), min(_INTEGERS[1], bounds.max) + 1, dims, np.int8)
    drawn = np.float64 if dtypes.component(dtype) is dtypes.F64 else np.float32
    real = generator.standard_normal(dims, drawn)
    return real + 1j * generator.standard_normal(dims, drawn) if dtype.is_complex else real
