// Optimizer updates, one composite for each parameter, and GradScaler's two ops.
//
// Hyperparameters are float32, since not every backend has float64, unless the parameter is
// float64. Of `1 - 0.999`, float32 would keep only four digits, so each such difference is an
// operand of its own, which is taken before rounding.
#include <limits>
#include <string>

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

/// log(beta), from whichever of beta and its complement has more of its digits.
Value log_of(Context& op, const std::string& beta) {
  const Value rest = op.tensor("one_minus_" + beta);
  return select(rest < 0.5, log1p(-rest), log(op.tensor(beta)));
}

Value is_finite(Value x) { return abs(x) < std::numeric_limits<double>::infinity(); }

Value unscaled_grad(Context& op) {
  return op.has("grad_scale") ? op.tensor("grad") / op.tensor("grad_scale") : op.tensor("grad");
}

/// The gradient of what is to be made smaller.
Value descent_grad(Context& op) {
  return op.flag("maximize") ? -unscaled_grad(op) : unscaled_grad(op);
}

/// With no decay the gradient stays as it is, even beside an infinite parameter.
Value with_l2_penalty(Context& op, Value grad) {
  const Value decay = op.tensor("weight_decay");
  return select(equal(decay, 0), grad, grad + op.tensor("param") * decay);
}

Value decayed_param(Context& op) {
  return op.tensor("param") * (1 - op.tensor("lr") * op.tensor("weight_decay"));
}

/// The entry's results in order, each of which keeps its old value if the step is skipped.
Results unless_skipped(Context& op, Values updated) {
  if (!op.has("found_inf")) return updated;
  const Value is_skipped = equal(op.raw("found_inf"), 1);
  const std::vector<std::string>& names = op.call().entry->traits.result_names;
  for (size_t i = 0; i < names.size(); ++i) {
    if (op.gives(names[i])) updated[i] = select(is_skipped, op.tensor(names[i]), updated[i]);
  }
  return updated;
}

struct Moments {
  Value average;
  Value square;
};

Moments adam_moments(Context& op, Value grad) {
  return {
      lerp(op.tensor("exp_avg"), grad, op.tensor("one_minus_beta1")),
      op.tensor("exp_avg_sq") * op.tensor("beta2") + op.tensor("one_minus_beta2") * grad * grad};
}

/// What is taken from the parameter.
Value adam_step(Context& op, Value average, Value square) {
  const auto correction = [&](const std::string& beta) {
    return -expm1(op.tensor("step") * log_of(op, beta));
  };
  const Value denominator = sqrt(square) / sqrt(correction("beta2")) + op.tensor("eps");
  return op.tensor("lr") / correction("beta1") * average / denominator;
}

}  // namespace

WHOLEOP_SPECIFY(adamw, R"(
One update of AdamW, for one parameter.

exp_avg = exp_avg + one_minus_beta1 * (grad - exp_avg)
exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad**2
mean = exp_avg / (1 - (1 - one_minus_beta1) ** step)
square = exp_avg_sq / (1 - (1 - one_minus_beta2) ** step)
param = param * (1 - lr * weight_decay) - lr * mean / (sqrt(square) + eps)

param, grad, exp_avg, exp_avg_sq: The parameter, its gradient, and the two moments.
lr, beta1, beta2, eps, weight_decay: Scalars, in float32 unless the parameter is float64.
step: The number of updates, with this one.
one_minus_beta1, one_minus_beta2: These scalars were subtracted before rounding.
-> param, exp_avg, exp_avg_sq: The new values.

shape(param) == shape(grad) == shape(exp_avg) == shape(exp_avg_sq)
)");
WHOLEOP_COMPOSITE(adamw, 2,
                  .signature =
                      "(param, grad, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, weight_decay, "
                      "step, one_minus_beta1, one_minus_beta2){} -> (param, exp_avg, exp_avg_sq)",
                  .splits = split_anywhere) {
  const auto [average, square] = adam_moments(op, op.tensor("grad"));
  return {decayed_param(op) - adam_step(op, average, square), average, square};
}

