// A matrix of state for each head, which every token decays, writes to and reads:
//
//   S = exp(log_decay) * S
//   S = S + key^T * strength * (value - key S)     Without `corrects`, there is no `key S`.
//   output = query S
//
// Tokens go in chunks, so that most of the work is products, and memory is linear in the length.
#pragma once

#include "ops/context.h"

namespace wholeop::ops {

/// The same members hold the gradients. All have the type that is computed in.
struct LinearAttention {
  /// [batch, length, key heads, key width]. A key head serves consecutive heads.
  Value query;
  Value key;
  /// [batch, length, heads, value width]
  Value value;
  /// [batch, length, heads], or with the key width last to give each row of a state its own.
  Value log_decay;
  /// [batch, length, heads]
  Value strength;
  /// [batch, heads, key width, value width]. If it is absent, the state starts as zeros.
  Value state;
  bool corrects = false;

  /// The output, and the last state.
  [[nodiscard]] Values forward() const;
  /// `grad_state` may be absent.
  [[nodiscard]] LinearAttention backward(Value grad_output, Value grad_state) const;
};

}  // namespace wholeop::ops
