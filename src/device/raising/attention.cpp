// Spelled-out attention as scaled_dot_product_attention. Most of the work is to make one additive
// mask that gives what the small ops give, in rows that are masked entirely too.
#include <ATen/ops/where.h>

#include <algorithm>
#include <limits>

#include "device/own_call.h"
#include "device/raising/wholes.h"
#include "device/tensor.h"

namespace wholeop::device::raising {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
/// A score that is set to this or less has no weight beside any real one: float16's lowest.
constexpr double kHiddenScore = -65504;
constexpr std::array kAddends{kMask, kSecondMask};

bool is_filled_finitely(const Match& match) {
  return match.number(kFill, -kInfinity) != -kInfinity;
}

bool fits(const Match& match) {
  const ir::Shape& query = match.shape(kInput);
  const ir::Shape& key = match.shape(kKey);
  const ir::Shape& value = match.shape(kValue);
  const std::int64_t rows = query[query.size() - 2];
  const std::int64_t elements = ir::element_count(query) / query.back() * key.back();
  // No mask broadcasts the scores, and no reshape mixes their rows.
  const auto holds_scores = [&](const Step* step) {
    const ir::Shape& shape = step->type.shape;
    return step->op == Op::Cast || (step->type.elements() == elements && shape.size() >= 2 &&
                                    shape.back() == key.back() && shape[shape.size() - 2] == rows);
  };
  const ir::Shape& result = match.result().shape;
  if (!std::all_of(match.steps.begin() + 1, match.steps.end(), holds_scores) ||
      result[result.size() - 2] != rows || value[value.size() - 2] != key.back())
    return false;
  // A finite fill can tie with an added mask, and only one of them passes gradients on.
  return match.number(kFill, -kInfinity) <= kHiddenScore &&
         !(is_filled_finitely(match) && match.has(kMask));
}

/// [batch, heads, queries, keys], as the masks see it if they do.
ir::Shape shape_of_scores(const Match& match) {
  for (const Tensor name : {kMask, kSecondMask, kHidden, kVisible}) {
    if (match.has(name) && match[name].frame.size() == 4) return match[name].frame;
  }
  const auto softmax = std::ranges::find(match.steps, Op::Softmax, &Step::op);
  const ir::Shape& shape = (*softmax)->type.shape;
  if (shape.size() == 4) return shape;
  const std::int64_t rows = shape[shape.size() - 2];
  return {1, ir::element_count(shape) / rows / shape.back(), rows, shape.back()};
}

/// Fits a mask to the scores in their four dimensions.
class Framing {
 public:
  Framing(const Bound& mask, const ir::Shape& scores) : spread_(mask.tensor.type().shape) {
    const auto leading = std::max<std::ptrdiff_t>(std::ssize(spread_) - 2, 0);
    const bool is_matrix = ir::element_count({spread_.begin(), spread_.begin() + leading}) == 1;
    if (mask.frame == scores || is_matrix) {
      framed_.assign(spread_.begin() + (is_matrix ? leading : 0), spread_.end());
      framed_.insert(framed_.begin(), 4 - framed_.size(), 1);
      return;
    }
    framed_ = {scores[0], scores[1], spread_[leading], spread_.back()};
    spread_ = mask.frame;
    std::copy(framed_.end() - 2, framed_.end(), spread_.end() - 2);
  }

  [[nodiscard]] at::Tensor forward(const at::Tensor& mask) const {
    return mask.expand(spread_).reshape(framed_);
  }
  [[nodiscard]] at::Tensor backward(const at::Tensor& gradient) const {
    return gradient.sum_to_size(framed_).reshape(spread_);
  }

