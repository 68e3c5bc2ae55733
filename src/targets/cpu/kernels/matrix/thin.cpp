#include "targets/cpu/kernels/matrix/thin.h"

#include <algorithm>
#include <array>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

using simd::native::kLanes;

/// This many lines of the right operand are read side by side, which keeps memory busy.
constexpr int kLines = 8;
constexpr int kRegisters = simd::native::kRegisterCount / 16;

/// Some columns of one product.
struct Part {
  /// Contiguous rows.
  const float* left;
  Matrix right;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  /// Contiguous rows.
  float* sums;
};

template <int Registers>
void for_each(std::int64_t count, const auto& body) {
  constexpr std::int64_t kWidth = std::int64_t{Registers} * kLanes;
  std::int64_t offset = 0;
  for (; offset + kWidth <= count; offset += kWidth) body(simd::Full<Registers>{offset});
  for (; offset < count; offset += kLanes)
    body(simd::Partial{offset, static_cast<int>(std::min<std::int64_t>(kLanes, count - offset))});
}

/// Loads from lines that are `stride` apart. For those with a bit in `fetched`, it asks for the
/// same place in the lines after them.
template <int Lines, typename Cursor>
auto load_lines(const Cursor& at, Input first, std::int64_t stride, unsigned fetched = ~0U) {
  std::array<typename Cursor::Value, Lines> lines;
  const std::int64_t width = first.is_half ? 2 : 4;
#pragma GCC unroll 8
  for (int line = 0; line < Lines; ++line) {
    const char* const start = static_cast<const char*>(first.data) + line * stride * width;
    lines[line] = at.load(Input(start, first.is_half));
    if ((fetched >> static_cast<unsigned>(line) & 1U) == 0) continue;
    for (int part = 0; part < static_cast<int>(lines[line].parts.size()); ++part)
      __builtin_prefetch(start + (Lines * stride + at.place(part)) * width, 0, 2);
  }
  return lines;
}

/// Adds what the right operand's rows from `top` on give.
template <int Lines>
[[gnu::flatten]] void add_rows(const Part part, std::int64_t top) {
  const Input first = part.right.from(top, 0).data;
  for_each<kRegisters>(part.columns, [&](auto at) {
    const auto lines = load_lines<Lines>(at, first, part.right.row_stride);
    for (std::int64_t row = 0; row < part.rows; ++row) {
      const float* const factors = part.left + row * part.depth + top;
      auto sum = lines[0] * factors[0];
#pragma GCC unroll 8
      for (int line = 1; line < Lines; ++line) sum = multiply_add(lines[line], factors[line], sum);
      float* const sums = part.sums + row * part.columns;
      at.store(sums, at.load(sums) + sum);
    }
  });
}

void multiply_by_rows(const Part& part) {
  std::fill_n(part.sums, part.rows * part.columns, 0.0F);
  std::int64_t top = 0;
  for (; top + kLines <= part.depth; top += kLines) add_rows<kLines>(part, top);
  for (; top < part.depth; ++top) add_rows<1>(part, top);
}

template <int Rows, int Columns>
[[gnu::flatten]] void store_dots(const Part part, std::int64_t top, std::int64_t column,
                                 unsigned fetched) {
  std::array<std::array<simd::Vector<1>, Columns>, Rows> sums;
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Columns; ++i) sums[i / Columns][i % Columns] = 0;
  const Input first = part.right.from(0, column).data;
  for_each<1>(part.depth, [&](auto at) {
    const auto lines = load_lines<Columns>(at, first, part.right.column_stride, fetched);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const auto factors = at.load(part.left + (top + row) * part.depth);
#pragma GCC unroll 8
      for (int i = 0; i < Columns; ++i)
        sums[row][i] = multiply_add(lines[i], factors, sums[row][i]);
    }
  });
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < Columns; ++i)
      part.sums[(top + row) * part.columns + column + i] = fold_lanes(sums[row][i], simd::Sum{});
  }
}

template <int Columns>
void store_columns(const Part& part, std::int64_t column) {
  constexpr int kRows = 2 * kRegisters;
  // Each pass fetches its share of the next columns, so that memory is busy during all of them.
  const std::int64_t passes = part.rows / kRows + part.rows % kRows;
  std::int64_t pass = 0;
  const auto share = [&] {
    const auto below = [&] { return (1U << static_cast<unsigned>(pass * Columns / passes)) - 1; };
    const unsigned before = below();
    ++pass;
    return below() - before;
  };
  std::int64_t top = 0;
  for (; top + kRows <= part.rows; top += kRows)
    store_dots<kRows, Columns>(part, top, column, share());
  for (; top < part.rows; ++top) store_dots<1, Columns>(part, top, column, share());
}

void multiply_by_columns(const Part& part) {
  constexpr int kColumns = 4;
  std::int64_t column = 0;
  for (; column + kColumns <= part.columns; column += kColumns)
    store_columns<kColumns>(part, column);
  for (; column < part.columns; ++column) store_columns<1>(part, column);
}

void gather_rows(const Matrix& source, std::int64_t rows, std::int64_t depth, float* target) {
  for (std::int64_t row = 0; row < rows; ++row, target += depth) {
    const Input line = source.from(row, 0).data;
    if (source.column_stride == 1) {
      simd::copy(line, depth, target);
    } else {
      for (std::int64_t i = 0; i < depth; ++i) target[i] = line[i * source.column_stride];
    }
  }
}

}  // namespace

void compute_thin(const Call& call, const Product& product) {
  const Product& p = product;
  const bool has_rows = p.right.column_stride == 1;
  // A part's sums stay in the first-level cache. Wide ones read long runs of each row.
  constexpr std::int64_t kMostSums = 4096;
  const std::int64_t widest = has_rows ? kMostSums / p.rows : 256;
  const std::int64_t parts = round_up(divide_up(p.columns, widest), call.threads());
  const std::int64_t width = round_up(divide_up(p.columns, parts), 32);
  const std::int64_t across = divide_up(p.columns, width);

  const std::int64_t left_elements = p.rows * p.depth;
  const Buffer left(p.batches * left_elements);
  for (std::int64_t batch = 0; batch < p.batches; ++batch) {
    Matrix source = p.left;
    source.data = source.data + batch * p.left_batch_stride;
    gather_rows(source, p.rows, p.depth, left.data() + batch * left_elements);
  }
  call.parallel_for(p.batches * across, 1, [&](std::int64_t index, std::int64_t /*end*/) {
    const std::int64_t batch = index / across;
    const std::int64_t column = index % across * width;
    const Buffer sums(p.rows * width);
    Part part{.left = left.data() + batch * left_elements,
              .right = p.right.from(0, column),
              .rows = p.rows,
              .depth = p.depth,
              .columns = std::min(width, p.columns - column),
              .sums = sums.data()};
    part.right.data = part.right.data + batch * p.right_batch_stride;
    has_rows ? multiply_by_rows(part) : multiply_by_columns(part);
    for (std::int64_t row = 0; row < p.rows; ++row) {
      p.store({batch, row, column, part.columns, part.sums + row * part.columns,
               p.result + ((batch * p.rows + row) * p.result_stride + column)});
    }
  });
}

}  // namespace wholeop::kernels::matrix
