// What attention's kernels share: the calls that none takes, and what they are tried on.
#pragma once

#include "targets/cuda/kernel.h"

namespace wholeop::cuda {

constexpr std::int64_t kWidestHead = 256;

/// Models make their tensors as [batch, length, heads, width]. The kernels get and give them in
/// that order, so that XLA can cancel the transposes.
inline Value by_position(Value x) { return transpose(x, {0, 2, 1, 3}); }

std::string_view objection_to_shapes(const ops::Call& call);

/// For the forward and the backward op alike.
Values sample_attention(const ops::Call& call, Value key);

}  // namespace wholeop::cuda
