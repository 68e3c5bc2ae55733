// A decomposition that was recorded from Python: a straight line of catalogue calls.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops/catalogue.h"

namespace wholeop::ops {

/// Values are numbered: the call's operands, then the literals, then the results of each step.
struct Body {
  struct Literal {
    ir::Type type;
    ir::Number number;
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

  /// The values of a step's operands that are literals, as Context takes them.
  using Constants = std::map<std::size_t, ir::Number>;
  /// Gives the results of a step that it emits itself, and none for the others.
  using Visit = std::function<Values(const Step&, const Values&, const Constants&)>;

  /// Emits the steps, as small ops unless `visit` does, and gives the results.
  Values emit(ir::Builder& builder, Values operands, const Visit& visit = {}) const;
};

/// An entry whose calls each bring their own Body.
Entry recorded_entry(std::string name, std::vector<std::string> aten);
bool is_recorded(const Entry& entry);
/// Such an entry for a user's composite. It is not in the catalogue, and lives for ever.
const Entry& user_entry(const std::string& name, int version);

}  // namespace wholeop::ops
