#include "device/aten/wide_cat.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "device/backend/tensor.h"
#include "trace/execute.h"
#include "trace/sink.h"

namespace wholeop::device {

at::Tensor cat_in_groups(const Plan& plan, Arguments arguments) {
  constexpr size_t kGroup = 128;
  const ops::Call& call = *plan.call;
  const auto is_usual = [&](const ops::Operand& operand) {
    return operand.type.dtype == call.result().dtype && operand.type.elements() > 0;
  };
  if (call.operands.size() <= 2 * kGroup || call.entry->name != "cat" || !trace::is_live() ||
      !std::ranges::all_of(call.operands, is_usual))
    return {};
  const std::vector<at::Tensor> tensors = arguments[0].toTensorVector();
  const std::int64_t dim = arguments[1].toInt();
  const at::AutoDispatchBelowADInplaceOrView below;
  std::vector<at::Tensor> parts;
  for (size_t start = 0; start < tensors.size(); start += kGroup) {
    const auto group =
        at::TensorList(tensors).slice(start, std::min(kGroup, tensors.size() - start));
    const at::Tensor& part = parts.emplace_back(at::cat(group, dim));
    locked([&] {
      // Running pending work here would cut a step into pieces.
      const auto is_computed = [](const at::Tensor& each) {
        const trace::ValueRef& value = storage_of(each.storage()).value();
        return value && value->buffer;
      };
      if (std::ranges::all_of(group, is_computed)) trace::run({read(part)}, trace::Cause::Size);
    });
  }
  return at::cat(parts, dim);
}

}  // namespace wholeop::device
