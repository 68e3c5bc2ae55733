// The activations that larger ops contain.
#pragma once

#include <string_view>

#include "ops/context.h"

namespace wholeop::ops {

struct Activated {
  Value value;
  Value slope;
};

Value gelu(Value x, bool uses_tanh);
Value gelu_slope(Value x, bool uses_tanh);

/// `name` is "identity", "relu", "relu2" (its square), "silu", "gelu" or "gelu_tanh".
Activated activate(std::string_view name, Value x);

}  // namespace wholeop::ops
