#include "trace/bounds.h"

#include <utility>

#include "ops/catalogue.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

void check_now(const ops::Call& call, const ops::Bound& bound, const ValueRef& indices) {
  std::vector<std::int64_t> values(indices->type.elements());
  download(convert(indices, {ir::DType::I64, indices->type.shape}), values.data());
  for (const std::int64_t index : values) {
    if (!bound.allows(index)) throw Error(out_of_range(call, bound, index), Error::Kind::Index);
  }
}

}  // namespace

std::vector<ValueRef> record_checked(const ops::CallRef& call, std::vector<ValueRef> operands) {
  const auto bounds = call->entry->traits.bounds;
  if (bounds == nullptr) return record(call, std::move(operands));

  bool is_deferred = false;
  for (const ops::Bound& bound : bounds(*call)) {
    const ValueRef& indices = operands[bound.operand];
    if (indices->type.elements() == 0) continue;
    if (!indices->range) {
      is_deferred = true;
    } else if (!indices->range->is_within(bound)) {
      check_now(*call, bound, indices);
    }
  }
  std::vector<ValueRef> results = record(call, std::move(operands));
  if (is_deferred) results.front()->node->checked_at = engine().user_line();
  return results;
}

}  // namespace wholeop::trace
