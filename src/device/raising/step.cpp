#include "device/raising/step.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <span>
#include <utility>

#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "trace/record.h"

namespace wholeop::device::raising {
namespace {

/// Far more than lie between the first and the last op of any idiom.
constexpr size_t kMostSteps = 512;

/// The last steps of one thread.
class Recent {
 public:
  void add(std::uint64_t id, Step&& step) {
    const bool is_latest = entries_.empty() || id > entries_.back().id;
    const auto place =
        is_latest ? living().end() : std::ranges::lower_bound(living(), id, {}, &Entry::id);
    if (place != living().end() && place->id == id) {
      steps_[place->slot] = std::move(step);
      return;
    }
    size_t slot = steps_.size();
    if (slot < kMostSteps) {
      steps_.reserve(kMostSteps);
      steps_.push_back(std::move(step));
    } else {
      slot = entries_[forgotten_++].slot;
      steps_[slot] = std::move(step);
      // The next to go has long left the cache.
      const auto* const next = reinterpret_cast<const char*>(&steps_[(slot + 1) % kMostSteps]);
      for (size_t offset = 0; offset < sizeof(Step); offset += 64)
        __builtin_prefetch(next + offset, 1);
    }
    entries_.insert(std::max(entries_.begin() + (std::to_address(place) - entries_.data()),
                             entries_.begin() + forgotten_),
                    {id, slot});
    if (std::cmp_equal(forgotten_, kMostSteps))
      entries_.erase(entries_.begin(), entries_.begin() + std::exchange(forgotten_, 0));
  }

  [[nodiscard]] const Step* find(std::uint64_t id) const {
    if (entries_.empty() || id < living().front().id || id > entries_.back().id) return nullptr;
    // Most are of the last few ops.
    constexpr size_t kNear = 8;
    const std::span<const Entry> near = living().last(std::min(kNear, living().size()));
    const auto found =
        std::ranges::lower_bound(id >= near.front().id ? near : living(), id, {}, &Entry::id);
    return found->id == id ? &steps_[found->slot] : nullptr;
  }

 private:
  struct Entry {
    std::uint64_t id;
    size_t slot;
  };

  [[nodiscard]] std::span<const Entry> living() const {
    return std::span(entries_).subspan(forgotten_);
  }

  std::vector<Step> steps_;
  /// Sorted by the ids of the steps' results.
  std::vector<Entry> entries_;
  std::ptrdiff_t forgotten_ = 0;
};

thread_local Recent recent;

std::optional<double> real_in(const at::Tensor& tensor) {
  const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !tensor.is_complex();
  return is_number ? std::optional(number_in(tensor).toDouble()) : std::nullopt;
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
    : id(whole->id), value(whole), layout(trace::Layout::row_major(whole->type)), view(layout) {}

bool Snapshot::is_reshape() const {
  return type().dtype == layout.type().dtype && view.elements() == layout.elements() &&
         view.is_row_major() && layout.is_row_major();
}

bool Snapshot::equals(const Snapshot& other) const {
  return id == other.id && ((is_whole() && other.is_whole()) ||
                            (layout.matches(other.layout) && view.matches(other.view)));
}

at::Tensor Snapshot::restored(bool with_values) const {
  const std::int64_t bytes = std::max(layout.bytes_needed(), view.bytes_needed());
  const std::int64_t width = byte_width(type().dtype);
  const at::Tensor tensor =
      empty_strided({(bytes + width - 1) / width}, {1}, scalar_type_of(type().dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(type().shape, view.strides(), view.offset());
  if (with_values)
    storage_of(tensor.storage()).write(layout, trace::convert(value.lock(), layout.type()));
  return tensor;
}

Kept::Kept(const at::Tensor& tensor, const torch::autograd::SavedVariable* variable)
    : number_(real_in(tensor)), variable_(variable) {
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
  return is_ours(saved) ? snapshot_.equals(Snapshot(saved)) : number_ && number_ == real_in(saved);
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
  layout = layout_of(tensor);
  result = storage_of(tensor.storage()).value();
  // Without gradients, an op in place leaves its tensor with an earlier op's node.
  if (!scope.tracks_gradients || !tensor.grad_fn()) return;
  node = tensor.grad_fn().get();
  node_number = tensor.grad_fn()->sequence_nr();
}

Ops remember(Step&& step) {
  step.ancestry |= bit_of(step.op);
  for (const Use& operand : step.operands) {
    const Step* const source = step_of(operand.tensor.id);
    if (source != nullptr && source->op != Op::Matmul && source->op != Op::AddMatmul)
      step.ancestry |= source->ancestry;
  }
  const Ops ancestry = step.ancestry;
  recent.add(step.result.lock()->id, std::move(step));
  return ancestry;
}

const Step* step_of(std::uint64_t id) { return recent.find(id); }

}  // namespace wholeop::device::raising
