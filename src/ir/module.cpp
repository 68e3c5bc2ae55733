#include "ir/module.h"

#include <algorithm>
#include <utility>

namespace wholeop::ir {

ValueId Function::add_value(Type type) {
  types.push_back(std::move(type));
  return types.size() - 1;
}

std::vector<Type> Function::types_of(const std::vector<ValueId>& values) const {
  std::vector<Type> found;
  found.reserve(values.size());
  for (const ValueId value : values) found.push_back(types[value]);
  return found;
}

std::string Function::type_text(ValueId value) const {
  const auto found = foreign_types.find(value);
  return found != foreign_types.end() ? found->second : to_string(types[value]);
}

bool Function::has_foreign_types(const Op& op) const {
  const auto is_foreign = [&](ValueId value) { return foreign_types.contains(value); };
  return std::ranges::any_of(op.operands, is_foreign) ||
         std::ranges::any_of(op.results, is_foreign);
}

const Function* Module::find(const std::string& name) const {
  if (!name.empty() && name == main.name) return &main;
  const auto found = decompositions.find(name);
  return found != decompositions.end() ? &found->second : nullptr;
}

std::vector<Function*> Module::functions() {
  std::vector<Function*> all;
  if (!main.name.empty()) all.push_back(&main);
  for (auto& [name, function] : decompositions) all.push_back(&function);
  return all;
}

}  // namespace wholeop::ir
