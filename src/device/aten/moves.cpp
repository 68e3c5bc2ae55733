// Moves a plain tensor to the host or from it. PyTorch would call the dispatcher three more times,
// which takes longer than copying a small tensor does.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/to_native.h>
#include <torch/library.h>

#include "device/backend/tensor.h"
#include "device/backend/transfer.h"
#include "device/raising/watch.h"
#include "device/record/arguments.h"

namespace wholeop::device {
namespace {

using std::optional;

bool changes_nothing_else(const at::Tensor& self, optional<at::ScalarType> dtype,
                          optional<at::Layout> layout, optional<bool> pins,
                          optional<at::MemoryFormat> format) {
  return dtype.value_or(self.scalar_type()) == self.scalar_type() &&
         layout.value_or(at::kStrided) == at::kStrided && !pins.value_or(false) &&
         format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve &&
         self.layout() == at::kStrided && self.is_contiguous() && self.numel() > 0;
}

at::Tensor to(const at::Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
              optional<at::Device> device, optional<bool> pins, bool non_blocking, bool copies,
              optional<at::MemoryFormat> format) {
  if (!device || !device->is_cpu() || non_blocking || !is_plain(self) ||
      (self.requires_grad() && at::GradMode::is_enabled()) ||
      !changes_nothing_else(self, dtype, layout, pins, format))
    return at::native::to(self, dtype, layout, device, pins, non_blocking, copies, format);
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::Tensor host =
      at::detail::empty_strided_cpu(self.sizes(), self.strides(), self.scalar_type());
  copy_to_host(host, self);
  return host;
}

void to_copy(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
             torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor& self = given[0].toTensor();
  const auto dtype = given[1].toOptional<at::ScalarType>();
  const auto layout = given[2].toOptional<at::Layout>();
  const auto device = given[3].toOptional<at::Device>();
  const auto pins = given[4].toOptional<bool>();
  const auto format = given[6].toOptional<at::MemoryFormat>();
  at::Tensor result;
  if (device && device->type() == kDeviceType && device->index() <= 0 && is_stored(self) &&
      changes_nothing_else(self, dtype, layout, pins, format)) {
    result = empty_strided(self.sizes(), self.strides(), self.scalar_type());
    copy_from_host(result, self);
  } else {
    result = at::native::_to_copy(self, dtype, layout, device, pins, given[5].toBool(), format);
  }
  torch::jit::drop(*stack, given.size());
  stack->emplace_back(std::move(result));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("to.dtype_layout", &to); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_to_copy", raising::watched_in_inference("aten::_to_copy", to_copy));
}

}  // namespace wholeop::device
