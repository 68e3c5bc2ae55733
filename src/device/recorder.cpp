#include "device/recorder.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/grad_mode.h>
#include <ATen/native/Resize.h>

#include <algorithm>
#include <utility>

#include "device/arguments.h"
#include "device/eager_metadata.h"
#include "device/fallback.h"
#include "device/signature.h"
#include "device/sync_points.h"
#include "device/tensor.h"
#include "trace/checks.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

using Tensors = c10::SmallVector<at::Tensor, 3>;

constexpr size_t kMostPlans = 4096;

trace::ValueRef operand_value(const ops::Operand& operand, const c10::IValue& value) {
  if (operand.is_scalar) {
    return scalar_value(value.isTensor() ? value.toTensor().item() : value.toScalar(),
                        operand.type.dtype);
  }
  const at::Tensor& tensor = value.toTensor();
  if (is_ours(tensor)) return read(tensor);
  return trace::upload(operand.type,
                       tensor.contiguous().const_data_ptr());  // Indices may be on the CPU.
}

void sync_if_due(const Plan& plan, Arguments arguments) {
  using enum trace::LoopFinder::Phase;
  c10::SmallVector<std::uint64_t, 8> reads;
  bool needs_gradient = false;
  for (const Plan::Source& source : plan.sources) {
    const c10::IValue& value = source.in(arguments);
    if (!value.isTensor() || !is_ours(value.toTensor())) continue;
    needs_gradient = needs_gradient || value.toTensor().requires_grad();
    if (const auto& held = storage_of(value.toTensor().storage()).value())
      reads.push_back(held->id);
  }
  const trace::Recording& state = trace::recording();
  auto phase = needs_gradient && at::GradMode::is_enabled() ? Tracked : Untracked;
  if (state.in_backward()) {
    phase = at::GradMode::is_enabled() ? Recomputation : Backward;
  } else if (state.in_optimizer) {
    phase = Optimizer;
  }
  trace::sync_if_due({plan.call->entry, reads, phase});
}

/// `targets` has a tensor for each result of the call that is returned.
void record_into(const Binding& binding, const Plan& plan, Arguments arguments,
                 const Tensors& targets) {
  if (plan.is_empty) return;
  const ops::Call& call = *plan.call;
  locked([&] {
    sync_if_due(plan, arguments);
    std::vector<trace::ValueRef> operands;
    operands.reserve(call.operands.size());
    for (const Plan::Source& source : plan.sources) {
      operands.push_back(operand_value(call.operands[operands.size()], source.in(arguments)));
    }
    if (call.entry->traits.random) {
      const std::optional<size_t> place = binding.generator;
      const auto generator = place ? arguments[*place].toOptional<at::Generator>() : std::nullopt;
      std::ranges::move(next_random_operands(generator), std::back_inserter(operands));
    }

    std::vector<trace::ValueRef> results = trace::record_checked(plan.call, std::move(operands));
    auto result = results.begin();
    for (const at::Tensor& target : targets) write(target, std::move(*result++));
    for (const size_t argument : plan.updated)
      write(arguments[argument].toTensor(), std::move(*result++));
  });
}

void require_no_overlap(const at::Tensor& target, Arguments arguments) {
  at::assert_no_internal_overlap(target);
  for (const c10::IValue& argument : arguments) {
    if (holds_tensor(argument)) at::assert_no_partial_overlap(target, argument.toTensor());
  }
}

/// Whether two of the arguments are the same memory as a target. One is the target itself.
bool reads_a_target(const Tensors& targets, Arguments all) {
  return std::ranges::any_of(targets, [&](const at::Tensor& target) {
    int count = 0;
    for (const c10::IValue& argument : all) {
      map_tensors(argument, [&](const at::Tensor& tensor) {
        const at::MemOverlapStatus status = at::get_overlap_status(target, tensor);
        if (status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial)
          ++count;
        return tensor;
      });
    }
    return count > 1;
  });
}

