// The functions that are alike for f32 and f64. functions.h includes this once for each, with that type's constants.

#ifndef LN2
#define LN2 0.6931471805599453
#define all(x) splat(real, x)
#define multiply_add name(fma)
#define choose(condition, x, y) name(blend)((word)(condition), x, y)
#define INFINITE ((scalar)__builtin_inf())
// Adding this leaves the nearest integer in the low bits of the mantissa.
#define SHIFTER ((scalar)(3ull << (MANTISSA - 1)))
#endif

INLINE real name(clamp)(real x, scalar limit) { return name(at_least)(all(-limit), name(at_most)(all(limit), x)); }

// A whole number n is passed as `n + SHIFTER`, whose bits hold it too. 2**n must be a normal number.
INLINE real name(two_to)(real shifted) { return (real)(((word)shifted << MANTISSA) + (word)all(1)); }

// (1 + x) * 2**n in two steps, so that the result may overflow or be subnormal. It is zero where `vanishes`: a masked
// score is far below the smallest exponent, and getting its zero by underflow would be slow on many processors.
INLINE real name(scale)(real x, real shifted, word vanishes) {
  real half = name(two_to)((real)((word)shifted >> 1));
  word rest = ((word)shifted << MANTISSA) + 2 * (word)all(1) - (word)half;
  return multiply_add(x, half, half) * (real)(rest & ~vanishes);
}

// For |r| up to log(2) / 2.
INLINE real name(small_expm1)(real r) { return multiply_add(r * r, polynomial_of(r, EXP_TERMS), r); }

// Splits x into n log(2) + r.
INLINE real name(reduce_by_ln2)(real x, real *shifted) {
  *shifted = multiply_add(x, all(1 / LN2), all(SHIFTER));
  real n = *shifted - SHIFTER;
  return multiply_add(n, all(-(LN2_LOW)), multiply_add(n, all(-LN2_HIGH), x));
}

FUNCTION real name(exp)(real x) {
  real shifted, r = name(reduce_by_ln2)(name(clamp)(x, EXP_LIMIT), &shifted);
  return name(scale)(name(small_expm1)(r), shifted, (word)(x < (scalar)-EXP_LIMIT));
}

FUNCTION real name(exp2)(real x) {
  real inside = name(clamp)(x, EXP_LIMIT / LN2), shifted = inside + SHIFTER, r = inside - (shifted - SHIFTER);
  return name(scale)(name(small_expm1)(r * (scalar)LN2), shifted, (word)(x < (scalar)(-EXP_LIMIT / LN2)));
}

// For an x whose exponential is a normal number.
INLINE real name(moderate_expm1)(real x) {
  real shifted, r = name(reduce_by_ln2)(x, &shifted), power = name(two_to)(shifted);
  return multiply_add(name(small_expm1)(r), power, power - 1);
}

FUNCTION real name(expm1)(real x) {
  real moderate = name(copysign)(name(moderate_expm1)(name(clamp)(x, 40)), x);
  return any(x > 40) ? choose(x > 40, name(exp)(x), moderate) : moderate;
}

FUNCTION real name(tanh)(real x) {
  real grown = name(moderate_expm1)(name(at_most)(all(40), 2 * name(abs)(x)));
  return name(copysign)(grown / (grown + 2), x);
}

FUNCTION real name(logistic)(real x) {
  real small = name(exp)(-name(abs)(x));
  return choose(x < 0, small, all(1)) / (1 + small);
}

// Splits a positive x into 2**n (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2), and gives log(1 + f).
INLINE real name(log_of_mantissa)(real x, real *n) {
  word subnormal = (word)(x < name(two_to)(all(SHIFTER + (1 - BIAS))));
  word bits = (word)(x * choose(subnormal, all(1ull << MANTISSA), all(1)));
  word exponent = (bits - (word)all(0.7071067811865476)) >> MANTISSA;
  real f = (real)(bits - (exponent << MANTISSA)) - 1;
  *n = (real)(exponent - (subnormal & MANTISSA) + (word)all(SHIFTER)) - SHIFTER;
  return f + LOG_TAIL(f);
}

