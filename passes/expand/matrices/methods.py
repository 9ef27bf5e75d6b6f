"""Which way each problem is solved, by its size, its type and the machine."""

from enum import Enum, auto
from typing import NamedTuple

from hlo.dtypes import DType
from hlo.passes.target import Target


class Method(Enum):
    UNROLLED = auto()
    ON_CHIP = auto()
    LIBRARY = auto()
    ROLLED = auto()


class Limits(NamedTuple):
    unrolled_side: int
    on_chip_side: int  # the shorter one
    on_chip_bytes: int  # of a matrix whose sides are padded to powers of two
    library: str  # on a GPU


# The `linalg_*` rows of the bench test these.
LIMITS = {
    "cholesky": Limits(4, 64, 32 << 10, "cusolver"),
    "solve": Limits(4, 64, 32 << 10, "cublas"),
    "lu": Limits(4, 64, 32 << 10, "cusolver"),
    "qr": Limits(3, 128, 64 << 10, "cusolver"),
    "eigh": Limits(3, 16, 8 << 10, "cusolver"),  # at 32 rows, cuSOLVER is three times as fast
    "svd": Limits(3, 32, 16 << 10, "cusolver"),
}


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def choose(problem: str, dtype: DType, rows: int, columns: int, target: Target) -> Method:
    limits = LIMITS[problem]
    if max(rows, columns) <= limits.unrolled_side:
        return Method.UNROLLED
    if "lapack" in target.libraries:
        return Method.LIBRARY
    fits = padded(rows) * padded(columns) * dtype.itemsize <= limits.on_chip_bytes
    if target.factorizes_on_chip and fits and min(rows, columns) <= limits.on_chip_side and not dtype.is_complex:
        return Method.ON_CHIP
    return Method.LIBRARY if limits.library in target.libraries else Method.ROLLED


def fft_library(target: Target) -> str | None:
    return next((library for library in ("pocketfft", "cufft") if library in target.libraries), None)
