// Layer and RMS normalisation, and their gradients. The input is seen as rows x width. RMS norm is
// layer norm with the mean taken as zero, and no bias.

#include <algorithm>
#include <cmath>
#include <limits>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

using simd::Sum;

struct Shapes {
  ir::Shape input;
  ir::Shape parameter;
  ir::Shape statistic;
};

Shapes plan_rows(Plan& plan, const char* first) {
  const ir::Shape input = plan.floats(first);
  const ir::Shape normalized = plan.attribute("normalized_shape").integers();
  const std::int64_t axis = std::ssize(input) - std::ssize(normalized);
  require(axis >= 0 && std::equal(normalized.begin(), normalized.end(), input.begin() + axis),
          "normalized_shape is not the end of the input's shape");
  ir::Shape statistic = input;
  std::fill(statistic.begin() + axis, statistic.end(), 1);
  if (const ir::Attribute* floor = ir::find(plan.signature().attributes, "min_rms"))
    plan.set("most_scale", 1 / floor->number());
  plan.set("rows", ir::element_count(statistic));
  plan.set("width", ir::element_count(normalized));
  return {input, normalized, statistic};
}

template <bool HasMean>
void plan_forward(Plan& plan) {
  const Shapes shapes = plan_rows(plan, "input");
  plan.optional_floats("weight", shapes.parameter);
  plan.optional_floats("bias", shapes.parameter);
  plan.float_result("output", shapes.input);
  if (HasMean) plan.float_result("mean", shapes.statistic);
  plan.float_result("rstd", shapes.statistic);
  const ir::Attribute* eps = ir::find(plan.signature().attributes, "eps");
  plan.set("eps", eps != nullptr ? eps->number() : double{std::numeric_limits<float>::epsilon()});
}

float most_scale(const Call& call) {
  return call.has("most_scale") ? static_cast<float>(call.real("most_scale"))
                                : std::numeric_limits<float>::infinity();
}

void normalize_rows(const Call& call) {
  const float most = most_scale(call);
  const std::int64_t width = call.integer("width");
  const auto epsilon = static_cast<float>(call.real("eps"));
  const Input input = call.input("input");
  const Input weight = call.input("weight");
  const Input bias = call.input("bias");
  const Output output = call.output("output");
  const Output means = call.output("mean");
  const Output scales = call.output("rstd");

  call.parallel_for(call.integer("rows"), grain_for(width), [=](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      const Input source = input + row * width;
      const Output target = output + row * width;
      const Runs whole{.length = width};
      const Moments moments =
          means ? moments_of(source, whole) : Moments{0, mean_square_of(source, whole)};
      const float mean = moments.mean;
      const float scale = std::min(1 / std::sqrt(moments.variance + epsilon), most);
      if (means) means.set(row, mean);
      scales.set(row, scale);
      simd::for_each(0, width, [=](auto at) {
        at.fetch(source + width);
        at.fetch(target + width);
        auto value = (at.load(source) - mean) * scale;
        if (weight) value = value * at.load(weight);
        if (bias) value = value + at.load(bias);
        at.store(target, value);
      });
    }
  });
}

template <bool HasMean>
void plan_backward(Plan& plan) {
  const Shapes shapes = plan_rows(plan, "gradient");
  plan.floats("input", shapes.input);
  if (HasMean) plan.floats("mean", shapes.statistic);
  plan.floats("rstd", shapes.statistic);
  plan.optional_floats("weight", shapes.parameter);
  plan.optional_floats("bias", shapes.parameter);
  plan.optional_float_result("grad_input", shapes.input);
  plan.may_alias("grad_input", "gradient");
  plan.optional_float_result("grad_weight", shapes.parameter);
  plan.optional_float_result("grad_bias", shapes.parameter);

  // Each chunk of rows sums the parameters' gradients into scratch rows of its own. The limits
  // keep that memory, and the pass that adds it up, small beside the input.
  constexpr std::int64_t kMostChunks = 64;
  constexpr std::int64_t kFewestRows = 32;
  const std::int64_t rows = ir::element_count(shapes.statistic);
  const std::int64_t width = ir::element_count(shapes.parameter);
  const std::int64_t grain =
      std::max({grain_for(width), divide_up(rows, kMostChunks), kFewestRows});
  const std::int64_t sums = (plan.gives("grad_weight") ? 1 : 0) + (plan.gives("grad_bias") ? 1 : 0);
  plan.set("grain", grain);
  plan.reserve_scratch(sums * divide_up(rows, grain) * width);
}

