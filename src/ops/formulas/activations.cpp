#include "ops/formulas/activations.h"

#include <numbers>
#include <stdexcept>
#include <string>

#include "ops/formulas/common.h"

namespace wholeop::ops {
namespace {

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715;

Value gelu_tanh(Value x) { return tanh(kRootTwoOverPi * (x + kCubic * (x * x * x))); }

}  // namespace

Value gelu(Value x, bool uses_tanh) {
  return 0.5 * x * (1 + (uses_tanh ? gelu_tanh(x) : erf(x * kRootHalf)));
}

Value gelu_slope(Value x, bool uses_tanh) {
  if (uses_tanh) {
    const Value t = gelu_tanh(x);
    const Value inner_slope = kRootTwoOverPi * (1 + 3 * kCubic * (x * x));
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope;
  }
  const Value density = kRootTwoOverPi / 2 * exp(-0.5 * (x * x));
  return 0.5 * (1 + erf(x * kRootHalf)) + x * density;
}

Activated activate(std::string_view name, Value x) {
  if (name == "identity") return {x, scalar_like(x, 1.0)};
  if (name == "relu") return {maximum(x, 0), convert(~(x <= 0), x.dtype())};
  if (name == "relu2") return {maximum(x, 0) * maximum(x, 0), 2 * maximum(x, 0)};
  if (name == "gelu" || name == "gelu_tanh")
    return {gelu(x, name != "gelu"), gelu_slope(x, name != "gelu")};
  if (name != "silu") throw std::invalid_argument("no activation is named " + std::string(name));
  const Value s = logistic(x);
  return {x * s, s * (1 + x * (1 - s))};
}

}  // namespace wholeop::ops
