#include "trace/bounds.h"

#include <utility>

#include "ops/catalogue.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

/// Reads the indices, and leaves their exact range with them for later uses.
void check_now(const ops::Call& call, const ops::Bound& bound, const ValueRef& indices) {
  std::vector<std::int64_t> values(indices->type.elements());
  download(convert(indices, {ir::DType::I64, indices->type.shape}), values.data());
  ops::IndexRange range;
  for (const std::int64_t index : values) {
    if (!bound.allows(index)) throw Error(out_of_range(call, bound, index), Error::Kind::Index);
    range.add(index);
  }
  indices->range = range;
}

}  // namespace

std::vector<ValueRef> record_checked(const ops::CallRef& call, std::vector<ValueRef> operands) {
  const auto bounds = call->entry->traits.bounds;
  if (bounds == nullptr) return record(call, std::move(operands));

  bool is_deferred = false;
  for (const ops::Bound& bound : bounds(*call)) {
    const ValueRef& indices = operands[bound.operand];
    if (indices->type.elements() == 0) continue;
    if (const auto& range = indices->range; range && range->is_within(bound)) continue;
    if (indices->node && indices->node->needs_floats) {
      is_deferred = true;
    } else {
      check_now(*call, bound, indices);
    }
  }
  std::vector<ValueRef> results = record(call, std::move(operands));
  if (is_deferred) results.front()->node->checked_at = engine().user_line();
  return results;
}

}  // namespace wholeop::trace
