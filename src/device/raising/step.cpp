#include "device/raising/step.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <map>
#include <utility>

#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "trace/record.h"

namespace wholeop::device::raising {
namespace {

/// Far more than lie between the first and the last op of any idiom.
constexpr size_t kMostSteps = 512;

thread_local std::map<std::uint64_t, Step> steps;

bool is_row_major(const ops::Layout& layout) {
  return layout.matches({layout.type, ir::row_major_strides(layout.type.shape)});
}

std::optional<double> number_in(const at::Tensor& tensor) {
  const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !tensor.is_complex();
  return is_number ? std::optional(tensor.item<double>()) : std::nullopt;
}

}  // namespace

Snapshot::Snapshot(const at::Tensor& tensor) : view(layout_of(tensor)) {
  const trace::Storage& storage = storage_of(tensor.storage());
  if (!storage.value()) return;
  id = storage.value()->id;
  value = storage.value();
  layout = storage.layout();
}

Snapshot::Snapshot(const trace::ValueRef& whole)
    : id(whole->id),
      value(whole),
      layout{whole->type, ir::row_major_strides(whole->type.shape)},
      view(layout) {}

bool Snapshot::is_reshape() const {
  return view.type.dtype == layout.type.dtype && view.type.elements() == layout.type.elements() &&
         is_row_major(view) && is_row_major(layout);
}

bool Snapshot::equals(const Snapshot& other) const {
  return id == other.id && ((is_whole() && other.is_whole()) ||
                            (layout.matches(other.layout) && view.matches(other.view)));
}

at::Tensor Snapshot::restored(bool with_values) const {
  const std::int64_t bytes = std::max(layout.bytes_needed(), view.bytes_needed());
  const std::int64_t width = byte_width(view.type.dtype);
  const at::Tensor tensor = empty({(bytes + width - 1) / width}, scalar_type_of(view.type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.type.shape, view.strides, view.offset);
  if (with_values)
    storage_of(tensor.storage()).write(layout, trace::convert(value.lock(), layout.type));
  return tensor;
}

Kept::Kept(const at::Tensor& tensor, const torch::autograd::SavedVariable* variable)
    : number_(number_in(tensor)), variable_(variable) {
  if (has_saved_tensor_hooks()) storage_.emplace();
  if (!is_ours(tensor)) return;
  snapshot_ = Snapshot(tensor);
  if (storage_) storage_ = storage_of(tensor.storage()).weak_from_this();
}

bool Kept::is_intact(const at::Tensor& saved) const {
  if (storage_) {
    const auto storage = storage_->lock();
    return !storage || (storage->value() ? storage->value()->id : 0) == snapshot_.id;
  }
  if (!saved.defined()) return false;
  return is_ours(saved) ? snapshot_.equals(Snapshot(saved))
                        : number_ && number_ == number_in(saved);
}

bool Kept::is_intact() const {
  // A variable has no data to show once it is released, or has been given hooks of its own.
  return is_intact(storage_ ? at::Tensor() : variable_->get_raw_data().value_or(at::Tensor()));
}

Scope Scope::current() {
  Scope scope{.backward_pass = torch::autograd::get_current_graph_task_id(),
              .tracks_gradients = at::GradMode::is_enabled()};
  if (const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack; !stack.empty()) {
    const auto& [pack, unpack] = stack.top();
    scope.hooks = {pack.ptr(&pack.pyinterpreter()), unpack.ptr(&unpack.pyinterpreter())};
  }
  return scope;
}

void Step::set_result(const at::Tensor& tensor) {
  type = type_of(tensor);
  result = storage_of(tensor.storage()).value();
  // Without gradients, an op in place leaves its tensor with an earlier op's node.
  if (!scope.tracks_gradients || !tensor.grad_fn()) return;
  node = tensor.grad_fn().get();
  node_number = tensor.grad_fn()->sequence_nr();
}

void remember(Step step) {
  const std::uint64_t id = step.result.lock()->id;
  steps.insert_or_assign(id, std::move(step));
  if (steps.size() > kMostSteps) steps.erase(steps.begin());
}

const Step* step_of(std::uint64_t id) {
  const auto found = steps.find(id);
  return found == steps.end() ? nullptr : &found->second;
}

}  // namespace wholeop::device::raising
