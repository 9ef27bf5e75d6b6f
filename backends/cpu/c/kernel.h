// What a generated kernel includes, once it has defined VECTOR_BYTES and LANES.
#pragma once

#include "functions.h"
#include "gather.h"
#include "narrow.h"
#include "routines.h"

INLINE int64_t quotient(uint64_t x, uint64_t y) { return x / y; }
INLINE int64_t modulo(uint64_t x, uint64_t y) { return x % y; }
INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

// The start of a row. Once that is being read, hardware fetches the rest.
INLINE void prefetch(uintptr_t address, int64_t bytes) {
  for (int64_t offset = 0; offset < smaller(bytes, 512); offset += 64) __builtin_prefetch((void *)(address + offset));
}

// Takes some of the tiles that no thread has yet: many at first, for locality, and few at the end, for balance.
INLINE int claim(int64_t *claimed, int64_t tiles, int64_t workers, int64_t *begin, int64_t *end) {
  *begin = __atomic_load_n(claimed, __ATOMIC_RELAXED);
  do {
    if (*begin >= tiles) return 0;
    *end = *begin + 1 + (tiles - *begin - 1) / (2 * workers);
  } while (!__atomic_compare_exchange_n(claimed, begin, *end, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return 1;
}

// HLO defines the cases that C does not.
INLINE int64_t divide_signed(int64_t x, int64_t y) { return y == 0 ? -1 : y == -1 ? -x : x / y; }
INLINE uint64_t divide_unsigned(uint64_t x, uint64_t y) { return y == 0 ? UINT64_MAX : x / y; }
INLINE int64_t remainder_signed(int64_t x, int64_t y) { return y == 0 ? x : y == -1 ? 0 : x % y; }
INLINE uint64_t remainder_unsigned(uint64_t x, uint64_t y) { return y == 0 ? x : x % y; }
INLINE int leading_zeros(uint64_t x, int bits) { return x ? __builtin_clzll(x) - (64 - bits) : bits; }

INLINE uint64_t power_unsigned(uint64_t x, uint64_t y) {
  uint64_t result = 1;
  for (; y; y >>= 1, x *= x) result *= y & 1 ? x : 1;
  return result;
}
INLINE int64_t power_signed(int64_t x, int64_t y) { return y < 0 && x != 1 && x != -1 ? 0 : power_unsigned(x, y); }
