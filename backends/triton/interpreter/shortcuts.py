"""Triton builds and validates a type for every value, which takes far longer than NumPy's arithmetic on a tile.

These give the same results from a cache, and hand every case but the plainest to Triton's own code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = {"__add__": np.add, "__sub__": np.subtract, "__mul__": np.multiply}
_COMPARISONS = {"__lt__": np.less, "__ge__": np.greater_equal, "__gt__": np.greater, "__le__": np.less_equal}
_PLAIN = frozenset({"int32", "int64", "fp32", "fp64"})

_make_block_type, _make_tensor = tl.block_type.__init__, tl.tensor.__init__
_BLOCK_TYPES: dict[tuple[str, tuple[int, ...]], Any] = {}
_TENSOR_FIELDS: dict[str, dict[str, Any]] = {}


def patch(scope: Any) -> None:
    scope.set_attr(TensorHandle, "__post_init__", lambda handle: None)
    scope.set_attr(tl.block_type, "__init__", _copy_block_type)
    scope.set_attr(tl.tensor, "__init__", _copy_tensor)
    for name, function in (_ARITHMETIC | _COMPARISONS).items():
        scope.set_attr(tl.tensor, name, _operator(getattr(tl.tensor, name), function, compares=name in _COMPARISONS))


def _block_type(element: Any, shape: tuple[int, ...]) -> Any:
    key = element.name, shape  # a pointer type has no hash
    if key not in _BLOCK_TYPES:
        block = object.__new__(tl.block_type)
        _make_block_type(block, element, list(shape))
        _BLOCK_TYPES[key] = block
    return _BLOCK_TYPES[key]


def _copy_block_type(block: Any, element_ty: Any, shape: Any) -> None:
    vars(block).update(vars(_block_type(element_ty, tuple(map(int, map(_value, shape))))))


def _value(number: Any) -> Any:
    return getattr(number, "value", number)


def _copy_tensor(tensor: Any, handle: Any, type: Any) -> None:
    if type.name in _TENSOR_FIELDS:
        vars(tensor).update(_TENSOR_FIELDS[type.name], handle=handle)
    else:
        _make_tensor(tensor, handle, type)
        _TENSOR_FIELDS[type.name] = {**vars(tensor), "handle": None}


def _operator(general: Callable[..., Any], function: Any, *, compares: bool) -> Callable[..., Any]:
    def apply(left: Any, right: Any, **context: Any) -> Any:
        name, block = left.dtype.name, left.type.is_block()
        if name not in _PLAIN:
            return general(left, right)
        if type(right) is int and name == "int32" and -(2**31) <= right < 2**31:
            values = function(left.handle.data, np.int32(right))
        elif isinstance(right, tl.tensor) and right.dtype.name == name:
            values, block = function(left.handle.data, right.handle.data), block or right.type.is_block()
        else:
            return general(left, right)
        dtype = tl.int1 if compares else left.dtype
        return tl.tensor(TensorHandle(values, dtype), _block_type(dtype, values.shape) if block else dtype)

    return apply
