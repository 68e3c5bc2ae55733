// Loops over arrays of any length. A body is a generic lambda that receives a cursor, `at`, and
// uses `at.load(array)` and `at.store(array, vector)`; the loop takes care of the ragged end.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/simd/vector.h"

namespace wholeop::kernels::simd {

/// A cursor over whole registers.
template <int Registers>
struct Full {
  using Value = Vector<Registers>;
  std::int64_t offset;

  [[nodiscard]] Value load(const float* array) const {
    return Value::generate([&](std::int64_t part) {
      native::Floats x;
      std::memcpy(&x, array + offset + part * native::kLanes, sizeof x);
      return x;
    });
  }
  void store(float* array, const Value& x) const {
#pragma GCC unroll 4
    for (std::int64_t part = 0; part < Registers; ++part) {
      const native::Floats floats = x.parts[part];
      std::memcpy(array + offset + part * native::kLanes, &floats, sizeof floats);
    }
  }
  [[nodiscard]] Value padded(const Value& x, float /*padding*/) const { return x; }
};

/// A cursor over the first `count` lanes of one register.
struct Partial {
  using Value = Vector<1>;
  std::int64_t offset;
  int count;

  [[nodiscard]] Value load(const float* array) const {
    return Value::generate([&](int) { return native::load_first(array + offset, count); });
  }
  void store(float* array, const Value& x) const {
    native::store_first(array + offset, count, x.parts[0]);
  }
  /// `x` with the lanes past the end replaced.
  [[nodiscard]] Value padded(const Value& x, float padding) const {
    return Value::generate(
        [&](int) { return native::first_lanes(count) ? x.parts[0] : native::broadcast(padding); });
  }
};

/// Covers the positions from `begin` to `end`. Flattened, so that vectors stay in registers.
template <typename Body>
[[gnu::flatten]] void for_each(std::int64_t begin, std::int64_t end, Body body) {
  constexpr int kRegisters = 4;
  constexpr std::int64_t kStep = std::int64_t{kRegisters} * native::kLanes;
  std::int64_t offset = begin;
  for (; offset + kStep <= end; offset += kStep) body(Full<kRegisters>{offset});
  for (; offset + native::kLanes <= end; offset += native::kLanes) body(Full<1>{offset});
  if (offset < end) body(Partial{offset, static_cast<int>(end - offset)});
}

struct Sum {
  static constexpr float kIdentity = 0;
  auto operator()(const auto& a, const auto& b) const { return a + b; }
};

/// May skip NaN.
struct Maximum {
  static constexpr float kIdentity = -std::numeric_limits<float>::infinity();
  auto operator()(const auto& a, const auto& b) const { return larger(a, b); }
};

/// Reduces the vectors of a loop to one float, for loops that need several reductions at once.
template <typename Reduction>
class Accumulator {
 public:
  void add(const auto& at, const auto& x) {
    lanes_ = Reduction{}(lanes_, fold_registers(at.padded(x, Reduction::kIdentity), Reduction{}));
  }
  [[nodiscard]] float result() const { return fold_lanes(lanes_, Reduction{}); }

 private:
  Vector<1> lanes_ = Reduction::kIdentity;
};

/// Reduces `term(at)` over the positions from `begin` to `end`.
template <typename Reduction, typename Term>
[[gnu::flatten]] float reduce(std::int64_t begin, std::int64_t end, Term term) {
  Accumulator<Reduction> accumulator;
  for_each(begin, end, [&](auto at) { accumulator.add(at, term(at)); });
  return accumulator.result();
}

}  // namespace wholeop::kernels::simd
