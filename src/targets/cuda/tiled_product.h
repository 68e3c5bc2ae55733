// The Triton kernel of a grouped product, as text that XLA compiles.
#pragma once

#include <cstdint>
#include <string>

#include "ir/types.h"

namespace wholeop::cuda {

/// Its arguments are the left matrix, the right one, a table of int32, and the result. The program
/// at (x, y, z) of the grid computes one tile of the result, in the x-th block of columns.
///
/// If `splits_terms`, the tile is the y-th block of rows of group z, and the table's row z has the
/// first of that group's terms and their end. Otherwise the table's row y has the tile's first row,
/// the end of its rows, its number of terms, and its group.
struct TiledProduct {
  static constexpr std::int64_t kTile = 128;
  static constexpr std::int64_t kTermsAtOnce = 64;
  static constexpr const char* kName = "wholeop_grouped_mm";

  ir::DType dtype;
  std::int64_t rows;
  std::int64_t terms;
  std::int64_t columns;
  /// Whether each matrix is stored by columns.
  bool is_left_transposed;
  bool is_right_transposed;
  bool splits_terms;

  [[nodiscard]] std::string text() const;
};

}  // namespace wholeop::cuda
