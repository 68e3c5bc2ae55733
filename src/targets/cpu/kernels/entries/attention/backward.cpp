// The gradients of attention. A head's weights are computed again from its logsumexp, and its
// dropout mask is drawn again.
#include <array>
#include <cmath>

#include "targets/cpu/kernels/entries/attention/division.h"
#include "targets/cpu/kernels/entries/attention/gradients.h"
#include "targets/cpu/kernels/entries/attention/masking.h"
#include "targets/cpu/kernels/entries/attention/tasks.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::attention {
namespace {

void plan_backward(Plan& plan) {
  const ir::Shape upstream = plan.next_operand().shape;
  require(upstream.size() == 4, "grad_output must have four dimensions");
  plan.strided_floats("grad_output", upstream, has_contiguous_rows);
  const Shapes shapes = plan_inputs(plan);
  require(upstream == shapes.output, "grad_output must have the shape of the output");
  plan.strided_floats("output", shapes.output, has_contiguous_rows);
  plan.operand("logsumexp", {ir::DType::F32, shapes.logsumexp});
  plan_dropout(plan);
  if (plan.gives("grad_query")) plan.strided_float_result("grad_query", shapes.query);
  if (plan.gives("grad_key")) plan.strided_float_result("grad_key", shapes.key);
  if (plan.gives("grad_value")) plan.strided_float_result("grad_value", shapes.value);

  // Heads that share a key head keep their sums apart, to be added in order afterwards.
  const bool is_grouped = shapes.query[1] != shapes.key[1];
  const std::int64_t head_sums = is_grouped ? shapes.query[0] * shapes.query[1] * shapes.key[2] *
                                                  (shapes.key[3] + shapes.value[3])
                                            : 0;
  std::int64_t mask_sums = 0;
  plan.set("normalizes", is_spelled_out(plan) || plan.gives("grad_attn_mask") ||
                             shapes.key[3] != shapes.value[3] ||
                             plan.attribute("dropout_p").number() > 0);
  if (plan.gives("grad_attn_mask") && plan.is_next_result_unread()) {
    plan.result("unread", plan.next_result());
  } else if (plan.gives("grad_attn_mask")) {
    require(
        plan.has("attn_mask") && plan.next_result().elements() == ir::element_count(shapes.mask),
        "the mask's gradient must have its shape");
    if (plan.next_result().dtype != ir::DType::F32) mask_sums = ir::element_count(shapes.mask);
    plan.float_result("grad_attn_mask", plan.next_result().shape);
    plan.set("mask_shape", ir::dense_array(shapes.mask));
  }
  plan.optional_float_result("grad_sinks", shapes.logsumexp);
  plan.set("head_sums", head_sums);
  plan.reserve_scratch(head_sums + mask_sums);
}

/// Of a logsumexp.
bool is_huge(float shift) { return std::abs(shift) > 128; }

/// Turns one row of products into the weights that the forward pass had, before dropout.
struct Weighing {
  Scoring scoring;
  bool rounds;
  float shift;
  float norm;

  [[nodiscard]] auto operator()(const auto& at, const float* products) const {
    const auto score = scoring(at, products);
    return simd::exp((rounds ? rounded_if_deep(score) : score) - shift) * norm;
  }
};

class Backward {
 public:
  Backward(const Problem& problem, const Masking& masking, const Gradients& gradients)
      : p_(problem),
        m_(problem, masking),
        g_(gradients),
        widest_(std::max(problem.key_width, problem.value_width)),
        keys_(problem, problem.key_width, true),
        values_(problem, problem.value_width, true),
        key_rows_(problem, problem.key_width, false),
        lefts_(2 * left_size(problem.unit, kQueryBlock, widest_)),
        rights_(2 * right_size(problem.unit, kQueryBlock, widest_)),
        scores_(2 * kQueryBlock * kScoreStride),
        packed_(std::max(left_size(problem.unit, kQueryBlock, kKeyBlock),
                         left_size(problem.unit, kKeyBlock, kQueryBlock))),
        query_sums_(kQueryBlock * problem.key_width) {}

