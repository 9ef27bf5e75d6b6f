// The routines that kernels call. multiply.h, sort.h and transpose.h define them, once for each width of vector.
#pragma once

#include <stdint.h>

#define JOIN_EXPANDED(a, b) a##_##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define hlo_multiply_f32 JOIN(hlo_multiply_float, VECTOR_BYTES)
#define hlo_multiply_bf16 JOIN(hlo_multiply_narrow, VECTOR_BYTES)
#define hlo_multiply_f64 JOIN(hlo_multiply_double, VECTOR_BYTES)
#define hlo_multiply_s32 JOIN(hlo_multiply_integer, VECTOR_BYTES)

// A product of `left`, whose element (row, step) is at row * left_row + step * left_step, and `right`, which is cut
// into panels two vectors wide and `panel` elements apart. Rows of `result` have room for whole vectors.
typedef struct {
  void *result;
  const void *left, *right;
  int64_t rows, columns, depth, result_row, left_row, left_step, panel;
  int accumulate;
} Product;

void hlo_multiply_f32(const Product *product);
void hlo_multiply_bf16(const Product *product);  // of f32 whose values are bf16; it may take subnormals as zero
void hlo_multiply_f64(const Product *product);
void hlo_multiply_s32(const Product *product);

// Ascending. `spare` has room for as many keys.
void hlo_sort_s32(void *keys, void *spare, int64_t count);
void hlo_sort_s64(void *keys, void *spare, int64_t count);

// to[column * to_row + row] = from[row * from_row + column], for elements of `bytes` each.
void hlo_transpose(void *to, int64_t to_row, const void *from, int64_t from_row, int64_t rows, int64_t columns,
                   int bytes);
