// Vectors of LANES elements, and the operations on them that C has no operator for.
//
// This uses the compiler's own vector types and a little assembly, as the intrinsics' headers alone take longer to
// parse than a small kernel takes to compile. Each operation also has a portable form.
#pragma once

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define VECTOR(element) element __attribute__((vector_size(sizeof(element) * LANES)))

typedef VECTOR(float) f32;
typedef VECTOR(double) f64;
typedef VECTOR(int32_t) s32;
typedef VECTOR(int64_t) s64;
typedef VECTOR(uint32_t) u32;
typedef VECTOR(uint64_t) u64;

// A true lane has every bit set. It is as wide as the lanes that fill a register.
#define DOUBLES_FIT (LANES * 8 <= VECTOR_BYTES)
#if DOUBLES_FIT
typedef s64 pred;
#else
typedef s32 pred;
#endif

#define convert(type, x) __builtin_convertvector(x, type)
#define splat(type, x) ((__typeof__(((type){0})[0]))(x) - (type){0})
#define each_lane(count) for (int lane = 0; lane < (count); ++lane)
#define lanewise(type, count, value) ({ type lanes_ = {0}; each_lane(count) lanes_[lane] = (value); lanes_; })
#define unrolled(type, value) \
  ({ type lanes_ = {0}; UNROLL each_lane(LANES) lanes_[lane] = (value); lanes_; })
#if LANES == 16
#define lane_numbers(type) ((type){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif LANES == 8
#define lane_numbers(type) ((type){0, 1, 2, 3, 4, 5, 6, 7})
#elif LANES == 4
#define lane_numbers(type) ((type){0, 1, 2, 3})
#else
#define lane_numbers(type) unrolled(type, lane)  // a loop, which is slower to compile
#endif

#if VECTOR_BYTES == 64 ? __AVX512VL__ && __AVX512BW__ : VECTOR_BYTES == 32 && __AVX2__ && __FMA__ && __F16C__
#define X86 1
#elif VECTOR_BYTES == 16 && __aarch64__
#define NEON 1
#endif

#ifdef __clang__
#define ANYWHERE "v"  // given the choice of a register or memory, clang always goes through memory
#else
#define ANYWHERE "vm"
#endif
#define X86_UNARY(type, op, x) ({ type r_; __asm__(op " %1, %0" : "=v"(r_) : ANYWHERE(x)); r_; })
#define X86_BINARY(type, op, x, y) ({ type r_; __asm__(op " %2, %1, %0" : "=v"(r_) : "v"(x), ANYWHERE(y)); r_; })
#define NEON_UNARY(type, op, form, x) ({ type r_; __asm__(op " %0" form ", %1" form : "=w"(r_) : "w"(x)); r_; })
#define NEON_BINARY(type, op, form, x, y) \
  ({ type r_; __asm__(op " %0" form ", %1" form ", %2" form : "=w"(r_) : "w"(x), "w"(y)); r_; })

#if X86 && LANES == 16 && !defined(__clang__)
// gcc 12 can crash on converting the whole vector, and on taking its halves in C.
INLINE f64 f64_from_s32(s32 x) {
  union { f64 whole; double __attribute__((vector_size(64))) half[2]; } to;
  __asm__("vextracti64x4 $1, %2, %t1; vcvtdq2pd %t1, %1; vcvtdq2pd %t2, %0"
          : "=v"(to.half[0]), "=&v"(to.half[1])
          : "v"(x));
  return to.whole;
}
#else
#define f64_from_s32(x) convert(f64, x)
#endif

// `mask` has lanes as wide as those of x and y.
#define BLEND_BITS(mask, x, y) (__typeof__(x))((mask & (__typeof__(mask))x) | (~mask & (__typeof__(mask))y))
#if X86 && VECTOR_BYTES == 32
#define BLEND(op, mask, x, y) \
  ({ __typeof__(x) r_; __asm__(op " %3, %2, %1, %0" : "=x"(r_) : "x"(y), "x"(x), "x"(mask)); r_; })
