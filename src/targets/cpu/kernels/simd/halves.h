// Between registers of floats and bfloat16.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/simd/native.h"
#include "targets/cpu/kernels/simd/vector.h"

namespace wholeop::kernels::simd {

/// The nearest bfloat16 of each lane, in its low half. Ties go to even.
inline native::Bits rounded_bits(native::Floats x) {
  const auto bits = reinterpret_cast<native::Bits>(x);
  const native::Bits rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone.
  return x != x ? native::Bits{} + 0x7FC0U : rounded;
}

/// The floats that storing `x` as bfloat16 and loading it again would give.
template <int Registers>
Vector<Registers> rounded_to_half(const Vector<Registers>& x) {
  return Vector<Registers>::map(
      [](auto part) { return reinterpret_cast<native::Floats>(rounded_bits(part) << 16); }, x);
}

inline native::Floats load_halves(const std::uint16_t* source, int count) {
  return reinterpret_cast<native::Floats>(native::widen(source, count) << 16);
}

inline void store_halves(std::uint16_t* target, int count, native::Floats x) {
  native::narrow(target, count, rounded_bits(x));
}

/// Two whole registers.
inline void store_halves(std::uint16_t* target, native::Floats low, native::Floats high) {
  if (native::store_rounded(target, low, high)) return;
  store_halves(target, native::kLanes, low);
  store_halves(target + native::kLanes, native::kLanes, high);
}

}  // namespace wholeop::kernels::simd
