// The loop that adds rows of one table to rows of another.
#pragma once

#include <cstdint>

namespace wholeop::interpreter {

/// Which row each turn takes. Without an index it is the turn's own.
struct Rows {
  float* table = nullptr;
  const std::int64_t* index = nullptr;
  std::int64_t step = 1;
  std::int64_t height = 0;

  [[nodiscard]] std::int64_t operator[](std::int64_t turn) const {
    const std::int64_t row = index != nullptr ? index[turn * step] : turn;
    return row < 0 ? row + height : row;
  }
};

/// In the order of the turns, whatever the number of threads.
void add_rows(const Rows& sources, const Rows& targets, std::int64_t turns, std::int64_t width);

}  // namespace wholeop::interpreter
