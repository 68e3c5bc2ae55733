// What attention makes of the products of its queries and keys, element by element. The
// decomposition applies it to blocks of queries, and a kernel to its tiles.
#pragma once

#include <functional>
#include <string>

#include "ops/formulas/blocks.h"

namespace wholeop::ops {

bool is_spelled_out(Context& op);

/// Where a huge finite mask covers a whole row, logsumexp has rounded its logarithm away and the
/// weights do not sum to 1 in the backward pass. Eager's fused kernel leaves them so. For these
/// calls eager uses small ops, whose weights do.
bool normalizes_weights_again(Context& op);

/// The keys that the window, the segments and the key mask leave to each query.
struct KeyLimits {
  /// `operand` gives the one of that name, or nothing, shaped to broadcast against the scores.
  static KeyLimits named(const std::function<Value(const std::string&)>& operand);
  /// For scores of [batch, heads, queries, keys].
  static KeyLimits of(Context& op);

  /// Absent if nothing limits them. `rows` and `columns` are the numbers of the queries and keys.
  [[nodiscard]] Value visible(Context& op, Value rows, Value columns) const;

  Value query_segments;
  Value positions;
  Value key_segments;
  Value key_mask;
  Value key_positions;
};

/// All values broadcast against the scores, and the masks may be absent. It reads only attributes
/// and types from `op`.
struct AttentionScores {
  /// Scaled, or with a soft cap the tanh of that over the cap.
  [[nodiscard]] Value products(Value dots) const;
  [[nodiscard]] Value of(Value products) const;
  /// That of the dots, from that of the scores.
  [[nodiscard]] Value gradient(Value of_scores, Value products) const;
  /// The row-major place of each row's first weight in the whole tensor, in ui32.
  [[nodiscard]] Value first_numbers(Value samples, Value heads) const;
  /// The factors of the weights that have these random bits.
  [[nodiscard]] Value dropout(Value bits) const;

  Context& op;
  Value mask;
  Value hidden;
  KeyLimits limits;
  /// The numbers of the queries and of the keys, in int32.
  Value rows;
  Value columns;
  Value (*squash)(Value) = ir::tanh;
};

}  // namespace wholeop::ops