 private:
  ir::Shape spread_;
  ir::Shape framed_;
};

at::Tensor unless(const at::Tensor& uniform, const at::Tensor& rows) {
  return uniform.defined() && rows.defined() ? rows.masked_fill(uniform, 0) : rows;
}

struct Masking {
  at::Tensor mask;
  /// The rows whose scores were all replaced by one number, and so give no gradient to a query or
  /// key.
  at::Tensor uniform;
};

Masking masking(const Match& match, const Tensors& given, const ir::Shape& scores) {
  const at::ScalarType wide = c10::promoteTypes(given[kInput].scalar_type(), at::kFloat);
  const auto framed = [&](Tensor name) {
    return Framing(match[name], scores).forward(given[name]);
  };
  Masking made;
  if (match.has(kMask)) made.mask = framed(kMask);
  if (match.has(kSecondMask)) made.mask = made.mask.to(wide).add(framed(kSecondMask));
  if (match.has(kHidden) || match.has(kVisible)) {
    at::Tensor hidden = match.has(kHidden) ? framed(kHidden) : framed(kVisible).logical_not();
    made.uniform = hidden.all(-1, true);
    if (is_filled_finitely(match)) hidden = hidden.logical_and(made.uniform.logical_not());
    made.mask =
        at::where(hidden, -kInfinity, made.mask.defined() ? made.mask : hidden.new_zeros({}, wide));
  }
  if (match.has(kMask)) {
    // For a row of -inf, softmax gives NaN and the composite gives zeros.
    const at::Tensor is_empty = made.mask.amax(-1, true).eq(-kInfinity);
    made.mask = made.mask.masked_fill(unless(made.uniform, is_empty), kNan);
  }
  return made;
}

enum Kept : std::uint8_t { kQ, kK, kV, kM, kOutput, kLogsumexp, kKeptSeed, kKeptOffset, kUniform };

Tensors backward(const at::Tensor& gradient, const Saved& saved, const Wanted& wanted,
                 const ir::Attributes& attributes, const std::vector<Framing>& addends,
                 bool has_nan_rows) {
  const auto like = [&](bool is_wanted, Kept kept) {
    return is_wanted ? empty(saved[kept].sizes(), saved[kept].scalar_type()) : at::Tensor();
  };
  // With a gradient for its mask, the composite's weights sum to 1 under a huge one, as softmax's
  // do.
  const std::vector results{like(wanted[kInput], kQ), like(wanted[kKey], kK),
                            like(wanted[kValue], kV), like(!addends.empty(), kM)};
  record_own({"scaled_dot_product_attention_backward",
              {{"grad_output", has_nan_rows ? unless(saved[kUniform], gradient) : gradient},
               {"query", saved[kQ]},
               {"key", saved[kK]},
               {"value", saved[kV]},
               {"attn_mask", saved[kM]},
               {"output", saved[kOutput]},
               {"logsumexp", saved[kLogsumexp]},
               {"seed", saved[kKeptSeed]},
               {"offset", saved[kKeptOffset]}},
              attributes,
              results});
  Tensors found;
  found[kInput] = unless(saved[kUniform], results[0]);
  if (wanted[kKey]) found[kKey] = results[1].transpose(2, 3);
  found[kValue] = has_nan_rows && wanted[kValue]
                      ? results[2].masked_fill(saved[kUniform].any(2, true), kNan)
                      : results[2];
  for (size_t i = 0; i < addends.size(); ++i) {
    if (wanted.at(kAddends.at(i))) found.at(kAddends.at(i)) = addends[i].backward(results[3]);
  }
  return found;
}

Recorded record(const Match& match, const Tensors& given) {
  const ir::Shape scores = shape_of_scores(match);
  const auto heads = [&](const at::Tensor& rows) {
    return rows.reshape({scores[0], scores[1], rows.size(-2), rows.size(-1)});
  };
  const auto [mask, uniform] = masking(match, given, scores);
  const at::Tensor query = unless(uniform, heads(given[kInput]));
  const at::Tensor key = heads(given[kKey]).transpose(2, 3);
  const at::Tensor value = heads(given[kValue]);
  const at::Tensor output = query.new_empty({scores[0], scores[1], scores[2], value.size(3)});
  const at::Tensor logsumexp =
      empty({scores[0], scores[1], scores[2]}, c10::promoteTypes(query.scalar_type(), at::kFloat));
  const ir::Attributes attributes{{"dropout_p", match.number(kDropoutP, 0)},
                                  {"is_causal", false},
                                  {"scale", match.number(kScale, 1) * match.number(kAlpha, 1)}};
  record_own({"scaled_dot_product_attention",
              {{"query", query},
               {"key", key},
               {"value", value},
               {"attn_mask", mask},
               {"seed", given[kSeed]},
               {"offset", given[kOffset]}},
              attributes,
              {output, logsumexp}});

  std::vector<Framing> addends;
  for (const Tensor name : kAddends) {
    if (match.has(name)) addends.emplace_back(match[name], scores);
  }
  const bool has_nan_rows = uniform.defined() && !is_filled_finitely(match);
  return {has_nan_rows ? output.masked_fill(uniform, kNan) : output,
          {query, key, value, mask, output, logsumexp, given[kSeed], given[kOffset], uniform},
          [=](const at::Tensor& gradient, const Saved& saved, const Wanted& wanted) {
            return backward(gradient, saved, wanted, attributes, addends, has_nan_rows);
          }};
}

}  // namespace

const Whole kAttention{"scaled_dot_product_attention", fits, record, /*allows_reshapes=*/true};

}  // namespace wholeop::device::raising