  /// `sums` gets the gradient of each of the part's keys, and then that of each value, in the
  /// places that they have among all. `next` gives where this thread goes on afterwards, if that is
  /// known.
  void differentiate(const Part& part, const auto& next, float* sums) {
    const Query key_head{part.first.batch, part.first.head / p_.group, part.keys.begin};
    keys_.take(p_.key.rows(key_head.batch, key_head.head, 0));
    values_.take(p_.value.rows(key_head.batch, key_head.head, 0));
    key_rows_.take(p_.key.rows(key_head.batch, key_head.head, 0));
    if (p_.is_spelled_out)
      value_size_ =
          size_of(p_.value.rows(key_head.batch, key_head.head, 0), p_.keys, p_.value_width);
    IdleQueries idle(p_, g_);
    float* const value_sums = sums + p_.keys * p_.key_width;
    simd::fill(sums + part.keys.begin * p_.key_width, part.keys.size() * p_.key_width, 0);
    simd::fill(value_sums + part.keys.begin * p_.value_width, part.keys.size() * p_.value_width, 0);
    for (Query top = part.first; top.row < part.end_row; top.row += p_.block) {
      m_.take_queries(top);
      if (part.gives_queries) g_.query.announce(m_.ahead, top, m_.height, p_.key_width);
      if (top.row == part.first.row && p_.group == 1) {
        const std::int64_t stored = std::min(part.keys.size(), kKeyBlock);
        g_.key.announce(m_.ahead, key_head, stored, p_.key_width);
        g_.value.announce(m_.ahead, key_head, stored, p_.value_width);
      }
      if (top.row + p_.block < part.end_row) {
        announce_queries({top.batch, top.head, top.row + p_.block});
      } else if (const std::optional<Query> later = next()) {
        announce_queries(*later);
        p_.announce_keys(m_.ahead, *later);
      }
      idle.leave_out(m_, part.gives_queries);
      if (m_.height > 0) add_queries(part, sums, value_sums);
    }
  }

 private:
  void announce_queries(const Query& top) {
    const std::int64_t height = p_.height_from(top.row);
    p_.query.announce(m_.ahead, top, height, p_.key_width);
    g_.upstream.announce(m_.ahead, top, height, p_.value_width);
    g_.output.announce(m_.ahead, top, height, p_.value_width);
  }

  void add_queries(const Part& part, float* key_sums, float* value_sums) {
    const matrix::Unit unit = p_.unit;
    const std::int64_t height = m_.height;
    const matrix::Matrix queries = m_.rows(p_.query);
    const matrix::Matrix upstreams = m_.rows(g_.upstream);
    const auto query = as_left(unit, queries, height, p_.key_width, lefts_.data());
    const auto upstream = as_left(unit, upstreams, height, p_.value_width,
                                  lefts_.data() + left_size(unit, kQueryBlock, widest_));
    const auto query_rows = as_right(unit, queries, height, p_.key_width, rights_.data());
    const auto upstream_rows = as_right(unit, upstreams, height, p_.value_width,
                                        rights_.data() + right_size(unit, kQueryBlock, widest_));
    prepare_rows(query);
    if (p_.is_spelled_out && is_extreme(upstreams)) find_means_from_weights(query, upstream);

    float* weights = scores_.data();
    float* slopes = weights + kQueryBlock * kScoreStride;
    const auto add_to_keys = [&](const float* factors, const matrix::Right& rows, float* sums) {
      const std::int64_t begin = m_.keys.begin;
      multiply(as_cached_left(unit, {factors + begin, 1, kScoreStride}, m_.keys.size(), height,
                              packed_.data()),
               rows, rows.columns,
               {sums + (m_.first + begin) * rows.columns, rows.columns, true, true}, m_.ahead);
    };
    const bool has_sums = m_.for_each_block(part.gives_queries ? Span{0, p_.keys} : part.keys, [&] {
      m_.multiply_keys(query, keys_, weights);
      m_.multiply(upstream, values_, slopes);
      weigh(weights, slopes);
      if (g_.query.data && part.gives_queries)
        m_.combine(slopes, key_rows_, p_.key_width, query_sums_.data(), packed_.data());
      if (part.keys.size() == 0) return;
      if (g_.key.data) add_to_keys(slopes, query_rows, key_sums);
      if (g_.value.data) add_to_keys(weights, upstream_rows, value_sums);
    });
    if (!part.gives_queries) return;
    if (!has_sums) simd::fill(query_sums_.data(), height * p_.key_width, 0);
    for (std::int64_t line = 0; line < height; ++line) {
      if (g_.query.data)
        simd::copy(query_sums_.data() + line * p_.key_width, p_.key_width, m_.row(g_.query, line));
      if (g_.sinks) g_.sinks.set(m_.number(line), -sink_weight(line) * norms_[line] * means_[line]);
    }
  }

