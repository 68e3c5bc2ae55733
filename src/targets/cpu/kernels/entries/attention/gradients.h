// The arguments that only the backward pass has, and the queries that it can leave out.
#pragma once

#include <optional>

#include "targets/cpu/kernels/entries/attention/masking.h"

namespace wholeop::kernels::attention {

/// Gradients that are not wanted are null.
struct Gradients {
  Heads<Input> upstream;
  Heads<Input> output;
  Input logsumexp;
  Heads<Output> query;
  Heads<Output> key;
  Heads<Output> value;
  /// Float32 sums, whose strides are 0 where the mask is broadcast.
  Heads<Output> mask;
  Output sinks;
  /// Whether this is one of the cases in which the decomposition makes the weights sum to 1.
  bool normalizes = false;
};

/// A query whose output has a gradient of zeros, as padding has, adds zeros to every sum. That does
/// not hold beside an infinity or NaN.
class IdleQueries {
 public:
  /// For the queries of one head.
  IdleQueries(const Problem& problem, const Gradients& gradients) : p_(problem), g_(gradients) {}

  /// Takes those at either end out of the block, and may store their own gradients.
  void leave_out(Meeting& block, bool stores);

 private:
  bool is_all_finite(const Meeting& block);

  const Problem& p_;
  const Gradients& g_;
  std::optional<float> size_of_keys_;
};

}  // namespace wholeop::kernels::attention
