#include "device/raising/near_misses.h"

#include <algorithm>

#include "runtime/findings.h"
#include "runtime/host.h"
#include "trace/record.h"

namespace wholeop::device::raising {
namespace {

/// Null if it is no near miss of this spelling.
const char* reason_for(const Spelling& spelling, const Use& result,
                       const torch::autograd::Edge& edge) {
  const char* objection = nullptr;
  const auto matches = [&](Leniency leniency) {
    leniency.through_reshapes = spelling.whole->allows_reshapes;
    const auto accepts = [&](const Match& match) {
      const bool is_partly_raised = std::ranges::any_of(match.steps, &Step::is_raised);
      objection = objection_to(*spelling.whole, match);
      return spelling.holds(match) && (!is_partly_raised || spelling.whole == &kAttention);
    };
    return find_match(spelling.pattern, leniency, result, edge, accepts).has_value();
  };
  if (matches({})) return objection;
  if (matches({.across_graphs = true}))
    return "a detach, no_grad, a custom function or a checkpoint comes between its ops";
  if (matches({.rough_constants = true})) return "a constant differs within its first 7 digits";
  return nullptr;
}

/// Whether it multiplies a batch of matrices by softmax's weights.
bool seems_attention(const Step& step) {
  const Step* const weights = step_of(step.operands[0].tensor.id);
  return step.op == Op::Matmul && step.type().rank() == 3 && weights != nullptr &&
         weights->op != Op::Matmul && (weights->ancestry & bit_of(Op::Softmax)) != 0 &&
         weights->type().rank() > 2;
}

}  // namespace

void report_miss(const Whole& whole, const std::string& reason) {
  if (!runtime::loss_reader() || !trace::recording().options->raising.contains(whole.idiom)) return;
  runtime::loss_reader()(runtime::Loss::Fusion,
                         std::string(whole.idiom) + " stays in small ops, since " + reason + '.',
                         runtime::host().user_line());
}

void look_for_near_miss(const Use& result, const torch::autograd::Edge& edge) {
  const Step& last = *step_of(result.tensor.id);
  for (const Spelling& spelling : spellings()) {
    if (const char* const reason =
            spelling.may_end(last.ancestry) ? reason_for(spelling, result, edge) : nullptr)
      return report_miss(*spelling.whole, reason);
  }
  if (seems_attention(last)) {
    report_miss(kAttention,
                "its scores or weights go through an op other than a scale, a soft cap, masks, "
                "sinks and dropout");
  }
}

}  // namespace wholeop::device::raising