INLINE real name(log_at_edges)(real x, real elsewhere) {
  real edge = choose(x == 0, all(-INFINITE), choose(x < 0, all(__builtin_nan("")), x));
  return choose((x > 0) & (x < INFINITE), elsewhere, edge);
}

FUNCTION real name(log)(real x) {
  real n, rest = name(log_of_mantissa)(x, &n);
  return name(log_at_edges)(x, multiply_add(n, all(LN2_HIGH), multiply_add(n, all(LN2_LOW), rest)));
}

FUNCTION real name(log2)(real x) {
  real n, rest = name(log_of_mantissa)(x, &n);
  return name(log_at_edges)(x, multiply_add(rest, all(1 / LN2), n));
}

FUNCTION real name(log1p)(real x) {
  real sum = 1 + x, lost = choose((sum > 0) & (sum < (scalar)(1ull << MANTISSA)), (x - (sum - 1)) / sum, all(0));
  return choose(sum == 1, x, name(log)(sum) + lost);
}

// sin(x - n pi), negated where the last bit of `odd` is set. The series alone can round to more than 1.
INLINE real name(reduced_sine)(real x, real n, real odd) {
  real r = multiply_add(n, all(-(PI_LOW)), multiply_add(n, all(-(PI_MIDDLE)), multiply_add(n, all(-PI_HIGH), x)));
  real square = r * r, sine = multiply_add(r * square, polynomial_of(square, SINE_TERMS), r);
  return (real)((word)name(clamp)(sine, 1) ^ ((word)odd << (8 * sizeof(scalar) - 1)));
}

// Few arguments are so large that three terms of pi cannot reduce them.
static __attribute__((noinline, cold, unused)) real name(large_sine)(real x, real small, int cosine) {
  real large = lanewise(real, LANES, cosine ? libm(cos)(x[lane]) : libm(sin)(x[lane]));
  return choose(name(abs)(x) > (scalar)SINE_LIMIT, large, small);
}

FUNCTION real name(sin)(real x) {
  real size = name(abs)(x), shifted = multiply_add(size, all(0.3183098861837907), all(SHIFTER));
  real sine = (real)((word)name(reduced_sine)(size, shifted - SHIFTER, shifted) ^ (word)size ^ (word)x);
  return __builtin_expect(any(size > (scalar)SINE_LIMIT), 0) ? name(large_sine)(x, sine, 0) : sine;
}

FUNCTION real name(cos)(real x) {
  real size = name(abs)(x), shifted = multiply_add(size, all(0.3183098861837907), all(0.5)) + SHIFTER;
  real cosine = name(reduced_sine)(size, shifted - SHIFTER - 0.5f, shifted);
  return __builtin_expect(any(size > (scalar)SINE_LIMIT), 0) ? name(large_sine)(x, cosine, 1) : cosine;
}

static __attribute__((noinline, cold, unused)) real name(any_fmod)(real x, real y) {
  return lanewise(real, LANES, libm(fmod)(x[lane], y[lane]));
}

// Exact. While the quotient's whole part fits the mantissa, rounding can only make it one too large.
FUNCTION real name(fmod)(real x, real y) {
  real size = name(abs)(x), period = name(abs)(y), times = name(floor)(size / period);
  times = choose(multiply_add(-times, period, size) < 0, times - 1, times);
  word is_usual = (word)((times < (scalar)(1ull << MANTISSA)) & (period < INFINITE));
  if (__builtin_expect(any(~is_usual), 0)) return name(any_fmod)(x, y);
  return name(copysign)(multiply_add(-times, period, size), x);
}

#undef real
#undef word
#undef scalar
#undef name
#undef libm
#undef MANTISSA
#undef BIAS
#undef EXP_LIMIT
#undef SINE_LIMIT
#undef LN2_HIGH
#undef LN2_LOW
#undef PI_HIGH
#undef PI_MIDDLE
#undef PI_LOW
#undef EXP_TERMS
#undef SINE_TERMS
#undef LOG_TAIL
