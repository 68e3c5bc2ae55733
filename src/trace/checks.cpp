#include "trace/checks.h"

#include <utility>

#include "ops/catalogue.h"
#include "runtime/host.h"
#include "trace/execute.h"
#include "trace/lane.h"
#include "trace/launch.h"
#include "trace/record.h"
#include "trace/sink.h"

namespace wholeop::trace {
namespace {

/// Reads the indices, and leaves their exact range with them for later uses.
void check_now(const ops::Call& call, const ops::Bound& bound, const ValueRef& indices) {
  std::vector<std::int64_t> values(indices->type.elements());
  download(convert(indices, {ir::DType::I64, indices->type.shape}), values.data());
  ops::IndexRange range;
  for (const std::int64_t index : values) {
    if (!bound.allows(index)) {
      run_checks();  // One that fails came first, and would otherwise cost the next batch too.
      throw failure(call, {.bound = bound}, index);
    }
    range.add(index);
  }
  indices->range = range;
}

}  // namespace

std::vector<ValueRef> record_checked(const ops::CallRef& call,
                                     const std::function<std::vector<ValueRef>()>& gather) {
  const auto bounds_of = call->entry->traits.bounds;
  const auto bounds = bounds_of != nullptr ? bounds_of(*call) : std::vector<ops::Bound>();
  std::vector<ValueRef> operands = gather();
  const std::uint64_t turn = Lock::turn();
  const char* const ascends = call->entry->traits.ascends;
  bool is_deferred = call->has_value_checks && (ascends == nullptr || !is_live() ||
                                                !operands[call->index_of(ascends)]->ascends);
  for (const ops::Bound& bound : bounds) {
    const ValueRef& indices = operands[bound.operand];
    if (indices->type.elements() == 0) continue;
    if (const auto& range = indices->range; range && range->is_within(bound)) continue;
    if (!is_live() || (indices->node && indices->node->needs_floats)) {
      is_deferred = true;
    } else {
      check_now(*call, bound, indices);
    }
  }
  if (Lock::turn() != turn) {
    const std::vector<ValueRef> checked = std::exchange(operands, gather());
    for (const ops::Bound& bound : bounds) operands[bound.operand] = checked[bound.operand];
  }
  std::vector<ValueRef> results = record(call, std::move(operands));
  if (!is_deferred) return results;
  const std::shared_ptr<Node>& node = results.front()->node;
  node->checked_at = runtime::host().user_line();
  node->needs_check = true;
  if (Sink* const sink = Sink::current()) {
    sink->note_check(node);
  } else {
    lane().add_check(node);
  }
  return results;
}

}  // namespace wholeop::trace
