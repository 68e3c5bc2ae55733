#include "device/eager_metadata.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "device/arguments.h"

namespace wholeop::device {
namespace {

at::Tensor meta_twin(const at::Tensor& tensor) {
  if (is_host_scalar(tensor)) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

std::vector<std::int64_t> at_most_one(std::vector<std::int64_t> sizes) {
  for (std::int64_t& size : sizes) size = std::clamp<std::int64_t>(size, 0, 1);
  return sizes;
}

/// Floats hold 1, which any op takes, and integers 0, which is a valid index.
at::Tensor unit_twin(const at::Tensor& tensor) {
  if (is_host_scalar(tensor) && tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  return at::full(at_most_one(tensor.sizes().vec()), tensor.is_floating_point() ? 1 : 0,
                  at::dtype(tensor.scalar_type()));
}

bool holds_sizes(const c10::Argument& argument) {
  const auto list = argument.real_type()->cast<c10::ListType>();
  return list && list->getElementType()->kind() == c10::TypeKind::SymIntType;
}

torch::jit::Stack run_on_units(const Binding& binding, Arguments arguments) {
  torch::jit::Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    stack.push_back(holds_sizes(binding.op.schema().arguments()[i])
                        ? at_most_one(arguments[i].toIntVector())
                        : map_tensors(arguments[i], unit_twin));
  }
  // The user's CPU random numbers must not depend on what has been planned before.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = binding.entry.traits.random ? generator.get_state() : at::Tensor();
  const auto restore = c10::make_scope_exit([&] {
    if (state.defined()) generator.set_state(state);
  });
  binding.op.callBoxed(&stack);
  return stack;
}

}  // namespace

std::vector<std::optional<Plan::Result>> eager_results(const Binding& binding,
                                                       Arguments arguments) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  torch::jit::Stack meta;
  for (const c10::IValue& argument : arguments) meta.push_back(map_tensors(argument, meta_twin));
  binding.op.callBoxed(&meta);
  const torch::jit::Stack cpu =
      binding.entry.traits.any_dtype ? meta : run_on_units(binding, arguments);

  std::vector<std::optional<Plan::Result>> results(meta.size());
  for (size_t i = 0; i < meta.size(); ++i) {
    if (!holds_tensor(meta[i]) || !holds_tensor(cpu[i])) continue;
    // Some results, such as batch norm's statistics in evaluation, are empty on the CPU alone.
    const bool is_left_empty = cpu[i].toTensor().numel() == 0 && meta[i].toTensor().numel() > 0;
    at::Tensor shaped = (is_left_empty ? cpu[i] : meta[i]).toTensor();
    if (!shaped.is_non_overlapping_and_dense())
      shaped = at::detail::empty_meta(shaped.sizes(), at::kFloat);
    results[i] = {shaped.sizes().vec(), shaped.strides().vec(), cpu[i].toTensor().scalar_type()};
  }
  return results;
}

}  // namespace wholeop::device
