"""The memory that an interpreted kernel sees. A pointer's high bits name the argument that it came from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlo.backends.runtime.buffers import Bytes
from hlo.errors import InternalError

Array = NDArray[Any]

_OFFSET_BITS = 48


class Span(NamedTuple):
    start: int
    size: int
    written: bool


class Memory:
    def __init__(self, block: Bytes, spans: Sequence[Span]) -> None:
        self._block = block
        nowhere = Span(0, 0, False)  # where a wild pointer lands
        self._starts, self._sizes, self._written = map(np.array, zip(nowhere, *spans, nowhere))

    @staticmethod
    def pointer(argument: int) -> int:
        return (argument + 1) << _OFFSET_BITS

    def load(self, pointers: Array, mask: Array, other: Array) -> Array:
        if mask.all():
            return self._block.view(other.dtype)[self._indices(pointers, other.itemsize, writing=False)]
        values = np.array(np.broadcast_to(other, pointers.shape))
        mask = np.broadcast_to(mask, pointers.shape)
        values[mask] = self._block.view(other.dtype)[self._indices(pointers[mask], other.itemsize, writing=False)]
        return values

    def store(self, pointers: Array, mask: Array, values: Array) -> None:
        pointers, mask, values = np.broadcast_arrays(pointers, mask, values)
        self._block.view(values.dtype)[self._indices(pointers[mask], values.itemsize, writing=True)] = values[mask]

    def update(self, pointers: Array, mask: Array, combine: Callable[..., Array], *operands: Array) -> Array:
        """An atomic update by each element in turn. Returns what each found."""
        dtype = operands[0].dtype
        cells, found = self._block.view(dtype), np.zeros(pointers.size, dtype)
        waiting = np.flatnonzero(np.broadcast_to(mask, pointers.shape))
        indices = self._indices(pointers.ravel()[waiting], dtype.itemsize, writing=True)
        while waiting.size:
            distinct, first = np.unique(indices, return_index=True)
            lanes = waiting[first]
            found[lanes] = cells[distinct]
            cells[distinct] = combine(found[lanes], *(operand.ravel()[lanes] for operand in operands))
            waiting, indices = np.delete(waiting, first), np.delete(indices, first)
        return found.reshape(pointers.shape)

    def _indices(self, pointers: Array, itemsize: int, *, writing: bool) -> Array:
        addresses = pointers.view(np.int64)
        spans = np.clip((addresses + (1 << _OFFSET_BITS - 1)) >> _OFFSET_BITS, 0, self._sizes.size - 1)
        offsets = addresses - (spans << _OFFSET_BITS)
        wrong = (offsets < 0) | (offsets + itemsize > self._sizes[spans]) | (offsets & itemsize - 1 != 0)
        if wrong.any():
            span, offset = spans[wrong][0], offsets[wrong][0]
            raise InternalError(
                f"{'a store' if writing else 'a load'} of {itemsize} bytes at offset {offset} of argument {span - 1} "
                f"is out of bounds or misaligned: it has {self._sizes[span]} bytes"
            )
        if writing and not self._written[spans].all():
            raise InternalError(f"argument {spans[~self._written[spans]][0] - 1} is stored to, but not marked written")
        indices: Array = (self._starts[spans] + offsets) // itemsize
        return indices
