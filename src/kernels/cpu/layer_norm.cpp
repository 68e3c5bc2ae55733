// Layer normalisation and its gradients. The input is seen as rows x width.

#include <algorithm>
#include <cmath>

#include "kernels/definition.h"
#include "kernels/planning.h"
#include "kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

using simd::Sum;

/// What the forward and the backward signature have in common.
struct Layout {
  ir::Type input;
  ir::Type parameter;
  ir::Type statistic;
  bool has_weight;
  bool has_bias;

  /// `leading`, followed by the parameters that are present.
  [[nodiscard]] std::vector<ir::Type> operands(std::vector<ir::Type> leading) const {
    if (has_weight) leading.push_back(parameter);
    if (has_bias) leading.push_back(parameter);
    return leading;
  }
};

std::optional<Layout> layout_of(const ir::Signature& signature) {
  const ir::Type input = float32_like_first(signature);
  const ir::Shape normalized = ir::get(signature.attributes, "normalized_shape").integers();
  const std::int64_t axis = input.rank() - std::ssize(normalized);
  if (axis < 0 || !std::equal(normalized.begin(), normalized.end(), input.shape.begin() + axis)) {
    return std::nullopt;
  }
  ir::Type statistic = input;
  std::fill(statistic.shape.begin() + axis, statistic.shape.end(), 1);
  const auto has = [&](std::string_view name) {
    return std::ranges::any_of(
        ir::get(signature.attributes, "operand_names").as<ir::List>(),
        [&](const ir::Attribute& entry) { return entry.as<std::string>() == name; });
  };
  return Layout{input, {ir::DType::F32, normalized}, statistic, has("weight"), has("bias")};
}

constexpr const char* kBadShape = "normalized_shape is not the end of the input's shape";

ir::KernelPlan plan_forward(const ir::Signature& signature) {
  const std::optional<Layout> layout = layout_of(signature);
  if (!layout) return ir::Declined{kBadShape};
  if (auto declined = mismatch(signature, layout->operands({layout->input}),
                               {layout->input, layout->statistic, layout->statistic})) {
    return *declined;
  }
  return ir::KernelCall{.config = {{"rows", layout->statistic.elements()},
                                   {"width", layout->parameter.elements()},
                                   {"eps", ir::get(signature.attributes, "eps").number()},
                                   {"has_weight", layout->has_weight},
                                   {"has_bias", layout->has_bias}}};
}

/// A row's mean is `estimate + correction`.
struct Moments {
  float estimate;
  float correction;
  float variance;
};

/// The deviations from a first estimate of the mean are small however large the mean is. Their own
/// mean is the rounding error of that estimate.
[[gnu::flatten]] Moments moments_of(const float* row, std::int64_t width) {
  const auto count = static_cast<float>(width);
  const float estimate = simd::reduce<Sum>(0, width, [=](auto at) { return at.load(row); }) / count;
  simd::Accumulator<Sum> deviations;
  simd::Accumulator<Sum> squares;
  simd::for_each(0, width, [&](auto at) {
    const auto deviation = at.load(row) - estimate;
    deviations.add(at, deviation);
    squares.add(at, deviation * deviation);
  });
  const float correction = deviations.result() / count;
  return {estimate, correction, std::max(squares.result() / count - correction * correction, 0.0F)};
}

void layer_norm(const Call& call) {
  const std::int64_t width = call.integer("width");
  const auto epsilon = static_cast<float>(call.real("eps"));
  int operand = 0;
  const float* input = call.operand(operand++);
  const float* weight = call.flag("has_weight") ? call.operand(operand++) : nullptr;
  const float* bias = call.flag("has_bias") ? call.operand(operand) : nullptr;
  float* output = call.result(0);
  float* means = call.result(1);
  float* scales = call.result(2);

  call.parallel_for(call.integer("rows"), grain_for(width), [=](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      const float* source = input + row * width;
      float* target = output + row * width;
      const Moments moments = moments_of(source, width);
      const float mean = means[row] = moments.estimate + moments.correction;
      const float scale = scales[row] = 1 / std::sqrt(moments.variance + epsilon);
      simd::for_each(0, width, [=](auto at) {
        auto value = (at.load(source) - mean) * scale;
        if (weight != nullptr) value = value * at.load(weight);
        if (bias != nullptr) value = value + at.load(bias);
        at.store(target, value);
      });
    }
  });
}

ir::KernelPlan plan_backward(const ir::Signature& signature) {
  const std::optional<Layout> layout = layout_of(signature);
  if (!layout) return ir::Declined{kBadShape};
  const auto& mask = ir::get(signature.attributes, "output_mask").as<ir::List>();
  if (mask.size() != 3) return ir::Declined{"output_mask must have three entries"};
  const bool wants_input = mask[0].number() != 0;
  const bool wants_weight = mask[1].number() != 0;
  const bool wants_bias = mask[2].number() != 0;
  std::vector<ir::Type> results;
  if (wants_input) results.push_back(layout->input);
  if (wants_weight) results.push_back(layout->parameter);
  if (wants_bias) results.push_back(layout->parameter);
  const std::vector<ir::Type> operands =
      layout->operands({layout->input, layout->input, layout->statistic, layout->statistic});
  if (auto declined = mismatch(signature, operands, results)) return *declined;

  // Each chunk of rows sums the parameters' gradients into scratch rows of its own. The limits
  // keep that memory, and the pass that adds it up, small beside the input.
  constexpr std::int64_t kMostChunks = 64;
  constexpr std::int64_t kFewestRows = 16;
  const std::int64_t rows = layout->statistic.elements();
  const std::int64_t width = layout->parameter.elements();
  const std::int64_t grain =
      std::max({grain_for(width), divide_up(rows, kMostChunks), kFewestRows});
  const std::int64_t sums = (wants_weight ? 1 : 0) + (wants_bias ? 1 : 0);
  return ir::KernelCall{
      .config = {{"rows", rows},
                 {"width", width},
                 {"grain", grain},
                 {"has_weight", layout->has_weight},
                 {"wants_input", wants_input},
                 {"wants_weight", wants_weight},
                 {"wants_bias", wants_bias}},
      .scratch_bytes = sums * divide_up(rows, grain) * width * ir::byte_width(ir::DType::F32)};
}

