#include "ops/formulas/linear_attention.h"

#include "ops/formulas/floats.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/scan.h"

namespace wholeop::ops {
namespace {

constexpr std::int64_t kChunk = 64;
/// With a decay for each channel, each pair of a chunk's tokens takes that many numbers.
constexpr std::int64_t kChunkByChannel = 16;

Value by_head(Value x) { return transpose(x.rank() == 3 ? unsqueezed(x, 3) : x, {0, 2, 1, 3}); }
Value by_token(Value x) { return transpose(x, {0, 2, 1, 3}); }
Value row_sums(Value x) { return sum(x, {3}, true); }
Value sums_from_the_end(Value x, std::int64_t dim) {
  return reverse(cumulative("add", reverse(x, {dim}), dim), {dim});
}
/// Each channel as a matrix of one column, or of one row.
Value as_columns(Value x) { return unsqueezed(transpose(x, {0, 1, 3, 2}), 4); }
Value as_rows(Value x) { return unsqueezed(transpose(x, {0, 1, 3, 2}), 3); }
/// The inverse of both.
Value by_channel(Value x) {
  return transpose(reshape(x, {x.size(0), x.size(1), x.size(2), x.size(3) * x.size(4)}),
                   {0, 1, 3, 2});
}

/// One chunk, as [batch, heads, tokens, width], from the state before it.
class Chunk {
 public:
  Chunk(const Values& slices, Value state, bool corrects)
      : key_heads_(slices[0].size(2)),
        state_(state),
        query_(for_each_head(by_head(slices[0]))),
        key_(for_each_head(by_head(slices[1]))),
        strength_(by_head(slices[4])),
        corrects_(corrects) {
    const Value log_decay = by_head(slices[3]);
    const std::int64_t size = key_.size(2);
    rows_ = iota(*state.builder, {DType::I32, {size, size}}, 0);
    columns_ = iota(*state.builder, {DType::I32, {size, size}}, 1);
    // Differences of a running sum would lose the digits of a small decay after a large one.
    const Value between = cumulative("add", select(rows_ > columns_, as_columns(log_decay), 0), 3);
    decay_ = exp(select(rows_ >= columns_, between, -floats::kInfinity));
    since_start_ = exp(cumulative("add", log_decay, 2));
    until_end_ = by_channel(narrow(decay_, 3, size - 1, 1));
    whole_decay_ = transpose(narrow(since_start_, 2, size - 1, 1), {0, 1, 3, 2});
    scores_ = sum(with_keys(query_), {2});
    residual_ = by_head(slices[2]);
    if (corrects) {
      overlaps_ = select(rows_ > columns_, sum(with_keys(key_), {2}), 0);
      inverse_ = inverse_of_one_plus(strength_ * overlaps_);
      residual_ = residual_ - read(key_);
    }
    written_ = corrects ? dot(inverse_, 3, strength_ * residual_, 2) : strength_ * residual_;
  }

  [[nodiscard]] Value output() const {
    return by_token(read(query_) + dot(scores_, 3, written_, 2));
  }
  [[nodiscard]] Value next_state() const {
    return whole_decay_ * state_ + dot(until_end_ * key_, 2, written_, 2);
  }

  /// From the gradients of those two.
  [[nodiscard]] Turn backward(Value grad_output, Value grad_next) const {
    const Value grad = by_head(grad_output);
    Value grad_written = dot(scores_, 2, grad, 2) + dot(until_end_ * key_, 3, grad_next, 2);
    if (corrects_) grad_written = dot(inverse_, 2, grad_written, 2);
    const Value grad_value = strength_ * grad_written;
    const Value grad_scores = dot(grad, 3, written_, 3);
    const Value to_state = until_end_ * dot(written_, 3, grad_next, 3);
    const Value from_state = since_start_ * dot(grad, 3, state_, 3);
    const Value grad_query = from_state + across(grad_scores, 3, key_);
    Value grad_key = to_state + across(grad_scores, 2, query_);
    Value grad_strength = row_sums(grad_written * residual_);
    Value grad_state = whole_decay_ * grad_next + dot(since_start_ * query_, 2, grad, 2);
    // The gradients of the logarithms of `decay_` and `since_start_`.
    Value of_pairs = unsqueezed(grad_scores, 2) * with_keys(query_);
    Value of_start = query_ * from_state;
    if (corrects_) {
      const Value grad_system = select(rows_ > columns_, -dot(grad_written, 3, written_, 3), 0);
      const Value of_overlaps = grad_system * strength_;
      const Value corrected = since_start_ * dot(grad_value, 3, state_, 3);
      grad_key = grad_key + across(of_overlaps, 3, key_) + across(of_overlaps, 2, key_) - corrected;
      grad_strength = grad_strength + row_sums(grad_system * overlaps_);
      grad_state = grad_state - dot(since_start_ * key_, 2, grad_value, 2);
      of_pairs = of_pairs + unsqueezed(of_overlaps, 2) * with_keys(key_);
      of_start = of_start - key_ * corrected;
    }
    // A token's decay lies between each earlier token and each that is not earlier.
    const Value of_between = sums_from_the_end(of_pairs, 3) + as_rows(by_decay(to_state * key_));
    const Value of_whole = transpose(whole_decay_ * row_sums(grad_next * state_), {0, 1, 3, 2});
    const Value grad_log_decay =
        by_channel(sum(select(rows_ > columns_, of_between, 0), {4}, true)) +
        sums_from_the_end(by_decay(of_start), 2) + by_decay(of_whole);
    return {{grad_state},
            each_given({over_groups(grad_query), over_groups(grad_key), grad_value, grad_log_decay,
                        grad_strength},
                       by_token)};
  }

