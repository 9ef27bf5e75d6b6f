"""Triton's NumPy builder, corrected where it differs from a GPU: narrow floats, minima and maxima, shifts, memory."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from scipy import special
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle, _get_np_dtype

from hlo.backends.triton.interpreter.memory import Array, Memory

# Triton keeps these as unsigned integers.
_NARROW: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_STORAGE: dict[str, np.dtype[Any]] = {}
_EVERYWHERE = np.array(True)


def storage(dtype: Any) -> np.dtype[Any]:
    if dtype.name not in _STORAGE:
        _STORAGE[dtype.name] = _get_np_dtype(dtype)
    return _STORAGE[dtype.name]


def decode(handle: Any) -> Array:
    """The numbers that a handle stands for."""
    narrow = _NARROW.get(handle.dtype.scalar.name)
    values: Array = handle.data.view(narrow).astype(np.float32) if narrow else handle.data
    return values


def encode(values: Array, dtype: Any) -> Any:
    """A handle for the values, rounded to nearest."""
    narrow = _NARROW.get(dtype.name)
    if narrow is None:
        return TensorHandle(values.astype(storage(dtype), copy=False), dtype)
    if dtype.primitive_bitwidth == 8:  # the GPU's conversion saturates, even from infinity
        largest = float(ml_dtypes.finfo(narrow).max)
        values = np.clip(values, -largest, largest)
    return TensorHandle(values.astype(narrow).view(storage(dtype)), dtype)


def _signed(values: Array, kind: str) -> Array:
    return values if values.dtype == bool else values.view(f"{kind}{values.itemsize}")


def _extreme(choose: Callable[[Array, Array], Array], zeros: Callable[[Array, Array], Array]) -> Any:
    """A GPU orders -0 before +0, and NumPy returns either."""

    def create(self: "Builder", lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, lambda a, b: np.where((a == 0) & (b == 0), zeros(a, b), choose(a, b)))

    return create


def _lower_zero(a: Array, b: Array) -> Array:
    return np.where(np.signbit(a), a, b)


_ATOMICS: dict[Any, Callable[[Array, Array], Array]] = {
    ir.ATOMIC_OP.ADD: np.add,
    ir.ATOMIC_OP.FADD: np.add,
    ir.ATOMIC_OP.AND: np.bitwise_and,
    ir.ATOMIC_OP.OR: np.bitwise_or,
    ir.ATOMIC_OP.XOR: np.bitwise_xor,
    ir.ATOMIC_OP.XCHG: lambda old, new: new,
    ir.ATOMIC_OP.MIN: lambda old, new: np.minimum(_signed(old, "i"), _signed(new, "i")),
    ir.ATOMIC_OP.MAX: lambda old, new: np.maximum(_signed(old, "i"), _signed(new, "i")),
    ir.ATOMIC_OP.UMIN: lambda old, new: np.minimum(_signed(old, "u"), _signed(new, "u")),
    ir.ATOMIC_OP.UMAX: lambda old, new: np.maximum(_signed(old, "u"), _signed(new, "u")),
}


class Builder(InterpreterBuilder):  # type: ignore[misc]
    """Hints to the cache follow the arguments that matter, and differ between versions, so `*hints` takes them."""

    memory: Memory

    def __init__(self) -> None:
        super().__init__()
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        self.options = InterpreterOptions(sanitize_overflow=False, allowed_dot_input_precisions=precisions)

    def create_load(self, pointers: Any, *hints: Any) -> Any:
        return self.create_masked_load(pointers, _EVERYWHERE, None)

    def create_store(self, pointers: Any, value: Any, *hints: Any) -> None:
        self.memory.store(pointers.data, _EVERYWHERE, value.data)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any, **named_hints: Any) -> Any:
        dtype = pointers.get_element_ty()
        fill = np.zeros((), storage(dtype)) if other is None else other.data.view(storage(dtype))
        return TensorHandle(self.memory.load(pointers.data, np.asarray(mask.data), fill), dtype)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        self.memory.store(pointers.data, np.asarray(mask.data), value.data)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        dtype = value.dtype.scalar

        def combine(old: Array, new: Array) -> Array:
            combined = _ATOMICS[operation](decode(TensorHandle(old, dtype)), decode(TensorHandle(new, dtype)))
            return np.asarray(encode(combined, dtype).data)

        return TensorHandle(self.memory.update(pointers.data, mask.data, combine, value.data), dtype)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *ordering: Any) -> Any:
        def swap(old: Array, wanted: Array, new: Array) -> Array:
            return np.where(_signed(old, "u") == _signed(wanted, "u"), new, old)

        found = self.memory.update(pointers.data, _EVERYWHERE, swap, expected.data, value.data)
        return TensorHandle(found, value.dtype.scalar)

    def get_bf16(self, value: float) -> Any:
        return encode(np.array([value]), tl.bfloat16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return TensorHandle(~np.zeros(1, storage(dtype.scalar)), dtype.scalar)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return encode(decode(source), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        nearest = self.cast_impl(source, dtype)
        if rounding != ir.ROUNDING_MODE.RTZ:
            return nearest
        too_far = np.abs(decode(nearest)) > np.abs(decode(source))
        return TensorHandle((_signed(nearest.data, "u") - too_far).view(nearest.data.dtype), dtype.scalar)

    def binary_op(self, lhs: Any, rhs: Any, operation: Callable[[Array, Array], Array]) -> Any:
        a, b = decode(lhs), decode(rhs)
        if a.dtype == bool:  # a one-bit integer wraps around
            return TensorHandle(operation(a.view(np.uint8), b.view(np.uint8)) & 1 != 0, tl.int1)
        values = operation(a, b)
        return TensorHandle(values, tl.int1) if values.dtype == bool else encode(values, lhs.dtype.scalar)

    def unary_op(self, operand: Any, operation: Callable[[Array], Array]) -> Any:
        return encode(operation(decode(operand)), operand.dtype.scalar)

    create_minimumf = _extreme(np.minimum, _lower_zero)
    create_minnumf = _extreme(np.fmin, _lower_zero)
    create_maximumf = _extreme(np.maximum, np.add)
    create_maxnumf = _extreme(np.fmax, np.add)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagate: Any) -> Any:
        if propagate == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(operand, low), high)
        return self.create_minimumf(self.create_maximumf(operand, low), high)

    def create_ashr(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, lambda a, b: _signed(a, "i") >> _signed(b, "i"))

    def create_lshr(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, lambda a, b: _signed(a, "u") >> _signed(b, "u"))

    def create_umulhi(self, lhs: Any, rhs: Any) -> Any:
        def high_half(a: Array, b: Array) -> Array:
            product = _signed(a, "u").astype(object) * _signed(b, "u").astype(object)
            return np.asarray(product >> 8 * a.itemsize, f"u{a.itemsize}")

        return self.binary_op(lhs, rhs, high_half)

    def create_erf(self, operand: Any) -> Any:
        return self.unary_op(operand, special.erf)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        wide = np.longdouble if z.dtype.scalar == tl.float64 else np.float64
        values = decode(x).astype(wide) * decode(y) + decode(z)
        return encode(values.astype(decode(z).dtype), z.dtype.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        wide = np.result_type(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
        return encode(decode(a).astype(wide) @ decode(b).astype(wide) + total.data, total.dtype.scalar)
