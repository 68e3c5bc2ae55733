// Attention as kernels of our own, for all that cuDNN's cannot do. They store no scores.
//
// The forward kernel keeps a running softmax for a block of queries. The gradient has two kernels,
// one by queries and one by keys, so that each sum has one owner and runs repeat exactly.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "ops/formulas/attention_scores.h"
#include "ops/formulas/common.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/random_bits.h"
#include "targets/cuda/attention/calls.h"
#include "targets/cuda/attention/visible_blocks.h"
#include "targets/cuda/tiles/program.h"

namespace wholeop::cuda {
namespace {

using ops::is_given;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t kLongestBlock = 128;

/// A point of the grid owns a block of tokens, and walks through the other side's in steps.
struct Tiling {
  std::int64_t owned;
  std::int64_t step;
  int warps;
  int stages;
};

enum class Pass : std::uint8_t { Forward, ByQueries, ByKeys };

std::int64_t padded(std::int64_t width) {
  return std::max<std::int64_t>(16, static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(width)));
}

/// What a kernel is written for.
struct Card {
  ir::Precision precision;
  /// It has about 100 KiB of shared memory for a block, and not an H100's 227.
  bool is_small;
};

Tiling tiling_of(Pass pass, Card card, Value query, Value value) {
  const std::int64_t bytes =
      padded(std::max(query.size(3), value.size(3))) * byte_width(query.dtype());
  if (card.is_small) return bytes > 512 ? Tiling{16, 16, 2, 1} : Tiling{32, 32, 2, 1};
  if (bytes > 512) return {32, 32, 4, 1};
  if (bytes > 256) return {64, 32, 4, 2};
  return {64, pass == Pass::ByKeys && bytes > 128 ? 32 : 64, 4, 2};
}

Value column(Value x) { return ops::unsqueezed(x, 1); }

/// What the three kernels share. The grid is [blocks, heads, batch].
class Kernel : public TileProgram {
 public:
  Kernel(ops::Context& op, Card card, Pass pass, const char* name)
      : TileProgram(name),
        sample(place(2)),
        owned(sample),
        op_(op),
        precision_(card.precision),
        is_by_keys_(pass == Pass::ByKeys),
        tiling_(tiling_of(pass, card, op.raw("query"), op.raw("value"))),
        // Under causality the last queries and the first keys take longest, so they start first.
        block_(is_by_keys_ ? place(0) : integer(blocks() - 1) - place(0)) {
    owned = {block_ * integer(tiling_.owned), tiling_.owned};
  }

  [[nodiscard]] std::int64_t group() const {
    return op_.raw("query").size(1) / op_.raw("key").size(1);
  }

  Array writes_like(const char* name) { return writes(by_position(op_.raw(name)).type()); }
  Array writes_for_rows() {
    return writes({DType::F32, ir::pick(op_.raw("query").shape(), {0, 1, 2})});
  }

  /// [tokens, width] of an operand such as the queries.
  Value rows_of(const char* name, Value head, const Span& tokens) {
    const Array& array = operand(name, by_position);
    return array.load(spans_in(array, head, tokens));
  }
  void store_rows(const Array& array, Value head, Value tile) {
    array.store(spans_in(array, head, owned), tile);
  }
  Value zeros_for(const char* name) { return zeros({owned.size, padded(op_.raw(name).size(3))}); }

  /// Of an operand that broadcasts to as many dimensions as there are spans. It may be absent.
  Value part_of(const std::string& name, std::vector<Span> spans) {
    if (!op_.has(name)) return {};
    const Array& array = operand(name, [&](Value x) {
      x = reshape(x, ir::broadcast_shapes(x.shape(), Shape(spans.size(), 1)));
      return x.dtype() == DType::Bool ? convert(x, DType::I8) : x;
    });
    for (size_t dim = 0; dim < spans.size(); ++dim) {
      if (array.type.shape[dim] == 1) spans[dim] = integer(0);
    }
    return convert(array.load(spans), op_.raw(name).dtype());
  }