INLINE f32 blend_f32(s32 mask, f32 x, f32 y) { return BLEND("vblendvps", mask, x, y); }
#else
INLINE f32 blend_f32(s32 mask, f32 x, f32 y) { return BLEND_BITS(mask, x, y); }
#endif
INLINE f64 blend_f64(s64 mask, f64 x, f64 y) { return BLEND_BITS(mask, x, y); }
#define select32(type, mask, x, y) ((type)blend_f32(convert(s32, mask), (f32)(x), (f32)(y)))
#define select64(type, mask, x, y) ((type)blend_f64(convert(s64, mask), (f64)(x), (f64)(y)))

// Whether any lane of a comparison's result is true.
#if X86 && VECTOR_BYTES == 32
#define any(mask) ({ int r_; __asm__("vpmovmskb %1, %0" : "=r"(r_) : "x"(convert(pred, mask))); r_ != 0; })
#elif X86
#define any(mask) \
  ({ uint16_t k_; s32 m_ = convert(s32, mask); __asm__("vptestmd %1, %1, %0" : "=Yk"(k_) : "v"(m_)); k_ != 0; })
#else
#define any(mask) ({ pred m_ = convert(pred, mask); int r_ = 0; each_lane(LANES) r_ |= m_[lane]; r_ != 0; })
#endif

// `minimum` and `maximum` are HLO's. `at_most(limit, x)` and `at_least(limit, x)` may cost less, and keep a NaN in x.
#define MINIMUM_FROM_AT_MOST(type, bits) \
  INLINE type minimum_##type(type x, type y) { \
    return (type)((bits)at_most_##type(x, y) | (bits)at_most_##type(y, x)); \
  } \
  INLINE type maximum_##type(type x, type y) { return -minimum_##type(-x, -y); }

#define PORTABLE_FLOAT(type, bits, suffix) \
  INLINE type fma_##type(type x, type y, type z) { \
    return unrolled(type, __builtin_fma##suffix(x[lane], y[lane], z[lane])); \
  } \
  INLINE type sqrt_##type(type x) { return unrolled(type, __builtin_sqrt##suffix(x[lane])); } \
  INLINE type rint_##type(type x) { return unrolled(type, __builtin_rint##suffix(x[lane])); } \
  INLINE type floor_##type(type x) { return unrolled(type, __builtin_floor##suffix(x[lane])); } \
  INLINE type at_most_##type(type limit, type x) { return blend_##type((bits)(limit < x), limit, x); } \
  INLINE type at_least_##type(type limit, type x) { return blend_##type((bits)(limit > x), limit, x); } \
  MINIMUM_FROM_AT_MOST(type, bits)

#define NEON_FLOAT(type, form) \
  INLINE type fma_##type(type x, type y, type z) { \
    __asm__("fmla %0" form ", %1" form ", %2" form : "+w"(z) : "w"(x), "w"(y)); \
    return z; \
  } \
  INLINE type sqrt_##type(type x) { return NEON_UNARY(type, "fsqrt", form, x); } \
  INLINE type rint_##type(type x) { return NEON_UNARY(type, "frintn", form, x); } \
  INLINE type floor_##type(type x) { return NEON_UNARY(type, "frintm", form, x); } \
  INLINE type minimum_##type(type x, type y) { return NEON_BINARY(type, "fmin", form, x, y); } \
  INLINE type maximum_##type(type x, type y) { return NEON_BINARY(type, "fmax", form, x, y); } \
  INLINE type at_most_##type(type limit, type x) { return minimum_##type(limit, x); } \
  INLINE type at_least_##type(type limit, type x) { return maximum_##type(limit, x); }

