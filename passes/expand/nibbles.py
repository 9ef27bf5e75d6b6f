"""4-bit elements: how they lie in memory, and their values in types that kernels have.

An array is *packed* as XLA does it, in row-major order with the first of two elements in the low half of a byte. An
element by itself is a *code*: its four bits in a u8.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from hlo import marks
from hlo.dtypes import F4E2M1FN, F16, F32, S4, S8, S32, U4, U8, U16, U32, DType
from hlo.passes.expand.expression import Expr
from hlo.shape import Shape, array

# The narrowest type of a kernel's that does each one's arithmetic.
WIDE = {S4: S8, U4: U8, F4E2M1FN: F32}

_SIXTEEN = 0x41800000  # as an f32, in which the first four bits of the fraction count ones
_FRACTION_SHIFT = 19
_EXPONENT_OF_ONES = 150  # at which the last bit of an f32 counts ones
_F4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def packed_shape(dims: Sequence[int]) -> Shape:
    """Rows of the widest words that they fill, or else flat bytes."""
    for word in (U32, U8):
        if dims and dims[-1] % per_word(word) == 0:
            return array(word, (*dims[:-1], dims[-1] // per_word(word)))
    return array(U8, [-(-math.prod(dims) // 2)])


def per_word(word: DType) -> int:
    return word.bits // 4


def split(words: Expr) -> Expr:
    """The codes of each word, along a new last dimension."""
    copies = words.repeat(-1, per_word(words.dtype))
    return (copies >> copies.positions(-1, words.dtype) * 4) & 15


def join(codes: Expr, word: DType) -> Expr:
    """The inverse of `split`."""
    words = codes.at(-1, 0).convert(word)
    for part in range(1, per_word(word)):
        words = words | (codes.at(-1, part).convert(word) << 4 * part)
    return words


def unpack(words: Expr, dims: Sequence[int]) -> Expr:
    codes, size = split(words), math.prod(dims)
    if codes.instruction.shape.size != size:
        codes = codes.reshape([size + 1]).slice(0, 0, size)
    return codes.reshape(dims).convert(U8)


def pack(codes: Expr) -> Expr:
    shape, size = packed_shape(codes.dims), codes.instruction.shape.size
    if size % 2:
        codes = codes.reshape([size]).pad(0, [(0, 1)])
    return join(codes.reshape([*shape.dims, per_word(shape.dtype)]), shape.dtype)


def decode(codes: Expr, source: DType, dtype: DType) -> Expr:
    """The values, converted to `dtype`. Floats are made from bits, as a GPU converts integers slower than it reads."""
    if source is F4E2M1FN:
        bits = codes.convert(U32)
        small = (((bits & 8) << 12) | ((bits & 7) << 9)).convert(U16).bitcast_convert(F16)
        return _exactly(small.convert(F32) * 2**14, dtype)
    bias = 8 if source is S4 else 0  # with its sign bit flipped, a code is that much more than its value
    if dtype.is_float:
        bits = (codes.convert(U32) << _FRACTION_SHIFT) ^ (_SIXTEEN | bias << _FRACTION_SHIFT)
        return _exactly(bits.bitcast_convert(F32) - (16 + bias), dtype)
    return ((codes.convert(S32) ^ bias) - bias).convert(dtype)


def decode_words(words: Expr, source: DType, dtype: DType) -> Expr:
    """`decode` of `split`, from integers to floats, with no shift for each element.

    An element stays where it is in its half of the word, under the exponent at which it counts ones.
    """
    copies, bias = words.repeat(-1, per_word(words.dtype)).convert(U32), 8 if source is S4 else 0
    position = copies.positions(-1, U32)
    half, shift = copies >> (position >> 2 << 4), (position & 3) << 2
    zero = (shift.like(_EXPONENT_OF_ONES) - shift) << 23 | shift.like(bias) << shift
    bits = (half & shift.like(15) << shift) ^ zero
    return _exactly(bits.bitcast_convert(F32) - zero.bitcast_convert(F32), dtype)


def _exactly(value: Expr, dtype: DType) -> Expr:
    converted = value.convert(dtype)
    if dtype.is_float and dtype.bits == 16:
        marks.EXACT.set(converted.instruction)
    return converted


def encode(value: Expr, dtype: DType) -> Expr:
    """The codes of `convert(value)`: integers wrap round, and floats saturate."""
    if dtype is F4E2M1FN:
        return _nearest_f4(value if value.dtype.is_float and value.dtype.bits >= 32 else value.convert(F32))
    if value.dtype.is_float:
        low = -8 if dtype is S4 else 0
        value = value.convert(S32).maximum(low).minimum(low + 15)
    return value.convert(U8) & 15


def _nearest_f4(x: Expr) -> Expr:
    """Ties go to the even code. The type has no NaN: one becomes a zero of the other sign, as in NumPy."""
    size = abs(x)
    is_negative = x.apply("compare", x.like(0), direction="LT", order="TOTAL")
    codes = (is_negative ^ x.differs(x)).convert(U8) << 3
    for code, (below, above) in enumerate(pairwise(_F4_MAGNITUDES), start=1):
        middle = (below + above) / 2
        codes = codes + (size > middle if code % 2 else size >= middle).convert(U8)
    return codes
