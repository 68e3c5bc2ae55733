#include "device/record/recorder.h"

#include <utility>

#include "device/aten/sync_points.h"
#include "device/aten/wide_cat.h"
#include "device/backend/profiling.h"
#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/fallback.h"
#include "device/record/pacing.h"
#include "device/record/signature.h"
#include "device/record/written.h"
#include "runtime/families.h"
#include "trace/checks.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

using Tensors = c10::SmallVector<at::Tensor, 3>;

constexpr size_t kMostPlans = 4096;

trace::ValueRef operand_value(const ops::Operand& operand, const c10::IValue& value) {
  if (operand.is_scalar) {
    return scalar_value(value.isTensor() ? number_in(value.toTensor()) : value.toScalar(),
                        operand.type.dtype);
  }
  const at::Tensor& tensor = value.toTensor();
  if (is_ours(tensor)) return read(tensor);
  return trace::upload(operand.type,
                       tensor.contiguous().const_data_ptr());  // Indices may be on the CPU.
}

/// `targets` has a tensor for each result of the call that is returned.
void record_into(const Binding& binding, const Plan& plan, Arguments arguments,
                 const Tensors& targets) {
  if (plan.is_empty) return;
  const ops::Call& call = *plan.call;
  c10::SmallVector<const at::Tensor*, 8> tensors;
  for (const Plan::Source& source : plan.sources) {
    const c10::IValue& value = source.in(arguments);
    if (value.isTensor() && is_ours(value.toTensor())) tensors.push_back(&value.toTensor());
  }
  std::array<trace::ValueRef, 2> random;
  const auto gather = [&] {
    admit(tensors, targets);
    std::vector<trace::ValueRef> operands;
    operands.reserve(call.operands.size());
    for (const Plan::Source& source : plan.sources) {
      operands.push_back(operand_value(call.operands[operands.size()], source.in(arguments)));
    }
    if (!call.entry->traits.random) return operands;
    const std::optional<size_t> place = binding.generator;
    const auto generator = place ? arguments[*place].toOptional<at::Generator>() : std::nullopt;
    if (!random[0]) random = next_random_operands(call.entry->traits.mask, generator);
    operands.insert(operands.end(), random.begin(), random.end());
    return operands;
  };
  locked([&] {
    before_op(*call.entry, tensors);
    const Span span = profiled("record");
    std::vector<trace::ValueRef> results = trace::record_checked(plan.call, std::cref(gather));
    auto result = results.begin();
    for (const at::Tensor& target : targets) write(target, std::move(*result++));
    for (const size_t argument : plan.updated)
      write(arguments[argument].toTensor(), std::move(*result++));
  });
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
  ir::ByteKey signature;
  add_signature(signature, binding_, arguments);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(signature.view()); found != plans_.end())
      return found->second;
  }
  // Planning may call Python, so the mutex is not held.
  const Span span = profiled("plan");
  auto plan = std::make_shared<const Plan>(make_plan(binding_, arguments));
  if (plan->call) runtime::note_new_call(plan->call);
  const std::scoped_lock lock(mutex_);
  if (plans_.size() >= kMostPlans) plans_.clear();
  if (plan->is_cacheable) plans_.emplace(signature.str(), plan);
  return plan;
}

Recorder::Recorder(const c10::OperatorHandle& op, std::shared_ptr<PlanCache> plans, Variant variant)
    : plans_(std::move(plans)),
      variant_(variant),
      arguments_(op.schema().arguments().size()),
      returns_(op.schema().returns().size()),
      takes_subscript_(arguments_ > 1 &&
                       *op.schema().arguments()[1].type() == *c10::ListType::ofOptionalTensors()) {}

void Recorder::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                          torch::jit::Stack* stack) {
  if (takes_subscript_) replace_masks(op, *stack);
  const Binding& binding = plans_->binding();
  const c10::FunctionSchema& functional = binding.op.schema();
  const Arguments all = torch::jit::last(*stack, arguments_);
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
  } else {
    const bool is_out = variant_ == Variant::Out;
    for (const c10::IValue& target : is_out ? all.slice(count) : all.slice(0, 1))
      targets.push_back(target.toTensor());
    check_aliasing(binding, op, targets, all);
    if (is_out ? !prepare_outs(binding, *plan, arguments, all.slice(count))
               : !prepare_in_place(binding, *plan, arguments)) {
      fall_back(op, stack, "its result differs in type from the tensor that takes it");
      return;
    }
  }
  if (const at::Tensor joined = cat_in_groups(*plan, arguments); joined.defined()) {
    locked([&] {
      admit(&joined, targets);
      write(targets[0], read(joined));
    });
  } else {
    record_into(binding, *plan, arguments, targets);
  }

  torch::jit::drop(*stack, all.size());
  auto* target = targets.begin();
  for (size_t i = 0; i < returns_; ++i)
    stack->emplace_back(plan->results[i] ? std::move(*target++) : at::Tensor());
}

}  // namespace wholeop::device
