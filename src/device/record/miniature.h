// A tiny call that eager treats as it would a large one.
//
// Sizes and integers are replaced by their Ranks. That cannot work where sizes are related by
// arithmetic, as by a window. There each becomes 2, windows become trivial, and the entry's
// `miniature` rule corrects what is left.
#pragma once

#include "device/record/plan.h"
#include "device/record/ranks.h"

namespace wholeop::device {

ops::Sizes sizes_of(const c10::FunctionSchema& schema, Arguments arguments);

class Miniature {
 public:
  Miniature(const Binding& binding, Arguments arguments);

  /// Its tensors are on the meta device, with the layouts that they are to have.
  [[nodiscard]] Arguments arguments() const { return arguments_; }
  [[nodiscard]] bool has_ranks() const { return ranks_.has_value(); }
  /// A result's shape in the real call. Throws if that cannot be told.
  [[nodiscard]] ir::Shape enlarged(at::IntArrayRef shape) const;

 private:
  [[nodiscard]] ir::Dims shrunk(ir::Dims sizes) const;

  /// Absent if all become 2.
  std::optional<Ranks> ranks_;
  torch::jit::Stack arguments_;
};

}  // namespace wholeop::device