  [[nodiscard]] float sink_weight(std::int64_t line) const {
    return p_.sinks.data ? std::exp(m_.row(p_.sinks, line)[0] - shifts_[line]) : 0;
  }

  [[nodiscard]] Weighing weighing(std::int64_t line) {
    return {m_.scoring(line), p_.rounds(shifts_[line]), shifts_[line], norms_[line]};
  }

  [[gnu::flatten]] void find_means() {
    for (std::int64_t line = 0; line < m_.height; ++line) {
      const Input upstream = m_.row(g_.upstream, line);
      const Input output = m_.row(g_.output, line);
      means_[line] = simd::reduce<simd::Sum>(
          0, p_.value_width, [=](auto at) { return at.load(upstream) * at.load(output); });
      shifts_[line] = g_.logsumexp[m_.number(line)];
    }
  }

  /// A huge logsumexp has rounded its logarithm away, and the weights then do not sum to 1.
  void prepare_rows(const matrix::Left& query) {
    find_means();
    norms_.fill(1);
    if (!g_.normalizes) return;
    if (std::none_of(shifts_.begin(), shifts_.begin() + m_.height, is_huge)) return;
    std::array<float, kQueryBlock> totals{};
    m_.for_each_block([&] {
      m_.multiply_keys(query, keys_, scores_.data());
      for (std::int64_t line = 0; line < m_.height; ++line) {
        const Weighing weight = weighing(line);
        totals[line] += simd::reduce<simd::Sum>(
            m_.seen[line].begin, m_.seen[line].end,
            [&](auto at) { return weight(at, scores_.data() + line * kScoreStride); });
      }
    });
    for (std::int64_t line = 0; line < m_.height; ++line) {
      const float total = totals[line] + sink_weight(line);
      norms_[line] = total == 0 ? 1 : 1 / total;
    }
  }

  /// Whether the output gives other means than the weights do. That is so if a weight's gradient is
  /// not finite, or if a huge key or query would magnify the rounding in a row that it decides.
  [[nodiscard]] bool is_extreme(const matrix::Matrix& upstreams) const {
    for (std::int64_t line = 0; line < m_.height; ++line) {
      // A row that is masked entirely has many equal weights.
      if (is_huge(shifts_[line]) && norms_[line] > 0.75F) return true;
    }
    constexpr float kNearOverflow = 1e30F;
    return !std::isless(value_size_ * size_of(upstreams, m_.height, p_.value_width), kNearOverflow);
  }

  /// As softmax's gradient has them. That costs two more products.
  void find_means_from_weights(const matrix::Left& query, const matrix::Left& upstream) {
    float* products = scores_.data();
    float* slopes = products + kQueryBlock * kScoreStride;
    means_.fill(0);
    m_.for_each_block([&] {
      m_.multiply_keys(query, keys_, products);
      m_.multiply(upstream, values_, slopes);
      for (std::int64_t line = 0; line < m_.height; ++line) {
        const Weighing weight = weighing(line);
        const std::int64_t number = m_.number(line) * p_.keys + m_.first;
        means_[line] +=
            simd::reduce<simd::Sum>(m_.seen[line].begin, m_.seen[line].end, [&](auto at) {
              const auto factor = p_.dropout ? p_.dropout->factors(at, number) : 1.0F;
              return weight(at, products + line * kScoreStride) *
                     (at.load(slopes + line * kScoreStride) * factor);
            });
      }
    });
  }

