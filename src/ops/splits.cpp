#include "ops/splits.h"

#include <algorithm>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

/// A dimension of one element is broadcast, or summed to.
template <typename Factor>
ir::Dims factors_of(const ir::Type& type, const Factor& factor_at) {
  ir::Dims factors;
  for (std::int64_t dim = 0; dim < type.rank(); ++dim)
    factors.push_back(type.shape[dim] > 1 ? factor_at(dim) : Splits::kWhole);
  return factors;
}

ir::Dims lettered(const ir::Type& type, std::string_view letters) {
  const std::int64_t shift = letters.starts_with('~') ? std::ssize(letters) - type.rank() : 0;
  return factors_of(type, [&](std::int64_t dim) -> std::int64_t {
    const std::int64_t place = dim + shift;
    const bool has_letter =
        place >= 0 && place < std::ssize(letters) && letters[place] != '.' && letters[place] != '~';
    return has_letter ? static_cast<unsigned char>(letters[place]) : Splits::kWhole;
  });
}

}  // namespace

Splits splits_of(const Call& call) {
  const auto splits = call.entry->traits.splits;
  return splits != nullptr ? splits(call) : split_by_letters(call, {}, {});
}

Splits split_all_but(const Call& call, const ir::Dims& whole) {
  const auto aligned = [&](const ir::Type& type) {
    return factors_of(type, [&](std::int64_t dim) {
      const std::int64_t from_end = dim - type.rank();
      return std::ranges::count(whole, from_end) > 0 ? Splits::kWhole : -from_end;
    });
  };
  Splits splits;
  for (const Operand& operand : call.operands) splits.operands.push_back(aligned(operand.type));
  for (const Result& result : call.results) splits.results.push_back(aligned(result.type));
  return splits;
}

Splits split_rows(const Call& call, std::int64_t count) {
  return split_all_but(call, ir::dims_between(-count, 0));
}

Splits split_by_letters(const Call& call,
                        const std::map<std::string_view, std::string_view>& operands,
                        const std::vector<std::string_view>& results) {
  Splits splits;
  for (const Operand& operand : call.operands) {
    const auto found = operands.find(operand.name);
    splits.operands.push_back(lettered(operand.type, found != operands.end() ? found->second : ""));
  }
  for (const auto& [place, type] : call.results)
    splits.results.push_back(lettered(type, place < results.size() ? results[place] : ""));
  return splits;
}

}  // namespace wholeop::ops
