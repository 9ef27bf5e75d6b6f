"""Run-time values, and conversions between their element types."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hlo import dtypes
from hlo.dtypes import DType
from hlo.ir import Computation
from hlo.shape import Shape

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Any  # an Array, or a tuple of values: the instruction's shape says which
Call: TypeAlias = Callable[[Computation, Sequence[Value]], Value]

# A sum or product of up to this many terms goes in order, in f32 at least. A longer one is computed in 64 bits.
SHORT_FOLD = 16

_WIDEST = {"pred": dtypes.PRED, "signed": dtypes.S64, "unsigned": dtypes.U64, "float": dtypes.F64}


def flatten(value: Value) -> list[Array]:
    """The arrays of a value, depth first."""
    return [leaf for element in value for leaf in flatten(element)] if isinstance(value, tuple) else [value]


def unflatten(shape: Shape, arrays: Iterator[Array]) -> Value:
    """The value of `shape` made of the next few arrays."""
    return tuple(unflatten(element, arrays) for element in shape.elements) if shape.is_tuple else next(arrays)


def one_or_tuple(arrays: Sequence[Array]) -> Value:
    """The result of a variadic op."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def dtype_of(x: Array) -> DType:
    return dtypes.BY_NUMPY[x.dtype]


def widest(dtype: DType) -> DType:
    return _WIDEST.get(dtype.kind, dtypes.C128)


def widen(x: Array) -> Array:
    """The same numbers in the widest type of their kind."""
    return np.asarray(x, widest(dtype_of(x)).numpy)


def native(x: Array) -> Array:
    """The same numbers in a type that NumPy computes in. For arithmetic, rounding again from f32 is harmless."""
    dtype = dtype_of(x)
    if dtype.is_float and dtype.bits < 32:
        return x.astype(np.float32)
    return widen(x) if dtype.bits < 8 else x


def convert(x: Array, dtype: DType) -> Array:
    """HLO's `convert`: floats round to nearest, integers wrap, and a float saturates in an integer type."""
    x = np.asarray(x)
    if x.dtype == dtype.numpy:
        return x
    x = native(x)
    if dtype is dtypes.PRED:
        return np.asarray(x != 0)
    if x.dtype.kind == "c" and not dtype.is_complex:
        x = x.real
    if x.dtype.kind == "f" and dtype.is_integer:
        return _saturate(widen(x), dtype)
    return x.astype(dtype.numpy)


def _saturate(x: Array, dtype: DType) -> Array:
    limits, wide = ml_dtypes.iinfo(dtype.numpy), widest(dtype).numpy
    too_large = x >= float(limits.max + 1)
    inside = np.where(too_large | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(wide)
    return np.where(too_large, wide.type(limits.max), inside).astype(dtype.numpy)


def to_bits(x: Array) -> Array:
    """The bits of each real element, as an unsigned integer of at least one byte."""
    dtype = dtype_of(x)
    bits = x.view(f"u{dtype.itemsize}")
    return np.asarray(bits & ((1 << dtype.bits) - 1)) if dtype.bits < 8 else bits


def from_bits(bits: Array, dtype: DType) -> Array:
    """The elements whose bits are the low bits of each integer."""
    if dtype.bits < 8:
        bits = bits & ((1 << dtype.bits) - 1)
    return np.asarray(bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def total_order_key(x: Array) -> Array:
    """Integers that are ordered as -NaN < -inf < -0 < +0 < +inf < +NaN. Other types are their own keys."""
    dtype = dtype_of(x)
    if not dtype.is_float:
        return native(x)
    if "fnu" in dtype.name:  # these formats have no sign bit, or use -0 for NaN
        return total_order_key(native(x))
    bits, sign = to_bits(x), 1 << (dtype.bits - 1)
    return np.where(bits & sign, ~bits & (sign - 1), bits | sign)
