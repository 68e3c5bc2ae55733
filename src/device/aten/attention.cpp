// Keeps scaled_dot_product_attention whole. Its ATen schema has nine results, most of them for
// CUDA's sake, so the composites have signatures of their own.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>
#include <tuple>
#include <utility>

#include "device/autograd/saved_tensor_hooks.h"
#include "device/autograd/spelled_attention.h"
#include "device/backend/tensor.h"
#include "device/raising/masks.h"
#include "ops/formulas/random_bits.h"

namespace wholeop::device {
namespace {

using at::Tensor;

/// Where eager has no fused kernel, hooks that may change saved tensors must get its small ops'.
bool must_save_as_small_ops(const Tensor& query, const Tensor& key, const Tensor& value,
                            const std::optional<Tensor>& mask, double dropout_p) {
  const bool learns_mask = mask && mask->requires_grad();
  const bool is_saved =
      at::GradMode::is_enabled() &&
      (learns_mask || query.requires_grad() || key.requires_grad() || value.requires_grad());
  return is_saved && hooks_may_change_tensors() &&
         is_small_ops_in_eager({query, key, value, mask.value_or(Tensor())}, dropout_p);
}

/// Anything else takes PyTorch's path of small ops, which also raises eager's errors. Sizes are
/// symbolic while torch.compile traces.
bool is_whole(const Tensor& query, const Tensor& key, const Tensor& value,
              const std::optional<Tensor>& mask, double dropout_p, bool is_causal,
              bool enable_gqa) {
  for (const Tensor& tensor : {query, key, value}) {
    if (tensor.is_nested() || tensor.dim() != 4 || tensor.sym_numel() == 0) return false;
    if (!tensor.is_floating_point() || tensor.sym_size(0) != query.sym_size(0)) return false;
  }
  const std::array scores{query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  if (mask && mask->defined()) {
    TORCH_CHECK_INDEX(
        mask->dim() >= 2,
        "scaled_dot_product_attention: attn_mask needs at least 2 dimensions, but has ",
        mask->dim());
    if (!at::is_expandable_to(mask->sym_sizes(), scores) || (is_causal && dropout_p > 0))
      return false;
  }
  const bool heads_fit =
      enable_gqa ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  const bool dropout_fits =
      dropout_p == 0 || (dropout_p > 0 && dropout_p <= 1 &&
                         scores[0] * scores[1] * scores[2] * scores[3] <= ops::kMostRandomElements);
  return heads_fit && dropout_fits && key.sym_size(1) == value.sym_size(1) &&
         key.sym_size(2) == value.sym_size(2) && query.sym_size(3) == key.sym_size(3);
}

bool is_under_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

std::int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value,
                            const std::optional<Tensor>& mask, double dropout_p, bool is_causal,
                            std::optional<double> /*scale*/, bool enable_gqa) {
  const bool is_allowed =
      at::globalContext().userEnabledOverrideableSDP() || !at::globalContext().userEnabledMathSDP();
  // Only a dropout that is an op of its own follows vmap's `randomness`.
  const bool whole = is_allowed && (dropout_p == 0 || !is_under_transform());
  return static_cast<std::int64_t>(
      whole && is_whole(query, key, value, mask, dropout_p, is_causal, enable_gqa) &&
              !must_save_as_small_ops(query, key, value, mask, dropout_p)
          ? at::SDPBackend::overrideable
          : at::SDPBackend::math);
}

void record_attention(const char* name, std::vector<std::pair<const char*, Tensor>> operands,
                      std::vector<Tensor> results, double dropout_p, bool is_causal, double scale) {
  raising::record_attention({name,
                             std::move(operands),
                             {{"dropout_p", dropout_p}, {"is_causal", is_causal}, {"scale", scale}},
                             std::move(results)});
}

double scale_or_default(std::optional<double> scale, const Tensor& query) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
}

Tensor if_dropping(double dropout_p, const Tensor& tensor) {
  return dropout_p > 0 ? tensor : Tensor();
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
forward(const Tensor& query, const Tensor& key, const Tensor& value,
        const std::optional<Tensor>& mask, double dropout_p, bool is_causal,
        bool /*return_debug_mask*/, std::optional<double> scale) {
  // vmap may map over nothing.
  const bool has_no_batch = query.dim() == 4 && query.size(0) == 0;
  TORCH_CHECK(has_no_batch || is_whole(query, key, value, mask, dropout_p, is_causal, true),
              "scaled_dot_product_attention: the shapes of the arguments do not fit together");
  // The strides are eager's: its fused kernel follows the query, and has no dropout.
  const Tensor output = dropout_p == 0 && value.size(3) == query.size(3)
                            ? at::empty_like(query)
                            : empty({query.size(0), query.size(1), query.size(2), value.size(3)},
                                    query.scalar_type());
  const Tensor logsumexp =
      empty(query.sizes().slice(0, 3), scalar_type_of(widened(dtype_of(query.scalar_type()))));
  const Tensor seed = empty({}, at::kLong);
  const Tensor offset = empty({}, at::kLong);
  if (dropout_p > 0) {
    locked([&] {
      const auto [seed_value, offset_value] = next_random_operands(/*is_mask=*/true);
      write(seed, seed_value);
      write(offset, offset_value);
    });
  }
  record_attention("scaled_dot_product_attention",
                   {{"query", query},
                    {"key", key},
                    {"value", value},
                    {"attn_mask", mask.value_or(Tensor())},
                    {"seed", if_dropping(dropout_p, seed)},
                    {"offset", if_dropping(dropout_p, offset)}},
                   {output, logsumexp}, dropout_p, is_causal, scale_or_default(scale, query));
  return {output,      logsumexp, Tensor(), Tensor(), query.size(2),
          key.size(2), seed,      offset,   Tensor()};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& mask, std::array<bool, 4> wanted, const Tensor& output, const Tensor& logsumexp,
    const Tensor& /*cum_seq_q*/, const Tensor& /*cum_seq_k*/, std::int64_t /*max_q*/,
    std::int64_t /*max_k*/, double dropout_p, bool is_causal, const Tensor& seed,
    const Tensor& offset, std::optional<double> scale) {
  if (!grad.defined()) return {};
  std::vector<Tensor> grads{query, key, value, mask};
  for (size_t i = 0; i < grads.size(); ++i) {
    grads[i] = wanted.at(i) && grads[i].defined() ? at::empty_like(grads[i]) : Tensor();
  }
  record_attention("scaled_dot_product_attention_backward",
                   {{"grad_output", grad},
                    {"query", query},
                    {"key", key},
                    {"value", value},
                    {"attn_mask", mask},
                    {"output", output},
                    {"logsumexp", logsumexp},
                    {"seed", if_dropping(dropout_p, seed)},
                    {"offset", if_dropping(dropout_p, offset)}},
                   grads, dropout_p, is_causal, scale_or_default(scale, query));
  return {grads[0], grads[1], grads[2], grads[3]};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_backend);
  library.impl("_scaled_dot_product_fused_attention_overrideable", &forward);
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward", &backward);
}

}  // namespace wholeop::device
