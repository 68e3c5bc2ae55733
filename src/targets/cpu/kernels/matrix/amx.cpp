#include "targets/cpu/kernels/matrix/amx.h"

#if defined(WHOLEOP_AVX512)

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/amx_instructions.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

constexpr std::int64_t kSide = 2 * kAmxSide;
constexpr int kLinesPerStep = 2;

/// Two by two tiles of sums, in registers 0 to 3. With `is_narrow`, the second column is not used.
void multiply_square(const float* left, std::int64_t left_stride, const float* right,
                     std::int64_t right_stride, std::int64_t depth, bool is_narrow,
                     const Sums& sums, Ahead& ahead) {
  float* lower = sums.data + kAmxSide * sums.stride;
  if (sums.accumulates) {
    amx::load<0>(sums.data, sums.stride);
    amx::load<1>(sums.data + kAmxSide, sums.stride);
    amx::load<2>(lower, sums.stride);
    amx::load<3>(lower + kAmxSide, sums.stride);
  } else {
    amx::zero<0>();
    amx::zero<1>();
    amx::zero<2>();
    amx::zero<3>();
  }
  for (std::int64_t step = 0; step < depth; step += kAmxSide) {
    amx::load<4>(left + step, left_stride);
    amx::stream<6>(right + step * right_stride, right_stride);
    amx::add_product<0, 4, 6>();
    amx::load<5>(left + kAmxSide * left_stride + step, left_stride);
    amx::add_product<2, 5, 6>();
    ahead.fetch(kLinesPerStep);
    if (is_narrow) continue;
    amx::stream<7>(right + step * right_stride + kAmxSide, right_stride);
    amx::add_product<1, 4, 7>();
    amx::add_product<3, 5, 7>();
  }
  amx::store<0>(sums.data, sums.stride);
  amx::store<1>(sums.data + kAmxSide, sums.stride);
  amx::store<2>(lower, sums.stride);
  amx::store<3>(lower + kAmxSide, sums.stride);
}

/// Multiplies small whole numbers, with ragged edges, and compares with plain arithmetic.
bool passes_trial() {
  constexpr std::int64_t kSize = 53;
  std::vector<float> numbers(kSize * kSize);
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i * i % 17) - 8;
  const Matrix square{numbers.data(), kSize, 1};
  const Buffer left(left_size(Unit::Amx, kSize, kSize));
  const Buffer right(right_size(Unit::Amx, kSize, kSize));
  std::vector<float> sums = numbers;
  Ahead nothing;
  multiply_with_amx(as_left(Unit::Amx, square, kSize, kSize, left.data()),
                    as_right(Unit::Amx, square, kSize, kSize, right.data()), kSize,
                    {sums.data(), kSize, true}, nothing);
  for (std::int64_t i = 0; i < kSize * kSize; ++i) {
    float expected = numbers[i];
    for (std::int64_t k = 0; k < kSize; ++k) {
      expected += numbers[i / kSize * kSize + k] * numbers[k * kSize + i % kSize];
    }
    if (sums[i] != expected) return false;
  }
  return true;
}

}  // namespace

bool is_amx_usable() {
  static const bool is_usable = [] {
    const char* setting = std::getenv("WHOLEOP_AMX");
    if (setting != nullptr && std::string_view(setting) == "0") return false;
    return amx::request() && passes_trial();
  }();
  return is_usable;
}

void multiply_with_amx(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
                       Ahead& ahead) {
  amx::configure();
  alignas(64) std::array<float, kSide * kSide> edge;
  for (std::int64_t row = 0; row < left.rows; row += kSide) {
    const std::int64_t height = std::min(kSide, left.rows - row);
    for (std::int64_t column = 0; column < columns; column += kSide) {
      const std::int64_t width = std::min(kSide, columns - column);
      const Sums corner{sums.data + row * sums.stride + column, sums.stride, sums.accumulates};
      const bool is_whole = height == kSide && width == kSide;
      // An edge continues its sums too, so that the bits do not depend on where the edges fall.
      if (!is_whole && sums.accumulates) {
        edge.fill(0);
        for (std::int64_t line = 0; line < height; ++line)
          simd::copy(corner.data + line * corner.stride, width, edge.data() + line * kSide);
      }
      // The rows past the end of a packed left operand hold anything, and their sums are dropped.
      multiply_square(left.words + row * left.stride, left.stride,
                      right.words + right.place(0, column), right.stride(column), left.depth,
                      width <= kAmxSide,
                      is_whole ? corner : Sums{edge.data(), kSide, sums.accumulates}, ahead);
      for (std::int64_t line = 0; line < height && !is_whole; ++line)
        simd::copy(edge.data() + line * kSide, width, corner.data + line * corner.stride);
    }
  }
  amx::release();
}

}  // namespace wholeop::kernels::matrix

#endif
