// The update of one parameter, in place and in one pass. The order of the operations is that of
// torch.optim.

#include <cmath>
#include <initializer_list>

#include "targets/cpu/kernels/entries/optimizers/updates.h"
#include "targets/cpu/kernels/float_mode.h"

namespace wholeop::kernels::optimizers {
namespace {

using Names = std::initializer_list<const char*>;

/// The operands are the parameter, its gradient, `state`, `optional_state`, and the `scalars`.
void plan_update(Plan& plan, Names state, Names optional_state, Names scalars) {
  const ir::Shape shape = plan.floats("param");
  plan.floats("grad", shape);
  for (const char* name : state) plan.floats(name, shape);
  for (const char* name : optional_state) plan.optional_floats(name, shape);
  for (const char* name : scalars) plan.operand(name, {ir::DType::F32, {}});
  for (const char* name : {"grad_scale", "found_inf"}) {
    if (plan.has(name)) plan.operand(name, {ir::DType::F32, {}});
  }
  plan_overwrite(plan, "param", shape);
  for (const char* name : state) plan_overwrite(plan, name, shape);
  for (const char* name : optional_state) {
    if (plan.has(name)) plan_overwrite(plan, name, shape);
  }
  if (plan.gives("grad")) plan_overwrite(plan, "grad", shape);
  plan.set("elements", ir::element_count(shape));
}

void plan_adam_as(Plan& plan, bool is_decoupled, bool maximizes) {
  plan_update(plan, {"exp_avg", "exp_avg_sq"}, {"max_exp_avg_sq"},
              {"lr", "beta1", "beta2", "eps", "weight_decay", "step", "one_minus_beta1",
               "one_minus_beta2"});
  plan.set("is_decoupled", is_decoupled);
  plan.set("maximize", maximizes);
}

void plan_adamw(Plan& plan) { plan_adam_as(plan, true, false); }

void plan_adam(Plan& plan) {
  plan_adam_as(plan, plan.attribute("decoupled_weight_decay").as<bool>(),
               plan.attribute("maximize").as<bool>());
}

void plan_sgd(Plan& plan) {
  plan_update(plan, {}, {"momentum_buffer"},
              {"lr", "momentum", "dampening", "weight_decay", "one_minus_dampening"});
  for (const char* name : {"nesterov", "maximize", "is_first_step"}) plan.pass(name);
}

void plan_rmsprop(Plan& plan) {
  plan_update(plan, {"square_avg"}, {"grad_avg", "momentum_buffer"},
              {"lr", "alpha", "eps", "weight_decay", "momentum", "one_minus_alpha"});
  plan.pass("maximize");
}

/// 1 - beta^count, from whichever of beta and its complement has more of its digits.
double bias_correction(double beta, double rest, double count) {
  return -std::expm1(count * (rest < 0.5 ? std::log1p(-rest) : std::log(beta)));
}

/// Calls `update(at, parameter, direction)` for the new parameter. The direction is the gradient,
/// unscaled, of what is to be made smaller, with an L2 penalty of `penalty`.
void step(const Call& call, float penalty, auto update) {
  // Every result is an operand's own memory, so a skipped step has nothing to do.
  if (scalar(call, "found_inf") == 1) return;
  const auto scale = static_cast<float>(scalar(call, "grad_scale", 1));
  const float sign = call.flag("maximize") ? -1 : 1;
  const Input gradients = call.input("grad");
  const Output unscaled = call.output("grad");
  const Output parameters = call.output("param");
  const std::int64_t count = call.integer("elements");
  call.parallel_for(count, shared_grain(call, count), [&](auto begin, auto end) {
    simd::stream(begin, end, [=](auto at) {
      const auto parameter = at.load(parameters);
      auto gradient = at.load(gradients);
      if (scale != 1) gradient = gradient / scale;
      if (unscaled) at.store(unscaled, gradient);
      gradient = gradient * sign;
      if (penalty != 0) gradient = multiply_add(parameter, penalty, gradient);
      at.store(parameters, update(at, parameter, gradient));
    });
  });
}

void adam(const Call& call) {
  const double learning_rate = scalar(call, "lr");
  const double weight_decay = scalar(call, "weight_decay");
  const double count = scalar(call, "step");
  const bool is_decoupled = call.flag("is_decoupled");
  const auto epsilon = static_cast<float>(scalar(call, "eps"));
  const auto decay = static_cast<float>(is_decoupled ? 1 - learning_rate * weight_decay : 1);
  const auto gradient_share = static_cast<float>(scalar(call, "one_minus_beta1"));
  const auto square_kept = static_cast<float>(scalar(call, "beta2"));
  const auto square_share = static_cast<float>(scalar(call, "one_minus_beta2"));
  const auto step_size = static_cast<float>(
      learning_rate / bias_correction(scalar(call, "beta1"), gradient_share, count));
  // A second division for each element would make the divider, not memory, the limit.
  const auto correction =
      static_cast<float>(1 / std::sqrt(bias_correction(square_kept, square_share, count)));

  const Output averages = call.output("exp_avg");
  const Output squares = call.output("exp_avg_sq");
  const Output largest = call.output("max_exp_avg_sq");
  // The root of a denormal is up to 1e-19, which counts beside a smaller epsilon than this.
  const FlushedDenormals flushed(epsilon > 1e-16F);
  step(call, static_cast<float>(is_decoupled ? 0 : weight_decay),
       [=](auto at, const auto& parameter, const auto& gradient) {
         const auto average = lerp(at.load(averages), gradient, gradient_share);
         auto square = at.load(squares) * square_kept + square_share * gradient * gradient;
         at.store(averages, average);
         at.store(squares, square);
         if (largest) {
           square = larger_or_nan(at.load(largest), square);
           at.store(largest, square);
         }
         return parameter * decay - step_size * average / (sqrt(square) * correction + epsilon);
       });
}

void sgd(const Call& call) {
  const auto learning_rate = static_cast<float>(scalar(call, "lr"));
  const auto momentum = static_cast<float>(scalar(call, "momentum"));
  const auto share = static_cast<float>(scalar(call, "one_minus_dampening"));
  const bool is_nesterov = call.flag("nesterov");
  const bool is_first_step = call.flag("is_first_step");
  const Output buffers = call.output("momentum_buffer");
  // With no gradient, momentum decays to a denormal and stays there.
  const FlushedDenormals flushed(momentum != 0);
  step(call, static_cast<float>(scalar(call, "weight_decay")),
       [=](auto at, const auto& parameter, auto direction) {
         if (buffers) {
           const auto buffer = is_first_step
                                   ? direction
                                   : multiply_add(direction, share, at.load(buffers) * momentum);
           at.store(buffers, buffer);
           direction = is_nesterov ? multiply_add(buffer, momentum, direction) : buffer;
         }
         return multiply_add(direction, -learning_rate, parameter);
       });
}

void rmsprop(const Call& call) {
  const auto single = [&](const char* name) { return static_cast<float>(scalar(call, name)); };
  const float learning_rate = single("lr");
  const float kept = single("alpha");
  const float share = single("one_minus_alpha");
  const float epsilon = single("eps");
  const float momentum = single("momentum");
  const Output squares = call.output("square_avg");
  const Output averages = call.output("grad_avg");
  const Output buffers = call.output("momentum_buffer");
  const FlushedDenormals flushed(epsilon > 1e-16F);
  step(call, single("weight_decay"), [=](auto at, const auto& parameter, const auto& gradient) {
    auto square = at.load(squares) * kept + share * gradient * gradient;
    at.store(squares, square);
    if (averages) {
      const auto average = lerp(at.load(averages), gradient, share);
      at.store(averages, average);
      square = square - average * average;
    }
    auto direction = gradient / (sqrt(square) + epsilon);
    if (buffers) {
      direction = at.load(buffers) * momentum + direction;
      at.store(buffers, direction);
    }
    return multiply_add(direction, -learning_rate, parameter);
  });
}

const Registration kRmsprop("rmsprop", {.version = 1, .plan = plan_rmsprop, .run = rmsprop});
const Registration kAdamw("adamw", {.version = 2, .plan = plan_adamw, .run = adam});
const Registration kAdam("adam", {.version = 2, .plan = plan_adam, .run = adam});
const Registration kSgd("sgd", {.version = 2, .plan = plan_sgd, .run = sgd});

}  // namespace
}  // namespace wholeop::kernels::optimizers