// The built-in function, unlike assembly, lets the compiler choose which operand the result overwrites.
#if defined(__clang__) && __clang_major__ >= 17
#define X86_FMA(suffix, bytes, x, y, z) __builtin_elementwise_fma(x, y, z)
#else
#define X86_FMA(suffix, bytes, x, y, z) X86_FMA_##bytes(suffix, x, y, z)
#define X86_FMA_16(suffix, x, y, z) __builtin_ia32_vfmadd##suffix(x, y, z)
#define X86_FMA_32(suffix, x, y, z) __builtin_ia32_vfmadd##suffix##256(x, y, z)
#define X86_FMA_64(suffix, x, y, z) __builtin_ia32_vfmadd##suffix##512_mask(x, y, z, -1, 4)
#endif
#if VECTOR_BYTES == 64
#define X86_ROUND "vrndscale"
#else
#define X86_ROUND "vround"
#endif
#define X86_FLOAT(type, bits, suffix, bytes) \
  INLINE type fma_##type(type x, type y, type z) { return X86_FMA(suffix, bytes, x, y, z); } \
  INLINE type sqrt_##type(type x) { return X86_UNARY(type, "vsqrt" #suffix, x); } \
  INLINE type rint_##type(type x) { return X86_UNARY(type, X86_ROUND #suffix " $8,", x); } \
  INLINE type floor_##type(type x) { return X86_UNARY(type, X86_ROUND #suffix " $9,", x); } \
  INLINE type at_most_##type(type limit, type x) { return X86_BINARY(type, "vmin" #suffix, limit, x); } \
  INLINE type at_least_##type(type limit, type x) { return X86_BINARY(type, "vmax" #suffix, limit, x); } \
  MINIMUM_FROM_AT_MOST(type, bits)

#if X86 && LANES == 16
X86_FLOAT(f32, s32, ps, 64)
#elif X86 && LANES == 8
X86_FLOAT(f32, s32, ps, 32)
#elif X86
X86_FLOAT(f32, s32, ps, 16)
#elif NEON && LANES == 4
NEON_FLOAT(f32, ".4s")
#else
PORTABLE_FLOAT(f32, s32, f)
#endif

#if X86 && DOUBLES_FIT
X86_FLOAT(f64, s64, pd, VECTOR_BYTES)
#elif NEON && DOUBLES_FIT
NEON_FLOAT(f64, ".2d")
#else
PORTABLE_FLOAT(f64, s64, )
#endif

#define ON_FLOAT_BITS(type, bits, magnitude) \
  INLINE type abs_##type(type x) { return (type)((bits)x & magnitude); } \
  INLINE type copysign_##type(type x, type sign) { return (type)(((bits)x & magnitude) | ((bits)sign & ~magnitude)); } \
  INLINE type sign_##type(type x) { \
    return blend_##type((bits)(abs_##type(x) > 0), copysign_##type(splat(type, 1), x), x); \
  } \
  INLINE type round_##type(type x) { \
    type whole = floor_##type(abs_##type(x)); \
    return copysign_##type(blend_##type((bits)(abs_##type(x) - whole >= 0.5f), whole + 1, whole), x); \
  } \
  /* Integers that are ordered as -NaN < -inf < -0 < +0 < +inf < +NaN. */ \
  INLINE bits total_order_##type(type x) { return (bits)x ^ ((bits)((bits)x < 0) & magnitude); }
ON_FLOAT_BITS(f32, s32, INT32_MAX)
ON_FLOAT_BITS(f64, s64, INT64_MAX)

#define INTEGER(type, width) \
  INLINE type minimum_##type(type x, type y) { return select##width(type, x < y, x, y); } \
  INLINE type maximum_##type(type x, type y) { return select##width(type, x > y, x, y); }
#define X86_INTEGER(type, suffix) \
  INLINE type minimum_##type(type x, type y) { return X86_BINARY(type, "vpmin" suffix, x, y); } \
  INLINE type maximum_##type(type x, type y) { return X86_BINARY(type, "vpmax" suffix, x, y); }
#if X86
X86_INTEGER(s32, "sd")
X86_INTEGER(u32, "ud")
#else
INTEGER(s32, 32)
INTEGER(u32, 32)
#endif
INTEGER(s64, 64)
INTEGER(u64, 64)

// Each lane takes lane number `from` of x, which is an expression in `lane`.
#ifdef __clang__
#define shuffle(x, from) unrolled(__typeof__(x), (x)[from])
#else
#define shuffle(x, from) \
  __builtin_shuffle(x, __builtin_choose_expr(sizeof(x) == sizeof(s32), unrolled(s32, from), unrolled(s64, from)))
#endif