  /// `state = turn(tokens, state)` for each step along the other side that `owned` may meet.
  Values walk(const Values& state, bool skips,
              const std::function<Values(const Span&, const Values&)>& turn) {
    Value first = integer(0);
    Value end = integer(tiles_in(length(!is_by_keys_), tiling_.step));
    const Value visible = is_by_keys_ ? visible_blocks(op_, tiling_.step, tiling_.owned)
                                      : visible_blocks(op_, tiling_.owned, tiling_.step);
    if (skips && is_given(visible)) {
      const Array ranges = reads(ranges_along(visible, is_by_keys_ ? 1 : 2));
      const Value row = visible.size(0) == 1 ? integer(0) : sample;
      first = ranges.load({row, block_, integer(0)});
      end = ranges.load({row, block_, integer(1)});
    }
    return repeat(first, end, state, [&](Value i, const Values& now) {
      return turn({i * integer(tiling_.step), tiling_.step}, now);
    });
  }

  [[nodiscard]] Value add(Value sums, Value a, Value b) const {
    return add_product(sums, convert(a, b.dtype()), b, precision_);
  }
  /// Of each row of `a` with each row of `b`.
  Value dots(Value a, Value b) {
    return add(zeros({a.size(0), b.size(0)}), a, transpose(b, {1, 0}));
  }

  ops::AttentionScores scores(Value head, const Span& queries, const Span& keys) {
    const auto of_pairs = [&](const char* name) {
      return part_of(name, {sample, head, queries, keys});
    };
    const auto of_tokens = [&](const std::string& name) {
      return part_of(name, {sample, name.starts_with("query") ? queries : keys});
    };
    return {.op = op_,
            .mask = of_pairs("attn_mask"),
            .hidden = of_pairs("hidden"),
            .limits = ops::KeyLimits::named(of_tokens),
            .rows = queries.places(),
            .columns = keys.places(),
            .squash = quick_tanh};
  }

  /// The scores of a step, which may reach past the last token.
  [[nodiscard]] Value of_real_tokens(Value scores, const Span& step) {
    const std::int64_t count = length(!is_by_keys_);
    if (count % step.size == 0) return scores;
    return select(step.across().places() < integer(count), scores, -kInfinity);
  }

  /// What dropout multiplies by, or nothing.
  Value dropout(Value head, const ops::AttentionScores& pairs, const Span& keys) {
    if (op_.number("dropout_p") <= 0) return {};
    const Value stream = operand("seed", [&](Value) { return random_key(op_); }).load({});
    const Value first = pairs.first_numbers(sample, head) + convert(keys.start, DType::U32);
    const Value steps = keys.shaped(convert(keys.steps(), DType::U32));
    return pairs.dropout(length(true) % keys.size == 0
                             ? ops::random_bits_after(stream, first, steps)
                             : ops::random_bits_at(stream, first + steps));
  }

  Values run() {
    const Value tokens = op_.raw(is_by_keys_ ? "key" : "query");
    return launch({{blocks(), tokens.size(1), tokens.size(0)}, tiling_.warps, tiling_.stages});
  }

  Value sample;
  Span owned;

 private:
  [[nodiscard]] std::int64_t length(bool of_keys) const {
    return op_.raw(of_keys ? "key" : "query").size(2);
  }
  [[nodiscard]] std::int64_t blocks() const { return tiles_in(length(is_by_keys_), tiling_.owned); }

  const Array& operand(const std::string& name, const std::function<Value(Value)>& prepared) {
    if (!arrays_.contains(name)) arrays_[name] = reads(prepared(op_.raw(name)));
    return arrays_[name];
  }

  std::vector<Span> spans_in(const Array& array, Value head, const Span& tokens) {
    return {sample, tokens.down(), head, Span(integer(0), padded(array.type.shape[3])).across()};
  }

