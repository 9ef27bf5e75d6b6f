"""How a strided tensor is seen as a row-major HLO array, with no copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hlo import dtypes
from hlo.dtypes import DType

HLO_TYPES: dict[torch.dtype, DType] = {
    torch.bool: dtypes.PRED,
    torch.int8: dtypes.S8,
    torch.int16: dtypes.S16,
    torch.int32: dtypes.S32,
    torch.int64: dtypes.S64,
    torch.uint8: dtypes.U8,
    torch.uint16: dtypes.U16,
    torch.uint32: dtypes.U32,
    torch.uint64: dtypes.U64,
    torch.float8_e4m3fn: dtypes.F8E4M3FN,
    torch.float8_e5m2: dtypes.F8E5M2,
    torch.float16: dtypes.F16,
    torch.bfloat16: dtypes.BF16,
    torch.float32: dtypes.F32,
    torch.float64: dtypes.F64,
    torch.complex64: dtypes.C64,
    torch.complex128: dtypes.C128,
}
TORCH_TYPES = {ours: theirs for theirs, ours in HLO_TYPES.items()}


class TensorType(NamedTuple):
    """All that is known of a tensor at compile time. Strides and the offset are in elements."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        sizes, strides = (tuple(map(int, figures)) for figures in (tensor.shape, tensor.stride()))
        return TensorType(tensor.dtype, sizes, strides, int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def order(self) -> list[int]:
        """The dimensions from major to minor. Those of size 1, whose strides mean nothing, stay in place."""
        moved = iter(sorted((d for d, size in enumerate(self.sizes) if size > 1), key=lambda d: -self.strides[d]))
        return [next(moved) if size > 1 else dim for dim, size in enumerate(self.sizes)]

    @property
    def is_dense(self) -> bool:
        """Whether it is a transpose of a row-major array."""
        packed = self.packed().strides
        return not self.size or all(size == 1 or a == b for size, a, b in zip(self.sizes, self.strides, packed))

    def packed(self) -> TensorType:
        """The dense tensor whose dimensions lie in the same order."""
        strides, step = [0] * len(self.sizes), 1
        for dim in reversed(self.order):
            strides[dim] = step
            step *= max(self.sizes[dim], 1)
        return TensorType(self.dtype, self.sizes, tuple(strides))


class Window(NamedTuple):
    """A tensor as a slice of a row-major array, which is then transposed and broadcast.

    The array has one dimension for each entry of `sources`, which names the tensor's, and a last one for the gap
    between neighbouring elements.
    """

    dims: tuple[int, ...]
    starts: tuple[int, ...]
    sources: tuple[int, ...]

    @property
    def lead(self) -> int:
        """How many elements of the array come before the tensor's first."""
        return sum(start * math.prod(self.dims[dim + 1 :]) for dim, start in enumerate(self.starts))


def window_of(tensor: TensorType) -> Window | None:
    """None if the tensor's elements overlap, or if a stride is not a multiple of the next."""
    sources = [dim for dim in tensor.order if tensor.sizes[dim] > 1 and tensor.strides[dim]]
    sizes = [*(tensor.sizes[dim] for dim in sources), 1]
    strides = [*(tensor.strides[dim] for dim in sources), 1]
    if any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return None
    dims = [sizes[0], *(outer // inner for outer, inner in itertools.pairwise(strides))]
    if any(size > extent for size, extent in zip(sizes, dims)):
        return None
    # An array that starts where its row does is aligned, and ends inside the storage.
    starts = [tensor.offset // stride % extent for stride, extent in zip(strides, dims)]
    starts = [start if start + size <= extent else 0 for start, size, extent in zip(starts, sizes, dims)]
    return Window(tuple(dims), tuple(starts), tuple(sources))


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)
