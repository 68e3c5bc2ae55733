#include "device/record/original.h"

#include <algorithm>
#include <utility>

#include "device/record/arguments.h"
#include "eager/original.h"
#include "ir/byte_key.h"

namespace wholeop::device {
namespace {

using Form = eager::Original::Form;

Form form_of(const c10::IValue& operand) {
  if (!operand.isTensor()) return Form::Number;
  const at::Tensor& tensor = operand.toTensor();
  if (!is_host_scalar(tensor)) return Form::Tensor;
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? Form::WrappedNumber : Form::HostTensor;
}

}  // namespace

std::shared_ptr<const ops::Original> make_original(const Binding& binding, Arguments arguments,
                                                   const Plan& plan) {
  if (binding.entry.traits.random ||
      !binding.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU))
    return nullptr;
  eager::Original original{.op = binding.op, .in_place = binding.in_place};
  original.arguments.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) {
    original.arguments.push_back(argument.isDevice() ? c10::IValue(c10::Device(c10::kCPU))
                                                     : map_tensors(argument, [](const at::Tensor&) {
                                                         return at::Tensor();
                                                       }));
  }
  ir::ByteKey identity;
  identity.add(&binding);
  for (const Plan::Source& source : plan.sources) {
    const c10::IValue& operand = source.in(arguments);
    const Form form = form_of(operand);
    const at::ScalarType dtype =
        operand.isTensor() ? operand.toTensor().scalar_type() : operand.toScalar().type();
    original.places.push_back({source.argument, source.element, form, dtype});
    const bool keeps_layout = form == Form::Tensor && !binding.op.hasTag(at::Tag::pointwise) &&
                              operand.toTensor().is_non_overlapping_and_dense();
    identity.add(form, dtype, keeps_layout);
    if (!keeps_layout) continue;
    const at::Tensor& tensor = operand.toTensor();
    // Those of a dimension of size 1 say nothing.
    identity.add_range(original.places.back().strides.emplace(
        tensor.is_contiguous() ? ir::row_major_strides(tensor.sizes().vec())
                               : tensor.strides().vec()));
  }
  for (const size_t argument : plan.updated) {
    original.updated.push_back(std::ranges::find(plan.sources, argument, &Plan::Source::argument) -
                               plan.sources.begin());
  }
  original.identity = identity.str();
  return std::make_shared<const eager::Original>(std::move(original));
}

}  // namespace wholeop::device
