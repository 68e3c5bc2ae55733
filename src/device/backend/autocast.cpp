// torch.autocast("wholeop"). Each op is cast as under torch.autocast("cpu").
#include "device/backend/autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <sstream>
#include <string>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/known_ops.h"
#include "runtime/engine.h"
#include "runtime/host.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

constexpr const char* kInLowPrecision =
    "_addmm_activation _convolution.deprecated _native_multi_head_attention addbmm addmm baddbmm "
    "bmm conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding conv_tbc "
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input linalg_vecdot linear matmul "
    "mkldnn_rnn_layer mm prelu scaled_dot_product_attention";

constexpr const char* kInFloat32 =
    "_grid_sampler_2d_cpu_fallback _lu_with_info adaptive_avg_pool3d adaptive_max_pool3d "
    "avg_pool3d binary_cross_entropy binary_cross_entropy_with_logits cdist cholesky "
    "cholesky_inverse cholesky_solve cosine_embedding_loss cross_entropy_loss ctc_loss.IntList "
    "ctc_loss.Tensor fake_quantize_per_tensor_affine fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft "
    "fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn "
    "fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler grid_sampler_2d "
    "grid_sampler_3d hinge_embedding_loss huber_loss inverse kl_div l1_loss linalg_cholesky "
    "linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh linalg_eigvals "
    "linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq "
    "linalg_matrix_rank linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor "
    "linalg_matrix_rank.tol_tensor linalg_matrix_sqrth linalg_qr linalg_solve linalg_svd "
    "linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve margin_ranking_loss max_pool3d "
    "max_unpool2d max_unpool3d mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_margin_loss_forward nanquantile nanquantile.scalar nll_loss nll_loss2d orgqr "
    "ormqr pinverse poisson_nll_loss polar prod prod.dim_Dimname prod.dim_int qr quantile "
    "quantile.scalar "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d "
    "smooth_l1_loss soft_margin_loss stft stft.center svd trace triangular_solve "
    "triplet_margin_loss view_as_complex";

constexpr const char* kInWidestType = "cat index_copy index_copy.dimname stack";

using Arguments = c10::ArrayRef<c10::IValue>;

at::ScalarType low_precision(Arguments /*arguments*/) {
  return at::autocast::get_autocast_dtype(kDeviceType);
}

at::ScalarType float32(Arguments /*arguments*/) { return at::kFloat; }

at::ScalarType widest_type(Arguments arguments) {
  at::ScalarType type = low_precision(arguments);
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      type = at::autocast::prioritize(type, tensor, kDeviceType);
      return tensor;
    });
  }
  return type;
}

template <at::ScalarType (*kPolicy)(Arguments)>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // With the CPU's key, so that the op does not seem to run under that autocast alone.
  const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
  const size_t count = op.schema().arguments().size();
  const at::ScalarType type = kPolicy(torch::jit::last(*stack, count));
  for (size_t i = stack->size() - count; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, kDeviceType);
    });
  }
  op.callBoxed(stack);
}

/// On the CPU, an LSTM without a projection is mkldnn_rnn_layer, which runs in low precision.
void cast_lstm(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto state = torch::jit::last(*stack, op.schema().arguments().size())[1].toTensorVector();
  if (state.size() == 2 && state[0].sizes() == state[1].sizes()) {
    cast_and_call<low_precision>(op, stack);
  } else {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                    c10::DispatchKey::AutocastPrivateUse1);
    op.redispatchBoxed(keys & below, stack);
  }
}

template <at::ScalarType (*kPolicy)(Arguments)>
void add(torch::Library& library, const char* names) {
  std::istringstream words(names);
  for (std::string name; words >> name;) {
    impl_if_known(library, name,
                  torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
  }
}

std::string at_users_line() {
  const std::string line = runtime::host().user_line();
  return line.empty() ? "" : ", such as those at " + line;
}

}  // namespace

void warn_of_cpu_autocast() {
  if (!at::autocast::is_autocast_enabled(at::kCPU) ||
      at::autocast::is_autocast_enabled(kDeviceType) || trace::recording().in_backward())
    return;
  TORCH_WARN_ONCE(R"(wholeop: torch.autocast("cpu") has no effect on tensors on the device)",
                  at_users_line(), R"(. Use torch.autocast("wholeop").)");
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  add<low_precision>(library, kInLowPrecision);
  add<float32>(library, kInFloat32);
  add<widest_type>(library, kInWidestType);
  library.impl("lstm.input", torch::CppFunction::makeFromBoxedFunction<&cast_lstm>());
}

}  // namespace wholeop::device
