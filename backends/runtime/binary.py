"""A kernel's machine code for a GPU, with what it takes to launch it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class TensorMapFormat(NamedTuple):
    """How the compiled kernel expects a TMA descriptor to be encoded, in the driver's terms."""

    element_type: int
    element_bytes: int
    swizzle: int
    box: Sequence[int]


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    compressed_ptx: bytes
    threads: int
    shared_bytes: int
    registers: int
    spill_bytes: int
    tensor_maps: tuple[TensorMapFormat, ...]  # empty where the architecture has no TMA

    @property
    def ptx(self) -> str:
        return zlib.decompress(self.compressed_ptx).decode()
