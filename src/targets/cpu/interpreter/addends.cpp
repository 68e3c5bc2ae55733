// Has a kernel add its result to another tensor, in place of the sum that follows it. A product
// then needs no second pass for a residual. An embedding's gradient goes straight into another of
// its table, where a second table of mostly zeros would be written and read in each step.
#include "ops/catalogue.h"
#include "targets/cpu/interpreter/pairs.h"

namespace wholeop::interpreter {
namespace {

bool takes_addend(const ops::Call& call) {
  static const ops::Entry* const kTable = &ops::entry("embedding_backward");
  if (call.entry == kTable) return true;
  // Only float32 rounds the same either way. A small sum costs less than looking for it.
  constexpr std::int64_t kFewestElements = 1U << 15U;
  const ir::Type& type = call.result();
  const std::string& name = call.entry->name;
  return type.dtype == ir::DType::F32 && type.elements() >= kFewestElements &&
         (name == "mm" || name == "addmm");
}

/// The last operands are the addend and the sum's `alpha`, which may differ in each run.
Step join_addend(const Pair& pair) {
  if (pair.first->step.kind != Step::Kind::Kernel) return {};
  const auto adding = std::make_shared<ops::Call>(*pair.first->call);
  adding->operands.push_back({kAddend, pair.reader->call->result()});
  Step step = kernel_step(*adding);
  step.run = [adding, pair, at_once = step.run](Arrays& operands, Arrays& results,
                                                const Wishes& wishes) {
    if (!adds_plainly(operands)) return pair.run_apart(operands, results, wishes);
    operands.pop_back();
    at_once(operands, results, {});
  };
  return step;
}

}  // namespace

const Pairing kAddends{takes_addend, is_plain_sum, join_addend};

}  // namespace wholeop::interpreter
