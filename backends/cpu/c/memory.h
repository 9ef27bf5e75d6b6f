// Loads and stores of consecutive elements, as bits. An element of 8 or 16 bits has a lane of 32 to itself.
// The `_first` forms touch only `count` elements, and no more than a vector holds.
#pragma once

#include "vector.h"

typedef VECTOR(uint8_t) u8;
typedef VECTOR(uint16_t) u16;

#define read_vector(type, from) ({ type r_; __builtin_memcpy(&r_, from, sizeof r_); r_; })
#define write_vector(to, x) ({ __typeof__(x) w_ = (x); __builtin_memcpy(to, &w_, sizeof w_); })

INLINE u32 load32(const uint32_t *from) { return read_vector(u32, from); }
INLINE u64 load64(const uint64_t *from) { return read_vector(u64, from); }
INLINE void store16(uint16_t *to, u32 x) { write_vector(to, convert(u16, x)); }
INLINE void store32(uint32_t *to, u32 x) { write_vector(to, x); }
INLINE void store64(uint64_t *to, u64 x) { write_vector(to, x); }

// gcc widens half a vector at a time, and takes bytes one by one.
#if X86 && LANES >= 8 && !defined(__clang__)
#define X86_WIDEN(op, type, from) \
  ({ u32 r_; __asm__(op " %1, %0" : "=v"(r_) : "m"(*(const char (*)[sizeof(type)])(from))); r_; })
#endif
#if defined(X86_WIDEN) && !defined(__SANITIZE_ADDRESS__)
INLINE u32 load8(const uint8_t *from) { return X86_WIDEN("vpmovzxbd", u8, from); }
INLINE u32 load16(const uint16_t *from) { return X86_WIDEN("vpmovzxwd", u16, from); }
#else
INLINE u32 load8(const uint8_t *from) { return convert(u32, read_vector(u8, from)); }
INLINE u32 load16(const uint16_t *from) { return convert(u32, read_vector(u16, from)); }
#endif
#if X86 && LANES == 8
INLINE void store8(uint8_t *to, u32 x) {
  u16 halves = convert(u16, x & 0xff), bytes = X86_BINARY(u16, "vpackuswb", halves, halves);
  __builtin_memcpy(to, &bytes, LANES);
}
#else
INLINE void store8(uint8_t *to, u32 x) { write_vector(to, convert(u8, x)); }
#endif

// The `_where` forms read only the lanes of a mask, and give zero in the others. A loop over lanes is the slowest part
// of a kernel to compile, so one instruction does that where there is one.
#define LOOPED_WHERE(width, type) \
  INLINE type load##width##_where(const uint##width##_t *from, pred mask) { \
    return lanewise(type, LANES, mask[lane] ? from[lane] : 0); \
  }
#define MASKED_WHERE(width, type, op) \
  INLINE type load##width##_where(const uint##width##_t *from, pred mask) { \
    type r; \
    X86_MASKED(op, r, *(const char (*)[LANES * width / 8])from, mask); \
    return r; \
  }
#if X86 && VECTOR_BYTES == 64 && !defined(__SANITIZE_ADDRESS__)
#define X86_MASKED(op, r, from, mask) \
  uint16_t k; \
  __asm__("vptestmd %1, %1, %0" : "=Yk"(k) : "v"(convert(s32, mask))); \
  __asm__(op " %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(from), "Yk"(k))
MASKED_WHERE(8, u32, "vpmovzxbd")
MASKED_WHERE(16, u32, "vpmovzxwd")
MASKED_WHERE(32, u32, "vmovdqu32")
#define X86_MASKED_64 "vmovdqu64"
#elif X86 && !defined(__SANITIZE_ADDRESS__)
#define X86_MASKED(op, r, from, mask) __asm__(op " %1, %2, %0" : "=x"(r) : "m"(from), "x"(convert(__typeof__(r), mask)))
LOOPED_WHERE(8, u32)
LOOPED_WHERE(16, u32)
MASKED_WHERE(32, u32, "vpmaskmovd")
#define X86_MASKED_64 "vpmaskmovq"
#else
LOOPED_WHERE(8, u32)
LOOPED_WHERE(16, u32)
LOOPED_WHERE(32, u32)
#endif
#if defined(X86_MASKED_64) && DOUBLES_FIT
MASKED_WHERE(64, u64, X86_MASKED_64)
#else
LOOPED_WHERE(64, u64)
#endif

// With mask registers, part of a vector costs no more than all of it.
#if X86 && VECTOR_BYTES == 64 && !defined(__SANITIZE_ADDRESS__)
#define IS_MASKED(width) (width < 64 || DOUBLES_FIT)
#define STORE_FIRST(op, width, to, x, count) \
  __asm__(op " %1, %0%{%2%}" : "+m"(*(char (*)[LANES * width / 8])to) : "v"(x), "Yk"((uint16_t)((1 << count) - 1)))
INLINE void store8_masked(uint8_t *to, u32 x, int64_t count) { STORE_FIRST("vpmovdb", 8, to, x, count); }
INLINE void store16_masked(uint16_t *to, u32 x, int64_t count) { STORE_FIRST("vpmovdw", 16, to, x, count); }
INLINE void store32_masked(uint32_t *to, u32 x, int64_t count) { STORE_FIRST("vmovdqu32", 32, to, x, count); }
#else
#define IS_MASKED(width) 0
#define store8_masked(to, x, count) (void)0
#define store16_masked(to, x, count) (void)0
#define store32_masked(to, x, count) (void)0
#endif
#if IS_MASKED(64)
INLINE void store64_masked(uint64_t *to, u64 x, int64_t count) { STORE_FIRST("vmovdqu64", 64, to, x, count); }
#else
#define store64_masked(to, x, count) (void)0
#endif

#define PARTIAL(width, type) \
  INLINE type load##width##_first(const uint##width##_t *from, int64_t count) { \
    if (count >= LANES) return load##width(from); \
    if (!IS_MASKED(width) && __builtin_constant_p(count)) return unrolled(type, lane < count ? from[lane] : 0); \
    return load##width##_where(from, convert(pred, lane_numbers(s32) < (int)count)); \
  } \
  INLINE void store##width##_first(uint##width##_t *to, type x, int64_t count) { \
    uint##width##_t elements[LANES]; \
    if (count >= LANES) return store##width(to, x); \
    if (IS_MASKED(width)) return store##width##_masked(to, x, count); \
    store##width(elements, x); \
    __builtin_memcpy(to, elements, count * (width / 8)); \
  }
PARTIAL(8, u32)
PARTIAL(16, u32)
PARTIAL(32, u32)
PARTIAL(64, u64)