  /// From products to weights after dropout, and from the weights' gradients to the products'.
  [[gnu::flatten]] void weigh(float* weights, float* slopes) {
    const std::optional<simd::Dropout> dropout = p_.dropout;
    const float scale = p_.scale;
    const bool is_capped = p_.softcap > 0;
    // The mask's gradient is that of the scores, before the scale, the cap and the fill.
    std::array<float, kKeyBlock> memory;
    float* const of_scores = g_.mask.data ? memory.data() : nullptr;
    for (std::int64_t line = 0; line < m_.height;
         ++line, weights += kScoreStride, slopes += kScoreStride) {
      const Weighing weight_of = weighing(line);
      const std::int64_t number = m_.number(line) * p_.keys + m_.first;
      const float mean = means_[line];
      m_.ahead.fetch(kLinesPerRow);
      simd::for_each(m_.seen[line].begin, m_.seen[line].end, [&](auto at) {
        const auto weight = weight_of(at, weights);
        const auto factor = dropout ? dropout->factors(at, number) : 1.0F;
        const auto of_score = weight * (at.load(slopes) * factor - mean);
        if (of_scores != nullptr) at.store(of_scores, of_score);
        auto slope = weight_of.scoring.unless_hidden(at, of_score * scale, 0);
        if (is_capped) slope = slope * (1.0F - at.load(weights) * at.load(weights));
        at.store(weights, weight * factor);
        at.store(slopes, slope);
      });
      if (of_scores != nullptr) add_to_mask(line, of_scores);
      m_.clear_unseen(line, weights);
      m_.clear_unseen(line, slopes);
    }
  }

  [[gnu::noinline]] void add_to_mask(std::int64_t line, const float* slopes) const {
    const bool is_flat = g_.mask.strides[3] == 0;
    float* sums = m_.row(g_.mask, line).floats() + (is_flat ? 0 : m_.first);
    const float total =
        simd::reduce<simd::Sum>(m_.seen[line].begin, m_.seen[line].end, [&](auto at) {
          const auto slope = at.load(slopes);
          if (!is_flat) at.store(sums, at.load(sums) + slope);
          return slope;
        });
    if (is_flat) *sums += total;
  }

