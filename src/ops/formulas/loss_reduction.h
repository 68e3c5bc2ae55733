// The `reduction` argument of losses.
#pragma once

#include <cstdint>
#include <string>

#include "ops/context.h"

namespace wholeop::ops {

enum class Reduction : std::uint8_t { None, Mean, Sum };

inline Reduction reduction_of(Context& op) {
  const std::string& name = op.text("reduction");
  if (name == "none") return Reduction::None;
  return name == "mean" ? Reduction::Mean : Reduction::Sum;
}

inline Value reduced_loss(Context& op, Value losses) {
  const Reduction reduction = reduction_of(op);
  const Dims dims = ir::dims_between(0, reduction == Reduction::None ? 0 : losses.rank());
  return reduction == Reduction::Mean ? mean(losses, dims) : sum(losses, dims);
}

/// The gradient of each of `count` losses, from `grad_output`.
inline Value unreduced_gradient(Context& op, std::int64_t count) {
  const Value grad = op.tensor("grad_output");
  return reduction_of(op) == Reduction::Mean ? grad / static_cast<double>(count) : grad;
}

}  // namespace wholeop::ops
