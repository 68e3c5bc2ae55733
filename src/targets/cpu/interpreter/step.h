// The ways in which the interpreter runs one call. A step is made once, and serves every program
// that has the call.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ops/call.h"
#include "ops/checks.h"
#include "targets/cpu/interpreter/array.h"
#include "targets/cpu/interpreter/threads.h"

namespace wholeop::interpreter {

/// What the readers of a step's results would like. A step may ignore it.
struct Wishes {
  /// For each result, its dimensions from the largest stride to the smallest, or none.
  std::vector<ir::Dims> orders;
  std::vector<std::int64_t> unread;

  bool operator==(const Wishes&) const = default;
};

class Sweep;

struct Step {
  enum class Kind : std::uint8_t { View, Small, Pointwise, Aten, Kernel, Decomposition };

  /// An operand that nothing reads later is handed over, so that the step may claim it.
  using Run = std::function<void(Arrays& operands, Arrays& results, const Wishes& wishes)>;

  /// Empty if the maker does not take the call.
  Run run;
  Kind kind = Kind::View;
  /// If set, it is tried first. It gives whether it has added the work to the sweep.
  std::function<bool(Arrays& operands, Arrays& results, Sweep& sweep)> defer;
  /// Why the kernel of that name does not.
  std::string declined;
  /// For a view, the order that its base must have if it is not to be copied.
  ir::Dims base_order;
  /// For a decomposition.
  std::int64_t ops = 0;
  double working_bytes = 0;
};

/// A last operand of this name is offered to the kernel, which adds its result to it.
inline constexpr const char* kAddend = "addend";

// They are tried in this order. The step keeps a reference to the call, which must outlive it.
Step kernel_step(const ops::Call& call);
Step tiny_step(const ops::Call& call);
/// Views, copies and counting.
Step moving_step(const ops::Call& call);
Step padding_step(const ops::Call& call);
Step formula_step(const ops::Call& call);
Step small_product_step(const ops::Call& call);
Step small_reduction_step(const ops::Call& call);
Step small_lookup_step(const ops::Call& call);
Step small_loss_step(const ops::Call& call);
Step row_sums_step(const ops::Call& call);
Step bags_step(const ops::Call& call);
Step sampling_step(const ops::Call& call);
Step ctc_step(const ops::Call& call);
/// The ATen op that the call was planned from.
Step original_step(const ops::Call& call);
Step decomposed_step(const ops::Call& call);

/// Tests a call's operands for values that eager refuses.
struct Checker {
  std::vector<ops::Check> checks;
  /// Sets a flag for each, as ops::EmittedCheck describes it. They start as zeros. Empty if only
  /// XLA can.
  std::function<void(const Arrays& operands, std::int64_t* flags)> run;
};

Checker checker_for(const ops::Call& call);

/// Whether each of these attributes that the call has is 1.
bool has_factors_of_one(const ops::Call& call, std::initializer_list<const char*> names);

}  // namespace wholeop::interpreter
