#include "targets/cuda/attention/visible_blocks.h"

#include "ops/formulas/attention_scores.h"
#include "targets/cuda/tiles/program.h"

namespace wholeop::cuda {
namespace {

using ops::is_given;

/// A `mask_value` below this hides a key from a query that sees any other, whatever their scores.
constexpr double kAbsorbs = -1e30;

/// The tokens of one side in blocks, along dimension `dim` of the result.
struct Side {
  [[nodiscard]] Value places() const { return iota(*builder, {DType::I64, {1, length}}, 1); }
  [[nodiscard]] Value lowest(Value tokens) const { return reduced("minimum", tokens, 0x1p62); }
  [[nodiscard]] Value highest(Value tokens) const { return reduced("maximum", tokens, -0x1p62); }

  [[nodiscard]] Value reduced(const char* combiner, Value tokens, double filling) const {
    const std::int64_t count = tiles_in(length, size);
    const Value all = broadcast_to(convert(tokens, DType::I64), {tokens.size(0), length});
    const Value filled = pad(all, filling, {0, 0}, {0, count * size - length}, {0, 0});
    Shape shape{tokens.size(0), 1, 1};
    shape[dim] = count;
    return reshape(reduce(combiner, reshape(filled, {tokens.size(0), count, size}), {2}), shape);
  }

  ir::Builder* builder;
  std::int64_t length;
  std::int64_t size;
  std::int64_t dim;
};

Value both(Value a, Value b) {
  if (!is_given(a)) return b;
  return is_given(b) ? a & b : a;
}

Value within_limits(ops::Context& op, const Side& queries, const Side& keys) {
  Value all;
  if (op.has("key_mask")) all = keys.highest(op.raw("key_mask")) > 0;
  if (op.has("key_segments")) {
    const Value asking = op.raw("query_segments");
    const Value asked = op.raw("key_segments");
    all = both(all, (keys.lowest(asked) <= queries.highest(asking)) &
                        (queries.lowest(asking) <= keys.highest(asked)));
  }
  const Value here = op.has("query_positions") ? op.raw("query_positions") : queries.places();
  const Value there = op.has("key_positions") ? op.raw("key_positions") : keys.places();
  const auto bound = [&](const char* name) { return scalar_like(keys.places(), op.integer(name)); };
  if (op.has("window_left"))
    all = both(all, queries.lowest(here) - bound("window_left") <= keys.highest(there));
  if (op.has("window_right"))
    all = both(all, keys.lowest(there) <= queries.highest(here) + bound("window_right"));
  return all;
}

/// A query that sees no key weighs them all under a finite `mask_value`, and makes all their
/// gradients NaN if attention is spelled out. One that sees the key in its own place is not such.
Value where_limits_count(ops::Context& op, const Side& queries, const Side& keys) {
  const Value within = within_limits(op, queries, keys);
  if (!is_given(within) || (!op.has("mask_value") && !ops::is_spelled_out(op))) return within;
  if (queries.length != keys.length || op.has("attn_mask") || op.has("hidden") ||
      (op.has("mask_value") && !(op.number("mask_value") < kAbsorbs)))
    return {};
  const auto limits = ops::KeyLimits::named([&](const auto& name) { return op.optional(name); });
  return within | equal(queries.lowest(limits.visible(op, queries.places(), keys.places())), 0);
}

}  // namespace

Value visible_blocks(ops::Context& op, std::int64_t queries_at_once, std::int64_t keys_at_once) {
  const Side queries{&op.builder(), op.raw("query").size(2), queries_at_once, 1};
  const Side keys{&op.builder(), op.raw("key").size(2), keys_at_once, 2};
  Value all = where_limits_count(op, queries, keys);
  if (op.flag("is_causal"))
    all = both(all, keys.lowest(keys.places()) <= queries.highest(queries.places()));
  if (!is_given(all)) return all;
  return broadcast_to(all, {all.size(0), tiles_in(queries.length, queries_at_once),
                            tiles_in(keys.length, keys_at_once)});
}

Value ranges_along(Value visible, std::int64_t dim) {
  const Value places = iota(*visible.builder, {DType::I32, visible.shape()}, dim);
  const Shape column{visible.size(0), visible.size(3 - dim), 1};
  const Value end = reduce("maximum", select(visible, places + 1, 0), {dim});
  const Value first =
      reduce("minimum", select(visible, places, static_cast<double>(visible.size(dim))), {dim});
  return ir::concatenate({reshape(minimum(first, end), column), reshape(end, column)}, 2);
}

}  // namespace wholeop::cuda
