"""What Triton's interpreter lacks or runs one element at a time: libdevice, inline PTX, reductions and scans."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from scipy import special
from triton.runtime.interpreter import TensorHandle

from hlo.backends.triton.interpreter.builder import decode, encode
from hlo.backends.triton.interpreter.memory import Array

Function = Callable[..., Array]


def _bit_length(values: Array) -> Array:
    unsigned = values.view(f"u{values.itemsize}")
    return np.asarray(sum(unsigned >> shift != 0 for shift in range(8 * values.itemsize)))


def _round_half_away(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _reciprocal_root(x: Array) -> Array:
    return 1 / np.sqrt(x)


def _sine_and_cosine(x: Array) -> Array:
    return np.stack([np.sin(x), np.cos(x)], -1).astype(np.float32).view(np.uint64)[..., 0]


def _nearest_tf32(x: Array) -> Array:
    rounded = (x.astype(np.float32).view(np.uint32) + np.uint32(0x1000) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isnan(x), x, rounded)


_NUMPY_NAMES = "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot ldexp log log10 log1p log2 rint"
_NUMPY_NAMES += " sin sinh sqrt tan tanh trunc acos acosh asin asinh atan atan2 atanh pow"

# These are computed in f64 and then rounded.
_REAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10")},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "tanh", "pow")},
    "lgamma": special.gammaln,
    "tgamma": special.gamma,
    "nearbyint": np.rint,
    "round": _round_half_away,
    "rsqrt": _reciprocal_root,
    "rsqrt_rn": _reciprocal_root,
    "sqrt_rn": np.sqrt,
    "rcp_rn": np.reciprocal,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "fast_dividef": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "fma_rn": lambda x, y, z: x * y + z,
}
# These work on the operands' own type. Each has the type of its result, or None for the operands'.
_EXACT: dict[str, tuple[Function, Any]] = {
    "nextafter": (np.nextafter, None),
    "isnan": (np.isnan, tl.int1),
    "isinf": (np.isinf, tl.int1),
    "finitef": (np.isfinite, tl.int1),
    "isfinited": (np.isfinite, tl.int1),
    "signbit": (np.signbit, tl.int32),
    "popc": (lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")), tl.int32),
    "clz": (lambda x: 8 * x.itemsize - _bit_length(x), tl.int32),
}
# Inline PTX of one instruction, by its name without modifiers.
_INSTRUCTIONS: dict[str, Function] = {
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _reciprocal_root,
    "div": np.divide,
    "sincos": _sine_and_cosine,
    "cvt.rna.tf32.f32": _nearest_tf32,
    "lop3": lambda x, mask, bits: x & mask ^ bits,  # the one table that kernels use
    "mov": np.positive,
    "mul": np.multiply,
}


def tensor(handle: Any, shape: Sequence[int]) -> Any:
    """Triton's interpreter keeps a scalar as an array of one element."""
    handle.data = handle.data.reshape(tuple(shape) or (1,))
    return tl.tensor(handle, tl.block_type(handle.dtype, list(shape)) if shape else handle.dtype)


def _shape(*tensors: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(*(operand.handle.data.shape for operand in tensors if operand.type.is_block()))


class Libdevice:
    def __init__(self, to_tensor: Callable[[Any], Any]) -> None:
        self._to_tensor = to_tensor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _REAL and name not in _EXACT:
            raise NotImplementedError(f"the interpreter has no libdevice.{name}")
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        operands = [self._to_tensor(argument) for argument in arguments]
        dtype = operands[0].dtype
        if dtype.primitive_bitwidth < 32:
            raise TypeError(f"libdevice.{name} does not take {dtype}")
        values = [operand.handle.data for operand in operands]
        if name in _EXACT:
            function, result = _EXACT[name]
            return tensor(encode(function(*values), result or dtype), _shape(*operands))
        wide = [value.astype(np.float64) if value.dtype.kind == "f" else value for value in values]
        return tensor(encode(_REAL[name](*wide), dtype), _shape(*operands))


def inline_asm(asm: Any, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int) -> Any:
    instruction = getattr(asm, "value", asm).split()[0].strip("/*")
    function = _INSTRUCTIONS.get(instruction) or _INSTRUCTIONS.get(instruction.split(".")[0])
    if function is None:
        raise NotImplementedError(f"the interpreter has no PTX instruction {instruction}")
    is_real = dtype.is_floating() or function is _sine_and_cosine
    values = [decode(operand.handle).astype(np.float64 if is_real else np.int64) for operand in args]
    if ".ftz" not in instruction:
        return tensor(encode(function(*values), dtype), _shape(*args))
    return tensor(encode(_flush(function(*map(_flush, values))), dtype), _shape(*args))


def _flush(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, 0 * x, x)


class _Fold:
    """Applies a combiner to whole arrays, whose first axis is the one being reduced or scanned."""

    def __init__(self, operands: Any, axis: Any, combiner: Callable[..., Any]) -> None:
        self._single = isinstance(operands, tl.tensor)
        tensors = [operands] if self._single else list(operands)
        self._dtypes = [operand.dtype for operand in tensors]
        self._combiner = combiner
        self.axis = getattr(axis, "value", axis)
        self.rank = len(tensors[0].shape)
        arrays = [operand.handle.data for operand in tensors]
        self.arrays = [a.ravel() if self.axis is None else np.moveaxis(a, self.axis, 0) for a in arrays]

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        pairs = zip((*left, *right), self._dtypes * 2)
        combined = self._combiner(*(tensor(TensorHandle(array, dtype), array.shape) for array, dtype in pairs))
        results = [combined] if isinstance(combined, tl.tensor) else list(combined)
        if [result.dtype for result in results] != self._dtypes:
            raise TypeError(f"a combiner of {self._dtypes} returned {[result.dtype for result in results]}")
        return [np.broadcast_to(result.handle.data, left[0].shape) for result in results]

    def finish(self, arrays: Sequence[Array]) -> Any:
        results = tuple(tensor(TensorHandle(np.array(a), dtype), a.shape) for a, dtype in zip(arrays, self._dtypes))
        return results[0] if self._single else results


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **context: Any) -> Any:
    """Combines halves, as a GPU's shuffles do, so a combiner that needs its operands in order goes wrong here too."""
    fold = _Fold(input, axis, combine_fn)
    arrays = fold.arrays
    while half := len(arrays[0]) // 2:
        arrays = fold.combine([array[:half] for array in arrays], [array[half:] for array in arrays])
    if not keep_dims:
        return fold.finish([array[0, ...] for array in arrays])
    return fold.finish(
        [a.reshape([1] * fold.rank) if fold.axis is None else np.moveaxis(a, 0, fold.axis) for a in arrays]
    )


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **context: Any) -> Any:
    fold = _Fold(input, axis, combine_fn)
    direction = -1 if reverse else 1
    arrays = [array[::direction] for array in fold.arrays]
    for level in range(len(arrays[0]).bit_length() - 1):
        gap = 1 << level
        combined = fold.combine([np.roll(array, gap, axis=0) for array in arrays], arrays)
        arrays = [np.concatenate([old[:gap], new[gap:]]) for old, new in zip(arrays, combined)]
    return fold.finish([np.moveaxis(array[::direction], 0, fold.axis) for array in arrays])
