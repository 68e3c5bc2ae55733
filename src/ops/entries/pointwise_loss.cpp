// Losses that compare each element with its own target, and their gradients.
#include "ops/catalogue.h"
#include "ops/formulas/loss_reduction.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

Value error_of(Context& op) {
  const Value x = op.tensor("self");
  return x - op.tensor("target");
}

Value element_gradient(Context& op) {
  return unreduced_gradient(op, op.call().type("self").elements());
}

Value clamped(Value x, double limit) { return minimum(maximum(x, -limit), limit); }

Value weighted(Context& op, Value x) { return op.has("weight") ? x * op.tensor("weight") : x; }

/// Binary cross entropy pays no heed to dimensions of size 1.
Value shaped_like(Value x, Value like) {
  return x.elements() == like.elements() ? reshape(x, like.shape()) : x;
}

std::vector<Requirement> holds_probabilities(Context& op) {
  const auto is_probability = [](Value p) { return (p >= 0) & (p <= 1); };
  return {{is_probability(op.raw("self")), "all elements of input should be between 0 and 1"},
          {is_probability(op.raw("target")), "all elements of target should be between 0 and 1"}};
}

[[maybe_unused]] const bool kAreTidy =
    tidy_from(2, {"mse_loss", "mse_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward",
                  "huber_loss", "huber_loss_backward", "soft_margin_loss",
                  "soft_margin_loss_backward", "binary_cross_entropy",
                  "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"});

}  // namespace

WHOLEOP_SPECIFY(mse_loss, R"(
The squared error.

output = reduce((self - target) ** 2, reduction, size(self - target))

self, target: The predictions, and what they should be.
reduction: What becomes of the elements' losses.
-> output: The loss, or that of each element.

reduction in ("none", "mean", "sum")
)");
WHOLEOP_COMPOSITE(mse_loss, 2, .keeps_sizes = true) {
  const Value error = error_of(op);
  return reduced_loss(op, error * error);
}

WHOLEOP_SPECIFY(mse_loss_backward, R"(
grad_input = 2 * (self - target) * grad_output / (size(self) if reduction == "mean" else 1)
)");
WHOLEOP_COMPOSITE(mse_loss_backward, 2, .keeps_sizes = true) {
  const auto count = static_cast<double>(op.call().type("self").elements());
  const double scale = reduction_of(op) == Reduction::Mean ? 2 / count : 2;
  return scale * error_of(op) * op.tensor("grad_output");
}

WHOLEOP_COMPOSITE(smooth_l1_loss, 2, .keeps_sizes = true) {
  const Value z = abs(error_of(op));
  const double beta = op.number("beta");
  return reduced_loss(op, select(z < beta, 0.5 * z * z / beta, z - 0.5 * beta));
}

WHOLEOP_COMPOSITE(smooth_l1_loss_backward, 2, .keeps_sizes = true) {
  const Value error = error_of(op);
  const double beta = op.number("beta");
  return select(error <= -beta, -1, select(error >= beta, 1, error / beta)) * element_gradient(op);
}

WHOLEOP_COMPOSITE(huber_loss, 2, .keeps_sizes = true) {
  const Value z = abs(error_of(op));
  const double delta = op.number("delta");
  return reduced_loss(op, select(z < delta, 0.5 * z * z, delta * (z - 0.5 * delta)));
}

WHOLEOP_COMPOSITE(huber_loss_backward, 2, .keeps_sizes = true) {
  const Value slope = clamped(error_of(op), op.number("delta"));
  return slope * element_gradient(op);
}

WHOLEOP_COMPOSITE(soft_margin_loss, 2, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  return reduced_loss(op, log1p(exp(-x * op.tensor("target"))));
}

WHOLEOP_COMPOSITE(soft_margin_loss_backward, 2, .keeps_sizes = true) {
  const Value target = op.tensor("target");
  const Value e = exp(-target * op.tensor("self"));
  return -target * e / (1 + e) * element_gradient(op);
}

// The logarithms stop at -100, so that a sure and wrong answer has a finite loss.
WHOLEOP_COMPOSITE(binary_cross_entropy, 2, .keeps_sizes = true,
                  .requirements = holds_probabilities) {
  const Value x = op.tensor("self");
  const Value target = shaped_like(op.tensor("target"), x);
  const Value losses = (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100);
  return reduced_loss(op, weighted(op, losses));
}

WHOLEOP_COMPOSITE(binary_cross_entropy_backward, 2, .keeps_sizes = true) {
  constexpr double kLeastVariance = 1e-12F;
  const Value x = op.tensor("self");
  const Value error = x - shaped_like(op.tensor("target"), x);
  const Value grad = shaped_like(element_gradient(op), x);
  return weighted(op, grad * error / maximum((1 - x) * x, kLeastVariance));
}

WHOLEOP_SPECIFY(binary_cross_entropy_with_logits, R"(
The cross entropy between the sigmoid of each element and a probability.

log_chance = minimum(self, 0) - log(1 + exp(-abs(self)))
losses = (1 - target) * self - log_chance * (1 + (default(pos_weight, 1) - 1) * target)
output = reduce(losses * default(weight, 1), reduction, size(self))

self, target: The logits, and the probabilities that they should give.
weight, pos_weight: Factors of the whole loss and of its positive part, which broadcast to `self`.
reduction: What becomes of the elements' losses.
-> output: The loss, or that of each element.

shape(self) == shape(target)
reduction in ("none", "mean", "sum")
)");
WHOLEOP_COMPOSITE(binary_cross_entropy_with_logits, 2, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  const Value target = op.tensor("target");
  Value log_chance = minimum(x, 0) - log1p(exp(-abs(x)));
  if (op.has("pos_weight")) log_chance = log_chance * ((op.tensor("pos_weight") - 1) * target + 1);
  return reduced_loss(op, weighted(op, (1 - target) * x - log_chance));
}

}  // namespace wholeop::ops
