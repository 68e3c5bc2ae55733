#include "device/record/products.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

#include <utility>

#include "device/backend/tensor.h"
#include "device/record/pacing.h"
#include "device/record/recorder.h"
#include "device/record/registrar.h"
#include "eager/recycled.h"
#include "trace/recent.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

using at::Tensor;

/// A view that autograd knows nothing of.
Tensor tensor_of(const Matrix& matrix) {
  const Tensor& base = matrix.tensor;
  Tensor view = eager::make_tensor(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                   base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(matrix.sizes), matrix.strides,
                                                    base.storage_offset());
  return view;
}

PlanCache& plans_for(const Tensor& bias) {
  static PlanCache& plain = plans_of("mm");
  static PlanCache& biased = plans_of("addmm");
  return bias.defined() ? biased : plain;
}

torch::jit::Stack arguments_of(const Tensor& bias, const Matrix& left, const Matrix& right) {
  if (!bias.defined()) return {tensor_of(left), tensor_of(right)};
  return {bias, tensor_of(left), tensor_of(right), 1, 1};
}

/// Whether a mode, autocast or the profiler waits in the dispatcher.
bool is_observed(c10::DispatchKeySet keys) {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  const c10::DispatchKeySet idle =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView.add(c10::DispatchKey::BackendSelect);
  return (keys | local.included_) - local.excluded_ - idle !=
             c10::DispatchKeySet(c10::DispatchKey::PrivateUse1) ||
         at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

/// Gives false, having done nothing, if the op has to be called. The caller holds the Lock.
bool record(const Tensor& result, const Tensor& bias, const Matrix& left, const Matrix& right) {
  const auto layout = [dtype = dtype_of(result.scalar_type())](const Matrix& each) {
    return trace::Layout(dtype, each.sizes, each.strides, each.tensor.storage_offset());
  };
  const trace::Layout left_layout = layout(left);
  const trace::Layout right_layout = layout(right);
  PlanCache& plans = plans_for(bias);
  const size_t rest =
      size_t{bias.defined()} + 2 * static_cast<size_t>(precision_for(plans.binding().entry));
  static auto& recent = *new trace::Recent<Planned, 9>;
  const auto [call, result_layout] = recent.get(left_layout, right_layout, rest, [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    const ops::CallRef made = plans.plan_for(arguments_of(bias, left, right))->call;
    return Planned{made, made ? trace::Layout::row_major(made->result()) : trace::Layout()};
  });
  if (!call) return false;
  admit({&bias, &left.tensor, &right.tensor});
  std::vector<trace::ValueRef> operands;
  operands.reserve(3);
  if (bias.defined()) operands.push_back(read(bias));
  operands.push_back(storage_of(left.tensor.storage()).read(left_layout));
  operands.push_back(storage_of(right.tensor.storage()).read(right_layout));
  storage_of(result.storage())
      .write(result_layout, std::move(trace::record(call, std::move(operands)).front()));
  return true;
}

}  // namespace

Matrix Matrix::rows_of(const Tensor& tensor) {
  const std::int64_t width = tensor.size(-1);
  if (tensor.dim() != 2) return {tensor, {tensor.numel() / width, width}, {width, 1}};
  return {tensor, {tensor.size(0), width}, {tensor.stride(0), tensor.stride(1)}};
}

Tensor product(const Tensor& bias, const Matrix& left, const Matrix& right, at::IntArrayRef shape) {
  ir::Shape sizes = shape.vec();
  sizes.back() = right.sizes[1];
  const c10::DispatchKeySet keys = left.tensor.key_set() | right.tensor.key_set() | bias.key_set();
  const at::ScalarType dtype = left.tensor.scalar_type();
  const bool is_usual = !is_observed(keys) && right.tensor.scalar_type() == dtype &&
                        (!bias.defined() || bias.is_contiguous());
  Tensor result = locked([&] {
    static const ops::Entry& entry = ops::entry("mm");
    before_op(entry, {&left.tensor, &right.tensor});
    for (const Tensor* each : {&left.tensor, &right.tensor})
      storage_of(each->storage()).is_weight |= each->requires_grad();
    const Tensor made = is_usual ? empty(sizes, dtype) : Tensor();
    return is_usual && record(made, bias, left, right) ? made : Tensor();
  });
  if (result.defined()) return result;

  const at::AutoDispatchBelowADInplaceOrView below;
  const Unwatched unwatched;
  torch::jit::Stack stack = arguments_of(bias, left, right);
  plans_for(bias).binding().op.callBoxed(stack);
  result = std::move(stack.front()).toTensor();
  if (sizes.size() != 2) result.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return result;
}

}  // namespace wholeop::device
