// Floats of fewer than 32 bits. A bf16 is held as the f32 of equal value, and the others as their bits.
#pragma once

#include "memory.h"

// Rounds to nearest even at bit `dropped`, which is at least 1. A carry runs into the exponent.
#define round_bits(bits, dropped) \
  (((bits) + ((((__typeof__((bits)[0]))1) << ((dropped) - 1)) - 1) + ((bits) >> (dropped) & 1)) >> (dropped))

INLINE f32 to_bf16(f32 x) {
  return (f32)(select32(u32, x != x, (u32)x | 0x400000, (u32)x + 0x7fff + ((u32)x >> 16 & 1)) & 0xffff0000);
}

// The last bit records that the result is inexact, so that rounding it again rounds the original number.
INLINE f32 rounded_to_odd(f64 x) {
  f32 nearest = convert(f32, x);
  f64 back = convert(f64, nearest);
  s32 inexact = convert(s32, (back < x) | (back > x)), too_far = convert(s32, abs_f64(back) > abs_f64(x));
  return (f32)(((s32)nearest + too_far) | (inexact & 1));
}

// A format with a sign bit and subnormals. `largest`, `overflow` and `nan` are codes without the sign.
typedef struct {
  int bits, mantissa, bias;
  uint32_t largest, overflow, nan;
} Format;

INLINE f32 power_of_two(int exponent) { return (f32)splat(s32, (exponent + 127) << 23); }

INLINE u32 encode(f32 x, Format format) {
  f32 size = abs_f32(x), step = power_of_two(24 - format.bias - format.mantissa);
  u32 normal = round_bits((u32)size, 23 - format.mantissa) - ((127 - format.bias) << format.mantissa);
  u32 subnormal = (u32)(size + step) - (u32)step;
  u32 code = select32(u32, size < power_of_two(1 - format.bias), subnormal, normal);
  code = select32(u32, code > format.largest, splat(u32, format.overflow), code);
  code = select32(u32, x != x, splat(u32, format.nan), code);
  return code | (u32)x >> 31 << (format.bits - 1);
}

INLINE f32 decode(u32 bits, Format format) {
  u32 sign = bits >> (format.bits - 1) << 31, code = bits & ((1u << (format.bits - 1)) - 1);
  f32 normal = (f32)((code << (23 - format.mantissa)) + ((127 - format.bias) << 23));
  f32 subnormal = convert(f32, (s32)code) * power_of_two(1 - format.bias - format.mantissa);
  f32 size = select32(f32, code >> format.mantissa == 0, subnormal, normal);
  size = select32(f32, code > format.largest, splat(f32, __builtin_nanf("")), size);
  if (format.overflow > format.largest && format.overflow != format.nan)
    size = select32(f32, code == format.overflow, splat(f32, __builtin_inff()), size);
  return (f32)((u32)size | sign);
}

#if X86 && LANES >= 8
INLINE f32 from_f16(u32 bits) { return X86_UNARY(f32, "vcvtph2ps", convert(u16, bits)); }
INLINE u32 to_f16(f32 x) {
  u16 halves;
  __asm__("vcvtps2ph $8, %1, %0" : "=v"(halves) : "v"(x));
  return X86_UNARY(u32, "vpmovzxwd", halves);
}
#else
#define F16 ((Format){16, 10, 15, 0x7bff, 0x7c00, 0x7e00})
INLINE f32 from_f16(u32 bits) { return decode(bits, F16); }
INLINE u32 to_f16(f32 x) { return encode(x, F16); }
#endif