/// One row of the backward pass. What is absent or not wanted is null.
struct BackwardRow {
  Input gradient;
  Input input;
  Input weight;
  bool has_mean;
  float mean;
  float scale;
  /// The scale is at its limit, and so does not follow the input.
  bool is_clamped;
  Output input_gradient;
  float* weight_sum;
  float* bias_sum;
};

[[gnu::flatten]] void differentiate(const BackwardRow& given, std::int64_t width) {
  const BackwardRow row = given;
  const auto normalized = [&](auto at) { return (at.load(row.input) - row.mean) * row.scale; };
  const auto weighted = [&](auto at, const auto& gradient) {
    return row.weight ? gradient * at.load(row.weight) : gradient;
  };
  simd::Accumulator<Sum> total;
  simd::Accumulator<Sum> projection;
  simd::for_each(0, width, [&](auto at) {
    at.fetch(row.input_gradient);
    const auto unit = normalized(at);
    const auto gradient = at.load(row.gradient);
    const auto upstream = weighted(at, gradient);
    total.add(at, upstream);
    projection.add(at, upstream * unit);
    if (row.weight_sum != nullptr) {
      at.store(row.weight_sum, multiply_add(gradient, unit, at.load(row.weight_sum)));
    }
    if (row.bias_sum != nullptr) at.store(row.bias_sum, gradient + at.load(row.bias_sum));
  });
  if (!row.input_gradient) return;
  const float offset = row.has_mean ? total.result() / static_cast<float>(width) : 0;
  const float slope = row.is_clamped ? 0 : projection.result() / static_cast<float>(width);
  simd::for_each(0, width, [&](auto at) {
    at.fetch(row.gradient + width);
    at.fetch(row.input + width);
    at.store(row.input_gradient,
             (weighted(at, at.load(row.gradient)) - multiply_add(normalized(at), slope, offset)) *
                 row.scale);
  });
}

void differentiate_rows(const Call& call) {
  const std::int64_t rows = call.integer("rows");
  const std::int64_t width = call.integer("width");
  const std::int64_t grain = call.integer("grain");
  const std::int64_t chunks = divide_up(rows, grain);
  const float most = most_scale(call);
  const Input gradient = call.input("gradient");
  const Input input = call.input("input");
  const Input means = call.input("mean");
  const Input scales = call.input("rstd");
  const Input weight = call.input("weight");
  const Output input_gradient = call.output("grad_input");
  const Output weight_gradient = call.output("grad_weight");
  const Output bias_gradient = call.output("grad_bias");
  const Output weight_sums = weight_gradient ? call.scratch() : nullptr;
  const Output bias_sums =
      Output(bias_gradient ? call.scratch() : nullptr) + (weight_sums ? chunks * width : 0);

  call.parallel_for(rows, grain, [=](auto begin, auto end) {
    const Output weight_sum = weight_sums + begin / grain * width;
    const Output bias_sum = bias_sums + begin / grain * width;
    if (weight_sum) simd::fill(weight_sum, width, 0);
    if (bias_sum) simd::fill(bias_sum, width, 0);
    for (auto row = begin; row < end; ++row) {
      differentiate({gradient + row * width, input + row * width, weight, static_cast<bool>(means),
                     means ? means[row] : 0, scales[row], scales[row] >= most && !std::isinf(most),
                     input_gradient + row * width, weight_sum.floats(), bias_sum.floats()},
                    width);
    }
  });
  if (weight_sums) add_rows(call, weight_sums, chunks, width, weight_gradient);
  if (bias_sums) add_rows(call, bias_sums, chunks, width, bias_gradient);
}

const Registration kLayer("layer_norm",
                          {.version = 1, .plan = plan_forward<true>, .run = normalize_rows});
const Registration kLayerBackward("layer_norm_backward", {.version = 2,
                                                          .plan = plan_backward<true>,
                                                          .run = differentiate_rows});
const Registration kRms("rms_norm", {.version = 2,
                                     .plan = plan_forward<false>,
                                     .run = normalize_rows,
                                     .earlier_versions = 1});
const Registration kRmsBackward("rms_norm_backward", {.version = 4,
                                                      .plan = plan_backward<false>,
                                                      .run = differentiate_rows,
                                                      .earlier_versions = 1});

}  // namespace
}  // namespace wholeop::kernels
