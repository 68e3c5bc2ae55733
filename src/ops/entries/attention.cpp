// Scaled dot-product attention and its gradients.
//
// With `spelled_out` the call stands for matmul, softmax and matmul, and not for PyTorch's fused
// op. The two differ where a whole row is masked, and where a gradient is not finite. Only such a
// call has `hidden`.
//
// Long queries go in blocks, so memory is linear in the length. Half types stay half in products,
// which accumulate in float32.
#include <limits>

#include "ops/catalogue.h"
#include "ops/formulas/attention_scores.h"
#include "ops/formulas/common.h"
#include "ops/formulas/random_bits.h"
#include "ops/specification.h"
#include "ops/versions.h"

namespace wholeop::ops {
namespace {

constexpr std::int64_t kQueriesAtOnce = 512;

/// Stacks the query heads that share a key head, so that keys are never repeated.
Value grouped(Value x, Value key) {
  return reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1) * x.size(2), x.size(3)});
}

/// The inverse of grouped.
Value ungrouped(Value x, Value query) {
  return reshape(x, {query.size(0), query.size(1), query.size(2), x.size(3)});
}

/// The forward and the backward pass of one block of queries. It reads only attributes from `op`.
class Attention {
 public:
  /// The rows that `operands_of` puts before `more`.
  static constexpr std::size_t kOwnRows = 6;

  /// `more` have a row for each query.
  static RowBlock operands_of(Context& op, const Values& more = {}) {
    const auto aligned = [&](std::string_view name, std::int64_t rank) {
      if (!op.has(name)) return Value();
      Shape shape = ir::broadcast_shapes(op.raw(name).shape(), Shape(rank, 1));
      shape.resize(4, 1);
      return reshape(op.raw(name), shape);
    };
    const KeyLimits limits = KeyLimits::of(op);
    RowBlock whole{
        .rows = {op.raw("query"), aligned("attn_mask", 4), aligned("hidden", 4),
                 aligned("sinks", 3), limits.query_segments, limits.positions},
        .shared = {op.raw("key"), op.raw("value"), op.has("seed") ? random_key(op) : Value(),
                   limits.key_segments, limits.key_mask, limits.key_positions}};
    whole.rows.insert(whole.rows.end(), more.begin(), more.end());
    return whole;
  }

  Attention(Context& op, const RowBlock& block)
      : query(block.rows[0]),
        sinks(is_given(block.rows[3]) ? convert(block.rows[3], widened(query.dtype())) : Value()),
        key(block.shared[0]),
        value(block.shared[1]),
        scores{.op = op,
               .mask = block.rows[1],
               .hidden = block.rows[2],
               .limits = {block.rows[4], block.rows[5], block.shared[3], block.shared[4],
                          block.shared[5]},
               .rows = is_given(block.places) ? broadcast_in_dim(block.places, matrix().shape, {0})
                                              : iota(*query.builder, matrix(), 0),
               .columns = iota(*query.builder, matrix(), 1)},
        op_(op),
        stream_(block.shared[2]),
        places_(block.places) {}

  /// `a` has a row for each query. With an `a_dim` of 2, so has `b`.
  [[nodiscard]] Value product(Value a, std::int64_t a_dim, Value b, std::int64_t b_dim) const {
    const Value narrow = grouped(convert(a, b.dtype()), key);
    if (a_dim == 2) return dot(narrow, 2, grouped(b, key), 2);
    return ungrouped(dot(narrow, 3, b, b_dim), query);
  }

  [[nodiscard]] Value products() const { return scores.products(product(query, 3, key, 3)); }

  /// Of a row's exponentials, with the sink's. That of a row of -inf is 1.
  [[nodiscard]] Value total(Value exponentials, Value shift) const {
    const Value of_keys = sum(exponentials, {3}, true);
    return nonzero(is_given(sinks) ? of_keys + exp(sinks - shift) : of_keys);
  }

  /// The forward and the backward pass draw the same mask, whatever the blocks.
  [[nodiscard]] Value dropped(Value x) const {
    if (op_.number("dropout_p") <= 0) return x;
    const auto along = [&](std::int64_t dim) {
      return iota(*x.builder, {DType::U32, x.shape()}, dim);
    };
    return x * scores.dropout(
                   random_bits_at(stream_, scores.first_numbers(along(0), along(1)) + along(3)));
  }

  /// Zero in the rows that only fill up a block.
  [[nodiscard]] Value without_filling(Value x) const {
    return is_given(places_) ? select(scores.rows < static_cast<double>(length()), x, 0) : x;
  }

  Value query;
  Value sinks;
  Value key;
  Value value;
  AttentionScores scores;

 private:
  [[nodiscard]] std::int64_t length() const { return op_.call().type("query").shape[2]; }
  [[nodiscard]] ir::Type matrix() const { return {DType::I32, {query.size(2), key.size(2)}}; }

