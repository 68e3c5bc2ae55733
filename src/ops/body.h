// A decomposition that was recorded from PyTorch: a straight line of catalogue calls.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/catalogue.h"

namespace wholeop::ops {

/// Values are numbered: the call's operands, then the literals, then the results of each step.
struct Body {
  /// A number, or else the bytes of a tensor.
  struct Literal {
    ir::Type type;
    std::optional<ir::Number> number;
    std::string bytes;
  };

  struct Step {
    CallRef call;
    std::vector<std::size_t> operands;
    /// Whether its operands may hold values that eager refuses.
    bool is_checked = false;
  };

  std::vector<Literal> literals;
  std::vector<Step> steps;
  /// One for each result of the call.
  std::vector<std::size_t> results;

  /// Emits the steps as small ops, and gives the results. `visit` sees each step before that.
  Values emit(ir::Builder& builder, Values operands,
              const std::function<void(const Step&, const Values&)>& visit = {}) const;
};

/// An entry whose calls each bring their own Body.
Entry recorded_entry(std::string name, std::vector<std::string> aten);
bool is_recorded(const Entry& entry);

}  // namespace wholeop::ops
