// Floats in one or more registers, with lane-wise arithmetic.
#pragma once

#include <array>
#include <functional>
#include <utility>

#include "targets/cpu/kernels/simd/native.h"

namespace wholeop::kernels::simd {

/// Each operation is issued for all the registers before the next one. Their dependency chains are
/// independent, which hides the latency of long formulas such as polynomials.
template <int Registers>
struct Vector {
  std::array<native::Floats, Registers> parts;

  Vector() = default;
  // GCC would copy several registers through the stack in pieces of 16 bytes, and the load of a
  // whole register would then wait for those.
  Vector(const Vector&)
    requires(Registers == 1)
  = default;
  Vector(const Vector& other)
    requires(Registers > 1)
  {
    *this = other;
  }
  Vector& operator=(const Vector&)
    requires(Registers == 1)
  = default;
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it owns nothing.
  Vector& operator=(const Vector& other)
    requires(Registers > 1)
  {
#pragma GCC unroll 4
    for (int part = 0; part < Registers; ++part) parts[part] = other.parts[part];
    return *this;
  }
  /// Implicit, so that formulas can mix vectors and scalars.
  Vector(float value) {
    *this = generate([value](int) { return native::broadcast(value); });
  }

  /// The vector whose register `part` is `function(part)`.
  template <typename Function>
  static Vector generate(Function function) {
    Vector result;
#pragma GCC unroll 4
    for (int part = 0; part < Registers; ++part) result.parts[part] = function(part);
    return result;
  }

  /// Applies a function of registers to the corresponding registers of `vectors`.
  template <typename Function, typename... Vectors>
  static Vector map(Function function, const Vectors&... vectors) {
    return generate([&](int part) { return function(vectors.parts[part]...); });
  }

  friend Vector operator+(const Vector& a, const Vector& b) { return map(std::plus{}, a, b); }
  friend Vector operator-(const Vector& a, const Vector& b) { return map(std::minus{}, a, b); }
  friend Vector operator*(const Vector& a, const Vector& b) { return map(std::multiplies{}, a, b); }
  friend Vector operator/(const Vector& a, const Vector& b) { return map(std::divides{}, a, b); }

  /// a * b + c, rounded once in every variant but the portable one.
  friend Vector multiply_add(const Vector& a, const Vector& b, const Vector& c) {
    return map([](auto... x) { return native::multiply_add(x...); }, a, b, c);
  }
  /// NaN if `b` is NaN. If only `a` is, the result depends on the variant.
  friend Vector larger(const Vector& a, const Vector& b) {
    return map([](auto... x) { return native::larger(x...); }, a, b);
  }
  /// NaN if either is.
  friend Vector larger_or_nan(const Vector& a, const Vector& b) {
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone.
    return map([](auto x, auto y) { return x != x ? x : native::larger(x, y); }, a, b);
  }
  /// Treats NaN as `larger` does.
  friend Vector smaller(const Vector& a, const Vector& b) {
    return map([](auto... x) { return native::smaller(x...); }, a, b);
  }
  friend Vector sqrt(const Vector& x) {
    return map([](auto part) { return native::square_root(part); }, x);
  }
  friend Vector abs(const Vector& x) {
    return map(
        [](auto part) {
          return reinterpret_cast<native::Floats>(reinterpret_cast<native::Bits>(part) &
                                                  0x7FFFFFFFU);
        },
        x);
  }
  /// x < 0 ? negative : otherwise
  friend Vector where_negative(const Vector& x, const Vector& negative, const Vector& otherwise) {
    return map([](auto test, auto a, auto b) { return test < 0 ? a : b; }, x, negative, otherwise);
  }
};

/// Combines the registers pairwise into one.
template <int Registers, typename Combine>
Vector<1> fold_registers(const Vector<Registers>& x, Combine combine) {
  if constexpr (Registers == 1) {
    return x;
  } else {
    using Half = Vector<Registers / 2>;
    const Half low = Half::generate([&](int part) { return x.parts[part]; });
    const Half high = Half::generate([&](int part) { return x.parts[part + Registers / 2]; });
    return fold_registers(combine(low, high), combine);
  }
}

/// Combines the lanes pairwise into one float. `combine` must be commutative.
template <unsigned Distance = native::kLanes / 2, typename Combine>
float fold_lanes(const Vector<1>& x, Combine combine) {
  if constexpr (Distance == 0) {
    return x.parts[0][0];
  } else {
    const auto exchange = [&]<unsigned... Lane>(std::integer_sequence<unsigned, Lane...>) {
      return native::Floats{x.parts[0][Lane ^ Distance]...};
    };
    Vector<1> partners;
    partners.parts[0] = exchange(std::make_integer_sequence<unsigned, native::kLanes>{});
    return fold_lanes<Distance / 2>(combine(x, partners), combine);
  }
}

}  // namespace wholeop::kernels::simd