WHOLEOP_SPECIFY(adam, R"(
One update of any form of Adam, for one parameter. Nothing changes if `found_inf` is 1.

if found_inf != 1:
    grad = grad / default(grad_scale, 1)
    g = -grad if maximize else grad
    if decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    elif weight_decay != 0:
        g = g + weight_decay * param
    exp_avg = exp_avg + one_minus_beta1 * (g - exp_avg)
    square = exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * g**2
    if max_exp_avg_sq is not None:
        square = max_exp_avg_sq = maximum(max_exp_avg_sq, square)
    mean = exp_avg / (1 - (1 - one_minus_beta1) ** step)
    param = param - lr * mean / (sqrt(square / (1 - (1 - one_minus_beta2) ** step)) + eps)

param, grad, exp_avg, exp_avg_sq: The parameter, its gradient, and the two moments.
max_exp_avg_sq: For AMSGrad, the largest second moment so far.
lr, beta1, beta2, eps, weight_decay, step, one_minus_beta1, one_minus_beta2: As in `adamw`.
grad_scale, found_inf: The scalars of a `GradScaler`.
decoupled_weight_decay: Whether the decay is AdamW's.
maximize: Whether to climb.
-> param, exp_avg, exp_avg_sq, max_exp_avg_sq: The new values.
-> grad: The unscaled gradient, if there is a `grad_scale`.

shape(param) == shape(grad) == shape(exp_avg) == shape(exp_avg_sq)
)");
WHOLEOP_COMPOSITE(adam, 2,
                  .signature =
                      "(param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq?, lr, beta1, beta2, eps, "
                      "weight_decay, step, one_minus_beta1, one_minus_beta2, grad_scale?, "
                      "found_inf?){decoupled_weight_decay: bool, "
                      "maximize: bool} -> (param, exp_avg, exp_avg_sq, max_exp_avg_sq, grad)",
                  .result_names = {"param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "grad"},
                  .splits = split_anywhere) {
  const bool is_decoupled = op.flag("decoupled_weight_decay");
  const Value grad = descent_grad(op);
  const auto [average, square] = adam_moments(op, is_decoupled ? grad : with_l2_penalty(op, grad));
  const Value largest =
      op.has("max_exp_avg_sq") ? maximum(op.tensor("max_exp_avg_sq"), square) : square;
  const Value param = is_decoupled ? decayed_param(op) : op.tensor("param");
  return unless_skipped(
      op, {param - adam_step(op, average, largest), average, square, largest, unscaled_grad(op)});
}

WHOLEOP_SPECIFY(sgd, R"(
One update of SGD, for one parameter. Nothing changes if `found_inf` is 1.

if found_inf != 1:
    grad = grad / default(grad_scale, 1)
    g = -grad if maximize else grad
    if weight_decay != 0:
        g = g + weight_decay * param
    if momentum_buffer is not None:
        damped = momentum * momentum_buffer + one_minus_dampening * g
        momentum_buffer = g if is_first_step else damped
        g = g + momentum * momentum_buffer if nesterov else momentum_buffer
    param = param - lr * g

param, grad, momentum_buffer: The parameter, its gradient, and its momentum if it has any.
lr, momentum, dampening, weight_decay: Scalars, in float32 unless the parameter is float64.
one_minus_dampening: This scalar was subtracted before rounding.
grad_scale, found_inf: The scalars of a `GradScaler`.
nesterov: Whether the momentum looks ahead.
maximize: Whether to climb.
is_first_step: Whether the buffer has no value yet.
-> param, momentum_buffer: The new values.
-> grad: The unscaled gradient, if there is a `grad_scale`.

shape(param) == shape(grad)
)");
WHOLEOP_COMPOSITE(
    sgd, 2,
    .signature =
        "(param, grad, momentum_buffer?, lr, momentum, dampening, weight_decay, "
        "one_minus_dampening, grad_scale?, found_inf?){nesterov: bool, maximize: bool, "
        "is_first_step: bool} -> (param, momentum_buffer, grad)",
    .result_names = {"param", "momentum_buffer", "grad"}, .splits = split_anywhere) {
  // These matter only with a buffer, and the first step does not read the buffer.
  op.ignore({"momentum_buffer", "momentum", "dampening", "one_minus_dampening", "nesterov",
             "is_first_step"});
  Value direction = with_l2_penalty(op, descent_grad(op));
  Value buffer = direction;
  if (op.has("momentum_buffer")) {
    const Value momentum = op.tensor("momentum");
    if (!op.flag("is_first_step")) {
      buffer =
          op.tensor("momentum_buffer") * momentum + direction * op.tensor("one_minus_dampening");
    }
    direction = op.flag("nesterov") ? direction + buffer * momentum : buffer;
  }
  return unless_skipped(
      op, {op.tensor("param") - direction * op.tensor("lr"), buffer, unscaled_grad(op)});
}

// `grad_scale` and `found_inf` are as for `adam`.
WHOLEOP_COMPOSITE(adagrad, 1,
                  .signature =
                      "(param, grad, state_sum, lr, lr_decay, eps, weight_decay, step, "
                      "grad_scale?, found_inf?){maximize: bool} -> (param, state_sum, grad)",
                  .result_names = {"param", "state_sum", "grad"}) {
  const Value grad = with_l2_penalty(op, descent_grad(op));
  const Value total = op.tensor("state_sum") + grad * grad;
  const Value rate = op.tensor("lr") / (1 + (op.tensor("step") - 1) * op.tensor("lr_decay"));
  const Value step = rate * grad / (sqrt(total) + op.tensor("eps"));
  return unless_skipped(op, {op.tensor("param") - step, total, unscaled_grad(op)});
}

WHOLEOP_COMPOSITE(amp_unscale, 1,
                  .signature = "(grad, found_inf, inv_scale){} -> (grad, found_inf)") {
  const Value grad = op.tensor("grad");
  const Value all_finite = reduce("and", is_finite(grad), ir::dims_between(0, grad.rank()));
  return {grad * op.tensor("inv_scale"), select(all_finite, op.raw("found_inf"), 1)};
}

WHOLEOP_COMPOSITE(amp_update_scale, 1,
                  .signature =
                      "(scale, growth_tracker, found_inf){growth_factor: f64, backoff_factor: f64, "
                      "growth_interval: i64} -> (scale, growth_tracker)") {
  const Value scale = op.raw("scale");
  const auto scaled_by = [&](std::string_view factor) { return scale * op.number(factor); };
  const Value overflowed = not_equal(op.raw("found_inf"), 0);
  const Value streak = convert(op.raw("growth_tracker"), DType::I64) + 1;
  const Value is_due = equal(streak, scalar_like(streak, op.integer("growth_interval")));
  const Value grown = scaled_by("growth_factor");
  return {select(overflowed, scaled_by("backoff_factor"),
                 select(is_due & is_finite(grown), grown, scale)),
          select(overflowed | is_due, 0, streak)};
}

}  // namespace wholeop::ops
