// Activations, each with its `value` and its `slope`. GELU and SiLU are x * gate(x), where
// gate(-x) = 1 - gate(x). Computing the small side of the gate directly avoids the cancellation in
// 1 + erf and 1 + tanh.
#pragma once

#include <numbers>
#include <utility>

#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::simd {

inline constexpr auto kInverseRootTwoPi =
    static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);

/// The gate is the normal distribution function.
struct ExactGelu {
  static auto bell(const auto& x) { return exp_bounded(x * -0.5F * x); }

  /// The tail beyond |x|, over the bell curve, is smooth in t. The polynomial is a minimax fit that
  /// gives the tail with a relative error under 1.2e-7 (1 + x^2).
  static auto gate(const auto& x, const auto& bell) {
    const auto t = 1.0F / multiply_add(abs(x), 0.34F, 1.0F);
    const auto tail = bell * t *
                      polynomial(t, 0.135993399F, 0.130131329F, 0.154725241F, -0.0263171281F,
                                 0.258518926F, -0.196961516F, 0.0439096949F);
    return where_negative(x, tail, 1.0F - tail);
  }

  static auto value(const auto& x) { return x * gate(x, bell(x)); }

  static auto slope(const auto& x) {
    const auto height = bell(x);
    return multiply_add(x * kInverseRootTwoPi, height, gate(x, height));
  }
};

/// The gate (1 + tanh u) / 2 is the logistic function of 2u = x (kLinear + kCubic x^2).
struct TanhGelu {
  static constexpr float kLinear = 4 * kInverseRootTwoPi;
  static constexpr float kCubic = kLinear * 0.044715F;

  static auto value(const auto& x) {
    return x / (1.0F + exp(x * multiply_add(x * x, -kCubic, -kLinear)));
  }

  static auto slope(const auto& x) {
    const auto square = x * x;
    const auto odds = exp_bounded(abs(x) * multiply_add(square, -kCubic, -kLinear));
    const auto high = 1.0F / (1.0F + odds);
    const auto low = odds * high;
    return multiply_add(x * low * high, multiply_add(square, 3 * kCubic, kLinear),
                        where_negative(x, low, high));
  }
};

struct Silu {
  static auto value(const auto& x) { return x / (1.0F + exp(0.0F - x)); }

  static auto value_and_slope(const auto& x) {
    const auto odds = exp_bounded(0.0F - abs(x));
    const auto high = 1.0F / (1.0F + odds);
    const auto low = odds * high;
    const auto gate = where_negative(x, low, high);
    return std::pair(x * gate, multiply_add(x * low, high, gate));
  }

  static auto slope(const auto& x) { return value_and_slope(x).second; }
};

struct Relu {
  static auto value(const auto& x) { return larger(0.0F, x); }
  static auto slope(const auto& x) { return where_negative(0.0F - x, 1.0F, x * 0.0F); }
};

struct SquaredRelu {
  static auto value(const auto& x) { return Relu::value(x) * Relu::value(x); }
  static auto slope(const auto& x) { return Relu::value(x) * 2.0F; }
};

struct Identity {
  static auto value(const auto& x) { return x; }
  template <typename Vector>
  static Vector slope(const Vector& /*x*/) {
    return 1.0F;
  }
};

}  // namespace wholeop::kernels::simd
