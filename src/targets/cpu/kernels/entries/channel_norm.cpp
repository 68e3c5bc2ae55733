// Batch and group normalisation, and their gradients. The input is batch x channels x plane.

#include <cmath>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

struct Sizes {
  std::int64_t batch;
  std::int64_t channels;
  std::int64_t plane;

  explicit Sizes(const Call& call) : Sizes(call.integers("sizes")) {}
  explicit Sizes(std::span<const std::int64_t> sizes)
      : batch(sizes[0]), channels(sizes[1]), plane(sizes[2]) {}

  /// All the elements of a channel.
  [[nodiscard]] Runs channel() const { return {plane, batch, channels * plane}; }
};

ir::Shape plan_planes(Plan& plan, const char* first) {
  ir::Shape shape = plan.floats(first);
  require(shape.size() >= 2 && ir::element_count(shape) > 0, "the input has no channels");
  const std::int64_t plane = ir::element_count({shape.begin() + 2, shape.end()});
  require(plane >= 4, "XLA is faster with under 4 elements for each sample and channel");
  plan.set("sizes", ir::dense_array({shape[0], shape[1], plane}));
  return shape;
}

/// output = (x - mean) * scale + shift. It fetches the input of the next statistic, which lies
/// `next` elements on.
[[gnu::flatten]] void normalize(Input x, const Runs& runs, float mean, float scale, float shift,
                                Output output, std::int64_t next) {
  for (std::int64_t run = 0; run < runs.count; ++run) {
    simd::for_each(run * runs.stride, run * runs.stride + runs.length, [=](auto at) {
      at.fetch(x + next);
      at.store(output, multiply_add(at.load(x) - mean, scale, shift));
    });
  }
}

/// The gradient of a normalised input is `gradient * scale - (x - mean) * slope - offset`.
struct Slopes {
  float mean;
  float scale;
  float slope;
  float offset;
};

[[gnu::flatten]] void differentiate(Input gradient, Input x, const Runs& runs, const Slopes& slopes,
                                    Output result, std::int64_t next) {
  for (std::int64_t run = 0; run < runs.count; ++run) {
    simd::for_each(run * runs.stride, run * runs.stride + runs.length, [=](auto at) {
      at.fetch(gradient + next);
      at.fetch(x + next);
      at.store(result, at.load(gradient) * slopes.scale -
                           multiply_add(at.load(x) - slopes.mean, slopes.slope, slopes.offset));
    });
  }
}

float or_else(Input values, std::int64_t index, float absent) {
  return values ? values[index] : absent;
}

void plan_batch_norm(Plan& plan) {
  const ir::Shape shape = plan_planes(plan, "input");
  // XLA fuses that with the ops around it.
  require(plan.attribute("training").as<bool>(), "in evaluation it is one multiply and add");
  for (const char* name : {"weight", "bias", "running_mean", "running_var"})
    plan.optional_floats(name, {shape[1]});
  plan.float_result("output", shape);
  for (const char* name : {"save_mean", "save_invstd"}) plan.float_result(name, {shape[1]});
  for (const char* name : {"running_mean", "running_var"}) {
    if (plan.has(name)) plan.float_result(name, {shape[1]});
  }
  plan.pass("momentum");
  plan.pass("eps");
}

void batch_norm(const Call& call) {
  const Sizes sizes(call);
  const double momentum = call.real("momentum");
  const double epsilon = call.real("eps");
  const Input input = call.input("input");
  const Input weight = call.input("weight");
  const Input bias = call.input("bias");
  const Input old_means = call.input("running_mean");
  const Input old_variances = call.input("running_var");
  const Output output = call.output("output");
  const Output means = call.output("save_mean");
  const Output scales = call.output("save_invstd");
  const Output new_means = call.output("running_mean");
  const Output new_variances = call.output("running_var");
  const auto count = static_cast<double>(sizes.batch * sizes.plane);

  call.parallel_for(
      sizes.channels, grain_for(sizes.batch * sizes.plane), [=](auto begin, auto end) {
        for (auto channel = begin; channel < end; ++channel) {
          const std::int64_t first = channel * sizes.plane;
          const auto [mean, variance] = moments_of(input + first, sizes.channel());
          const auto scale = static_cast<float>(1 / std::sqrt(variance + epsilon));
          means.set(channel, mean);
          scales.set(channel, scale);
          const auto follow = [&](Input old, double now, Output updated) {
            if (old)
              updated.set(channel,
                          static_cast<float>(momentum * now + (1 - momentum) * old[channel]));
          };
          follow(old_means, mean, new_means);
          follow(old_variances, variance * count / (count - 1), new_variances);
          normalize(input + first, sizes.channel(), mean, scale * or_else(weight, channel, 1),
                    or_else(bias, channel, 0), output + first, sizes.plane);
        }
      });
}

