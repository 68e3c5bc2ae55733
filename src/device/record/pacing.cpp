#include "device/record/pacing.h"

#include <ATen/core/grad_mode.h>

#include "device/backend/autocast.h"
#include "device/backend/steps.h"
#include "device/backend/tensor.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {

void before_op(const ops::Entry& entry, c10::ArrayRef<const at::Tensor*> operands) {
  notice_backward();
  if (Unwatched::is_on()) return;
  warn_of_cpu_autocast();
  using enum trace::LoopFinder::Phase;
  c10::SmallVector<std::uint64_t, 8> reads;
  bool needs_gradient = false;
  for (const at::Tensor* tensor : operands) {
    needs_gradient = needs_gradient || tensor->requires_grad();
    if (const auto& held = storage_of(tensor->storage()).value()) reads.push_back(held->id);
  }
  auto phase = needs_gradient && at::GradMode::is_enabled() ? Tracked : Untracked;
  if (trace::recording().in_backward()) {
    phase = at::GradMode::is_enabled() ? Recomputation : Backward;
  } else if (trace::in_optimizer()) {
    phase = Optimizer;
  }
  trace::sync_if_due({&entry, reads, phase});
}

void before_write(const at::Tensor& target, const at::Tensor* source) {
  static const ops::Entry& entry = ops::entry("write_view");
  const c10::ArrayRef<const at::Tensor*> operands(&source, source != nullptr ? 1 : 0);
  // Writing a whole storage drops what it held, so only partial writes can pile up.
  if (layout_of(target).covers(static_cast<std::int64_t>(target.storage().nbytes()))) {
    trace::sync_if_large();
  } else {
    before_op(entry, operands);
  }
  admit(operands, target);
}

}  // namespace wholeop::device
