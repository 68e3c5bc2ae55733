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
            along("key_mask", 3), along("key_positions", 3)};
  }

  /// Absent if nothing limits them. `rows` is an int32 matrix of the queries' numbers.
  [[nodiscard]] Value visible(Context& op, Value rows) const {
    Value all = key_mask;
    const auto require = [&](Value holds) { all = is_given(all) ? all & holds : holds; };
    if (is_given(key_segments)) require(equal(query_segments, key_segments));
    const DType dtype = is_given(positions) || is_given(key_positions) ? DType::I64 : DType::I32;
    const Value query = is_given(positions) ? positions : convert(rows, dtype);
    const Value key =
        is_given(key_positions) ? key_positions : iota(*rows.builder, {dtype, rows.shape()}, 1);
    const auto bound = [&](const char* name) { return scalar_like(query, op.integer(name)); };
    if (op.has("window_left")) require(query - bound("window_left") <= key);
    if (op.has("window_right")) require(key <= query + bound("window_right"));
    return all;
  }

  Value query_segments;
  Value positions;
  Value key_segments;
  Value key_mask;
  Value key_positions;
};

}  // namespace wholeop::ops
