// XLA's calls of cuDNN's fused attention. Tensors are [batch, heads, length, width] here.
#pragma once

#include "targets/cuda/kernel.h"

namespace wholeop::cuda {

struct FusedAttention {
  Value query;
  Value key;
  Value value;
  /// If given, it has the query's dtype, and all queries and keys in its last two dimensions.
  Value bias;
  double scale = 1;
  bool is_causal = false;
  /// If positive, a query sees only this many keys, its own included.
  std::int64_t window = 0;

  /// The output and the log-sum-exp.
  [[nodiscard]] Values forward() const;
  /// The gradients of the query, the key, the value and, if wanted, the bias.
  [[nodiscard]] Values backward(Value grad, Value output, Value logsumexp, bool learns_bias) const;
};

}  // namespace wholeop::cuda
