#include "device/raising/watch.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <list>
#include <utility>

#include "device/autograd/observers.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/raising/describe.h"
#include "device/raising/kept.h"
#include "device/raising/raise.h"
#include "device/raising/spellings.h"
#include "device/record/arguments.h"
#include "device/record/pacing.h"
#include "trace/record.h"

namespace wholeop::device::raising {
namespace {

bool can_end_idiom(Op op) {
  return op == Op::Add || op == Op::Multiply || op == Op::Concatenate || op == Op::Stack ||
         op == Op::Matmul || op == Op::Rotate;
}

/// PyTorch's own derivatives and sums of gradients spell no idiom. Users' code runs in a Python
/// function's node, or as a recomputation.
bool is_in_own_formula() {
  if (at::GradMode::is_enabled() || !trace::recording().in_backward() || has_saved_tensor_hooks())
    return false;
  const auto current = torch::autograd::get_current_node();
  return current && !is_in_python(*current);
}

/// Gives whether the step's result is a new value that the tensor holds all of.
bool complete(Step& step, const at::Tensor& result) {
  if (!is_plain(result) || (!result.is_floating_point() && step.op != Op::Rotate) ||
      (result.is_view() && result.requires_grad()))
    return false;
  const trace::Storage& storage = storage_of(result.storage());
  const trace::ValueRef& value = storage.value();
  if (!value || !value->node || value->id < step.first_id) return false;
  if (!has_layout(result, storage.layout())) {
    const Snapshot snapshot(result);
    if (!snapshot.is_whole() && !snapshot.is_reshape()) return false;
  }
  if (step.op == Op::Dropout) {
    const trace::Node& node = *value->node;
    if (!node.call->entry->traits.random) return false;
    for (const char* name : {"seed", "offset"})
      step.operands.push_back({.tensor = Snapshot(node.operands[node.call->index_of(name)])});
  }
  step.set_result(result);
  return true;
}

class Watcher final : public c10::OperatorKernel {
 public:
  Watcher(const std::string& name, Kernel kernel, bool is_for_inference)
      : describe_(describers().at(name)),
        kernel_(std::move(kernel)),
        is_for_inference_(is_for_inference) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    if (is_for_inference_ != c10::InferenceMode::is_enabled() || Unwatched::is_on() ||
        trace::in_optimizer() || is_in_own_formula())
      return kernel_(op, keys, stack);
    std::optional<Step> step =
        locked([&] { return describe(torch::jit::last(*stack, schema.arguments().size())); });
    // The kernel takes them off the stack.
    c10::SmallVector<c10::IValue, 5> arguments;
    if (step && step->scope.tracks_gradients) {
      const auto given = torch::jit::last(*stack, schema.arguments().size());
      arguments.append(given.begin(), given.end());
    }
    kernel_(op, keys, stack);
    if (!step) return;

    c10::IValue& result = torch::jit::peek(*stack, 0, schema.returns().size());
    const bool can_end = can_end_idiom(step->op);
    const bool may_end = locked([&] {
      if (!complete(*step, result.toTensor())) return false;
      if (step->node != nullptr) {
        step->kept =
            kept_by(*result.toTensor().grad_fn(),
                    {schema, arguments, torch::jit::last(*stack, schema.returns().size())});
      }
      return may_end_any(remember(std::move(*step)));
    });
    if (may_end && can_end) result = raise(result.toTensor(), is_written(schema.arguments()[0]));
  }

 private:
  [[nodiscard]] std::optional<Step> describe(c10::ArrayRef<c10::IValue> arguments) const {
    std::optional<Step> step = describe_(arguments);
    if (step) {
      step->scope = Scope::current();
      step->first_id = trace::next_value_id();
    }
    return step;
  }

  Describe describe_;
  Kernel kernel_;
  bool is_for_inference_;
};

bool may_need_autograd(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::any_of(argument.toListRef(), may_need_autograd);
  if (!argument.isTensor()) return false;
  const at::Tensor& tensor = argument.toTensor();
  return !tensor.defined() || (tensor.requires_grad() && at::GradMode::is_enabled()) ||
         has_tangent(tensor);
}

/// Puts a Watcher in front of the kernel that the dispatcher has for this key now.
void watch_at(c10::DispatchKey key) {
  // Never destroyed, since that would take the registrations back.
  static auto& libraries = *new std::list<torch::Library>;
  auto& library = libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const auto& [name, describe] : describers()) {
    const size_t dot = name.find('.');
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
        name.substr(0, dot).c_str(), dot == std::string::npos ? "" : &name[dot + 1]);
    if (op.hasKernelForDispatchKey(key)) continue;
    Kernel kernel =
        [inner = op.getComputedKernelForDispatchKey(key),
         may_pass = key == c10::DispatchKey::AutogradPrivateUse1 && !op.schema().hasAnyAliasInfo(),
         count = op.schema().arguments().size()](
            const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
          if (!may_pass || std::ranges::any_of(torch::jit::last(*stack, count), may_need_autograd))
            return inner.callBoxed(op, keys, stack);
          // Autograd's kernel would only take the arguments off the stack, and make another.
          const at::AutoDispatchBelowADInplaceOrView below;
          op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
        };
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Watcher>(
                                   name, std::move(kernel), key == c10::DispatchKey::PrivateUse1)));
  }
}

}  // namespace

bool is_watched(const std::string& name) { return describers().contains(name); }

torch::CppFunction watched_in_inference(const std::string& name, Kernel kernel) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<Watcher>(name, std::move(kernel), true));
}

void start_watching() {
  watch_at(c10::DispatchKey::AutogradPrivateUse1);
  watch_at(c10::DispatchKey::PrivateUse1);
}

}  // namespace wholeop::device::raising
