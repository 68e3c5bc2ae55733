// Loops over arrays of any length. A body is a generic lambda that receives a cursor, `at`, and
// uses `at.load(array)` and `at.store(array, vector)`; the loop takes care of the ragged end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "targets/cpu/kernels/array.h"
#include "targets/cpu/kernels/simd/halves.h"
#include "targets/cpu/kernels/simd/memory.h"
#include "targets/cpu/kernels/simd/vector.h"

namespace wholeop::kernels::simd {

/// A cursor over whole registers.
template <int Registers>
struct Full {
  using Value = Vector<Registers>;
  static constexpr int count = native::kLanes;  ///< Lanes in use in each register.
  std::int64_t offset;

  [[nodiscard]] std::int64_t place(std::int64_t part) const { return offset + part * count; }

  [[nodiscard]] Value load(const float* array) const {
    return Value::generate([&](int part) { return native::load(array + place(part)); });
  }
  [[nodiscard]] Value load(Input array) const {
    if (!array.is_half) return load(array.floats());
    return Value::generate(
        [&](int part) { return load_halves(array.halves() + place(part), count); });
  }
  void store(float* array, const Value& x) const {
#pragma GCC unroll 4
    for (int part = 0; part < Registers; ++part) native::store(array + place(part), x.parts[part]);
  }
  void store(Output array, const Value& x) const {
    if (!array.is_half) return store(array.floats(), x);
    if constexpr (Registers == 1) {
      store_halves(array.halves() + offset, count, x.parts[0]);
    } else {
      static_assert(Registers % 2 == 0);
#pragma GCC unroll 2
      for (int part = 0; part < Registers; part += 2)
        store_halves(array.halves() + place(part), x.parts[part], x.parts[part + 1]);
    }
  }
  [[nodiscard]] Value padded(const Value& x, float /*padding*/) const { return x; }
  /// Asks for this part of an array that a later loop needs. It may lie past the end.
  /// GCC would drop a call of it, as having no effect.
  [[gnu::always_inline]] void fetch(Input array) const {
    constexpr std::int64_t kLine = 64;
    const std::int64_t width = array.is_half ? 2 : 4;
    const char* const start = static_cast<const char*>(array.data) + offset * width;
#pragma GCC unroll 4
    for (std::int64_t line = 0; line < std::int64_t{sizeof(Value)}; line += kLine) {
      if (line * 4 < std::int64_t{sizeof(Value)} * width) __builtin_prefetch(start + line);
    }
  }
};

/// A cursor over the first `count` lanes of one register.
struct Partial {
  using Value = Vector<1>;
  std::int64_t offset;
  int count;

  [[nodiscard]] std::int64_t place(std::int64_t /*part*/) const { return offset; }

  [[nodiscard]] Value load(const float* array) const {
    return Value::generate([&](int) { return native::load_first(array + offset, count); });
  }
  [[nodiscard]] Value load(Input array) const {
    if (!array.is_half) return load(array.floats());
    return Value::generate([&](int) { return load_halves(array.halves() + offset, count); });
  }
  void store(float* array, const Value& x) const {
    native::store_first(array + offset, count, x.parts[0]);
  }
  void store(Output array, const Value& x) const {
    if (!array.is_half) return store(array.floats(), x);
    store_halves(array.halves() + offset, count, x.parts[0]);
  }
  [[gnu::always_inline]] void fetch(Input array) const { Full<1>{offset}.fetch(array); }
  /// `x` with the lanes past the end replaced.
  [[nodiscard]] Value padded(const Value& x, float padding) const {
    return Value::generate(
        [&](int) { return native::first_lanes(count) ? x.parts[0] : native::broadcast(padding); });
  }
};

/// Covers the positions from `begin` to `end`. Flattened, so that vectors stay in registers.
template <int Registers = 4, typename Body>
[[gnu::flatten]] void for_each(std::int64_t begin, std::int64_t end, const Body& given) {
  // The copy's fields live in registers. An argument would be copied through the stack in wider
  // pieces than were just stored there, which waits until all earlier stores have reached the
  // cache.
  const Body body = given;
  constexpr std::int64_t kStep = std::int64_t{Registers} * native::kLanes;
  std::int64_t offset = begin;
  for (; offset + kStep <= end; offset += kStep) body(Full<Registers>{offset});
  if constexpr (Registers > 1) {
    for (; offset + native::kLanes <= end; offset += native::kLanes) body(Full<1>{offset});
  }
  if (offset < end) body(Partial{offset, static_cast<int>(end - offset)});
}

/// A cursor that asks for what it will load soon.
struct Streaming : Full<4> {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): bodies know the cursor's type.
  [[nodiscard]] Value load(Input array) const {
    constexpr std::int64_t kAhead = 512;
    fetch({static_cast<const char*>(array.data) + kAhead, array.is_half});
    return Full::load(array);
  }
};

/// For arrays that are not in the cache. It takes the positions in no order, since it may work
/// through four parts side by side.
template <typename Body>
[[gnu::flatten]] void stream(std::int64_t begin, std::int64_t end, Body body) {
  constexpr std::int64_t kParts = 4;
  constexpr std::int64_t kStep = std::int64_t{4} * native::kLanes;
  if (!wants_many_runs()) return for_each<2>(begin, end, body);
  const std::int64_t gap = (end - begin) / (kParts * kStep) * kStep;
  for (std::int64_t offset = begin; offset < begin + gap; offset += kStep) {
    for (std::int64_t part = 0; part < kParts; ++part) body(Streaming{offset + part * gap});
  }
  for_each<1>(begin + kParts * gap, end, body);
}

/// `count` floats that are `step` apart. Nothing past the last is read.
inline native::Floats load_strided(const float* source, std::int64_t step, int count) {
  using native::kLanes;
  if (step == 1) return native::load_first(source, count);
  if (step == 2) {
    const int span = 2 * count - 1;
    const native::Floats low = native::load_first(source, std::min(span, kLanes));
    const native::Floats high =
        span > kLanes ? native::load_first(source + kLanes, span - kLanes) : low;
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(low, high, 2 * Lane...);
    }(std::make_integer_sequence<int, kLanes>{});
  }
  native::Floats x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = source[lane * step];
  return x;
}

inline void copy(Input source, std::int64_t count, Output target) {
  for_each(0, count, [=](auto at) { at.store(target, at.load(source)); });
}

inline void fill(Output target, std::int64_t count, float value) {
  for_each(0, count, [=](auto at) { at.store(target, value); });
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
template <typename Reduction, int Registers = 4, typename Term>
[[gnu::flatten]] float reduce(std::int64_t begin, std::int64_t end, const Term& given) {
  const Term term = given;
  Accumulator<Reduction> accumulator;
  for_each<Registers>(begin, end, [&](auto at) { accumulator.add(at, term(at)); });
  return accumulator.result();
}

}  // namespace wholeop::kernels::simd
