// Softmax, log-softmax and their gradients, along any dimension. The tensor is seen as
// outer x width x inner. Each formula is written once, for a "line" of `width` elements.

#include <cmath>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/lines.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels {
namespace {

using simd::Maximum;
using simd::Sum;

float logarithm(float x) { return std::log(x); }
auto logarithm(const auto& x) { return simd::log_positive(x); }

template <bool IsBackward>
void plan_lines(Plan& plan) {
  const ir::Shape given = plan.floats(IsBackward ? "gradient" : "input");
  if (IsBackward) plan.floats("output", given);
  plan.float_result("result", given);
  plan.may_alias("result", IsBackward ? "gradient" : "input");
  const ir::Shape shape = given.empty() ? ir::Shape{1} : given;
  const std::int64_t rank = std::ssize(shape);
  const auto dim = plan.attribute("dim").as<std::int64_t>();
  require(dim >= -rank && dim < rank, "dim is out of range");
  const auto axis = shape.begin() + (dim + rank) % rank;
  plan.set("outer", ir::element_count({shape.begin(), axis}));
  plan.set("width", *axis);
  plan.set("inner", ir::element_count({axis + 1, shape.end()}));
}

/// Flattened, since calls between the passes would dominate narrow rows.
[[gnu::flatten]] void for_each_row(std::int64_t begin, std::int64_t end, std::int64_t width,
                                   auto formula) {
  for (auto row = begin; row < end; ++row) formula(simd::Row<>{row * width, (row + 1) * width});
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
                     [=](auto at) { formula(simd::Columns<decltype(at)>{at, width, inner}); });
    }
  });
}

// A NaN that the maximum skips still reaches the sum. So does inf - inf, from a line that holds
// +inf or only -inf. Either makes the whole line NaN, as in PyTorch.

void softmax(const Call& call) {
  const Input input = call.input("input");
  const Output output = call.output("result");
  for_each_line(call, [=](auto line) {
    const auto peak = line.reduce(Maximum{}, [=](auto at) { return at.load(input); });
    // The shift cancels, and lets a probability be as small as the least denormal.
    const auto weight = [=](auto at) { return simd::exp_bounded<25>(at.load(input) - peak); };
    const auto scale = 1.0F / line.reduce(Sum{}, [=](auto at) {
      line.fetch_next(at, input);
      line.fetch_next(at, output);
      const auto kept = weight(at);
      if (!output.is_half) at.store(output.floats(), kept);
      return kept;
    });
    // A bfloat16 output cannot hold the weights in between, since they would be rounded twice.
    line.for_each([=](auto at) {
      at.store(output, (output.is_half ? weight(at) : at.load(output.floats())) * scale);
    });
  });
}

void log_softmax(const Call& call) {
  const Input input = call.input("input");
  const Output output = call.output("result");
  for_each_line(call, [=](auto line) {
    const auto peak = line.reduce(Maximum{}, [=](auto at) { return at.load(input); });
    const auto weight = [=](auto at) {
      line.fetch_next(at, input);
      at.fetch(output);
      return simd::exp_bounded(at.load(input) - peak);
    };
    const auto log_total = logarithm(line.reduce(Sum{}, weight));
    // Subtracted in turn, since adding the logarithm to a large peak would round it away.
    line.for_each([=](auto at) { at.store(output, at.load(input) - peak - log_total); });
  });
}

void softmax_backward(const Call& call) {
  const Input gradient = call.input("gradient");
  const Input output = call.input("output");
  const Output result = call.output("result");
  for_each_line(call, [=](auto line) {
    const auto mean =
        line.reduce(Sum{}, [=](auto at) { return at.load(gradient) * at.load(output); });
    line.for_each([=](auto at) {
      line.fetch_next(at, gradient);
      line.fetch_next(at, output);
      at.store(result, (at.load(gradient) - mean) * at.load(output));
    });
  });
}

void log_softmax_backward(const Call& call) {
  const Input gradient = call.input("gradient");
  const Input output = call.input("output");
  const Output result = call.output("result");
  for_each_line(call, [=](auto line) {
    const auto total = line.reduce(Sum{}, [=](auto at) { return at.load(gradient); });
    line.for_each([=](auto at) {
      line.fetch_next(at, gradient);
      at.store(result, at.load(gradient) - simd::exp(at.load(output)) * total);
    });
  });
}

const Registration kSoftmax("softmax", {.version = 2, .plan = plan_lines<false>, .run = softmax});
const Registration kLogSoftmax("log_softmax",
                               {.version = 2, .plan = plan_lines<false>, .run = log_softmax});
const Registration kSoftmaxBackward("softmax_backward", {.version = 2,
                                                         .plan = plan_lines<true>,
                                                         .run = softmax_backward});
const Registration kLogSoftmaxBackward("log_softmax_backward", {.version = 2,
                                                                .plan = plan_lines<true>,
                                                                .run = log_softmax_backward});

}  // namespace
}  // namespace wholeop::kernels
