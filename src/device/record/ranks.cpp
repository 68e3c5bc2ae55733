#include "device/record/ranks.h"

#include <algorithm>

#include "device/record/arguments.h"

namespace wholeop::device {

bool holds_sizes(const c10::Argument& argument, const c10::IValue& value) {
  const std::string& name = argument.name();
  if (name.starts_with("dim") || name.ends_with("dim") || name.starts_with("expand")) return false;
  return value.isIntList() || (value.isInt() && (has_kind(argument, c10::TypeKind::IntType) ||
                                                 has_kind(argument, c10::TypeKind::SymIntType)));
}

// The first keep their values, since they may be a mode or the size of a vector in space.
Ranks::Ranks(const c10::FunctionSchema& schema, Arguments arguments) : sizes_{0, 1, 2, 3, 4} {
  const auto add = [&](std::int64_t size) { sizes_.push_back(size < 0 ? -1 - size : size); };
  const auto add_all = [&](const c10::IValue& value, bool is_size) {
    if (holds_tensor(value)) std::ranges::for_each(value.toTensor().sizes(), add);
    if (is_size && value.isInt()) add(value.toInt());
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    // The bags are then one fewer than the offsets.
    if (schema.arguments()[i].name() == "include_last_offset" && arguments[i].toBool())
      add(std::max<std::int64_t>(arguments[2].toTensor().numel() - 1, 0));
    const bool is_size = holds_sizes(schema.arguments()[i], arguments[i]);
    for (const c10::IValue& each :
         arguments[i].isList() ? arguments[i].toListRef() : arguments.slice(i, 1))
      add_all(each, is_size);
  }
  std::ranges::sort(sizes_);
  sizes_.erase(std::ranges::unique(sizes_).begin(), sizes_.end());
}

std::int64_t Ranks::of(std::int64_t size) const {
  return size < 0 ? -1 - of(-1 - size) : std::ranges::lower_bound(sizes_, size) - sizes_.begin();
}

bool Ranks::has(std::int64_t size) const { return std::ranges::binary_search(sizes_, size); }

}  // namespace wholeop::device
