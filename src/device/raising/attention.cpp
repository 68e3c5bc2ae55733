// Spelled-out attention as scaled_dot_product_attention. Most of the work is to bring its masks
// into the composite's shape and order.
#include <algorithm>
#include <limits>

#include "device/backend/tensor.h"
#include "device/raising/mask_structure.h"
#include "device/raising/masks.h"
#include "device/raising/wholes.h"

namespace wholeop::device::raising {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// A fill of this or less is meant to hide a key: float16's lowest.
constexpr double kHiddenScore = -65504;
constexpr std::array kAddends{kMask, kSecondMask};

bool is_filled_finitely(const Match& match) {
  return match.number(kFill, -kInfinity) != -kInfinity;
}

const char* objection(const Match& match) {
  const ir::Shape& query = match.shape(kInput);
  const ir::Shape& key = match.shape(kKey);
  const ir::Shape& value = match.shape(kValue);
  const std::int64_t rows = query[query.size() - 2];
  const std::int64_t elements = ir::element_count(query) / query.back() * key.back();
  // No mask broadcasts the scores, and no reshape mixes their rows.
  const auto holds_scores = [&](const Step* step) {
    const ir::Shape& shape = step->type().shape;
    if (step->op == Op::Cast || step->op == Op::Maximum) return true;
    const bool has_sinks = match.has(kSinks) && !shape.empty() && shape.back() == key.back() + 1;
    const std::int64_t width = key.back() + (has_sinks ? 1 : 0);
    return step->type().elements() == elements / key.back() * width && shape.size() >= 2 &&
           shape.back() == width && shape[shape.size() - 2] == rows;
  };
  const ir::Shape& result = match.result().shape;
  if (!std::all_of(match.steps.begin() + 1, match.steps.end(), holds_scores) ||
      result[result.size() - 2] != rows || value[value.size() - 2] != key.back() ||
      (match.has(kSinks) && match.shape(kSinks).back() != 1))
    return "a mask broadcasts its scores, or a reshape mixes their rows";
  // With an alpha of 0, baddbmm does not read its matrices.
  if (match.number(kAlpha, 1) == 0 || match.number(kCap, 1) <= 0)
    return "its alpha or its cap is not positive";
  if (match.number(kFill, -kInfinity) > kHiddenScore) return "it fills with more than -65504";
  // The composite would round a finite fill to the type of an added mask.
  return is_filled_finitely(match) && match.has(kMask)
             ? "it both adds a mask and fills with a finite number"
             : nullptr;
}

/// [batch, heads, queries, keys], as the masks see it if they do.
ir::Shape shape_of_scores(const Match& match) {
  for (const Tensor name : {kMask, kSecondMask, kHidden, kVisible}) {
    if (match.has(name) && match[name].frame.size() == 4) return match[name].frame;
  }
  const auto softmax = std::ranges::find(match.steps, Op::Softmax, &Step::op);
  ir::Shape shape = (*softmax)->type().shape;
  shape.back() = match.shape(kKey).back();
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

bool is_fill(const Step* step) { return step->op == Op::FillWhere || step->op == Op::FillUnless; }

bool adds_mask(const Step* step) {
  return step->op == Op::AddMatmul || (step->op == Op::Add && step->operands[1].number != 0);
}

/// As softmax gets it. A cast on the way can turn it into -inf.
double rounded_fill(const Match& match) {
  double fill = match.number(kFill, 0);
  for (auto step = std::ranges::find_if(match.steps, is_fill); (*step)->op != Op::Softmax; --step)
    fill = rounded(fill, (*step)->type().dtype);
  return fill;
}

struct Masking {
  at::Tensor mask;
  at::Tensor hidden;
  /// The model fills after it adds, and the composite before. So `mask` is 0 where it is hidden.
  bool is_mask_hidden = false;
};

Masking masking(const Match& match, const Tensors& given, const ir::Shape& scores) {
  const auto framed = [&](Tensor name) {
    return Framing(match[name], scores).forward(given[name]);
  };
  Masking made;
  if (match.has(kHidden) || match.has(kVisible)) {
    made.hidden = match.has(kHidden) ? framed(kHidden) : framed(kVisible).logical_not();
    made.hidden = made.hidden.expand({-1, -1, -1, scores[3]});
  }
  if (!match.has(kMask)) return made;

  // The mask's type tells the composite in which type the model adds it.
  const auto scores_step = match.has(kSinks)
                               ? std::ranges::find(match.steps, Op::Concatenate, &Step::op)
                               : match.steps.begin();
  const auto sum = std::find_if(scores_step, match.steps.end(), adds_mask);
  const bool has_sum = sum != match.steps.end();
  made.mask = framed(kMask);
  if (has_sum) made.mask = made.mask.to(scalar_type_of((*sum)->type().dtype));
  if (match.has(kSecondMask)) made.mask = made.mask.add(framed(kSecondMask));
  made.is_mask_hidden = std::any_of(match.steps.begin(), sum, is_fill);
  if (made.is_mask_hidden) made.mask = made.mask.masked_fill(made.hidden, 0);
  return made;
}

/// As [batch, heads, queries], less the dimensions along which they only repeat.
at::Tensor sinks_of(const at::Tensor& given, const ir::Shape& scores) {
  if (!given.defined()) return given;
  at::Tensor sinks = given.reshape({scores[0], scores[1], scores[2]});
  for (std::int64_t dim = 0; dim < sinks.dim(); ++dim) {
    if (sinks.stride(dim) == 0) sinks = sinks.narrow(dim, 0, 1);
  }
  return sinks;
}

enum Place : std::uint8_t { kQ, kK, kV, kM, kH, kS, kOutput, kLogsumexp, kSavedSeed, kSavedOffset };

Tensors backward(const at::Tensor& gradient, const Saved& saved, const Wanted& wanted,
                 const ir::Attributes& attributes, const std::vector<Framing>& addends,
                 bool is_mask_hidden) {
  const auto like = [&](bool is_wanted, Place place) {
    return is_wanted ? empty(saved[place].sizes(), saved[place].scalar_type()) : at::Tensor();
  };
  const std::vector results{
      like(wanted[kInput], kQ), like(wanted[kKey], kK), like(wanted[kValue], kV),
      like(wanted[kMask] || wanted[kSecondMask], kM), like(wanted[kSinks], kLogsumexp)};
  record_attention({"scaled_dot_product_attention_backward",
                    {{"grad_output", gradient},
                     {"query", saved[kQ]},
                     {"key", saved[kK]},
                     {"value", saved[kV]},
                     {"attn_mask", saved[kM]},
                     {"hidden", saved[kH]},
                     {"sinks", saved[kS]},
                     {"output", saved[kOutput]},
                     {"logsumexp", saved[kLogsumexp]},
                     {"seed", saved[kSavedSeed]},
                     {"offset", saved[kSavedOffset]}},
                    attributes,
                    results});
  Tensors found;
  found[kInput] = results[0];
  if (wanted[kKey]) found[kKey] = results[1].transpose(2, 3);
  found[kValue] = results[2];
  found[kSinks] = results[4];
  for (size_t i = 0; i < addends.size(); ++i) {
    if (!wanted.at(kAddends.at(i))) continue;
    found.at(kAddends.at(i)) =
        addends[i].backward(is_mask_hidden ? results[3].masked_fill(saved[kH], 0) : results[3]);
  }
  return found;
}

Recorded record(const Match& match, const Tensors& given) {
  const ir::Shape scores = shape_of_scores(match);
  const auto heads = [&](const at::Tensor& rows) {
    return rows.reshape({scores[0], scores[1], rows.size(-2), rows.size(-1)});
  };
  const auto [mask, hidden, is_mask_hidden] = masking(match, given, scores);
  const at::Tensor query = heads(given[kInput]);
  const at::Tensor key = heads(given[kKey]).transpose(2, 3);
  const at::Tensor value = heads(given[kValue]);
  const at::Tensor output = query.new_empty({scores[0], scores[1], scores[2], value.size(3)});
  const at::Tensor logsumexp =
      empty({scores[0], scores[1], scores[2]}, c10::promoteTypes(query.scalar_type(), at::kFloat));
  ir::Attributes attributes{
      {"dropout_p", match.number(kDropoutP, 0)},
      {"is_causal", false},
      {"scale", match.number(kScale, 1) * match.number(kAlpha, 1) * match.number(kCap, 1)},
      {"spelled_out", true}};
  if (hidden.defined()) attributes.push_back({"fill", rounded_fill(match)});
  if (const std::optional<double> cap = match.numbers[kCap])
    attributes.push_back({"softcap", *cap});
  const at::Tensor sinks = sinks_of(given[kSinks], scores);
  record_attention({"scaled_dot_product_attention",
                    {{"query", query},
                     {"key", key},
                     {"value", value},
                     {"attn_mask", mask},
                     {"hidden", hidden},
                     {"sinks", sinks},
                     {"seed", given[kSeed]},
                     {"offset", given[kOffset]}},
                    attributes,
                    {output, logsumexp}});

  std::vector<Framing> addends;
  for (const Tensor name : kAddends) {
    if (match.has(name)) addends.emplace_back(match[name], scores);
  }
  return {output,
          {query, key, value, mask, hidden, sinks, output, logsumexp, given[kSeed], given[kOffset]},
          [attributes, addends, is_hidden = is_mask_hidden](
              const at::Tensor& gradient, const Saved& saved, const Wanted& wanted) {
            return backward(gradient, saved, wanted, attributes, addends, is_hidden);
          }};
}

}  // namespace

const Whole kAttention{"scaled_dot_product_attention", objection, record, /*allows_reshapes=*/true};

}  // namespace wholeop::device::raising
