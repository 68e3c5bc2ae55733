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

std::vector<std::int64_t> elements_of(const ValueRef& integers) {
  std::vector<std::int64_t> values(integers->type.elements());
  download(convert(integers, {ir::DType::I64, integers->type.shape}), values.data());
  return values;
}

/// Indices are often a view or a copy of a few integers that have been computed, as the last token
/// is in decoding. Reading those needs no program.
std::optional<ops::IndexRange> range_from_source(ValueRef value) {
  constexpr std::int64_t kMostElements = 1U << 16U;
  const auto moves = [](const Node& node) {
    return node.call->entry->name == "read_view" || node.call->entry->name == "convert";
  };
  while (value->node && value->type.dtype == ir::DType::I64 && moves(*value->node))
    value = ValueRef(value->node->operands[0]);
  if (!value->buffer || value->type.dtype != ir::DType::I64 || value->sharding != nullptr ||
      value->type.elements() > kMostElements)
    return std::nullopt;
  ops::IndexRange range;
  for (const std::int64_t each : elements_of(value)) range.add(each);
  return value->range = range;
}

/// Reads the indices, and leaves their exact range with them for later uses.
void check_now(const ops::Call& call, const ops::Bound& bound, const ValueRef& indices) {
  if (indices->node && !indices->range) indices->range = range_from_source(indices);
  if (indices->range && indices->range->is_within(bound)) return;
  ops::IndexRange range;
  for (const std::int64_t index : elements_of(indices)) {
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
  node->checked_at = std::make_shared<const std::string>(runtime::host().user_line());
  node->needs_check = true;
  if (Sink* const sink = Sink::current()) {
    sink->note_check(node);
  } else {
    lane().add_check(node);
  }
  return results;
}

}  // namespace wholeop::trace