void plan_parameter_gradients(Plan& plan, const ir::Shape& shape) {
  plan.optional_float_result("grad_input", shape);
  plan.may_alias("grad_input", "gradient");
  plan.optional_float_result("grad_weight", {shape[1]});
  plan.optional_float_result("grad_bias", {shape[1]});
}

void plan_batch_norm_backward(Plan& plan) {
  const ir::Shape shape = plan_planes(plan, "gradient");
  const bool is_training = plan.attribute("training").as<bool>();
  plan.floats("input", shape);
  for (const char* name : {"weight", "running_mean", "running_var"})
    plan.optional_floats(name, {shape[1]});
  // In evaluation these two are empty.
  for (const char* name : {"save_mean", "save_invstd"}) {
    if (plan.has(name))
      plan.floats(name, is_training ? ir::Shape{shape[1]} : plan.next_operand().shape);
  }
  require(is_training ? plan.has("save_mean") && plan.has("save_invstd")
                      : plan.has("running_mean") && plan.has("running_var"),
          "the statistics are missing");
  plan_parameter_gradients(plan, shape);
  plan.pass("training");
  plan.pass("eps");
}

void batch_norm_backward(const Call& call) {
  const Sizes sizes(call);
  const bool is_training = call.flag("training");
  const double epsilon = call.real("eps");
  const Input gradient = call.input("gradient");
  const Input input = call.input("input");
  const Input weight = call.input("weight");
  const Input means = call.input(is_training ? "save_mean" : "running_mean");
  const Input spreads = call.input(is_training ? "save_invstd" : "running_var");
  const Output input_gradient = call.output("grad_input");
  const Output weight_gradient = call.output("grad_weight");
  const Output bias_gradient = call.output("grad_bias");
  const auto count = static_cast<float>(sizes.batch * sizes.plane);

  call.parallel_for(
      sizes.channels, grain_for(sizes.batch * sizes.plane), [=](auto begin, auto end) {
        for (auto channel = begin; channel < end; ++channel) {
          const std::int64_t first = channel * sizes.plane;
          const float mean = means[channel];
          const float rstd = is_training
                                 ? spreads[channel]
                                 : static_cast<float>(1 / std::sqrt(spreads[channel] + epsilon));
          const auto [total, along] =
              project(gradient + first, input + first, mean, sizes.channel());
          if (weight_gradient) weight_gradient.set(channel, along * rstd);
          if (bias_gradient) bias_gradient.set(channel, total);
          if (!input_gradient) continue;
          const float scale = rstd * or_else(weight, channel, 1);
          if (is_training) {
            differentiate(gradient + first, input + first, sizes.channel(),
                          {mean, scale, along * rstd / count * rstd * scale, total / count * scale},
                          input_gradient + first, sizes.plane);
          } else {
            normalize(gradient + first, sizes.channel(), 0, scale, 0, input_gradient + first,
                      sizes.plane);
          }
        }
      });
}

/// Gives the shape of the statistics.
ir::Shape plan_groups(Plan& plan, const ir::Shape& shape) {
  const auto groups = plan.attribute("num_groups").as<std::int64_t>();
  require(groups > 0 && shape[1] % groups == 0, "the groups do not divide the channels");
  plan.pass("num_groups");
  return {shape[0], groups};
}

void plan_group_norm(Plan& plan) {
  const ir::Shape shape = plan_planes(plan, "input");
  const ir::Shape statistic = plan_groups(plan, shape);
  for (const char* name : {"weight", "bias"}) plan.optional_floats(name, {shape[1]});
  plan.float_result("output", shape);
  for (const char* name : {"mean", "rstd"}) plan.float_result(name, statistic);
  plan.pass("eps");
}

