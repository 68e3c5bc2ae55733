// The lines of a tensor along one dimension, so that a formula for them is written once.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::simd {

/// A contiguous line. Its reductions give a float.
template <int Registers = 4>
struct Row {
  std::int64_t begin;
  std::int64_t end;

  void for_each(const auto& body) const { simd::for_each<Registers>(begin, end, body); }

  /// Asks for the same part of the next line.
  [[gnu::always_inline]] void fetch_next(const auto& at, Input array) const {
    at.fetch(array + (end - begin));
  }

  template <typename Reduction>
  [[nodiscard]] float reduce(Reduction /*unused*/, auto term) const {
    return simd::reduce<Reduction, Registers>(begin, end, term);
  }
};

/// Strided lines side by side, one in each lane. Their reductions give a vector.
template <typename Cursor>
struct Columns {
  Cursor first;
  std::int64_t width;
  std::int64_t stride;

  void for_each(const auto& body) const {
    Cursor at = first;
    for (std::int64_t step = 0; step < width; ++step, at.offset += stride) body(at);
  }

  [[gnu::always_inline]] void fetch_next(const Cursor& at, Input array) const {
    at.fetch(array + std::int64_t{sizeof(typename Cursor::Value) / sizeof(float)});
  }

  template <typename Reduction>
  [[nodiscard]] auto reduce(Reduction combine, auto term) const {
    typename Cursor::Value result = Reduction::kIdentity;
    for_each([&](Cursor at) { result = combine(result, term(at)); });
    return result;
  }
};

}  // namespace wholeop::kernels::simd
