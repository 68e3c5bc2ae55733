// Special functions of float32 and float64 values. Poles and domains are those of eager PyTorch.
#pragma once

#include "ops/context.h"

namespace wholeop::ops::special {

// error_function.cpp
Value erfc(Value x);
/// `exp(x^2) erfc(x)`
Value erfcx(Value x);
Value erfinv(Value x);
/// The inverse and the logarithm of the standard normal distribution function.
Value ndtri(Value p);
Value log_ndtr(Value x);

// gamma.cpp
Value lgamma(Value x);
/// `lgamma(1 + x)`, for `x` from 0 to 2.
Value lgamma1p(Value x);
/// `lgamma(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2)`, from 3 on.
Value stirling_remainder(Value x);
Value digamma(Value x);
Value trigamma(Value x);
/// Hurwitz's: the sum of `(q + k)^-s` over `k` from 0.
Value zeta(Value s, Value q);

// incomplete_gamma.cpp
struct GammaTails {
  Value lower;
  Value upper;
};
/// Regularized, so that the two add up to 1.
GammaTails incomplete_gamma(Value a, Value x);

// bessel.cpp. Orders are 0 and 1.
Value bessel_j(int order, Value x);
Value bessel_y(int order, Value x);
Value bessel_i(int order, Value x);
Value bessel_k(int order, Value x);
/// `exp(-|x|) I(x)` and `exp(x) K(x)`
Value scaled_bessel_i(int order, Value x);
Value scaled_bessel_k(int order, Value x);
Value airy_ai(Value x);

}  // namespace wholeop::ops::special
