#include "targets/cpu/kernels/loops.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "targets/cpu/kernels/matrix/dots.h"
#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/simd/lines.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels {
namespace {

using V = simd::Vector<1>;

V exp_with_denormals(const V& x) {
  const V rest = x + 80.0F;
  const V root = simd::exp(where_negative(rest, x * 0.5F, x));
  return root * where_negative(rest, root, 1.0F);
}

/// As in eager, no logarithm is under -100.
V binary_cross_entropy(const V& chance, const V& target) {
  constexpr float kLowest = -100;
  const V tiny = chance - 0x1p-100F;
  const V log_chance = simd::log_positive(abs(chance) * where_negative(tiny, 0x1p24F, 1.0F)) -
                       where_negative(tiny, 24 * std::numbers::ln2_v<float>, 0.0F);
  // The second term makes up for the rounding of `rest`.
  const V rest = 1.0F - chance;
  const V log_rest = simd::log_positive(rest) + ((1.0F - rest) - chance) / rest;
  return (target - 1.0F) * where_negative(chance - 1.0F, log_rest, kLowest) -
         target * larger(kLowest, log_chance);
}

void apply(const Elementwise& given, std::int64_t begin, std::int64_t end) {
  const auto with = [&](auto formula) {
    const auto load = [](const auto& at, Elementwise::Operand operand) {
      return operand.data == nullptr ? V(operand.all) : at.load(operand.data);
    };
    simd::for_each<1>(begin, end, [=, a = given.a, b = given.b, result = given.result](auto at) {
      at.store(result, formula(load(at, a), load(at, b)));
    });
  };
  const float c = given.c;
  switch (given.formula) {
    case Formula::Sum:
      return with([c](V a, V b) { return a + c * b; });
    case Formula::Product:
      return with([](V a, V b) { return a * b; });
    case Formula::Quotient:
      return with([](V a, V b) { return a / b; });
    case Formula::Negation:
      return with([](V a, V) { return V::map(std::negate{}, a); });
    case Formula::Reciprocal:
      return with([](V a, V) { return 1.0F / a; });
    case Formula::Relu:
      return with([](V a, V) { return where_negative(a, 0.0F, a); });
    case Formula::Tanh:
      return with([](V a, V) { return simd::tanh(a); });
    case Formula::Sigmoid:
      return with([](V a, V) { return 1.0F / (1.0F + simd::exp(0.0F - a)); });
    case Formula::Exp:
      return with([](V a, V) { return exp_with_denormals(a); });
    case Formula::BinaryCrossEntropy:
      return with(binary_cross_entropy);
    case Formula::TanhBackward:
      return with([](V a, V y) { return a * multiply_add(0.0F - y, y, 1.0F); });
    case Formula::SigmoidBackward:
      return with([](V a, V y) { return a * (1.0F - y) * y; });
    case Formula::ThresholdBackward:
      return with([c](V a, V x) {
        return V::map([c](auto grad, auto own) { return own <= c ? decltype(grad){} : grad; }, a,
                      x);
      });
  }
}

void multiply(const SmallProduct& given) {
  const auto matrix_of = [](const SmallProduct::Operand& operand) {
    return matrix::Matrix{operand.data, operand.row_stride, operand.column_stride};
  };
  matrix::Product product{matrix_of(given.left), matrix_of(given.right), given.rows,
                          given.depth,           given.columns,          given.result};
  product.bias = given.bias;
  if (!compute_as_dots(product)) compute(matrix::OneThread(), product);
}

[[gnu::flatten]] void logsumexp(const Reduced& shape, const float* x, float* result) {
  const auto of = [&](auto line) {
    // An infinite peak is the result, unless the sum has met NaN.
    constexpr float kLargest = std::numeric_limits<float>::max();
    const V peak = line.reduce(simd::Maximum{}, [&](auto at) { return at.load(x); });
    const V shift = smaller(kLargest, larger(-kLargest, peak));
    const V total = line.reduce(
        simd::Sum{}, [&](auto at) { return simd::exp_bounded(smaller(0.0F, at.load(x) - shift)); });
    return peak + simd::log_positive(larger(1.0F, total));
  };
  for (std::int64_t block = 0; block < shape.outer; ++block) {
    if (shape.inner == 1) {
      *result = of(simd::Row<1>{0, shape.length}).parts[0][0];
    } else {
      simd::for_each<1>(0, shape.inner, [&](auto at) {
        at.store(result, of(simd::Columns<decltype(at)>{at, shape.length, shape.inner}));
      });
    }
    x += shape.length * shape.inner;
    result += shape.inner;
  }
}

void add_rows(std::span<const Addition> additions, std::int64_t width) {
  constexpr std::size_t kAhead = 8;
  constexpr std::int64_t kLine = 16;
  for (std::size_t i = 0; i < additions.size(); ++i) {
    const Addition next = additions[std::min(i + kAhead, additions.size() - 1)];
    for (std::int64_t column = 0; column < std::min(width, 8 * kLine); column += kLine) {
      __builtin_prefetch(next.source + column);
      __builtin_prefetch(next.target + column, 1);
    }
    simd::for_each<1>(0, width, [now = additions[i]](auto at) {
      at.store(now.target, at.load(now.target) + at.load(now.source));
    });
  }
}

void wake() {
  constexpr std::int64_t kRows = 6;
  constexpr std::int64_t kDepth = 16;
  alignas(64) static constexpr std::array<float, kDepth * matrix::kPanelWidth> kZeros{};
  std::array<float, kRows * matrix::kPanelWidth> sums;
  // About a microsecond. An Ice Lake core takes no notice of less.
  for (int turn = 0; turn < 10; ++turn)
    matrix::multiply({matrix::Unit::Float32, kZeros.data(), kDepth, kRows, kDepth},
                     {kZeros.data(), kDepth, matrix::kPanelWidth}, matrix::kPanelWidth,
                     {sums.data(), matrix::kPanelWidth});
}

}  // namespace

const Loops& local_loops() {
  static constexpr Loops kLoops{apply, multiply, logsumexp, add_rows, wake};
  return kLoops;
}

}  // namespace wholeop::kernels
