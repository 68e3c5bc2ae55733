// Multiplies small whole numbers in every layout, and counts the sums that are wrong.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "targets/cpu/kernels/matrix/product.h"

namespace {

using namespace wholeop::kernels;
using namespace wholeop::kernels::matrix;

/// The right operand is larger than what is used of it, as in causal attention.
int wrong_sums(Unit unit, std::int64_t rows, std::int64_t depth, std::int64_t columns,
               std::int64_t spare, unsigned form) {
  const std::int64_t full_depth = depth + spare;
  const std::int64_t full_columns = columns + spare;
  const auto numbers = [](std::int64_t count) {
    std::vector<std::uint16_t> values(count);
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = to_bfloat16(static_cast<float>(i * i % 13 - 6));
    return values;
  };
  const auto a = numbers(rows * depth);
  const auto b = numbers(full_depth * full_columns);
  const Matrix left =
      (form & 1U) != 0 ? Matrix{{a.data(), true}, depth, 1} : Matrix{{a.data(), true}, 1, rows};
  const Matrix right = (form & 2U) != 0 ? Matrix{{b.data(), true}, full_columns, 1}
                                        : Matrix{{b.data(), true}, 1, full_depth};
  const bool accumulates = (form & 4U) != 0;

  std::vector<float> left_memory(left_size(unit, rows, depth));
  std::vector<float> right_memory(right_size(unit, full_depth, full_columns));
  std::vector<float> sums(rows * columns, 7);
  multiply(as_left(unit, left, rows, depth, left_memory.data()),
           as_right(unit, right, full_depth, full_columns, right_memory.data()), columns,
           {sums.data(), columns, accumulates});

  int wrong = 0;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    float expected = accumulates ? 7 : 0;
    for (std::int64_t k = 0; k < depth; ++k)
      expected += left.from(i / columns, k).data[0] * right.from(k, i % columns).data[0];
    wrong += sums[i] == expected ? 0 : 1;
  }
  return wrong;
}

/// Equal rows and columns are added to equal sums, in whole tiles and at the edges.
int uneven_sums(Unit unit) {
  constexpr std::int64_t kSize = 45;
  std::vector<float> line(kSize);
  for (std::int64_t i = 0; i < kSize; ++i) line[i] = 1 / static_cast<float>(i + 3);
  const Matrix rows{line.data(), 0, 1};
  std::vector<float> left(left_size(unit, kSize, kSize));
  std::vector<float> right(right_size(unit, kSize, kSize));
  std::vector<float> sums(kSize * kSize, 1e5F);
  multiply(as_left(unit, rows, kSize, kSize, left.data()),
           as_right(unit, {line.data(), 1, 0}, kSize, kSize, right.data()), kSize,
           {sums.data(), kSize, true});
  return static_cast<int>(std::ssize(sums) - std::ranges::count(sums, sums[0]));
}

class ManyThreads final : public Threads {
  [[nodiscard]] std::int64_t threads() const override { return 8; }
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) function(chunk);
  }
};

/// A whole product of float32 that may be rounded, with a bias and an addend. The operands lie a
/// little above whole numbers, which are what they become in bfloat16.
int wrong_rounded_sums(Unit unit, std::int64_t rows, std::int64_t depth, std::int64_t columns) {
  const auto numbers = [](std::int64_t count, float excess) {
    std::vector<float> values(count);
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = static_cast<float>(i * i % 13 - 6) * (1 + excess);
    return values;
  };
  const float excess = unit == Unit::Float32 ? 0 : 1.0F / 4096;
  const auto a = numbers(rows * depth, excess);
  const auto b = numbers(depth * columns, excess);
  const auto addend = numbers(rows * columns, 0);
  std::vector<float> sums(rows * columns);
  Product product{{a.data(), depth, 1}, {b.data(), 1, depth}, rows, depth, columns, sums.data()};
  product.may_round = true;
  product.bias = product.addend = addend.data();
  compute(ManyThreads(), product);

  int wrong = 0;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    float expected = addend[i] + addend[i % columns];
    for (std::int64_t k = 0; k < depth; ++k)
      expected += std::round(a[i / columns * depth + k]) * std::round(b[i % columns * depth + k]);
    wrong += sums[i] == expected ? 0 : 1;
  }
  return wrong;
}

}  // namespace

int main() {
  const Unit unit = unit_for(true);
  int wrong = uneven_sums(unit);
  unsigned form = 0;
  for (const std::int64_t rows : {1, 17, 32, 65}) {
    for (const std::int64_t depth : {1, 32, 67}) {
      for (const std::int64_t columns : {1, 16, 33, 64, 97}) {
        for (const std::int64_t spare : {0, 5, 40})
          wrong += wrong_sums(unit, rows, depth, columns, spare, form++);
      }
    }
  }
  wrong += wrong_rounded_sums(unit, 37, 1100, 45) + wrong_rounded_sums(unit, 210, 20, 230);
  std::printf("%s: %d wrong\n", unit == Unit::Amx ? "AMX" : "no AMX", wrong);
}
