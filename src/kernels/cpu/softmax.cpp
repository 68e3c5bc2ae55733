// Softmax, log-softmax and their gradients, along any dimension. The tensor is seen as
// outer x width x inner. Each formula is written once, for a "line" of `width` elements.

#include <cmath>

#include "kernels/definition.h"
#include "kernels/planning.h"
#include "kernels/simd/loops.h"
#include "kernels/simd/math.h"

namespace wholeop::kernels {
namespace {

using simd::Maximum;
using simd::Sum;

/// A contiguous line. Its reductions give a float.
struct Row {
  std::int64_t begin;
  std::int64_t end;

  void for_each(auto body) const { simd::for_each(begin, end, body); }

  template <typename Reduction>
  [[nodiscard]] float reduce(Reduction /*unused*/, auto term) const {
    return simd::reduce<Reduction>(begin, end, term);
  }
};

/// Strided lines side by side, one in each lane. Their reductions give a vector.
template <typename Cursor>
struct Columns {
  Cursor first;
  std::int64_t width;
  std::int64_t stride;

  void for_each(auto body) const {
    Cursor at = first;
    for (std::int64_t step = 0; step < width; ++step, at.offset += stride) body(at);
  }

  template <typename Reduction>
  [[nodiscard]] auto reduce(Reduction combine, auto term) const {
    typename Cursor::Value result = Reduction::kIdentity;
    for_each([&](Cursor at) { result = combine(result, term(at)); });
    return result;
  }
};

float logarithm(float x) { return std::log(x); }
auto logarithm(const auto& x) { return simd::log_positive(x); }

template <int Operands>
ir::KernelPlan plan(const ir::Signature& signature) {
  const ir::Type type = float32_like_first(signature);
  if (auto declined = mismatch(signature, std::vector(Operands, type), {type})) return *declined;
  const ir::Shape shape = type.shape.empty() ? ir::Shape{1} : type.shape;
  const std::int64_t rank = std::ssize(shape);
  const auto dim = ir::get(signature.attributes, "dim").as<std::int64_t>();
  if (dim < -rank || dim >= rank) {
    return ir::Declined{"dim " + std::to_string(dim) + " is out of range for " + to_string(type)};
  }
  const auto axis = shape.begin() + (dim + rank) % rank;
  return ir::KernelCall{.config = {{"outer", ir::element_count({shape.begin(), axis})},
                                   {"width", *axis},
                                   {"inner", ir::element_count({axis + 1, shape.end()})}}};
}

/// Flattened, since calls between the passes would dominate narrow rows.
[[gnu::flatten]] void for_each_row(std::int64_t begin, std::int64_t end, std::int64_t width,
                                   auto formula) {
  for (auto row = begin; row < end; ++row) formula(Row{row * width, (row + 1) * width});
}

void for_each_line(const Call& call, auto formula) {
  const std::int64_t outer = call.integer("outer");
  const std::int64_t width = call.integer("width");
  const std::int64_t inner = call.integer("inner");
  if (inner == 1) {
    call.parallel_for(outer, grain_for(width),
                      [&](auto begin, auto end) { for_each_row(begin, end, width, formula); });
    return;
  }
  // A band is a whole number of cache lines and of the widest vectors.
  constexpr std::int64_t kBand = 64;
  const std::int64_t bands = divide_up(inner, kBand);
  const std::int64_t grain = grain_for(width * std::min(inner, kBand));
  call.parallel_for(outer * bands, grain, [&](auto begin, auto end) {
    for (auto task = begin; task < end; ++task) {
      const std::int64_t slab = task / bands * width * inner;
      const std::int64_t column = task % bands * kBand;
      simd::for_each(slab + column, slab + std::min(inner, column + kBand),
                     [=](auto at) { formula(Columns<decltype(at)>{at, width, inner}); });
    }
  });
}

// A NaN that the maximum skips still reaches the sum. So does inf - inf, from a line that holds
// +inf or only -inf. Either makes the whole line NaN, as in PyTorch.

void softmax(const Call& call) {
  const float* input = call.operand(0);
  float* output = call.result(0);
  for_each_line(call, [=](auto line) {
    const auto peak = line.reduce(Maximum{}, [=](auto at) { return at.load(input); });
    const auto scale = 1.0F / line.reduce(Sum{}, [=](auto at) {
      const auto weight = simd::exp_bounded(at.load(input) - peak);
      at.store(output, weight);
      return weight;
    });
    line.for_each([=](auto at) { at.store(output, at.load(output) * scale); });
  });
}

void log_softmax(const Call& call) {
  const float* input = call.operand(0);
  float* output = call.result(0);
  for_each_line(call, [=](auto line) {
    const auto peak = line.reduce(Maximum{}, [=](auto at) { return at.load(input); });
    const auto weight = [=](auto at) { return simd::exp_bounded(at.load(input) - peak); };
    const auto log_total = logarithm(line.reduce(Sum{}, weight));
    // Subtracted in turn, since adding the logarithm to a large peak would round it away.
    line.for_each([=](auto at) { at.store(output, at.load(input) - peak - log_total); });
  });
}

void softmax_backward(const Call& call) {
  const float* gradient = call.operand(0);
  const float* output = call.operand(1);
  float* result = call.result(0);
  for_each_line(call, [=](auto line) {
    const auto mean =
        line.reduce(Sum{}, [=](auto at) { return at.load(gradient) * at.load(output); });
    line.for_each([=](auto at) { at.store(result, (at.load(gradient) - mean) * at.load(output)); });
  });
}

void log_softmax_backward(const Call& call) {
  const float* gradient = call.operand(0);
  const float* output = call.operand(1);
  float* result = call.result(0);
  for_each_line(call, [=](auto line) {
    const auto total = line.reduce(Sum{}, [=](auto at) { return at.load(gradient); });
    line.for_each(
        [=](auto at) { at.store(result, at.load(gradient) - simd::exp(at.load(output)) * total); });
  });
}

const Registration kSoftmax("softmax", {.version = 1, .plan = plan<1>, .run = softmax});
const Registration kLogSoftmax("log_softmax", {.version = 1, .plan = plan<1>, .run = log_softmax});
const Registration kSoftmaxBackward("softmax_backward",
                                    {.version = 1, .plan = plan<2>, .run = softmax_backward});
const Registration kLogSoftmaxBackward("log_softmax_backward", {.version = 1,
                                                                .plan = plan<2>,
                                                                .run = log_softmax_backward});

}  // namespace
}  // namespace wholeop::kernels
