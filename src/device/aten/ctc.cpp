// Records the CTC loss with its lengths as operands. As attributes they would make a new program
// for every batch.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <vector>

#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device {
namespace {

using at::IntArrayRef;
using at::Tensor;

Tensor uploaded(IntArrayRef values) { return at::tensor(values, at::kLong).to(kDevice); }

void check_lengths(const char* name, IntArrayRef lengths, std::int64_t batch, std::int64_t most) {
  TORCH_CHECK(std::ssize(lengths) == batch, "ctc_loss: ", name, " must be of size batch_size");
  for (const std::int64_t length : lengths) {
    TORCH_CHECK(length >= 0 && length <= most, "ctc_loss: expected ", name, " from 0 to ", most,
                ", but got ", length);
  }
}

void check_arguments(const Tensor& log_probs, const Tensor& targets, IntArrayRef input_lengths,
                     IntArrayRef target_lengths, std::int64_t blank) {
  TORCH_CHECK(log_probs.dim() == 3 && log_probs.numel() > 0,
              "ctc_loss: expected log_probs with 3 dimensions, none empty, but got the shape ",
              log_probs.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(
      log_probs.scalar_type() == at::kFloat || log_probs.scalar_type() == at::kDouble,
      "ctc_loss is not implemented for ", log_probs.scalar_type());
  TORCH_CHECK(targets.scalar_type() == at::kLong || targets.scalar_type() == at::kInt,
              "ctc_loss: expected targets of int64 or int32, but got ", targets.scalar_type());
  TORCH_CHECK(blank >= 0 && blank < log_probs.size(2), "ctc_loss: blank must be in label range");
  const std::int64_t batch = log_probs.size(1);
  const std::int64_t total = std::reduce(target_lengths.begin(), target_lengths.end());
  TORCH_CHECK((targets.dim() == 1 && targets.size(0) == total) ||
                  (targets.dim() == 2 && targets.size(0) == batch),
              "ctc_loss: expected targets with ", batch, " rows, or a vector of ", total,
              " labels, but got the shape ", targets.sizes());
  check_lengths("input_lengths", input_lengths, batch, log_probs.size(0));
  check_lengths("target_lengths", target_lengths, batch, targets.size(-1));
}

/// One row for each sample, with the blank in place of whatever follows its labels. Rows that come
/// padded keep their width, so that no shape depends on the lengths.
Tensor padded_targets(const Tensor& targets, IntArrayRef lengths, std::int64_t blank) {
  const bool has_rows = targets.dim() == 2;
  const std::int64_t width = has_rows ? targets.size(1) : std::ranges::max(lengths);
  std::vector<std::int64_t> places(lengths.size() * width, targets.numel());
  auto row = places.begin();
  std::int64_t start = 0;
  for (const std::int64_t length : lengths) {
    std::iota(row, row + length, start);
    row += width;
    start += has_rows ? width : length;
  }
  return at::constant_pad_nd(targets.flatten(), {0, 1}, blank)
      .take(uploaded(places).view({std::ssize(lengths), width}));
}

std::tuple<Tensor, Tensor> ctc_forward(const Tensor& log_probs, const Tensor& targets,
                                       IntArrayRef input_lengths, IntArrayRef target_lengths,
                                       std::int64_t blank, bool /*zero_infinity*/) {
  check_arguments(log_probs, targets, input_lengths, target_lengths, blank);
  const Tensor labels = padded_targets(targets, target_lengths, blank);
  const Tensor loss = empty({labels.size(0)}, log_probs.scalar_type());
  const Tensor log_alpha =
      empty({labels.size(0), log_probs.size(0), 2 * labels.size(1) + 1}, log_probs.scalar_type());
  record_own({.entry = "ctc_loss",
              .operands = {{"log_probs", log_probs},
                           {"targets", labels},
                           {"input_lengths", uploaded(input_lengths)},
                           {"target_lengths", uploaded(target_lengths)}},
              .attributes = {{"blank", blank}},
              .results = {loss, log_alpha}});
  return {loss, log_alpha};
}

Tensor ctc_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                    IntArrayRef input_lengths, IntArrayRef target_lengths, const Tensor& loss,
                    const Tensor& log_alpha, std::int64_t blank, bool zero_infinity) {
  check_arguments(log_probs, targets, input_lengths, target_lengths, blank);
  const Tensor labels = padded_targets(targets, target_lengths, blank);
  const std::int64_t batch = labels.size(0);
  TORCH_CHECK(grad.numel() == batch && loss.numel() == batch &&
                  log_alpha.sizes().equals({batch, log_probs.size(0), 2 * labels.size(1) + 1}),
              "ctc_loss_backward: the shapes of the arguments do not fit together");
  Tensor result = empty(log_probs.sizes(), log_probs.scalar_type());
  record_own({.entry = "ctc_loss_backward",
              .operands = {{"grad", grad},
                           {"log_probs", log_probs},
                           {"targets", labels},
                           {"input_lengths", uploaded(input_lengths)},
                           {"target_lengths", uploaded(target_lengths)},
                           {"neg_log_likelihood", loss},
                           {"log_alpha", log_alpha}},
              .attributes = {{"blank", blank}, {"zero_infinity", zero_infinity}},
              .results = {result}});
  return result;
}

std::vector<std::int64_t> lengths_in(const Tensor& lengths) {
  TORCH_CHECK(isIntegralType(lengths.scalar_type(), /*includeBool=*/false),
              "ctc_loss: lengths must be integral");
  const Tensor host = lengths.cpu().to(at::kLong).contiguous();
  const auto* first = host.const_data_ptr<std::int64_t>();
  return {first, first + host.numel()};
}

std::tuple<Tensor, Tensor> forward_by_tensors(const Tensor& log_probs, const Tensor& targets,
                                              const Tensor& input_lengths,
                                              const Tensor& target_lengths, std::int64_t blank,
                                              bool zero_infinity) {
  return ctc_forward(log_probs, targets, lengths_in(input_lengths), lengths_in(target_lengths),
                     blank, zero_infinity);
}

Tensor backward_by_tensors(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                           const Tensor& input_lengths, const Tensor& target_lengths,
                           const Tensor& loss, const Tensor& log_alpha, std::int64_t blank,
                           bool zero_infinity) {
  return ctc_backward(grad, log_probs, targets, lengths_in(input_lengths),
                      lengths_in(target_lengths), loss, log_alpha, blank, zero_infinity);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_ctc_loss", &ctc_forward);
  library.impl("_ctc_loss.Tensor", &forward_by_tensors);
  library.impl("_ctc_loss_backward", &ctc_backward);
  library.impl("_ctc_loss_backward.Tensor", &backward_by_tensors);
}

}  // namespace wholeop::device