  Context& op_;
  Value stream_;
  Value places_;
};

/// A dropout mask depends on each element's place in the whole tensor.
Splits by_sample_and_head(const Call& call) {
  if (call.find("seed")) return split_by_letters(call, {}, {});
  return split_by_letters(call,
                          {{"query", "bh"},
                           {"key", "bh"},
                           {"value", "bh"},
                           {"attn_mask", "~bh.."},
                           {"hidden", "~bh.."},
                           {"sinks", "~bh."},
                           {"query_segments", "b"},
                           {"key_segments", "b"},
                           {"key_mask", "b"},
                           {"query_positions", "b"},
                           {"key_positions", "b"},
                           {"output", "bh"},
                           {"logsumexp", "bh"},
                           {"grad_output", "bh"}},
                          {"bh", "bh", "bh", "~bh..", "bh"});
}

bool extend(const char* entry) {
  return extend_by(entry, 2, {"spelled_out"}, Meaning::Kept) &&
         extend_by(entry, 3,
                   {"sinks", "key_segments", "key_mask", "query_positions", "key_positions",
                    "softcap", "window_left", "window_right"});
}

[[maybe_unused]] const bool kAreExtended =
    extend("scaled_dot_product_attention") && extend("scaled_dot_product_attention_backward");

}  // namespace

WHOLEOP_SPECIFY(scaled_dot_product_attention, R"(
Attention. Neighbouring query heads may share a head of the keys and values.

heads = arange(shape(query)[1]) // (shape(query)[1] // shape(key)[1])
s = query @ key[:, heads].mT * scale
if softcap is not None:
    s = softcap * tanh(s / softcap)
if hidden is not None:
    s = where(hidden, fill, s)
s = s + default(attn_mask, 0)
i, j = arange(shape(s)[2])[None], arange(shape(s)[3])[None]
ahead = default(key_positions, j)[:, None, None] - default(query_positions, i)[:, None, :, None]
visible = (-default(window_left, inf) <= ahead) & (ahead <= default(window_right, inf))
if key_segments is not None:
    visible = visible & (query_segments[:, None, :, None] == key_segments[:, None, None])
if key_mask is not None:
    visible = visible & key_mask[:, None, None]
s = where(visible, s, s + default(mask_value, -inf))
if is_causal:
    s = where(j <= i.T, s, -inf)
sink = -inf if sinks is None else sinks[..., None]
top = maximum(max(s, 3), sink)
if not spelled_out:
    top = where(top == -inf, 0, top)
total = sum(exp(s - top), 3) + exp(sink - top)
total = where(total == 0, 1, total)
weights, logsumexp = exp(s - top) / total, top + log(total)
if dropout_p > 0:
    kept = random_bits(seed, offset, shape(s)) < floor((1 - dropout_p) * 2**32)
    weights = weights * where(kept, 1 / (1 - dropout_p) if dropout_p < 1 else 0, 0)
output = weights @ value[:, heads]

query, key, value: [batch, heads, length, width].
attn_mask: Floats that broadcast to the scores, which are [batch, heads, queries, keys].
hidden, fill: Bools that broadcast to the scores, and the score that they put there.
sinks: The score of one more key, whose value is zero. It broadcasts to [batch, heads, queries].
query_segments, key_segments: Each token's document, as [batch or 1, length].
key_mask: False for keys that are padding, as [batch or 1, keys].
query_positions, key_positions: The positions that the window is measured in, likewise.
seed, offset: Two i64 scalars that choose the random numbers, if `dropout_p` is positive.
dropout_p: The chance that a weight is dropped.
is_causal: Whether a query sees only the keys up to its own number.
scale: The factor of the products.
spelled_out: It stands for matmul, softmax and matmul, so a row with no visible key gives NaN.
softcap: A smooth limit on the scores.
window_left, window_right: How far before and after its position a query sees.
mask_value: What is added to the score of a key that is not visible.
-> output: [batch, heads, queries, the width of the values].
-> logsumexp: [batch, heads, queries], in float32 for half types.

rank(query) == rank(key) == rank(value) == 4
shape(query)[1] % shape(key)[1] == 0 and shape(query)[3] == shape(key)[3]
shape(key)[:3] == shape(value)[:3]
)");
WHOLEOP_COMPOSITE(
    scaled_dot_product_attention, 3,
    .signature =
        "(query, key, value, attn_mask?, hidden?, sinks?, query_segments?, key_segments?, "
        "key_mask?, query_positions?, key_positions?, seed?, offset?){dropout_p: f64, is_causal: "
        "bool, scale: f64, "
        "fill: f64?, spelled_out: bool?, softcap: f64?, window_left: i64?, window_right: i64?, "
        "mask_value: f64?} -> (output, logsumexp)",
    .multiplies = true, .splits = by_sample_and_head) {
  const auto forward = [&](const RowBlock& block) -> BlockResults {
    const Attention a(op, block);
    const Value s = a.scores.of(a.products());
    Value shift = reduce("maximum", s, {3}, true);
    if (is_given(a.sinks)) shift = maximum(shift, a.sinks);
    // For a row of -inf, softmax gives NaN and the fused op gives zeros.
    if (!is_spelled_out(op))
      shift = select(equal(shift, -std::numeric_limits<double>::infinity()), 0, shift);
    const Value e = exp(s - shift);
    const Value total = a.total(e, shift);
    // The weights of a long row would be denormal in float16.
    const Value output = is_half(a.value.dtype()) ? a.product(a.dropped(e), 3, a.value, 2) / total
                                                  : a.product(a.dropped(e / total), 3, a.value, 2);
    return {.rows = {convert(output, op.result().dtype), shift + log(total)}};
  };
  return in_blocks(Attention::operands_of(op), 2, kQueriesAtOnce, forward).rows;
}