// These two give false where eager either refuses a target or lets its dtype change the
// computation.
bool takes_in_place(const Plan& plan, Arguments arguments, Tensors& targets) {
  const at::Tensor& self = arguments.front().toTensor();
  require_ours(self);
  const ir::Type& result = plan.call->result();
  if (!c10::canCast(scalar_type_of(result.dtype), self.scalar_type()) ||
      self.sizes() != at::IntArrayRef(result.shape)) {
    return false;
  }
  require_no_overlap(self, arguments);
  targets.push_back(self);
  return true;
}

bool takes_outs(const Plan& plan, Arguments arguments, Arguments outs, Tensors& targets) {
  for (size_t i = 0; i < outs.size(); ++i) {
    const std::optional<Plan::Result>& result = plan.results[i];
    require_ours(outs[i].toTensor());
    if (!result || result->dtype != outs[i].toTensor().scalar_type()) return false;
  }
  for (size_t i = 0; i < outs.size(); ++i) {
    const at::Tensor& out = outs[i].toTensor();
    const std::optional<Plan::Result>& result = plan.results[i];
    at::assert_no_internal_overlap(out);
    if (result && at::native::resize_output(out, result->sizes)) {
      out.unsafeGetTensorImpl()->set_sizes_and_strides(result->sizes, result->strides);
    }
    require_no_overlap(out, arguments);
    targets.push_back(out);
  }
  return true;
}

/// The arguments of a factory, from those of its `out=` variant.
torch::jit::Stack with_options(const c10::FunctionSchema& factory, Arguments given) {
  torch::jit::Stack stack;
  const auto* next = given.begin();
  for (const c10::Argument& argument : factory.arguments()) {
    if (argument.name() == "dtype") {
      stack.emplace_back(given.back().toTensor().scalar_type());
    } else if (is_placement(argument)) {
      stack.push_back(argument.name() == "device" ? c10::IValue(kDevice) : c10::IValue());
    } else {
      stack.push_back(*next++);
    }
  }
  return stack;
}

}  // namespace

std::shared_ptr<const Plan> PlanCache::plan_for(Arguments arguments) {
  std::string signature = signature_of(binding_, arguments);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(signature); found != plans_.end()) return found->second;
  }
  // Planning may call Python, so no lock is held.
  auto plan = std::make_shared<const Plan>(make_plan(binding_, arguments));
  const std::scoped_lock lock(mutex_);
  if (plans_.size() >= kMostPlans) plans_.clear();
  if (plan->is_cacheable) plans_.emplace(std::move(signature), plan);
  return plan;
}

void Recorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                          torch::jit::Stack* stack) {
  replace_masks(op, *stack);
  const Binding& binding = plans_->binding();
  const c10::FunctionSchema& functional = binding.op.schema();
  const Arguments all = torch::jit::last(*stack, op.schema().arguments().size());
  const size_t count = all.size() - (variant_ == Variant::Out ? functional.returns().size() : 0);
  const torch::jit::Stack completed =
      count < functional.arguments().size() ? with_options(functional, all) : torch::jit::Stack();
  const Arguments arguments = completed.empty() ? all.slice(0, count) : Arguments(completed);

  const std::shared_ptr<const Plan> plan = plans_->plan_for(arguments);
  if (!plan->call) {
    fall_back(op, stack, plan->fallback_reason);
    return;
  }

  Tensors targets;
  if (variant_ == Variant::Functional) {
    for (const auto& result : plan->results) {
      if (result) targets.push_back(empty_strided(result->sizes, result->strides, result->dtype));
    }
  } else if (variant_ == Variant::Out ? !takes_outs(*plan, arguments, all.slice(count), targets)
                                      : !takes_in_place(*plan, arguments, targets)) {
    fall_back(op, stack, "its result differs in type from the tensor that takes it");
    return;
  }
  if (variant_ != Variant::Functional && !binding.entry.traits.random &&
      !binding.op.hasTag(at::Tag::pointwise) && reads_a_target(targets, all)) {
    require_eager_takes_overlap(op, all);
  }
  record_into(binding, *plan, arguments, targets);

  torch::jit::drop(*stack, all.size());
  auto* target = targets.begin();
  for (size_t i = 0; i < op.schema().returns().size(); ++i)
    stack->emplace_back(plan->results[i] ? std::move(*target++) : at::Tensor());
}

}  // namespace wholeop::device