  ops::Context& op_;
  ir::Precision precision_;
  bool is_by_keys_;
  Tiling tiling_;
  Value block_;
  std::map<std::string, Array> arrays_;
};

Value times(Value x, Value factor) { return is_given(factor) ? x * factor : x; }

Values forward(ops::Context& op, Card card) {
  Kernel k(op, card, Pass::Forward, "wholeop_attention");
  const Value head = k.place(1);
  const Value key_head = head / k.integer(k.group());
  const Value query = k.rows_of("query", head, k.owned);
  const Value none = k.zeros({k.owned.size});
  // A sink is a key that comes first. One at -inf is scaled to nothing.
  const Value sinks = k.part_of("sinks", {k.sample, head, k.owned});
  const Values start{none + (is_given(sinks) ? ir::Term(convert(sinks, DType::F32)) : -kInfinity),
                     none + (is_given(sinks) ? 1 : 0), k.zeros_for("value")};
  const auto shift_for = [](Value peak) { return select(equal(peak, -kInfinity), 0, peak); };

  const Values last = k.walk(start, true, [&](const Span& keys, const Values& now) -> Values {
    const ops::AttentionScores pairs = k.scores(head, k.owned.down(), keys.across());
    const Value products = pairs.products(k.dots(query, k.rows_of("key", key_head, keys)));
    const Value scores = k.of_real_tokens(pairs.of(products), keys);
    const Value peak = maximum(now[0], reduce("maximum", scores, {1}));
    const Value shift = shift_for(peak);
    const Value weights = quick_exp(scores - column(shift));
    const Value decay = quick_exp(now[0] - shift);
    return {peak, now[1] * decay + sum(weights, {1}),
            k.add(now[2] * column(decay), times(weights, k.dropout(head, pairs, keys.across())),
                  k.rows_of("value", key_head, keys))};
  });

  // For a row of -inf, softmax gives NaN and the fused op gives zeros.
  const Value total =
      select(equal(last[0], -kInfinity), ops::is_spelled_out(op) ? NAN : 1, last[1]);
  const Value query_like = by_position(op.raw("query"));
  Shape shape = query_like.shape();
  shape[3] = op.raw("value").size(3);
  k.store_rows(k.writes({query_like.dtype(), shape}), head, last[2] * column(1 / total));
  k.writes_for_rows().store({k.sample, head, k.owned}, shift_for(last[0]) + log(total));
  const Values found = k.run();
  return {by_position(found[0]), found[1]};
}

/// What the kernel by queries leaves for the rest of the gradient.
struct ByQueries {
  Value grad_query;
  /// For each query, the mean of its weights' gradients.
  Value means;
  /// For each query, 1 over what its weights add up to. Absent if that is 1.
  Value shares;
  /// The gradient of each score, but for its row's share. Absent unless the mask learns.
  Value grad_scores;
};

ByQueries by_queries(ops::Context& op, Card card) {
  Kernel k(op, card, Pass::ByQueries, "wholeop_attention_by_queries");
  const bool learns = op.gives("grad_attn_mask");
  // Only a mask makes scores so large that logsumexp rounds its logarithm away.
  const bool normalizes = ops::normalizes_weights_again(op) &&
                          (op.has("attn_mask") || op.has("hidden") || op.has("mask_value"));
  const Value head = k.place(1);
  const Value key_head = head / k.integer(k.group());
  const std::vector<Span> rows{k.sample, head, k.owned};
  const Array grad_query = k.writes_like("query");
  const Array means = k.writes_for_rows();
  const Array shares = normalizes ? k.writes_for_rows() : Array();
  Shape all = op.raw("query").shape();
  all[3] = op.raw("key").size(2);
  const Array grad_scores = learns ? k.writes({DType::F32, all}) : Array();

  const Value query = k.rows_of("query", head, k.owned);
  const Value grad = k.rows_of("grad_output", head, k.owned);
  const Value mean = sum(wide(grad) * wide(k.rows_of("output", head, k.owned)), {1});
  const Value shift = k.zeros({k.owned.size}) + k.part_of("logsumexp", rows);
  const Values start{k.zeros_for("query"), k.zeros({k.owned.size})};
  const Values last = k.walk(start, !learns, [&](const Span& keys, const Values& now) -> Values {
    const ops::AttentionScores pairs = k.scores(head, k.owned.down(), keys.across());
    const Value key = k.rows_of("key", key_head, keys);
    const Value products = pairs.products(k.dots(query, key));
    const Value weights = quick_exp(k.of_real_tokens(pairs.of(products), keys) - column(shift));
    const Value grad_weights = k.dots(grad, k.rows_of("value", key_head, keys));
    const Value change =
        weights * (times(grad_weights, k.dropout(head, pairs, keys.across())) - column(mean));
    if (learns) grad_scores.store({k.sample, head, k.owned.down(), keys.across()}, change);
    return {k.add(now[0], pairs.gradient(change, products), key),
            normalizes ? now[1] + sum(weights, {1}) : now[1]};
  });

  Value share;
  if (normalizes) {
    const Value sinks = k.part_of("sinks", rows);
    share =
        1 / ops::nonzero(is_given(sinks) ? last[1] + quick_exp(convert(sinks, DType::F32) - shift)
                                         : last[1]);
    shares.store(rows, share);
  }
  k.store_rows(grad_query, head, normalizes ? last[0] * column(share) : last[0]);
  means.store(rows, mean);
  const Values found = k.run();
  return {by_position(found[0]), found[1], normalizes ? found[2] : Value(),
          learns ? found.back() : Value()};
}

/// Its tiles have a row for each key, so that no product needs a transposed left side.
Values by_keys(ops::Context& op, Card card, const ByQueries& given) {
  Kernel k(op, card, Pass::ByKeys, "wholeop_attention_by_keys");
  const Array means = k.reads(given.means);
  const Array shares = is_given(given.shares) ? k.reads(given.shares) : Array();
  const Value key_head = k.place(1);
  const Value key = k.rows_of("key", key_head, k.owned);
  const Value value = k.rows_of("value", key_head, k.owned);
  const auto add_head = [&](Value head, const Values& sums) {
    return k.walk(sums, true, [&](const Span& queries, const Values& now) -> Values {
      const std::vector<Span> rows{k.sample, head, queries.across()};
      const ops::AttentionScores pairs = k.scores(head, queries.across(), k.owned.down());
      const Value query = k.rows_of("query", head, queries);
      const Value grad = k.rows_of("grad_output", head, queries);
      const Value products = pairs.products(k.dots(key, query));
      Value weights =
          quick_exp(k.of_real_tokens(pairs.of(products), queries) - k.part_of("logsumexp", rows));
      if (is_given(given.shares)) weights = weights * shares.load(rows);
      const Value dropout = k.dropout(head, pairs, k.owned.down());
      const Value grad_value = k.add(now[1], times(weights, dropout), grad);
      const Value change = weights * (times(k.dots(value, grad), dropout) - means.load(rows));
      return {k.add(now[0], pairs.gradient(change, products), query), grad_value};
    });
  };
  const Values start{k.zeros_for("key"), k.zeros_for("value")};
  const Value group = k.integer(k.group());
  const Values last = k.group() == 1
                          ? add_head(key_head, start)
                          : k.repeat(key_head * group, (key_head + 1) * group, start, add_head);
  k.store_rows(k.writes_like("key"), key_head, last[0]);
  k.store_rows(k.writes_like("value"), key_head, last[1]);
  return ops::each_given(k.run(), by_position);
}

Values backward(ops::Context& op, Card card) {
  const ByQueries first = by_queries(op, card);
  const Values second = by_keys(op, card, first);
  Values all{first.grad_query, second[0], second[1], Value(), Value()};
  if (op.gives("grad_attn_mask")) {
    const Value shares = ops::unsqueezed(first.shares, 3);
    all[3] = ops::sum_to_shape(first.grad_scores * shares, op.raw("attn_mask").shape());
  }
  if (op.gives("grad_sinks")) {
    const Value weights = exp(convert(op.raw("sinks"), DType::F32) - op.raw("logsumexp"));
    all[4] = -times(weights, first.shares) * first.means;
  }
  return all;
}

std::string_view objection(const ops::Call& call) {
  if (const std::string_view reason = objection_to_shapes(call); !reason.empty()) return reason;
  const Shape& query = call.type("query").shape;
  const std::int64_t keys = call.type("key").shape[2];
  const std::int64_t width = std::max(query[3], call.type("value").shape[3]);
  if (std::max(query[0], query[1]) > Launch::kMostPoints ||
      std::max(keys, query[1] * width) > Launch::kFarthest / kLongestBlock)
    return "it is too large for the kernel's grid";
  const auto is_mask = [](const ops::Result& result) { return result.index == 3; };
  // The gradient of every score is stored, which only a whole matrix of a mask makes up for.
  if (std::ranges::any_of(call.results, is_mask) &&
      call.type("attn_mask").elements() < query[2] * keys && keys > kWidestHead)
    return "the gradient of a learned bias that is no whole matrix would take too much memory";
  return "";
}

template <Values (*kPass)(ops::Context&, Card), bool kIsSmall>
constexpr Definition kOnCard{objection,
                             [](ops::Context& op, const ir::Signature& signature) {
                               return kPass(op, {signature.precision, kIsSmall});
                             },
                             sample_attention};

}  // namespace

const std::array<Definition, 2> kTiledAttention{kOnCard<forward, false>, kOnCard<forward, true>};
const std::array<Definition, 2> kTiledAttentionBackward{kOnCard<backward, false>,
                                                        kOnCard<backward, true>};

}  // namespace wholeop::cuda
