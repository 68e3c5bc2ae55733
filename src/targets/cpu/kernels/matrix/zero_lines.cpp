#include "targets/cpu/kernels/matrix/zero_lines.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

using Places = std::vector<std::int64_t>;

/// The contiguous rows of a matrix.
struct Rows {
  Matrix matrix;
  std::int64_t count;
  std::int64_t width;

  [[nodiscard]] Input operator[](std::int64_t row) const { return matrix.from(row, 0).data; }
  [[nodiscard]] bool are_contiguous() const {
    return matrix.column_stride == 1 && matrix.row_stride != 1;
  }
};

bool is_zero(Input row, std::int64_t count) {
  return simd::reduce<simd::Sum>(0, count, [=](auto at) { return abs(at.load(row)); }) == 0;
}

bool starts_with_zeros(const Rows& rows, std::int64_t row) {
  return rows[row][0] == 0 && is_zero(rows[row], std::min<std::int64_t>(rows.width, 32));
}

/// The rows that are not all zeros, and then the others.
struct Sorted {
  Places kept;
  Places zeros;
};

/// Absent unless enough are zeros to make up for finding them.
std::optional<Sorted> sort_rows(const Threads& threads, const Rows& rows) {
  constexpr std::int64_t kSamples = 64;
  constexpr std::int64_t kLeastShare = 6;
  // Multiples of the golden ratio fall evenly on the places of a sequence, whatever its length.
  std::int64_t seen = 0;
  for (std::int64_t sample = 1; sample <= kSamples; ++sample)
    seen += starts_with_zeros(rows, sample * 40503 % 65536 * rows.count / 65536) ? 1 : 0;
  if (seen * kLeastShare < kSamples) return std::nullopt;

  std::vector<std::uint8_t> flags(rows.count);
  threads.parallel_for(rows.count, 4 * grain_for(rows.width), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row)
      flags[row] = starts_with_zeros(rows, row) && is_zero(rows[row], rows.width) ? 1 : 0;
  });
  Sorted sorted;
  for (std::int64_t row = 0; row < rows.count; ++row)
    (flags[row] != 0 ? sorted.zeros : sorted.kept).push_back(row);
  if (std::ssize(sorted.zeros) * 2 * kLeastShare < rows.count) return std::nullopt;
  // A product needs a row.
  if (sorted.kept.empty()) {
    sorted.kept.push_back(sorted.zeros.back());
    sorted.zeros.pop_back();
  }
  return sorted;
}

/// Of the rows at these places, or of all if there are none.
bool are_finite(const Threads& threads, const Rows& rows, const Places& places = {}) {
  std::atomic<bool> found = true;
  const std::int64_t count = places.empty() ? rows.count : std::ssize(places);
  threads.parallel_for(count, 4 * grain_for(rows.width), [&](auto begin, auto end) {
    for (auto i = begin; i < end; ++i) {
      const Input row = rows[places.empty() ? i : places[i]];
      if (simd::reduce<simd::Sum>(0, rows.width, [=](auto at) { return at.load(row) * 0.0F; }) != 0)
        found = false;
    }
  });
  return found;
}

/// As in the gradient of a layer's input.
bool skip_rows(const Threads& threads, const Product& p) {
  const std::optional<Sorted> sorted = sort_rows(threads, {p.left, p.rows, p.depth});
  const Rows right = p.right.column_stride == 1 ? Rows{p.right, p.depth, p.columns}
                                                : Rows{p.right.transposed(), p.columns, p.depth};
  if (!sorted || !are_finite(threads, right)) return false;
  const auto store = [&](std::int64_t row, std::int64_t column, std::int64_t count, float* sums) {
    p.store({0, row, column, count, sums, p.result + (row * p.result_stride + column)});
  };
  Product part{p.left, p.right, std::ssize(sorted->kept), p.depth, p.columns, {}};
  part.left.places = sorted->kept.data();
  part.may_round = p.may_round;
  part.finish = [&](const Segment& each) {
    store(sorted->kept[each.row], each.column, each.count, each.sums);
  };
  compute(threads, part);
  threads.parallel_for(std::ssize(sorted->zeros), grain_for(p.columns), [&](auto begin, auto end) {
    const Buffer sums(p.columns);
    for (auto i = begin; i < end; ++i) {
      simd::fill(sums.data(), p.columns, 0);
      store(sorted->zeros[i], 0, p.columns, sums.data());
    }
  });
  return true;
}

/// As in the gradient of its weight, where either operand may have the zeros.
bool skip_depth(const Threads& threads, const Product& p, const Rows& sparse, const Rows& other) {
  const std::optional<Sorted> sorted = sort_rows(threads, sparse);
  if (!sorted || !are_finite(threads, other, sorted->zeros)) return false;
  Product part = p;
  part.depth = std::ssize(sorted->kept);
  part.left.places = part.right.places = sorted->kept.data();
  compute(threads, part);
  return true;
}

}  // namespace

bool compute_without_zeros(const Threads& threads, const Product& product) {
  // Below these sizes, reading the zeros takes about as long as multiplying them.
  constexpr std::int64_t kShortestSide = 128;
  const Product& p = product;
  if (p.left.places != nullptr || p.right.places != nullptr) return false;
  if (p.batches > 1 || std::min({p.rows, p.depth, p.columns}) < kShortestSide) return false;
  if (Rows{p.left, p.rows, p.depth}.are_contiguous())
    return !p.accumulates && skip_rows(threads, p);
  const Rows left{p.left.transposed(), p.depth, p.rows};
  const Rows right{p.right, p.depth, p.columns};
  return left.are_contiguous() && right.are_contiguous() &&
         (skip_depth(threads, p, left, right) || skip_depth(threads, p, right, left));
}

}  // namespace wholeop::kernels::matrix
