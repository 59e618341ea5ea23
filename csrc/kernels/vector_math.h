// Reductions and transcendental functions on vectors.
#pragma once

#include "vector_memory.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

SPLICE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// Returns the sum of the groups of four lanes of `x`.
SPLICE_INLINE Vec4 fold_to_vec4(Vec x) {
  Vec4 sum{x[0], x[1], x[2], x[3]};
  SPLICE_UNROLL
  for (int i = 4; i < kLanes; i += 4) sum += Vec4{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return sum;
}

// Returns the sum of the lanes of `x`.
SPLICE_INLINE float reduce_sum(Vec x) {
  const Vec4 folded = fold_to_vec4(x);
  return (folded[0] + folded[2]) + (folded[1] + folded[3]);
}

// Returns the lane sums of four vectors, at little more than the cost of one.
SPLICE_INLINE Vec4 reduce_sum(Vec a, Vec b, Vec c, Vec d) {
  Vec4 p = fold_to_vec4(a), q = fold_to_vec4(b), r = fold_to_vec4(c), s = fold_to_vec4(d);
  transpose_4x4(p, q, r, s);
  return (p + r) + (q + s);
}

SPLICE_INLINE float reduce_max(Vec x) {
  float result = x[0];
  SPLICE_UNROLL
  for (int i = 1; i < kLanes; ++i) result = x[i] > result ? x[i] : result;
  return result;
}

// Returns e^x: exactly 0 below -70, which masking relies on, and infinity above 88.4.
SPLICE_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 leaves round(x / ln 2), biased as an exponent, in the low bits.
  const Vec rounder = splat(0x1.8p23f + 127);
  const Vec clamped = x > 89.0f ? splat(89.0f) : x;
  const Vec biased = fma(clamped, splat(1.44269504f), rounder);
  const Vec power = biased - rounder;
  // ln 2 is split into two constants so that the first product is exact.
  Vec remainder = fma(power, splat(-0x1.62e4p-1f), clamped);
  remainder = fma(power, splat(-0x1.7f7d1cp-20f), remainder);
  Vec series = fma(splat(1.0f / 720), remainder, splat(1.0f / 120));
  series = fma(series, remainder, splat(1.0f / 24));
  series = fma(series, remainder, splat(1.0f / 6));
  series = fma(series, remainder, splat(0.5f));
  series = fma(series, remainder, splat(1.0f));
  series = fma(series, remainder, splat(1.0f));
  // With this cutoff, multiplying the result does not produce subnormals, which are slow.
  return x < -70.0f ? Vec{} : series * (Vec)((VecU32)biased << 23);
}

// Returns tanh(x).
SPLICE_INLINE Vec tanh(Vec x) {
  // Near zero the exponential form cancels, and a large soft cap would magnify the error.
  const Vec square = x * x;
  Vec series = fma(splat(-17.0f / 315), square, splat(2.0f / 15));
  series = fma(series, square, splat(-1.0f / 3));
  return square < 0.04f ? fma(series * square, x, x) : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// Returns the standard normal CDF of x, to 1e-7 (Abramowitz and Stegun, 7.1.26).
SPLICE_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.0f / fma(maximum(x, -x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  Vec series = fma(splat(1.061405429f), t, splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  const Vec tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

// Returns `activation` of x.
SPLICE_INLINE Vec activate(Vec x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.0f + exp(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    default:
      return x;
  }
}
