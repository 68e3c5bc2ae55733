// The keys that attention's window, segments and key mask leave to each query.
#pragma once

#include "ops/formulas/blocks.h"

namespace wholeop::ops {

/// The operands, shaped to broadcast against [batch, heads, queries, keys]. Any may be absent.
struct KeyLimits {
  static KeyLimits of(Context& op) {
    const auto along = [&](std::string_view name, std::int64_t dim) {
      if (!op.has(name)) return Value();
      Shape shape{op.raw(name).size(0), 1, 1, 1};
      shape[dim] = op.raw(name).size(1);
      return reshape(op.raw(name), shape);
    };
    return {along("query_segments", 2), along("query_positions", 2), along("key_segments", 3),
            along("key_mask", 3)};
  }

  /// Absent if nothing limits them. `rows` is an int32 matrix of the queries' numbers.
  [[nodiscard]] Value visible(Context& op, Value rows) const {
    Value all = key_mask;
    const auto require = [&](Value holds) { all = is_given(all) ? all & holds : holds; };
    if (is_given(key_segments)) require(equal(query_segments, key_segments));
    const Value position = is_given(positions) ? convert(positions, DType::I32) : rows;
    const Value ahead = iota(*rows.builder, rows.type(), 1) - position;
    const auto bound = [&](const char* name) { return scalar_like(rows, op.integer(name)); };
    if (op.has("window_left")) require(-ahead <= bound("window_left"));
    if (op.has("window_right")) require(ahead <= bound("window_right"));
    return all;
  }

  Value query_segments;
  Value positions;
  Value key_segments;
  Value key_mask;
};

}  // namespace wholeop::ops
