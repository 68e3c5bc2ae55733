#include "device/record/own_call.h"

#include <algorithm>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/plan.h"
#include "ir/byte_key.h"
#include "ops/catalogue.h"
#include "runtime/families.h"
#include "trace/checks.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

ops::CallRef make_call(const OwnCall& given, const ops::Entry& entry) {
  const std::string& signature = entry.traits.signature;
  ops::Call call{
      .entry = &entry,
      .attributes = given.attributes,
      .precision = precision_for(entry),
      .has_optional_operands = signature.empty() || signature.find('?') < signature.find('{'),
      .has_value_checks = entry.traits.requirements != nullptr};
  for (size_t i = 0; i < given.results.size(); ++i) {
    if (given.results[i].defined()) call.results.push_back({i, type_of(given.results[i])});
  }
  std::int64_t position = 0;
  for (const auto& [name, tensor] : given.operands) {
    if (!tensor.defined()) continue;
    ops::Operand& operand = call.operands.emplace_back(name, type_of(tensor));
    if (signature.find(operand.name + "[]") != std::string::npos) operand.position = position++;
  }
  return intern(std::move(call));
}

/// The caller holds the Lock.
ops::CallRef call_for(const OwnCall& given) {
  constexpr size_t kMostCalls = 1024;
  static auto& known = *new ir::KeyMap<ops::CallRef>;
  const ops::Entry& entry = ops::entry(given.entry);
  ir::ByteKey key;
  const auto add_type = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return key.add(at::ScalarType::Undefined);
    key.add(tensor.scalar_type());
    key.add_range(tensor.sizes());
  };
  key.add(&entry, precision_for(entry), given.operands.size(), given.results.size());
  for (const auto& [name, tensor] : given.operands) {
    key.add_range(std::string_view(name));
    add_type(tensor);
  }
  std::ranges::for_each(given.results, add_type);
  ops::add_attributes(key, given.attributes);
  if (const auto found = known.find(key.view()); found != known.end()) return found->second;
  if (known.size() >= kMostCalls) known.clear();
  return known.emplace(key.str(), make_call(given, entry)).first->second;
}

}  // namespace

void record_own(const OwnCall& given) {
  const auto is_empty = [](const at::Tensor& each) { return !each.defined() || each.numel() == 0; };
  if (std::ranges::all_of(given.results, is_empty)) return;
  c10::SmallVector<const at::Tensor*, 8> operands;
  c10::SmallVector<const at::Tensor*, 8> tensors;
  for (const auto& [name, tensor] : given.operands) {
    if (!tensor.defined()) continue;
    operands.push_back(&tensor);
    if (is_host_scalar(tensor) && given.takes_numbers) continue;
    require_ours(tensor);
    tensors.push_back(&tensor);
  }
  const ops::CallRef shared = locked([&] { return call_for(given); });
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
