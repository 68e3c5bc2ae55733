// Matches a Pattern against the remembered steps and, edge for edge, against autograd's graph. So a
// detach, a mutation or a custom gradient in between is a mismatch. The caller holds the Lock.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/function.h>

#include <array>
#include <optional>
#include <vector>

#include "device/raising/pattern.h"

namespace wholeop::device::raising {

struct Bound {
  Snapshot tensor;
  /// Where its gradient goes, if anywhere.
  torch::autograd::Edge edge;
  /// The shape of the result of the op that first used it.
  ir::Shape frame;
};

struct Match {
  std::array<std::optional<Bound>, kTensorCount> tensors;
  std::array<std::optional<double>, kNumberCount> numbers;
  /// The small ops, from the last one. Some may be there twice.
  std::vector<const Step*> steps;
  /// Their autograd nodes, and those of the views between them.
  std::vector<torch::autograd::Node*> nodes;

  [[nodiscard]] bool has(Tensor name) const { return tensors.at(name).has_value(); }
  /// Throws if the name is not bound.
  [[nodiscard]] const Bound& operator[](Tensor name) const;
  [[nodiscard]] const ir::Shape& shape(Tensor name) const {
    return (*this)[name].tensor.type().shape;
  }
  [[nodiscard]] double number(Number name, double absent) const {
    return numbers.at(name).value_or(absent);
  }
  [[nodiscard]] const ir::Type& result() const { return steps.front()->type(); }
};

struct Leniency {
  /// The small ops may reshape what lies between them.
  bool through_reshapes = false;
  // These two find only near misses.
  bool across_graphs = false;
  bool rough_constants = false;
};

/// The first match that `accepts` takes, for the remembered step that gave `result`.
std::optional<Match> find_match(const Pattern& pattern, Leniency leniency, const Use& result,
                                const torch::autograd::Edge& edge,
                                c10::function_ref<bool(const Match&)> accepts);

}  // namespace wholeop::device::raising
