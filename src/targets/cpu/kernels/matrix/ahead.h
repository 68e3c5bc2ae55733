// Memory that a thread will need next. A product asks for it a cache line at a time, between its
// multiplications, so that waiting for memory and multiplying overlap.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels::matrix {

/// Walks the cache lines of evenly spaced rows.
struct Lines {
  static constexpr std::int64_t kBytes = 64;

  /// Brings one into the second-level cache.
  void fetch() {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie past the array.
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += kBytes;
    if (next != row_end) return;
    next += gap;
    row_end += stride;
  }

  std::uintptr_t next = 0;
  std::uintptr_t row_end = 0;
  std::int64_t gap = 0;
  std::int64_t stride = 0;
  std::int64_t count = 0;
};

class Ahead {
 public:
  /// In the order of need. `stride` and `width` count elements.
  void add(Input first, std::int64_t stride, std::int64_t rows, std::int64_t width) {
    if (!first || added_ == parts_.size()) return;
    const std::int64_t size = first.is_half ? 2 : 4;
    const auto start = reinterpret_cast<std::uintptr_t>(first.data);
    const bool are_in_step = stride * size % Lines::kBytes == 0;
    const auto slack = static_cast<std::int64_t>(are_in_step ? start % Lines::kBytes : 60);
    const std::int64_t bytes = round_up(width * size + slack, Lines::kBytes);
    parts_[added_++] = {start, start + bytes, stride * size - bytes, stride * size,
                        rows * bytes / Lines::kBytes};
  }

  /// The same for the rows at these places, if there are any.
  void add(Input first, std::int64_t stride, std::int64_t rows, std::int64_t width,
           const std::int64_t* places) {
    if (places == nullptr) return add(first, stride, rows, width);
    for (std::int64_t begin = 0, end = 1; end <= rows; ++end) {
      if (end < rows && places[end] == places[end - 1] + 1) continue;
      add(first + places[begin] * stride, stride, end - begin, width);
      begin = end;
    }
  }

  /// Those to ask for now. The caller takes from their count.
  Lines& lines() {
    while (current_ + 1 < added_ && parts_[current_].count == 0) ++current_;
    return parts_[current_];
  }

  /// For loops that are not products.
  void fetch(std::int64_t count) {
    for (Lines& part = lines(); count > 0 && part.count > 0; --count, --part.count) part.fetch();
  }

 private:
  std::array<Lines, 12> parts_;
  std::size_t added_ = 0;
  std::size_t current_ = 0;
};

}  // namespace wholeop::kernels::matrix