void group_norm(const Call& call) {
  const Sizes sizes(call);
  const std::int64_t groups = call.integer("num_groups");
  const std::int64_t members = sizes.channels / groups;
  const double epsilon = call.real("eps");
  const Input input = call.input("input");
  const Input weight = call.input("weight");
  const Input bias = call.input("bias");
  const Output output = call.output("output");
  const Output means = call.output("mean");
  const Output scales = call.output("rstd");

  call.parallel_for(
      sizes.batch * groups, grain_for(members * sizes.plane), [=](auto begin, auto end) {
        for (auto group = begin; group < end; ++group) {
          const auto [mean, variance] =
              moments_of(input + group * members * sizes.plane, {members * sizes.plane});
          const auto scale = static_cast<float>(1 / std::sqrt(variance + epsilon));
          means.set(group, mean);
          scales.set(group, scale);
          for (auto plane = group * members; plane < (group + 1) * members; ++plane) {
            const std::int64_t channel = plane % sizes.channels;
            normalize(input + plane * sizes.plane, {sizes.plane}, mean,
                      scale * or_else(weight, channel, 1), or_else(bias, channel, 0),
                      output + plane * sizes.plane, members * sizes.plane);
          }
        }
      });
}

void plan_group_norm_backward(Plan& plan) {
  const ir::Shape shape = plan_planes(plan, "gradient");
  const ir::Shape statistic = plan_groups(plan, shape);
  plan.floats("input", shape);
  for (const char* name : {"mean", "rstd"}) plan.floats(name, statistic);
  plan.optional_floats("weight", {shape[1]});
  plan_parameter_gradients(plan, shape);
  plan.reserve_scratch(2 * shape[0] * shape[1]);
}

void group_norm_backward(const Call& call) {
  const Sizes sizes(call);
  const std::int64_t groups = call.integer("num_groups");
  const std::int64_t members = sizes.channels / groups;
  const Input gradient = call.input("gradient");
  const Input input = call.input("input");
  const Input means = call.input("mean");
  const Input scales = call.input("rstd");
  const Input weight = call.input("weight");
  const Output input_gradient = call.output("grad_input");
  // Each sample's share of the parameters' gradients.
  float* weight_shares = call.scratch();
  float* bias_shares = weight_shares + sizes.batch * sizes.channels;
  const auto count = static_cast<float>(members * sizes.plane);

  call.parallel_for(
      sizes.batch * groups, grain_for(members * sizes.plane), [=](auto begin, auto end) {
        for (auto group = begin; group < end; ++group) {
          const float mean = means[group];
          const float rstd = scales[group];
          double slope = 0;
          double offset = 0;
          for (auto plane = group * members; plane < (group + 1) * members; ++plane) {
            const std::int64_t first = plane * sizes.plane;
            const auto [total, along] =
                project(gradient + first, input + first, mean, {sizes.plane});
            weight_shares[plane] = along * rstd;
            bias_shares[plane] = total;
            slope += or_else(weight, plane % sizes.channels, 1) * along * rstd / count;
            offset += or_else(weight, plane % sizes.channels, 1) * total / count;
          }
          for (auto plane = group * members; input_gradient && plane < (group + 1) * members;
               ++plane) {
            const std::int64_t first = plane * sizes.plane;
            differentiate(
                gradient + first, input + first, {sizes.plane},
                {mean, rstd * or_else(weight, plane % sizes.channels, 1),
                 static_cast<float>(slope * rstd * rstd), static_cast<float>(offset * rstd)},
                input_gradient + first, members * sizes.plane);
          }
        }
      });
  if (const Output result = call.output("grad_weight"))
    add_rows(call, weight_shares, sizes.batch, sizes.channels, result);
  if (const Output result = call.output("grad_bias"))
    add_rows(call, bias_shares, sizes.batch, sizes.channels, result);
}

const Registration kBatch("batch_norm", {.version = 1, .plan = plan_batch_norm, .run = batch_norm});
const Registration kBatchBackward("batch_norm_backward", {.version = 2,
                                                          .plan = plan_batch_norm_backward,
                                                          .run = batch_norm_backward,
                                                          .plans_empty_tensors = true});
const Registration kGroup("group_norm", {.version = 2, .plan = plan_group_norm, .run = group_norm});
const Registration kGroupBackward("group_norm_backward", {.version = 2,
                                                          .plan = plan_group_norm_backward,
                                                          .run = group_norm_backward});

}  // namespace
}  // namespace wholeop::kernels
