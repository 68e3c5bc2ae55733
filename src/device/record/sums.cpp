#include "device/record/sums.h"

#include <ATen/TensorOperators.h>

#include <utility>

#include "device/backend/tensor.h"
#include "device/record/pacing.h"
#include "device/record/recorder.h"
#include "device/record/registrar.h"
#include "trace/recent.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

Planned plan_sum(PlanCache& plans, const at::Tensor& a, const at::Tensor& b) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const std::shared_ptr<const Plan> plan = plans.plan_for({a, b, 1});
  const std::optional<Plan::Result> result = plan->call ? plan->results[0] : std::nullopt;
  if (!result || plan->is_empty) return {};
  return {plan->call, {dtype_of(result->dtype), result->sizes, result->strides}};
}

/// Gives no tensor, having done nothing, if the op has to be called. The caller holds the Lock.
at::Tensor record_sum(const at::Tensor& a, const at::Tensor& b) {
  static PlanCache& plans = plans_of("add.Tensor");
  static auto& recent = *new trace::Recent<Planned, 8>;
  const auto [call, layout] =
      recent.get(layout_of(a), layout_of(b), 0, [&] { return plan_sum(plans, a, b); });
  if (!call) return {};
  before_op(*call->entry, {&a, &b});
  admit({&a, &b});
  std::vector<trace::ValueRef> operands;
  operands.reserve(3);
  operands.push_back(read(a));
  operands.push_back(read(b));
  operands.push_back(scalar_value(1, call->operands[2].type.dtype));
  const ir::Type& type = layout.type();
  at::Tensor sum = empty_strided(type.shape, layout.strides(), scalar_type_of(type.dtype));
  storage_of(sum.storage()).write(layout, std::move(trace::record(call, std::move(operands))[0]));
  return sum;
}

}  // namespace

at::Tensor sum_of_gradients(const at::Tensor& a, const at::Tensor& b) {
  // ATen adds a sparse tensor to a dense one, and not the other way round.
  if (a.layout() != at::kStrided) return b + a;
  // With `grad_dtype = None` they may differ. Eager adds in place if it can, and so keeps a's.
  if (a.dtype() != b.dtype() && !at::GradMode::is_enabled() && a.use_count() == 1 &&
      a.storage().use_count() == 1 && a.is_non_overlapping_and_dense())
    return a.add_(b);
  const bool is_usual =
      !at::GradMode::is_enabled() && is_plain(a) && is_plain(b) && b.layout() == at::kStrided;
  const at::Tensor sum = is_usual ? locked([&] { return record_sum(a, b); }) : at::Tensor();
  return sum.defined() ? sum : a + b;
}

}  // namespace wholeop::device
