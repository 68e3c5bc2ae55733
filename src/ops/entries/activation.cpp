// Activation functions and their gradients.
#include <numbers>

#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {
namespace {

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715;

bool uses_tanh(Context& op) { return op.attribute("approximate").as<std::string>() == "tanh"; }

Value gelu_tanh(Value x) { return tanh(kRootTwoOverPi * (x + kCubic * (x * x * x))); }

}  // namespace

WHOLEOP_COMPOSITE(gelu, 1) {
  const Value x = op.tensor("self");
  return 0.5 * x * (1 + (uses_tanh(op) ? gelu_tanh(x) : erf(x * kRootHalf)));
}

WHOLEOP_COMPOSITE(gelu_backward, 1) {
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("self");
  if (uses_tanh(op)) {
    const Value t = gelu_tanh(x);
    const Value inner_slope = kRootTwoOverPi * (1 + 3 * kCubic * (x * x));
    return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope);
  }
  const Value density = kRootTwoOverPi / 2 * exp(-0.5 * (x * x));
  return grad * (0.5 * (1 + erf(x * kRootHalf)) + x * density);
}

WHOLEOP_COMPOSITE(silu, 1) {
  const Value x = op.tensor("self");
  return x * logistic(x);
}

WHOLEOP_COMPOSITE(silu_backward, 1) {
  const Value x = op.tensor("self");
  const Value s = logistic(x);
  return op.tensor("grad_output") * s * (1 + x * (1 - s));
}

WHOLEOP_COMPOSITE(relu, 1) { return maximum(op.tensor("self"), 0); }

// Autograd gives this for relu too.
WHOLEOP_COMPOSITE(threshold_backward, 1) {
  return select(op.tensor("self") <= op.tensor("threshold"), 0, op.tensor("grad_output"));
}

WHOLEOP_COMPOSITE(tanh_backward, 1) {
  const Value y = op.tensor("output");
  return op.tensor("grad_output") * (1 - y * y);
}

WHOLEOP_COMPOSITE(sigmoid_backward, 1) {
  const Value y = op.tensor("output");
  return op.tensor("grad_output") * (1 - y) * y;
}

}  // namespace wholeop::ops
