// Elementary functions on vectors, accurate to a few units in the last place.
#pragma once

#include <cstdint>
#include <numbers>

#include "targets/cpu/kernels/simd/vector.h"

namespace wholeop::kernels::simd {

/// The coefficients start with the constant term.
template <int Registers, typename... Higher>
Vector<Registers> polynomial(const Vector<Registers>& x, float constant, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return constant;
  } else {
    return multiply_add(polynomial(x, higher...), x, constant);
  }
}

/// 2^Shift e^x for x up to 89 - Shift ln 2, where it has overflowed to infinity. Results under
/// 2e-38 are zero.
template <int Shift = 0, int Registers>
Vector<Registers> exp_bounded(const Vector<Registers>& argument) {
  using V = Vector<Registers>;
  // Adding 1.5 * 2^23 rounds to an integer n and leaves it in the low bits. With 126 more, those
  // bits are the exponent field of 2^(n-1), which is finite for n = 128 and zero at the clamp.
  constexpr float kRounder = 12582912.0F + 126.0F + Shift;
  const V x = larger(-87.5F - Shift * std::numbers::ln2_v<float>, argument);
  const V rounded = multiply_add(x, std::numbers::log2e_v<float>, kRounder);
  const V n = rounded - kRounder;
  const V half_power = V::map(
      [](auto part) {
        return reinterpret_cast<native::Floats>(reinterpret_cast<native::Bits>(part) << 23);
      },
      rounded);
  // The first part of ln 2 has nine bits, so its product with n is exact without a fused add.
  constexpr float kHigh = 355.0F / 512;
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const V rest = multiply_add(n, -kLow, multiply_add(n, -kHigh, x));
  // A minimax fit of 2 e^r for |r| <= ln(2) / 2, with a relative error of 1e-7 and none at zero.
  return half_power * polynomial(rest, 2.0F, 1.9999994F, 0.999982954F, 0.333352744F, 0.0837962404F,
                                 0.0165805854F);
}

template <int Registers>
Vector<Registers> exp(const Vector<Registers>& x) {
  return exp_bounded(smaller(89.0F, x));
}

template <int Registers>
Vector<Registers> tanh(const Vector<Registers>& x) {
  // Near zero the difference would cancel, so there it is a minimax fit.
  const auto series = x * polynomial(x * x, 1.0F, -0.333332807F, 0.133314416F, -0.0537397005F,
                                     0.0206390414F, -0.00570493378F);
  return where_negative(abs(x) - 0.625F, series, 1.0F - 2.0F / (exp(x + x) + 1.0F));
}

/// ln x for positive normal x. NaN gives NaN.
template <int Registers>
Vector<Registers> log_positive(const Vector<Registers>& x) {
  using V = Vector<Registers>;
  using native::Bits;
  using native::Floats;
  // x = m 2^n with m between sqrt(1/2) and sqrt(2).
  const auto exponent_of = [](Floats part) {
    constexpr std::uint32_t kRootHalf = 0x3F3504F3;
    return reinterpret_cast<native::Integers>(reinterpret_cast<Bits>(part) - kRootHalf) >> 23;
  };
  const V n =
      V::map([&](Floats part) { return __builtin_convertvector(exponent_of(part), Floats); }, x);
  const V m = V::map(
      [&](Floats part) {
        const Bits shift = reinterpret_cast<Bits>(exponent_of(part)) << 23;
        return reinterpret_cast<Floats>(reinterpret_cast<Bits>(part) - shift);
      },
      x);
  // ln m = 2 artanh(s), by its series. Taking the bits apart has lost any NaN; x * 0 restores it.
  const V s = (m - 1.0F) / (m + 1.0F);
  const V series = polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  return multiply_add(n, std::numbers::ln2_v<float>, multiply_add(s, series, x * 0.0F));
}

}  // namespace wholeop::kernels::simd
