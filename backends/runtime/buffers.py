"""Host memory for a run of a `Program` that does not come through JAX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlo.alignment import ALIGNMENT, aligned
from hlo.backends.runtime.program import Program
from hlo.errors import ArgumentError, OutOfMemoryError

Bytes = NDArray[np.uint8]

_PARAMETER_ALIGNMENT = 16


def aligned_empty(size: int) -> Bytes:
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no room for a buffer of {size / 1e6:,.0f} MB") from None
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def parameter_bytes(program: Program, arrays: Sequence[NDArray[Any]]) -> list[Bytes]:
    """The arguments as aligned bytes, copied only where they must be."""
    sizes = tuple(array.nbytes for array in arrays)
    if sizes != program.parameter_bytes:
        raise ArgumentError(f"the program takes arguments of {program.parameter_bytes} bytes, but these have {sizes}")
    return [_in_aligned_memory(np.ascontiguousarray(array).reshape(-1).view(np.uint8)) for array in arrays]


def _in_aligned_memory(data: Bytes) -> Bytes:
    if data.ctypes.data % _PARAMETER_ALIGNMENT == 0:
        return data
    copy = aligned_empty(data.size)
    copy[:] = data
    return copy


class Layout:
    """Offsets in one block for the parameters, the results and the arena. A donated parameter lies on its result."""

    def __init__(self, program: Program) -> None:
        first_result = len(program.parameter_bytes)
        donors = {first_result + result: parameter for parameter, result in program.aliases}
        self.offsets: list[int] = []
        self.size = 0
        for slot, size in enumerate((*program.parameter_bytes, *program.result_bytes, program.arena_bytes)):
            if slot in donors:
                self.offsets.append(self.offsets[donors[slot]])
            else:
                self.offsets.append(self.size)
                self.size += aligned(size)
