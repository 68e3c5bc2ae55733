#include "ir/module.h"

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

}  // namespace wholeop::ir