  const Problem& p_;
  Meeting m_;
  const Gradients& g_;
  std::int64_t widest_;
  Blocks keys_;
  Blocks values_;
  Blocks key_rows_;
  Buffer lefts_;
  Buffer rights_;
  Buffer scores_;
  Buffer packed_;
  Buffer query_sums_;
  /// Of the head in hand. With a block of the upstream gradient, it bounds their products.
  float value_size_ = 0;
  // Of the block of queries in hand.
  std::array<float, kQueryBlock> means_{};
  std::array<float, kQueryBlock> shifts_{};
  std::array<float, kQueryBlock> norms_{};
};

/// Adds up what the heads of a group left in `sums`, for one key head.
void store_key_head(const Problem& problem, const Gradients& gradients, std::int64_t batch,
                    std::int64_t key_head, const Span& keys, const float* sums) {
  const std::int64_t head_size = problem.keys * (problem.key_width + problem.value_width);
  const auto store = [&](const Heads<Output>& target, const float* first, std::int64_t width) {
    first += keys.begin * width;
    for (std::int64_t row = keys.begin; target.data && row < keys.end; ++row, first += width) {
      const Output result = target.row(batch, key_head, row);
      simd::for_each(0, width, [&](auto at) {
        auto total = at.load(first);
        for (std::int64_t member = 1; member < problem.group; ++member)
          total = total + at.load(first + member * head_size);
        at.store(result, total);
      });
    }
  };
  store(gradients.key, sums, problem.key_width);
  store(gradients.value, sums + problem.keys * problem.key_width, problem.value_width);
}

void backward(const Call& call) {
  const FlushedDenormals flushed;
  const Problem problem(call);
  const Masking masking(call, problem);
  Gradients gradients{input_heads(call, "grad_output"), input_heads(call, "output"),
                      call.input("logsumexp"),          output_heads(call, "grad_query"),
                      output_heads(call, "grad_key"),   output_heads(call, "grad_value")};
  gradients.sinks = call.output("grad_sinks");
  gradients.normalizes = call.flag("normalizes");
  // Heads that add to the same part of the mask's gradient are one task, and so add in order.
  std::int64_t task_batches = problem.batches;
  std::int64_t task_heads = problem.heads;
  const Output mask_gradient = call.output("grad_attn_mask");
  std::array<std::int64_t, 4> mask_strides{};
  std::int64_t mask_size = 1;
  if (mask_gradient) {
    const auto shape = call.integers("mask_shape");
    for (int dim = 3; dim >= 0; mask_size *= shape[dim--])
      mask_strides[dim] = shape[dim] > 1 ? mask_size : 0;
    gradients.mask = {
        mask_gradient.is_half ? call.scratch() + call.integer("head_sums") : mask_gradient,
        mask_strides};
    simd::fill(gradients.mask.data, mask_size, 0);
    task_batches = shape[0];
    task_heads = shape[1];
  }

  const std::int64_t head_size = problem.keys * (problem.key_width + problem.value_width);
  float* shared_sums = problem.group > 1 ? call.scratch() : nullptr;
  const Division division(problem, mask_gradient ? 1 : call.threads());
  const auto part_of = [&](std::int64_t task) {
    const std::int64_t head = task / division.parts();
    return division.part({head / task_heads, head % task_heads}, task % division.parts());
  };
  Tasks::share(call, problem, task_batches * task_heads * division.parts(), [&](Tasks tasks) {
    Backward worker(problem, masking, gradients);
    const Buffer own_sums(shared_sums != nullptr ? 0 : head_size);
    while (const auto task = tasks.take()) {
      Part part = part_of(*task);
      auto& [batch, head, row] = part.first;
      for (const std::int64_t first_head = head; batch < problem.batches; batch += task_batches) {
        for (head = first_head; head < problem.heads; head += task_heads) {
          const std::int64_t later = batch + task_batches;
          const auto next = [&, own = Query{later, head}]() -> std::optional<Query> {
            if (own.batch < problem.batches) return own;
            const auto following = tasks.peek();
            return following ? std::optional(part_of(*following).first) : std::nullopt;
          };
          if (shared_sums != nullptr) {
            worker.differentiate(part, next,
                                 shared_sums + (batch * problem.heads + head) * head_size);
          } else {
            worker.differentiate(part, next, own_sums.data());
            store_key_head(problem, gradients, batch, head, part.keys, own_sums.data());
          }
        }
      }
    }
  });

  if (mask_gradient.is_half) simd::copy(gradients.mask.data, mask_size, mask_gradient);
  if (shared_sums == nullptr) return;
  const std::int64_t key_heads = problem.heads / problem.group;
  const std::int64_t tiles = divide_up(problem.keys, kKeyTile);
  const std::int64_t grain = grain_for(problem.group * head_size / tiles);
  call.parallel_for(problem.batches * key_heads * tiles, grain, [&](auto begin, auto end) {
    for (auto task = begin; task < end; ++task) {
      const std::int64_t head = task / tiles;
      const std::int64_t first = task % tiles * kKeyTile;
      store_key_head(problem, gradients, head / key_heads, head % key_heads,
                     {first, std::min(first + kKeyTile, problem.keys)},
                     shared_sums + head * problem.group * head_size);
    }
  });
}

const Registration kBackward("scaled_dot_product_attention_backward", {.version = 3,
                                                                       .plan = plan_backward,
                                                                       .run = backward,
                                                                       .earlier_versions = 2});

}  // namespace
}  // namespace wholeop::kernels::attention
