// Scaled dot-product attention. Each query keeps the largest score and the sum of weights so far,
// and rescales its output when a later block of keys raises that score.
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "targets/cpu/kernels/entries/attention/masking.h"
#include "targets/cpu/kernels/entries/attention/tasks.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::attention {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// What is taken from a row's scores. A row with none above -inf keeps them, and so has no weights.
float shift_for(float peak) { return peak == -kInfinity ? 0 : peak; }

class Forward {
 public:
  Forward(const Problem& problem, const Masking& masking)
      : p_(problem),
        m_(problem, masking),
        keys_(problem, problem.key_width, true),
        values_(problem, problem.value_width, false),
        query_(left_size(problem.unit, kQueryBlock, problem.key_width)),
        scores_(kQueryBlock * kScoreStride),
        weights_(left_size(problem.unit, kQueryBlock, kKeyBlock)),
        sums_(kQueryBlock * problem.value_width) {}

  /// `next` is the block that this thread takes afterwards, if it has one.
  void attend(const Query& top, const std::optional<Query>& next, const Heads<Output>& output,
              Output logsumexp) {
    keys_.take(p_.key.rows(top.batch, top.head / p_.group, 0));
    values_.take(p_.value.rows(top.batch, top.head / p_.group, 0));
    m_.take_queries(top);
    const std::int64_t height = m_.height;
    output.announce(m_.ahead, top, height, p_.value_width);
    if (next) p_.query.announce(m_.ahead, *next, p_.height_from(next->row), p_.key_width);
    if (next && next->row <= top.row) p_.announce_keys(m_.ahead, *next);
    const matrix::Left query =
        as_left(p_.unit, m_.rows(p_.query), height, p_.key_width, query_.data());
    // A sink is a first key, whose value is zero.
    for (std::int64_t line = 0; line < height; ++line) {
      peaks_[line] = p_.sinks.data ? m_.row(p_.sinks, line)[0] : -kInfinity;
      totals_[line] = std::exp(peaks_[line] - shift_for(peaks_[line]));
    }
    std::array<float, kQueryBlock> norms;
    const auto add_keys = [&](bool normalizes) {
      const bool has_sums = m_.for_each_block([&] {
        m_.multiply_keys(query, keys_, scores_.data());
        weigh();
        for (std::int64_t line = 0; normalizes && line < height; ++line) {
          float* row = scores_.data() + line * kScoreStride + m_.keys.begin;
          scale(row, m_.keys.size(), norms[line], row);
        }
        m_.combine(scores_.data(), values_, p_.value_width, sums_.data(), weights_.data());
      });
      if (!has_sums) simd::fill(sums_.data(), height * p_.value_width, 0);
    };
    add_keys(false);
    // For a row of -inf, softmax gives NaN and the fused op gives zeros.
    const float empty_total = p_.is_spelled_out ? std::numeric_limits<float>::quiet_NaN() : 1;
    for (std::int64_t line = 0; line < height; ++line) {
      const float total = totals_[line] == 0 ? empty_total : totals_[line];
      norms[line] = 1 / total;
      logsumexp.set(m_.number(line), shift_for(peaks_[line]) + std::log(total));
    }
    // A huge value can overflow a sum before its weight has shrunk, perhaps to nothing.
    const bool is_redone =
        !std::isfinite(size_of({sums_.data(), 0, 1}, 1, height * p_.value_width));
    if (is_redone) add_keys(true);
    for (std::int64_t line = 0; line < height; ++line) {
      const bool is_scaled = is_redone && !std::isnan(norms[line]);
      scale(sums_.data() + line * p_.value_width, p_.value_width, is_scaled ? 1 : norms[line],
            m_.row(output, line));
    }
  }