 private:
  [[nodiscard]] Value read(Value rows) const { return dot(since_start_ * rows, 3, state_, 2); }

  [[nodiscard]] bool has_one_decay() const { return decay_.size(2) == 1; }
  /// Sums the channels that share a decay.
  [[nodiscard]] Value by_decay(Value x) const { return has_one_decay() ? row_sums(x) : x; }
  /// The decayed product of each row with each key, in the shape of `decay_`.
  [[nodiscard]] Value with_keys(Value rows) const {
    return decay_ * (has_one_decay() ? unsqueezed(dot(rows, 3, key_, 3), 2)
                                     : as_columns(rows) * as_rows(key_));
  }
  /// Multiplies the decayed pairs by the rows, along the earlier tokens (3) or the later (2).
  [[nodiscard]] Value across(Value pairs, std::int64_t dim, Value rows) const {
    const Value decayed = unsqueezed(pairs, 2) * decay_;
    if (has_one_decay()) return dot(reshape(decayed, pairs.shape()), dim, rows, 2);
    return by_channel(
        sum(decayed * (dim == 3 ? as_rows(rows) : as_columns(rows)), {dim + 1}, true));
  }

  [[nodiscard]] Shape in_groups(Value x) const {
    return {x.size(0), key_heads_, state_.size(1) / key_heads_, x.size(2), x.size(3)};
  }
  [[nodiscard]] Value for_each_head(Value x) const {
    return reshape(broadcast_to(unsqueezed(x, 2), in_groups(x)),
                   {x.size(0), state_.size(1), x.size(2), x.size(3)});
  }
  [[nodiscard]] Value over_groups(Value x) const { return sum(reshape(x, in_groups(x)), {2}); }

  /// For a strictly lower triangle. Each round joins the inverses of neighbouring diagonal blocks.
  [[nodiscard]] Value inverse_of_one_plus(Value lower) const {
    const auto together = [&](std::int64_t size) {
      const Value divisor = scalar_like(rows_, size);
      return equal(rows_ / divisor, columns_ / divisor);
    };
    Value inverse = convert(together(1), lower.dtype()) - select(together(2), lower, 0);
    for (std::int64_t size = 2; size < lower.size(2); size *= 2) {
      const Value corners = select(together(2 * size) & ~together(size), lower, 0);
      inverse = inverse - dot(inverse, 3, dot(corners, 3, inverse, 2), 2);
    }
    return inverse;
  }

  std::int64_t key_heads_;
  Value state_;
  Value query_;
  Value key_;
  Value strength_;
  bool corrects_;
  Value rows_;
  Value columns_;
  /// From each token to each that is not earlier, as [batch, heads, decays, later, earlier].
  Value decay_;
  Value since_start_;
  Value until_end_;
  Value whole_decay_;
  Value scores_;
  Value overlaps_;
  Value inverse_;
  Value residual_;
  /// What each token's key is multiplied by, as it is added to the state.
  Value written_;
};

Value chunked(const LinearAttention& a, Value x) {
  return in_chunks(x, a.log_decay.rank() == 4 ? kChunkByChannel : kChunk);
}

Turn start_of(const LinearAttention& a, Value state) {
  const Shape shape{a.value.size(0), a.value.size(2), a.key.size(3), a.value.size(3)};
  return {{is_given(state) ? state : constant(*a.key.builder, {a.key.dtype(), shape}, 0.0)},
          each_given({a.query, a.key, a.value, a.log_decay, a.strength},
                     [&](Value x) { return chunked(a, x); })};
}

}  // namespace

Values LinearAttention::forward() const {
  const Turn last = scan(start_of(*this, state), {}, false, [&](const Turn& turn, const Values&) {
    const Chunk chunk(turn.slices, turn.state[0], corrects);
    return Turn{{chunk.next_state()}, {chunk.output()}};
  });
  return {unchunked(last.slices[0], value.size(1)), last.state[0]};
}

LinearAttention LinearAttention::backward(Value grad_output, Value grad_state) const {
  const Turn states = scan(start_of(*this, state), {}, false, [&](const Turn& turn, const Values&) {
    return Turn{{Chunk(turn.slices, turn.state[0], corrects).next_state()}, turn.state};
  });
  Turn end = start_of(*this, grad_state);
  end.slices.insert(end.slices.end(), {states.slices[0], chunked(*this, grad_output)});
  const Turn first = scan(end, {}, true, [&](const Turn& turn, const Values&) {
    return Chunk(turn.slices, turn.slices[5], corrects).backward(turn.slices[6], turn.state[0]);
  });
  const Values found =
      each_given(first.slices, [&](Value chunks) { return unchunked(chunks, value.size(1)); });
  return {found[0],
          found[1],
          found[2],
          reshape(found[3], log_decay.shape()),
          reshape(found[4], strength.shape()),
          first.state[0]};
}

}  // namespace wholeop::ops