WHOLEOP_SPECIFY(scaled_dot_product_attention_backward, R"(
The gradients of attention. `output` and `logsumexp` are the forward op's, and only save work.

grad_query, grad_key, grad_value = gradients("query", "key", "value")
if attn_mask is not None:
    grad_attn_mask = gradients("attn_mask")
if sinks is not None:
    grad_sinks = gradients("sinks", sinks=sinks + zeros(shape(logsumexp)))

-> grad_sinks: The gradient of `sinks`, with a number for every query.
)");
WHOLEOP_COMPOSITE(
    scaled_dot_product_attention_backward, 3,
    .signature =
        "(grad_output, query, key, value, attn_mask?, hidden?, sinks?, query_segments?, "
        "key_segments?, key_mask?, query_positions?, key_positions?, output, logsumexp, seed?, "
        "offset?){dropout_p: "
        "f64, is_causal: bool, scale: f64, fill: f64?, spelled_out: bool?, softcap: f64?, "
        "window_left: i64?, window_right: i64?, mask_value: f64?} -> (grad_query, grad_key, "
        "grad_value, grad_attn_mask, grad_sinks)",
    .result_names = {"grad_query", "grad_key", "grad_value", "grad_attn_mask", "grad_sinks"},
    .multiplies = true, .splits = by_sample_and_head) {
  const Value query = op.raw("query");
  const bool is_mask_by_row =
      op.has("attn_mask") && op.raw("attn_mask").rank() > 1 && op.raw("attn_mask").size(-2) > 1;
  const auto backward = [&](const RowBlock& block) -> BlockResults {
    const Attention a(op, block);
    const Value grad = block.rows[Attention::kOwnRows];
    const Value output = block.rows[Attention::kOwnRows + 1];
    const Value shift = block.rows[Attention::kOwnRows + 2];
    const Value products = a.products();
    Value weights = a.without_filling(exp(a.scores.of(products) - shift));
    Value total = scalar_like(weights, 1.0);
    if (normalizes_weights_again(op)) {
      total = a.total(weights, shift);
      weights = weights / total;
    }
    const Value grad_weights = a.dropped(a.product(grad, 3, a.value, 3));
    // These two have the same sum, as long as all is finite.
    const Value terms = is_spelled_out(op) ? weights * grad_weights : wide(grad) * wide(output);
    const Value mean = sum(terms, {3}, true);
    const Value grad_scores = weights * (grad_weights - mean);
    const Value grad_products = convert(a.scores.gradient(grad_scores, products), a.query.dtype());
    const Value grad_mask =
        op.gives("grad_attn_mask") ? sum_to_shape(grad_scores, a.scores.mask.shape()) : Value();
    const auto wanted = [&](std::string_view name, Value x) {
      return op.gives(name) ? x : Value();
    };
    return {{wanted("grad_query", convert(a.product(grad_products, 3, a.key, 2), a.query.dtype())),
             is_mask_by_row ? grad_mask : Value(),
             op.gives("grad_sinks") ? -exp(a.sinks - shift) / total * mean : Value()},
            {wanted("grad_key", a.product(grad_products, 2, a.query, 2)),
             wanted("grad_value", a.product(a.dropped(weights), 2, grad, 2)),
             is_mask_by_row ? Value() : grad_mask}};
  };
  const Value logsumexp =
      reshape(op.tensor("logsumexp"), {query.size(0), query.size(1), query.size(2), 1});
  const auto [rows, sums] =
      in_blocks(Attention::operands_of(op, {op.raw("grad_output"), op.raw("output"), logsumexp}), 2,
                kQueriesAtOnce, backward);
  return {rows[0], sums[0], sums[1], is_mask_by_row ? rows[1] : sums[2], rows[2]};
}

}  // namespace wholeop::ops
