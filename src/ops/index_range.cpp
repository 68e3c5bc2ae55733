#include "ops/index_range.h"

#include <algorithm>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

/// Leaves room for a sum of two, even in int32.
bool is_small(const std::optional<IndexRange>& range) {
  constexpr std::int64_t kLimit = std::numeric_limits<std::int32_t>::max() / 2;
  return range && -kLimit <= range->lowest && range->lowest <= range->highest &&
         range->highest <= kLimit;
}

IndexRange only(std::int64_t value) {
  IndexRange range;
  range.add(value);
  return range;
}

/// `base + factor * other`
std::optional<IndexRange> affine(const std::optional<IndexRange>& base,
                                 const std::optional<IndexRange>& factor,
                                 const std::optional<IndexRange>& other) {
  if (!base || !factor || !other || !is_small(base) || !is_small(factor) || !is_small(other))
    return std::nullopt;
  IndexRange range;
  for (const std::int64_t a : {base->lowest, base->highest}) {
    for (const std::int64_t b : {factor->lowest, factor->highest}) {
      for (const std::int64_t c : {other->lowest, other->highest}) range.add(a + b * c);
    }
  }
  if (range.lowest < 0) range.add(std::min<std::int64_t>(range.highest, -1));
  if (!is_small(range)) return std::nullopt;
  return range;
}

}  // namespace

void IndexRange::add(std::int64_t value) {
  lowest = std::min(lowest, value);
  highest = std::max(highest, value);
  if (value < 0) highest_negative = std::max(highest_negative, value);
}

void IndexRange::add(const IndexRange& other) {
  lowest = std::min(lowest, other.lowest);
  highest = std::max(highest, other.highest);
  highest_negative = std::max(highest_negative, other.highest_negative);
}

bool IndexRange::is_within(const Bound& bound) const {
  const bool negatives_ignored = lowest == bound.ignored && highest_negative == lowest;
  return highest < bound.end && (lowest >= bound.low || negatives_ignored);
}

std::optional<IndexRange> range_of_last_result(const Call& call, IndexRanges operands) {
  const ir::DType dtype = call.results.back().type.dtype;
  const auto rule = call.entry->traits.range;
  if (rule == nullptr || (dtype != ir::DType::I64 && dtype != ir::DType::I32)) return std::nullopt;
  for (size_t i = 0; i < operands.size(); ++i) {
    // A change of dtype can wrap values, or reinterpret their bytes.
    const Operand& operand = call.operands[i];
    if (operand.type.dtype != dtype && !operand.is_scalar) operands[i].reset();
  }
  return rule(call, operands);
}

std::optional<IndexRange> moved_range(const Call& call, const IndexRanges& operands) {
  IndexRange range;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::string& name = call.operands[i].name;
    if (name == "condition" || name == "mask" || name == "index" || name == "indices" ||
        name == "offset")
      continue;
    const std::optional<IndexRange>& operand = operands[i];
    if (!operand) return std::nullopt;
    range.add(*operand);
  }
  return range;
}

std::optional<IndexRange> added_range(const Call& /*call*/, const IndexRanges& operands) {
  return affine(operands[0], operands[2], operands[1]);
}

std::optional<IndexRange> subtracted_range(const Call& /*call*/, const IndexRanges& operands) {
  return affine(operands[0], affine(only(0), only(-1), operands[2]), operands[1]);
}

std::optional<IndexRange> multiplied_range(const Call& /*call*/, const IndexRanges& operands) {
  return affine(only(0), operands[0], operands[1]);
}

std::optional<IndexRange> quotient_range(const Call& /*call*/, const IndexRanges& operands) {
  const std::optional<IndexRange>& a = operands[0];
  const std::optional<IndexRange>& b = operands[1];
  if (!a || !b || !is_small(a) || !is_small(b) || a->lowest < 0 || b->lowest < 1)
    return std::nullopt;
  return IndexRange{.lowest = a->lowest / b->highest, .highest = a->highest / b->lowest};
}

std::optional<IndexRange> remainder_range(const Call& /*call*/, const IndexRanges& operands) {
  const std::optional<IndexRange>& b = operands[1];
  if (!b || !is_small(b) || b->lowest < 1) return std::nullopt;
  return IndexRange{.lowest = 0, .highest = b->highest - 1};
}

std::optional<IndexRange> stepped_range(const Call& call, const IndexRanges& operands) {
  return affine(operands[0], operands[1],
                IndexRange{.lowest = 0, .highest = call.result().elements() - 1});
}

}  // namespace wholeop::ops
