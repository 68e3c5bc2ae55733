#include "device/autograd/spelled_attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <limits>
#include <utility>

#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device {
namespace {

using at::Tensor;

constexpr size_t kMask = 3;

/// An op, since function transforms unwrap their tensors only in the dispatcher.
Tensor replay_dropout(const Tensor& input, double p, const Tensor& seed, const Tensor& offset) {
  Tensor output = empty(input.sizes(), input.scalar_type());
  record_own({.entry = "dropout",
              .operands = {{"input", input}, {"seed", seed}, {"offset", offset}},
              .attributes = {{"p", p}, {"training", true}},
              .results = {output, empty(input.sizes(), at::kBool)}});
  return output;
}

Tensor dropout_factors(const Tensor& weights, const AttentionSettings& settings) {
  static const auto replay = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("wholeop::replay_dropout", "")
                                 .typed<decltype(replay_dropout)>();
  return replay.call(at::ones(weights.sizes(), weights.options()), settings.dropout_p,
                     settings.seed, settings.offset);
}

Tensor transposed(const Tensor& x) { return x.transpose(2, 3); }

}  // namespace

bool is_small_ops_in_eager(const AttentionTensors& operands, double dropout_p) {
  const auto& [query, key, value, mask] = operands;
  return dropout_p > 0 || query.sym_size(3) != value.sym_size(3) ||
         (mask.defined() && (mask.requires_grad() || mask.dim() == 3)) ||
         query.sym_stride(3) != 1 || key.sym_stride(3) != 1 || value.sym_stride(3) != 1;
}

SpelledAttention::SpelledAttention(AttentionTensors given, const AttentionSettings& settings)
    : given_(std::move(given)),
      scale_(settings.scale),
      query_(widened(given_[0])),
      key_(widened(given_[1])),
      value_(widened(given_[2])) {
  Tensor scores = query_.matmul(transposed(key_)) * scale_;
  if (given_[kMask].defined()) scores = scores + given_[kMask];
  if (settings.is_causal) {
    const Tensor later = at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool));
    scores = scores.masked_fill(later.triu(1), -std::numeric_limits<double>::infinity());
  }
  weights_ = at::_safe_softmax(scores, 3);
  if (settings.dropout_p > 0) dropout_factors_ = dropout_factors(weights_, settings);
}

Tensor SpelledAttention::output() const {
  return dropped(weights_).matmul(value_).to(given_[0].scalar_type());
}

AttentionTensors SpelledAttention::gradients(const Tensor& grad_output) const {
  const Tensor grad = widened(grad_output);
  const Tensor grad_scores = weights_ * centered(dropped(grad.matmul(transposed(value_))));
  return narrowed({grad_scores.matmul(key_) * scale_,
                   transposed(grad_scores).matmul(query_) * scale_,
                   transposed(dropped(weights_)).matmul(grad), grad_scores});
}

// The gradients' product with the cotangents is grad_output's product with the output's tangent, if
// the cotangents are taken as the operands' tangents. This differentiates the latter.
SpelledAttention::SecondGradients SpelledAttention::second_gradients(
    const Tensor& grad_output, const AttentionTensors& cotangents) const {
  const auto tangent = [&](size_t i) {
    const Tensor& operand = given_.at(i);
    return widened(cotangents.at(i).defined() ? cotangents.at(i)
                                              : at::zeros(operand.sizes(), operand.options()));
  };
  const Tensor query_tangent = tangent(0);
  const Tensor key_tangent = tangent(1);
  const Tensor value_tangent = tangent(2);
  Tensor scores_tangent =
      (query_tangent.matmul(transposed(key_)) + query_.matmul(transposed(key_tangent))) * scale_;
  if (cotangents[kMask].defined()) scores_tangent = scores_tangent + cotangents[kMask];
  scores_tangent = centered(scores_tangent);
  const Tensor weights_tangent = dropped(weights_ * scores_tangent);

  const Tensor grad = widened(grad_output);
  const Tensor grad_weights = centered(dropped(grad.matmul(transposed(value_))));
  const Tensor first = weights_ * grad_weights;
  const Tensor second = weights_ * centered(scores_tangent * grad_weights +
                                            dropped(grad.matmul(transposed(value_tangent))));
  const Tensor output_tangent =
      weights_tangent.matmul(value_) + dropped(weights_).matmul(value_tangent);
  return {output_tangent.to(grad_output.scalar_type()),
          narrowed({(second.matmul(key_) + first.matmul(key_tangent)) * scale_,
                    (transposed(second).matmul(query_) + transposed(first).matmul(query_tangent)) *
                        scale_,
                    transposed(weights_tangent).matmul(grad), second})};
}

Tensor SpelledAttention::widened(const Tensor& x) const {
  Tensor wide = x.to(at::toOpMathType(x.scalar_type()));
  const std::int64_t heads = given_[0].size(1);
  if (x.size(1) == heads) return wide;
  return wide.unsqueeze(2)
      .expand({x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)})
      .reshape({x.size(0), heads, x.size(2), x.size(3)});
}

AttentionTensors SpelledAttention::narrowed(AttentionTensors gradients) const {
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Tensor& operand = given_.at(i);
    Tensor& gradient = gradients.at(i);
    if (!operand.defined()) {
      gradient = Tensor();
      continue;
    }
    const at::IntArrayRef sizes = operand.sizes();
    if (i == kMask) {
      gradient = at::sum_to(gradient, sizes);
    } else if (gradient.size(1) != sizes[1]) {
      gradient = gradient.reshape({sizes[0], sizes[1], -1, sizes[2], sizes[3]}).sum(2);
    }
    gradient = gradient.to(operand.scalar_type());
  }
  return gradients;
}

Tensor SpelledAttention::dropped(const Tensor& x) const {
  return dropout_factors_.defined() ? x * dropout_factors_ : x;
}

Tensor SpelledAttention::centered(const Tensor& x) const { return x - (weights_ * x).sum(3, true); }

TORCH_LIBRARY_FRAGMENT(wholeop, library) {
  library.def("replay_dropout(Tensor input, float p, Tensor seed, Tensor offset) -> Tensor",
              torch::dispatch(c10::DispatchKey::PrivateUse1, &replay_dropout));
}

}  // namespace wholeop::device