/// One row of the backward pass. What is absent or not wanted is null.
struct BackwardRow {
  const float* gradient;
  const float* input;
  const float* weight;
  float mean;
  float scale;
  float* input_gradient;
  float* weight_sum;
  float* bias_sum;
};

[[gnu::flatten]] void differentiate(const BackwardRow row, std::int64_t width) {
  const auto normalized = [&](auto at) { return (at.load(row.input) - row.mean) * row.scale; };
  const auto weighted = [&](auto at) {
    const auto gradient = at.load(row.gradient);
    return row.weight != nullptr ? gradient * at.load(row.weight) : gradient;
  };
  simd::Accumulator<Sum> total;
  simd::Accumulator<Sum> projection;
  simd::for_each(0, width, [&](auto at) {
    const auto unit = normalized(at);
    const auto upstream = weighted(at);
    total.add(at, upstream);
    projection.add(at, upstream * unit);
    if (row.weight_sum != nullptr) {
      at.store(row.weight_sum, multiply_add(at.load(row.gradient), unit, at.load(row.weight_sum)));
    }
    if (row.bias_sum != nullptr) {
      at.store(row.bias_sum, at.load(row.gradient) + at.load(row.bias_sum));
    }
  });
  if (row.input_gradient == nullptr) return;
  const float offset = total.result() / static_cast<float>(width);
  const float slope = projection.result() / static_cast<float>(width);
  simd::for_each(0, width, [&](auto at) {
    at.store(row.input_gradient,
             (weighted(at) - multiply_add(normalized(at), slope, offset)) * row.scale);
  });
}

/// Adds up the chunks' sums in their order, whichever threads computed them.
void add_up(const Call& call, const float* sums, std::int64_t chunks, std::int64_t width,
            float* result) {
  // Whole cache lines, and enough of them to be worth a second round of threads.
  const std::int64_t grain = 16 * grain_for(chunks);
  call.parallel_for(width, grain, [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      auto total = at.load(sums);
      for (std::int64_t chunk = 1; chunk < chunks; ++chunk)
        total = total + at.load(sums + chunk * width);
      at.store(result, total);
    });
  });
}

void layer_norm_backward(const Call& call) {
  const std::int64_t rows = call.integer("rows");
  const std::int64_t width = call.integer("width");
  const std::int64_t grain = call.integer("grain");
  const std::int64_t chunks = divide_up(rows, grain);
  const float* gradient = call.operand(0);
  const float* input = call.operand(1);
  const float* means = call.operand(2);
  const float* scales = call.operand(3);
  const float* weight = call.flag("has_weight") ? call.operand(4) : nullptr;
  int result = 0;
  float* input_gradient = call.flag("wants_input") ? call.result(result++) : nullptr;
  float* weight_gradient = call.flag("wants_weight") ? call.result(result++) : nullptr;
  float* bias_gradient = call.flag("wants_bias") ? call.result(result++) : nullptr;
  float* weight_sums = weight_gradient != nullptr ? call.result(result) : nullptr;
  float* bias_sums = bias_gradient != nullptr ? call.result(result) : nullptr;
  if (weight_sums != nullptr && bias_sums != nullptr) bias_sums += chunks * width;

  const auto row_of = [=](float* array, std::int64_t row) {
    return array != nullptr ? array + row * width : nullptr;
  };
  call.parallel_for(rows, grain, [=](auto begin, auto end) {
    float* weight_sum = row_of(weight_sums, begin / grain);
    float* bias_sum = row_of(bias_sums, begin / grain);
    if (weight_sum != nullptr) std::fill_n(weight_sum, width, 0.0F);
    if (bias_sum != nullptr) std::fill_n(bias_sum, width, 0.0F);
    for (auto row = begin; row < end; ++row) {
      differentiate({gradient + row * width, input + row * width, weight, means[row], scales[row],
                     row_of(input_gradient, row), weight_sum, bias_sum},
                    width);
    }
  });
  if (weight_sums != nullptr) add_up(call, weight_sums, chunks, width, weight_gradient);
  if (bias_sums != nullptr) add_up(call, bias_sums, chunks, width, bias_gradient);
}

const Registration kForward("layer_norm", {.version = 1, .plan = plan_forward, .run = layer_norm});
const Registration kBackward("layer_norm_backward",
                             {.version = 1, .plan = plan_backward, .run = layer_norm_backward});

}  // namespace
}  // namespace wholeop::kernels
