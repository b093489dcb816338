// Functions of vectors, each right to about 1e-7. A NaN stays a NaN.
#pragma once

#include "vectors.h"

constexpr float INFINITE = __builtin_inff();
constexpr float ROUNDER = 0x1.8p23f;  // adding this leaves the nearest integer in a float's last bits

// 2 ** n * exp(r), where x = n * log(2) + r. It is 0 where it would be subnormal, since those are slow.
INLINE Floats exponential(Floats x) {
  const Floats bounded = x < -87 ? splat(-87) : x;
  const Floats rounded = bounded * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  const Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1 / 5040.f) + 1 / 720.f;
  series = (((((series * r + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f) * r + 0.5f) * r + 1) * r + 1;
  const Floats result = series * (Floats)(((Words)rounded + 127) << 23);
  return x < -87 ? Floats{} : x > 88.3f ? splat(INFINITE) : result;
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x, decay = exponential(-2 * magnitude(x));
  // Near 0 the difference below would cancel.
  const Floats series = x + x * square * (-1 / 3.f + square * (2 / 15.f + square * (-17 / 315.f)));
  return square < 0.04f ? series : with_sign_of((1 - decay) / (1 + decay), x);
}

// Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions.
INLINE Floats error_function(Floats x) {
  const Floats t = 1 / (1 + 0.3275911f * magnitude(x));
  const Floats sum = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  return with_sign_of(magnitude(1 - sum * t * exponential(-x * x)), x);
}

INLINE Floats gelu(Floats x) { return 0.5f * x * (1 + error_function(x * 0.707106781f)); }
INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }
