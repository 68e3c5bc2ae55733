// Finds the tensors that a small op's autograd node saved. The caller holds the Lock.
#pragma once

#include <ATen/core/function_schema.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "device/raising/step.h"

namespace wholeop::device::raising {

/// A call of a watched op that has just returned.
struct Returned {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;
  c10::ArrayRef<c10::IValue> results;
};

/// `node` is the one that autograd made for the call.
c10::SmallVector<Kept, 2> kept_by(const torch::autograd::Node& node, const Returned& call);

}  // namespace wholeop::device::raising