 private:
  /// Turns a block of products into weights. All the maxima come first, so that the exponentials
  /// of a row do not wait for its maximum.
  [[gnu::flatten]] void weigh() {
    std::array<float, kQueryBlock> fading;
    for (std::int64_t line = 0; line < m_.height; ++line) {
      float* row = scores_.data() + line * kScoreStride;
      const Scoring scoring = m_.scoring(line);
      const Span seen = m_.seen[line];
      float peak = simd::reduce<simd::Maximum>(seen.begin, seen.end, [=](auto at) {
        const auto score = scoring(at, row);
        at.store(row, score);
        return score;
      });
      if (p_.rounds(std::max(peaks_[line], peak)))
        peak = round_deep_scores(row + seen.begin, seen.size());
      const float before = std::exchange(peaks_[line], std::max(peaks_[line], peak));
      fading[line] = before - shift_for(peaks_[line]);
    }
    simd::for_each(0, m_.height, [&](auto at) {
      at.store(fading.data(), simd::exp_bounded(at.load(fading.data())));
    });

    // A NaN that the maximum skips still reaches the sum.
    const std::optional<simd::Dropout> dropout = p_.dropout;
    for (std::int64_t line = 0; line < m_.height; ++line) {
      float* row = scores_.data() + line * kScoreStride;
      const Span seen = m_.seen[line];
      const float shift = shift_for(peaks_[line]);
      m_.ahead.fetch(kLinesPerRow);
      const std::int64_t number = m_.number(line) * p_.keys + m_.first;
      const float total = simd::reduce<simd::Sum>(seen.begin, seen.end, [&](auto at) {
        const auto weight = simd::exp_bounded(at.load(row) - shift);
        at.store(row, dropout ? weight * dropout->factors(at, number) : weight);
        return weight;
      });
      totals_[line] = totals_[line] * fading[line] + total;
      m_.clear_unseen(line, row);
      float* sums = sums_.data() + line * p_.value_width;
      if (m_.is_later && fading[line] != 1) scale(sums, p_.value_width, fading[line], sums);
    }
  }

  /// Gives the largest.
  [[gnu::noinline]] static float round_deep_scores(float* row, std::int64_t count) {
    return simd::reduce<simd::Maximum>(0, count, [=](auto at) {
      const auto score = rounded_if_deep(at.load(row));
      at.store(row, score);
      return score;
    });
  }

  static void scale(const float* row, std::int64_t count, float factor, Output target) {
    simd::for_each(0, count, [=](auto at) { at.store(target, at.load(row) * factor); });
  }

  const Problem& p_;
  Meeting m_;
  Blocks keys_;
  Blocks values_;
  Buffer query_;
  Buffer scores_;
  Buffer weights_;
  Buffer sums_;
  std::array<float, kQueryBlock> peaks_{};
  std::array<float, kQueryBlock> totals_{};
};

void plan_forward(Plan& plan) {
  const Shapes shapes = plan_inputs(plan);
  plan_dropout(plan);
  plan.strided_float_result("output", shapes.output);
  plan.result("logsumexp", {ir::DType::F32, shapes.logsumexp});
}

void forward(const Call& call) {
  const FlushedDenormals flushed;
  const Problem problem(call);
  const Masking masking(call, problem);
  const Heads<Output> output = output_heads(call, "output");
  const Output logsumexp = call.output("logsumexp");
  // With few heads, several tasks share one and take its blocks of queries in turn.
  const std::int64_t heads = problem.batches * problem.heads;
  const std::int64_t shares = std::min(divide_up(4 * call.threads(), heads), problem.blocks());
  const auto first_of = [&](std::int64_t task) {
    // Under a causal mask, the last share has the most to do.
    const std::int64_t head = task / shares;
    return Query{head / problem.heads, head % problem.heads,
                 (shares - 1 - task % shares) * problem.block};
  };
  Tasks::share(call, problem, heads * shares, [&](Tasks tasks) {
    Forward worker(problem, masking);
    while (const auto task = tasks.take()) {
      const std::int64_t step = shares * problem.block;
      for (Query top = first_of(*task); top.row < problem.queries; top.row += step) {
        std::optional<Query> next = Query{top.batch, top.head, top.row + step};
        if (next->row >= problem.queries) {
          const auto later = tasks.peek();
          next = later ? std::optional(first_of(*later)) : std::nullopt;
        }
        worker.attend(top, next, output, logsumexp);
      }
    }
  });
}

const Registration kForward("scaled_dot_product_attention", {.version = 3,
                                                             .plan = plan_forward,
                                                             .run = forward,
                                                             .earlier_versions = 2});

}  // namespace
}  // namespace wholeop::kernels::attention
