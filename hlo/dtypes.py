"""Element types, under XLA's names. Each exists once, so `is` compares them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["pred", "signed", "unsigned", "float", "complex", "other"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()  # copying gives the same object

    @cached_property
    def itemsize(self) -> int:
        """Bytes that one element takes in a buffer. Types narrower than a byte are not packed."""
        return (self.bits + 7) // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Kind, bits: int, numpy: Any) -> DType:
    BY_NAME[name] = DType(name, kind, bits, np.dtype(numpy))
    return BY_NAME[name]


PRED = _define("pred", "pred", 8, np.bool_)
S2 = _define("s2", "signed", 2, ml_dtypes.int2)
S4 = _define("s4", "signed", 4, ml_dtypes.int4)
S8 = _define("s8", "signed", 8, np.int8)
S16 = _define("s16", "signed", 16, np.int16)
S32 = _define("s32", "signed", 32, np.int32)
S64 = _define("s64", "signed", 64, np.int64)
U2 = _define("u2", "unsigned", 2, ml_dtypes.uint2)
U4 = _define("u4", "unsigned", 4, ml_dtypes.uint4)
U8 = _define("u8", "unsigned", 8, np.uint8)
U16 = _define("u16", "unsigned", 16, np.uint16)
U32 = _define("u32", "unsigned", 32, np.uint32)
U64 = _define("u64", "unsigned", 64, np.uint64)
F4E2M1FN = _define("f4e2m1fn", "float", 4, ml_dtypes.float4_e2m1fn)
F8E3M4 = _define("f8e3m4", "float", 8, ml_dtypes.float8_e3m4)
F8E4M3 = _define("f8e4m3", "float", 8, ml_dtypes.float8_e4m3)
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", "float", 8, ml_dtypes.float8_e4m3b11fnuz)
F8E4M3FNUZ = _define("f8e4m3fnuz", "float", 8, ml_dtypes.float8_e4m3fnuz)
F8E5M2FNUZ = _define("f8e5m2fnuz", "float", 8, ml_dtypes.float8_e5m2fnuz)
F8E8M0FNU = _define("f8e8m0fnu", "float", 8, ml_dtypes.float8_e8m0fnu)
F8E4M3FN = _define("f8e4m3fn", "float", 8, ml_dtypes.float8_e4m3fn)
F8E5M2 = _define("f8e5m2", "float", 8, ml_dtypes.float8_e5m2)
F16 = _define("f16", "float", 16, np.float16)
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
F32 = _define("f32", "float", 32, np.float32)
F64 = _define("f64", "float", 64, np.float64)
C64 = _define("c64", "complex", 64, np.complex64)
C128 = _define("c128", "complex", 128, np.complex128)
TOKEN = _define("token", "other", 0, "V0")
OPAQUE = _define("opaque", "other", 0, "V0")
TUPLE = _define("tuple", "other", 0, "V0")

BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values() if dtype.kind != "other"}


def from_numpy(dtype: Any) -> DType | None:
    """The element type that NumPy's `dtype` stands for, if HLO has one."""
    return BY_NUMPY.get(np.dtype(dtype))


def integer(bits: int, *, signed: bool) -> DType:
    return BY_NAME[f"{'s' if signed else 'u'}{bits}"]


def component(dtype: DType) -> DType:
    """The type of a complex number's parts; any other type is its own component."""
    return {C64: F32, C128: F64}.get(dtype, dtype)
