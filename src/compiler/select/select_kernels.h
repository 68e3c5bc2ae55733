// Replaces composites by custom calls to kernels. XLA inlines composites, so this comes before it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "compiler/outcomes.h"
#include "compiler/select/choice.h"
#include "compiler/select/comparisons.h"
#include "ir/module.h"

namespace wholeop::compiler {

/// What is known of a composite beyond what its op says.
struct Offer {
  /// Whether the options let a kernel take it.
  bool is_allowed = false;
  /// As for a Signature. Empty if they are not known.
  std::vector<std::int64_t> result_places;
  ir::Precision precision = ir::Precision::Highest;
};

struct Selected {
  /// The place of each is its op's origin.
  std::vector<Use> uses;
  /// If the destination compares.
  std::vector<Replacement> replacements;
  /// Whether a kernel of the user's was selected.
  bool may_raise = false;
};

Use use_of(const ir::Function& function, const ir::Op& composite, Fate fate,
           std::string reason = "");

/// Adds to `selected`. It leaves behind dead views, and dead calls that a later one has absorbed.
void select_kernels(ir::Function& function, const std::function<Offer(const ir::Op&)>& offer,
                    const Destination& destination, Selected& selected);
/// The same for one block, without the regions in it.
void select_kernels(ir::Function& function, ir::Block& block,
                    const std::function<Offer(const ir::Op&)>& offer,
                    const Destination& destination, Selected& selected);

}  // namespace wholeop::compiler
