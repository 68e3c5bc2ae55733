#include "device/record/own_call.h"

#include <algorithm>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/plan.h"
#include "ops/catalogue.h"
#include "runtime/families.h"
#include "trace/checks.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {

void record_own(const OwnCall& given) {
  const ops::Entry& entry = ops::entry(given.entry);
  const std::string& signature = entry.traits.signature;
  ops::Call call{
      .entry = &entry,
      .attributes = given.attributes,
      .precision = precision_for(entry),
      .has_optional_operands = signature.empty() || signature.find('?') < signature.find('{')};
  for (size_t i = 0; i < given.results.size(); ++i) {
    if (given.results[i].defined()) call.results.push_back({i, type_of(given.results[i])});
  }
  const auto is_empty = [](const ops::Result& result) { return result.type.elements() == 0; };
  if (std::ranges::all_of(call.results, is_empty)) return;

  std::vector<const at::Tensor*> operands;
  std::vector<const at::Tensor*> tensors;
  std::int64_t position = 0;
  for (const auto& [name, tensor] : given.operands) {
    if (!tensor.defined()) continue;
    ops::Operand& operand = call.operands.emplace_back(name, type_of(tensor));
    if (signature.find(operand.name + "[]") != std::string::npos) operand.position = position++;
    operands.push_back(&tensor);
    if (is_host_scalar(tensor) && given.takes_numbers) continue;
    require_ours(tensor);
    tensors.push_back(&tensor);
  }
  call.has_value_checks = entry.traits.requirements != nullptr;
  const ops::CallRef shared = intern(std::move(call));
  if (runtime::loss_reader() && runtime::origin_of(shared).empty()) runtime::note_new_call(shared);
  locked([&] {
    trace::sync_if_large();
    const std::vector<trace::ValueRef> results = trace::record_checked(shared, [&] {
      admit(tensors);
      std::vector<trace::ValueRef> values(operands.size());
      std::ranges::transform(operands, values.begin(), [](const at::Tensor* each) {
        return is_ours(*each) ? read(*each)
                              : trace::scalar(number_in(*each).toDouble(),
                                              dtype_of(each->scalar_type()), /*varies=*/true);
      });
      return values;
    });
    for (size_t i = 0; i < results.size(); ++i) {
      write(given.results[shared->results[i].index], results[i]);
    }
  });
}

}  // namespace wholeop::device
