// The causal depthwise convolution with its activation, with channels in the lanes.

#include <vector>

#include "targets/cpu/kernels/entries/activations.h"
#include "targets/cpu/kernels/entries/scans/sequences.h"
#include "targets/cpu/kernels/entries/sums.h"

namespace wholeop::kernels::scans {
namespace {

/// Gives the shapes of the input and the weight.
std::pair<ir::Shape, ir::Shape> plan_operands(Plan& plan) {
  const ir::Shape input = plan.next_operand().shape;
  const ir::Shape weight = plan.next_operand(1).shape;
  require(input.size() == 3 && weight.size() == 2 && weight[0] == input[2],
          "the shapes are not those of a causal convolution");
  plan_sequence(plan, "input", input);
  plan.floats("weight", weight);
  plan.optional_floats("bias", {input[2]});
  const auto dilation = plan.attribute("dilation").as<std::int64_t>();
  require(dilation > 0, "the dilation must be positive");
  plan.set("sizes", ir::dense_array(
                        {input[0], input[1], input[2], weight[1], std::min(dilation, input[1])}));
  Activation::plan(plan);
  return {input, weight};
}

void plan_forward(Plan& plan) { plan.float_result("output", plan_operands(plan).first); }

void plan_backward(Plan& plan) {
  const ir::Shape upstream = plan.next_operand().shape;
  require(upstream.size() == 3, "grad_output must have three dimensions");
  plan_sequence(plan, "grad_output", upstream);
  const auto [input, weight] = plan_operands(plan);
  require(upstream == input, "grad_output must have the shape of the input");
  plan.optional_float_result("grad_input", input);
  plan.optional_float_result("grad_weight", weight);
  plan.optional_float_result("grad_bias", {input[2]});
  // Each chunk of rows has sums of its own, for each tap and for the bias.
  const std::int64_t rows = input[0] * input[1];
  const std::int64_t grain = std::max<std::int64_t>(divide_up(rows, 128), 32);
  plan.set("grain", grain);
  plan.reserve_scratch((rows + (divide_up(rows, grain) + 1) * (weight[1] + 1)) * input[2]);
}

struct Convolution {
  explicit Convolution(const Call& call)
      : length(call.integers("sizes")[1]),
        rows(call.integers("sizes")[0] * length),
        channels(call.integers("sizes")[2]),
        taps(call.integers("sizes")[3]),
        dilation(call.integers("sizes")[4]),
        input(call, "input"),
        bias(call.input("bias")),
        activation(call),
        weights(taps * channels) {
    const Input given = call.input("weight");
    for (std::int64_t i = 0; i < taps * channels; ++i)
      weights[(taps - 1 - i % taps) * channels + i / taps] = given[i];
  }

  /// How many taps of a token fall inside its sequence.
  [[nodiscard]] std::int64_t reach(std::int64_t token) const {
    return std::min(taps, token / dilation + 1);
  }

  /// `sum(weights * row)` over `count` rows that are `step` apart.
  void convolve(Input row, std::int64_t step, std::int64_t count, Input addend, Output sums) const {
    simd::for_each(0, channels, [&](auto at) {
      auto total = addend ? at.load(addend) : 0.0F;
      for (std::int64_t tap = 0; tap < count; ++tap)
        total = multiply_add(at.load(row + tap * step), at.load(&weights[tap * channels]), total);
      at.store(sums, total);
    });
  }
  void convolve(std::int64_t row, float* sums) const {
    convolve(input.at(row / length, row % length), -dilation * input.strides[1],
             reach(row % length), bias, sums);
  }

  std::int64_t length;
  std::int64_t rows;
  std::int64_t channels;
  std::int64_t taps;
  std::int64_t dilation;
  Sequence input;
  Input bias;
  Activation activation;
  /// A row for each tap, from the token's own backwards.
  std::vector<float> weights;
};

void forward(const Call& call) {
  const Convolution c(call);
  const Output output = call.output("output");
  call.parallel_for(c.rows, grain_for(c.channels), [&](auto begin, auto end) {
    const Buffer sums(c.channels);
    for (auto row = begin; row < end; ++row) {
      c.convolve(row, sums.data());
      c.activation(sums.data(), c.channels, output + row * c.channels);
    }
  });
}

void backward(const Call& call) {
  const Convolution c(call);
  const Sequence upstream(call, "grad_output");
  const std::int64_t grain = call.integer("grain");
  const std::int64_t sums_size = (c.taps + 1) * c.channels;
  float* const slopes = call.scratch();
  float* const totals = slopes + c.rows * c.channels;
  call.parallel_for(c.rows, grain, [&](auto begin, auto end) {
    float* const sums = totals + (1 + begin / grain) * sums_size;
    simd::fill(sums, sums_size, 0);
    for (auto row = begin; row < end; ++row) {
      const std::int64_t batch = row / c.length;
      const std::int64_t token = row % c.length;
      float* const slope = slopes + row * c.channels;
      c.convolve(row, slope);
      c.activation(slope, c.channels, {}, slope);
      const std::int64_t reach = c.reach(token);
      simd::for_each(0, c.channels, [&](auto at) {
        const auto gradient = at.load(slope) * at.load(upstream.at(batch, token));
        at.store(slope, gradient);
        at.store(sums, at.load(sums) + gradient);
        for (std::int64_t tap = 0; tap < reach; ++tap) {
          float* const sum = sums + (1 + tap) * c.channels;
          at.store(sum, multiply_add(gradient, at.load(c.input.at(batch, token - tap * c.dilation)),
                                     at.load(sum)));
        }
      });
    }
  });

  add_rows(call, totals + sums_size, divide_up(c.rows, grain), sums_size, totals);
  if (const Output bias = call.output("grad_bias")) simd::copy(totals, c.channels, bias);
  const Output weight = call.output("grad_weight");
  for (std::int64_t i = 0; weight && i < c.taps * c.channels; ++i)
    weight.set(i, totals[(c.taps - i % c.taps) * c.channels + i / c.taps]);
  const Output input = call.output("grad_input");
  call.parallel_for(input ? c.rows : 0, grain_for(c.channels), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      c.convolve(slopes + row * c.channels, c.dilation * c.channels,
                 c.reach(c.length - 1 - row % c.length), {}, input + row * c.channels);
    }
  });
}

const Registration kForward("causal_conv1d", {.version = 1, .plan = plan_forward, .run = forward});
const Registration kBackward("causal_conv1d_backward",
                             {.version = 1, .plan = plan_backward, .run = backward});

}  // namespace
}  // namespace wholeop::kernels::scans
