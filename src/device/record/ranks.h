// A call's sizes and integers in ascending order. Their ranks keep which are equal and which is
// larger, and nothing else.
#pragma once

#include "device/record/plan.h"

namespace wholeop::device {

/// Whether it holds integers that are compared with sizes, as a dimension's number is not.
bool holds_sizes(const c10::Argument& argument, const c10::IValue& value);

class Ranks {
 public:
  Ranks(const c10::FunctionSchema& schema, Arguments arguments);

  /// For one of the call's. A negative one, which counts from an end, stays negative.
  [[nodiscard]] std::int64_t of(std::int64_t size) const;
  [[nodiscard]] bool has(std::int64_t size) const;
  /// Throws if there is no such rank.
  [[nodiscard]] std::int64_t size_at(std::int64_t rank) const { return sizes_.at(rank); }

 private:
  ir::Dims sizes_;
};

}  // namespace wholeop::device
