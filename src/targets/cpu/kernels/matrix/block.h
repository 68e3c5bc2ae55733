// Products of blocks that fit in the cache, on one thread. Every kernel that multiplies matrices is
// built from these.
//
// A product is left (rows x depth) times right (depth x columns). Both are held as 32-bit words:
// a float32, or two bfloat16 that are neighbours in depth. The left operand is plain rows of words.
// The right one is cut into panels as wide as a tile, each of them contiguous.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/ahead.h"
#include "targets/cpu/kernels/simd/native.h"

namespace wholeop::kernels::matrix {

/// A tile of sums is 6 rows of this many registers, which leaves enough for the operands.
inline constexpr int kTileRegisters = simd::native::kRegisterCount / 8;
inline constexpr std::int64_t kPanelWidth = std::int64_t{kTileRegisters} * simd::native::kLanes;
/// A height that all tiles divide.
inline constexpr std::int64_t kStripHeight = 96;

/// The instructions that multiply. Sums are float32 in all of them.
enum class Unit : std::uint8_t { Float32, Avx512Bfloat16, Amx };

/// The fastest that this variant and this CPU have for operands that are bfloat16 or may become so.
Unit unit_for(bool are_halves);

/// One of the strides is 1.
struct Matrix {
  Input data;
  std::int64_t row_stride = 1;
  std::int64_t column_stride = 1;
  /// If set, only the lines at these places count, along the dimension whose stride is not 1.
  const std::int64_t* places = nullptr;

  [[nodiscard]] Matrix from(std::int64_t row, std::int64_t column) const {
    if (places == nullptr)
      return {data + (row * row_stride + column * column_stride), row_stride, column_stride};
    const bool has_rows = column_stride == 1;
    return {data + (has_rows ? column : row), row_stride, column_stride,
            places + (has_rows ? row : column)};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride, places}; }
  /// Has its first rows and columns fetched.
  void announce(Ahead& ahead, std::int64_t rows, std::int64_t columns) const {
    if (column_stride != 1) return ahead.add(data, column_stride, columns, rows, places);
    ahead.add(data, row_stride, rows, columns, places);
  }
};

struct Left {
  Unit unit;
  const float* words;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t depth;  ///< In words.
  /// Between the words of a row. Only float32 may have another.
  std::int64_t step = 1;
};

struct Right {
  const float* words;
  std::int64_t depth;  ///< In words.
  std::int64_t columns;
  /// The words of the depth that a product leaves out.
  std::int64_t skipped = 0;
  /// Between the rows of an operand that is read where it lies. It is zero for panels.
  std::int64_t plain_stride = 0;

  /// Between the rows of the panel that holds this column. The last panel can be narrower.
  [[nodiscard]] std::int64_t stride(std::int64_t column) const {
    if (plain_stride != 0) return plain_stride;
    return std::min(kPanelWidth,
                    round_up(columns - column / kPanelWidth * kPanelWidth, simd::native::kLanes));
  }
  [[nodiscard]] std::int64_t place(std::int64_t word, std::int64_t column) const {
    if (plain_stride != 0) return (skipped + word) * plain_stride + column;
    return column / kPanelWidth * kPanelWidth * depth + (skipped + word) * stride(column) +
           column % kPanelWidth;
  }
  /// The columns from the start of a panel on.
  [[nodiscard]] Right from(std::int64_t column) const {
    return {words + column * (plain_stride != 0 ? 1 : depth), depth, columns - column, skipped,
            plain_stride};
  }
  /// The rows from a multiple of 32 on.
  [[nodiscard]] Right below(Unit unit, std::int64_t row) const {
    return {words, depth, columns, unit == Unit::Float32 ? row : row / 2, plain_stride};
  }
};

/// The floats of working memory that `as_left` and `as_right` need.
std::int64_t left_size(Unit unit, std::int64_t rows, std::int64_t depth);
std::int64_t right_size(Unit unit, std::int64_t depth, std::int64_t columns);

/// Copies to `memory` only what cannot be read where it is.
Left as_left(Unit unit, const Matrix& source, std::int64_t rows, std::int64_t depth, float* memory);
/// The same for a source in the cache, which is read where it is even if it is transposed.
Left as_cached_left(Unit unit, const Matrix& source, std::int64_t rows, std::int64_t depth,
                    float* memory);
Right as_right(Unit unit, const Matrix& source, std::int64_t depth, std::int64_t columns,
               float* memory);
/// The operand where it lies, if packing it would not pay for a left one with this many rows.
std::optional<Right> as_plain_right(Unit unit, const Matrix& source, std::int64_t depth,
                                    std::int64_t columns, std::int64_t rows = kStripHeight);

/// Where complete sums go as bfloat16.
struct Halves {
  std::uint16_t* data = nullptr;
  std::int64_t stride = 0;
  /// One row, to be added first.
  Input bias;

  [[nodiscard]] Halves from(std::int64_t row, std::int64_t column) const {
    return {data + (row * stride + column), stride, bias + column};
  }
};

/// Where a product goes.
struct Sums {
  float* data;
  std::int64_t stride;
  /// The product is added to what is there.
  bool accumulates = false;
  /// They need not be fetched first.
  bool are_cached = false;
  /// One row, and a matrix with the same stride, to be added last. AMX takes neither.
  const float* bias = nullptr;
  const float* addend = nullptr;

  [[nodiscard]] Sums from(std::int64_t row, std::int64_t column) const {
    Sums part = *this;
    part.data += row * stride + column;
    if (bias != nullptr) part.bias += column;
    if (addend != nullptr) part.addend += row * stride + column;
    return part;
  }
};

/// Uses the first `columns` columns of `right`, and as much of its depth as `left` has.
void multiply(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
              Ahead& ahead);

/// The same for the last part of a product whose result is bfloat16. Each tile is rounded as it is
/// done, so that the wait for its place overlaps the next. `sums` is left undefined. Not for AMX.
void multiply(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
              const Halves& result, Ahead& ahead);

inline void multiply(const Left& left, const Right& right, std::int64_t columns, const Sums& sums) {
  Ahead nothing;
  multiply(left, right, columns, sums, nothing);
}

}  // namespace wholeop::kernels::matrix
