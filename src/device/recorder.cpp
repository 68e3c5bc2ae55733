#include "device/recorder.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "device/arguments.h"
#include "device/fallback.h"
#include "device/plan.h"
#include "device/tensor.h"
#include "trace/bounds.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

enum class Variant : std::uint8_t { Functional, InPlace, Out };

class PlanCache {
 public:
  PlanCache(const ops::Entry& entry, const c10::OperatorHandle& op) : binding_(entry, op) {}

  std::shared_ptr<const Plan> plan_for(Arguments arguments) {
    std::string signature = signature_of(binding_, arguments);
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = plans_.find(signature); found != plans_.end()) return found->second;
    }
    // Planning may call Python, so no lock is held.
    auto plan = std::make_shared<const Plan>(make_plan(binding_, arguments));
    const std::scoped_lock lock(mutex_);
    if (plans_.size() >= kCapacity) plans_.clear();
    if (plan->is_cacheable) plans_.emplace(std::move(signature), plan);
    return plan;
  }

  [[nodiscard]] size_t argument_count() const { return binding_.takes_scalar_operand.size(); }

 private:
  static constexpr size_t kCapacity = 4096;

  Binding binding_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans_;
};

trace::ValueRef operand_value(const ops::Operand& operand, const c10::IValue& value) {
  if (operand.is_scalar) {
    const at::Scalar scalar = value.isTensor() ? value.toTensor().item() : value.toScalar();
    return trace::scalar(number_of(scalar), operand.type.dtype);
  }
  const at::Tensor& tensor = value.toTensor();
  if (is_ours(tensor)) return read(tensor);
  return trace::upload(operand.type,
                       tensor.contiguous().const_data_ptr());  // Indices may be on the CPU.
}

/// `targets` has a tensor for each result of the call that is returned.
void record_into(const Plan& plan, Arguments arguments, c10::ArrayRef<at::Tensor> targets) {
  if (plan.is_empty) return;
  const ops::Call& call = *plan.call;
  locked([&] {
    trace::sync_if_large();
    std::vector<trace::ValueRef> operands;
    operands.reserve(call.operands.size());
    for (const auto& [argument, element] : plan.sources) {
      const c10::IValue& value =
          element ? arguments[argument].toListRef()[*element] : arguments[argument];
      operands.push_back(operand_value(call.operands[operands.size()], value));
    }
    if (call.entry->traits.random)
      std::ranges::move(next_random_operands(), std::back_inserter(operands));

    std::vector<trace::ValueRef> results = trace::record_checked(plan.call, std::move(operands));
    auto result = results.begin();
    for (const at::Tensor& target : targets) write(target, std::move(*result++));
    for (const size_t argument : plan.updated)
      write(arguments[argument].toTensor(), std::move(*result++));
  });
}

class Recorder final : public c10::OperatorKernel {
 public:
  Recorder(std::shared_ptr<PlanCache> plans, Variant variant)
      : plans_(std::move(plans)), variant_(variant) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const size_t count = plans_->argument_count();
    const Arguments all = torch::jit::last(*stack, count + (variant_ == Variant::Out ? 1 : 0));
    const Arguments arguments = all.slice(0, count);
    const std::shared_ptr<const Plan> plan = plans_->plan_for(arguments);
    if (!plan->call) {
      fall_back(op, stack, plan->fallback_reason);
      return;
    }

    c10::SmallVector<at::Tensor, 3> targets;
    if (variant_ == Variant::Functional) {
      for (const auto& result : plan->results) {
        if (result) targets.push_back(empty_strided(result->sizes, result->strides, result->dtype));
      }
    } else {
      targets.push_back((variant_ == Variant::Out ? all.back() : all.front()).toTensor());
      if (!prepare_target(targets[0], plan->call->result(), arguments)) {
        fall_back(op, stack, "its result differs in type from the tensor that takes it");
        return;
      }
    }
    record_into(*plan, arguments, targets);

    torch::jit::drop(*stack, all.size());
    auto* target = targets.begin();
    for (const auto& result : plan->results)
      stack->emplace_back(result ? std::move(*target++) : at::Tensor());
  }

 private:
  /// False where eager either refuses the target or lets its dtype change the computation.
  [[nodiscard]] bool prepare_target(const at::Tensor& target, const ir::Type& result,
                                    Arguments arguments) const {
    require_ours(target);
    const at::ScalarType dtype = scalar_type_of(result.dtype);
    if (variant_ == Variant::Out) {
      if (target.scalar_type() != dtype) return false;
      at::native::resize_output(target, result.shape);
    } else if (!c10::canCast(dtype, target.scalar_type()) ||
               target.sizes() != at::IntArrayRef(result.shape)) {
      return false;
    }
    at::assert_no_internal_overlap(target);
    for (const c10::IValue& argument : arguments) {
      if (holds_tensor(argument)) {
        at::assert_no_partial_overlap(target, argument.toTensor());
      }
    }
    return true;
  }

  std::shared_ptr<PlanCache> plans_;
  Variant variant_;
};

/// Whether `other` takes the arguments of `functional`, and then `extra` more that it writes to.
bool has_same_arguments(const c10::FunctionSchema& functional, const c10::FunctionSchema& other,
                        size_t extra) {
  const auto& expected = functional.arguments();
  const auto& found = other.arguments();
  if (found.size() != expected.size() + extra || (extra > 0 && !found.back().is_out()))
    return false;
  return std::equal(expected.begin(), expected.end(), found.begin(),
                    [](const c10::Argument& a, const c10::Argument& b) {
                      return a.name() == b.name() && *a.type() == *b.type();
                    });
}

class Registrar {
 public:
  Registrar() {
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (const auto op = c10::Dispatcher::singleton().findSchema(name))
        overloads_.emplace(name.name, *op);
    }
  }

  void add(const ops::Entry& entry, const std::string& aten) {
    const size_t dot = aten.find('.');
    std::string name = "aten::" + aten.substr(0, dot);
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
        name.c_str(), dot == std::string::npos ? "" : &aten[dot + 1]);
    const auto plans = std::make_shared<PlanCache>(entry, op);
    add(op, plans, Variant::Functional);
    if (op.schema().returns().size() != 1) return;

    const auto derive = [&](const std::string& family, Variant variant) {
      const auto [first, end] = overloads_.equal_range(family);
      for (const auto& [key, other] : std::ranges::subrange(first, end)) {
        if (has_same_arguments(op.schema(), other.schema(), variant == Variant::Out ? 1 : 0) &&
            !other.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
          add(other, plans, variant);
        }
      }
    };
    derive(name, Variant::Out);
    if (name.ends_with("_functional")) name.resize(name.rfind('_'));
    derive(name + '_', Variant::InPlace);
  }

 private:
  void add(const c10::OperatorHandle& op, const std::shared_ptr<PlanCache>& plans,
           Variant variant) {
    library_.impl(
        c10::toString(op.operator_name()).c_str(),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Recorder>(plans, variant)));
  }

  std::multimap<std::string, c10::OperatorHandle> overloads_;
  // Never destroyed, since that would take the registrations back.
  torch::Library& library_ = *new torch::Library(torch::Library::IMPL, "aten",
                                                 c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
};

}  // namespace

void register_catalogue() {
  Registrar registrar;
  for (const auto& [name, entry] : ops::catalogue()) {
    for (const std::string& aten : entry.traits.aten) registrar.add(entry, aten);
  }
}

}  // namespace wholeop::device
