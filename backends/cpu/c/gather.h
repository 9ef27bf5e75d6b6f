// Loads and stores of elements that are not consecutive. `at` has each lane's offset: signed, but in a gather never
// negative.
//
// Filling a vector lane by lane is what a kernel takes longest to compile, so one instruction does it where there is one.
#pragma once

#include "memory.h"

INLINE int64_t within(int64_t x, int64_t most) { return x < 0 ? 0 : x > most ? most : x; }

// Reads only the lanes of a mask, and gives zero in the others.
#define LOOPED_GATHER(width, type) \
  INLINE type gather##width(const uint##width##_t *from, u32 at, pred mask) { \
    return lanewise(type, LANES, mask[lane] ? from[(int32_t)at[lane]] : 0); \
  }
#define X86_GATHER(width, type, op) \
  INLINE type gather##width(const uint##width##_t *from, u32 at, pred mask) { \
    type r = {0}; \
    X86_GATHER_INTO(r, op, width / 8, from, at, mask); \
    return r; \
  }
#define ALL_FROM(from) "m"(*(const char (*)[])(from))
#if X86 && VECTOR_BYTES == 64
#define X86_GATHER_INTO(r, op, scale, from, at, mask) \
  uint16_t k; \
  __asm__("vptestmd %1, %1, %0" : "=Yk"(k) : "v"(convert(s32, mask))); \
  __asm__(op " (%2,%3,%c4), %0%{%1%}" : "+&v"(r), "+Yk"(k) : "r"(from), "v"(at), "i"(scale), ALL_FROM(from))
#else
#define X86_GATHER_INTO(r, op, scale, from, at, mask) \
  __typeof__(r) k = convert(__typeof__(r), mask); \
  __asm__(op " %1, (%2,%3,%c4), %0" : "+&x"(r), "+&x"(k) : "r"(from), "x"(at), "i"(scale), ALL_FROM(from))
#endif
#define HAS_GATHER (X86 && !__clang__ && !__SANITIZE_ADDRESS__)

LOOPED_GATHER(8, u32)
LOOPED_GATHER(16, u32)
#if HAS_GATHER
X86_GATHER(32, u32, "vpgatherdd")
#else
LOOPED_GATHER(32, u32)
#endif
#if HAS_GATHER && DOUBLES_FIT
X86_GATHER(64, u64, "vpgatherdq")
#else
LOOPED_GATHER(64, u64)
#endif

// The same, where the elements all lie among `length` from `start`. A lane that is outside those gets any value.
#define PICK(width, type, bits) \
  INLINE type pick##width(const uint##width##_t *array, int64_t start, int length, u32 at) { \
    const uint##width##_t *from = array + start; \
    type place = convert(type, at - (uint32_t)start), r = permute(load##width##_first(from, length), place); \
    UNROLL for (int first = LANES; first < length; first += LANES) { \
      r = select##bits(type, place >= first, permute(load##width##_first(from + first, length - first), place), r); \
    } \
    return r; \
  }
#ifdef __clang__
#define permute(x, place) ({ __auto_type x_ = (x); unrolled(__typeof__(x_), x_[place[lane] % LANES]); })
#else
#define permute(x, place) __builtin_shuffle(x, place)
#endif
PICK(8, u32, 32)
PICK(16, u32, 32)
PICK(32, u32, 32)
PICK(64, u64, 64)

#define SCATTER(width, type) \
  INLINE void scatter##width(uint##width##_t *to, u32 at, pred mask, type x) { \
    each_lane(LANES) if (mask[lane]) to[(int32_t)at[lane]] = x[lane]; \
  }
SCATTER(8, u32)
SCATTER(16, u32)
SCATTER(32, u32)
SCATTER(64, u64)
