// Elementary functions on vectors, within about two units in the last place. They handle NaN, infinities, signed
// zeros and subnormals. The f32 polynomials are minimax fits, and the f64 ones are Taylor series.
#pragma once

#include "vector.h"

#ifdef OUT_OF_LINE
#define FUNCTION static __attribute__((noinline, unused))
#else
#define FUNCTION INLINE
#endif

// Coefficients go from the constant term upwards.
#define polynomial(type, x, ...) ({ \
  const __typeof__((x)[0]) terms_[] = {__VA_ARGS__}; \
  const int degree_ = sizeof terms_ / sizeof *terms_ - 1; \
  type sum_ = splat(type, terms_[degree_]); \
  UNROLL for (int term_ = degree_ - 1; term_ >= 0; --term_) \
    sum_ = fma_##type(sum_, x, splat(type, terms_[term_])); \
  sum_; \
})

#define polynomial_of(x, ...) expanded_polynomial(real, x, __VA_ARGS__)
#define expanded_polynomial(...) polynomial(__VA_ARGS__)

#define real f32
#define word s32
#define scalar float
#define name(function) function##_f32
#define libm(function) __builtin_##function##f
#define MANTISSA 23
#define BIAS 127
#define EXP_LIMIT 104.5
#define SINE_LIMIT 0x1p20
#define LN2_HIGH 0x1.62e43p-1
#define LN2_LOW -0x1.05c61p-29
#define PI_HIGH 0x1.921fb6p+1
#define PI_MIDDLE -0x1.777a5cp-24
#define PI_LOW -0x1.ee59dap-49
#define EXP_TERMS 0.49999997f, 0.16666542f, 0.041667428f, 0.008366876f, 0.0013872209f
#define SINE_TERMS -0.16666658f, 0.00833303f, -0.00019806842f, 2.5994661e-06f
#define LOG_TAIL(f) ((f) * (f) * polynomial(f32, f, -0.5f, 0.3333333f, -0.2500082f, 0.20001243f, -0.1662341f, \
                                            0.1420154f, -0.13159554f, 0.12762491f, -0.07636935f))
#include "elementary.h"

#define real f64
#define word s64
#define scalar double
#define name(function) function##_f64
#define libm(function) __builtin_##function
#define MANTISSA 52
#define BIAS 1023
#define EXP_LIMIT 746
#define SINE_LIMIT 0x1p23
#define LN2_HIGH 0x1.62e42fefa39efp-1
#define LN2_LOW 0x1.abc9e3b39803fp-56
#define PI_HIGH 0x1.921fb54442d18p+1
#define PI_MIDDLE 0x1.1a62633145c07p-53
#define PI_LOW -0x1.f1976b7ed8fbcp-109
#define EXP_TERMS 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, \
                  1. / 39916800, 1. / 479001600, 1. / 6227020800
#define SINE_TERMS -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800, -1. / 1307674368000, \
                   1. / 355687428096000, -1. / 121645100408832000., 1. / 51090942171709440000.
// log(1 + f) is 2 atanh(s) for s = f / (2 + f), and 2 s is f - s f.
#define LOG_TAIL(f) ({ \
  f64 s = (f) / (2 + (f)), z = s * s; \
  s * (z * polynomial(f64, z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, \
                      2. / 21) - (f)); \
})
#include "elementary.h"

FUNCTION f32 erf_f32(f32 x) {
  f32 size = abs_f32(x), square = x * x, beyond = at_most_f32(splat(f32, 3), size - 1);
  f32 near = fma_f32(size, polynomial(f32, square, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f,
                                      0.005187162f, -0.0007997853f, 7.806903e-05f), size);
  f32 log2_erfc = polynomial(f32, beyond, -2.6684167f, -3.807215f, -1.2165029f, -0.059226573f, 0.013058365f,
                             -0.0016714007f);
  f32 shifted = log2_erfc + 0x1.8p23f, rest = (log2_erfc - (shifted - 0x1.8p23f)) * (float)LN2;
  f32 erfc = (1 + small_expm1_f32(rest)) * two_to_f32(shifted);
  return copysign_f32(blend_f32(size < 1, near, 1 - erfc), x);
}

FUNCTION f32 atan2_f32(f32 y, f32 x) {
  f32 rise = abs_f32(y), run = abs_f32(x);
  s32 is_steep = rise > run;
  f32 slope = blend_f32(is_steep, run, rise) / blend_f32(is_steep, rise, run);
  slope = blend_f32(rise == run, blend_f32(run == 0, run, splat(f32, 1)), slope);  // two zeros, or two infinities
  f32 square = slope * slope;
  f32 tail = polynomial(f32, square, -0.33333153f, 0.19993773f, -0.14211056f, 0.10666004f, -0.075522125f,
                        0.043211836f, -0.016367912f, 0.002920688f);
  f32 angle = fma_f32(slope * square, tail, slope);
  // Each constant has a second term, for what f32 lacks of it.
  angle = blend_f32(is_steep, 0x1.921fb6p+0f - (angle + 0x1.777a5cp-25f), angle);
  angle = blend_f32((s32)x < 0, 0x1.921fb6p+1f - (angle + 0x1.777a5cp-24f), angle);
  return copysign_f32(angle, y);
}
