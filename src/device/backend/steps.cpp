#include "device/backend/steps.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/backend/tensor.h"
#include "trace/steps.h"

namespace wholeop::device {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Of the thread-local state that autograd hands on to its threads, only Python objects are open to
/// others. This is an empty one.
struct LaneTag : c10::SafePyObject {
  explicit LaneTag(std::shared_ptr<trace::Lane> lane)
      : SafePyObject(nullptr, nullptr), lane(std::move(lane)) {}

  std::shared_ptr<trace::Lane> lane;
};

/// The tensor that a leaf had as its gradient when a backward pass began, if any.
struct Gradient {
  [[nodiscard]] bool is_replaced() const {
    const auto living = leaf.lock();
    return living && !living->grad().is_same(old);
  }

  WeakTensor leaf;
  at::Tensor old;
};

std::vector<Gradient> gradients_of(const auto& nodes) {
  std::vector<Gradient> found;
  for (torch::autograd::Node* node : nodes) {
    if (node->sequence_nr() != std::numeric_limits<std::uint64_t>::max()) continue;
    const auto* const sum = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    if (sum != nullptr && is_ours(sum->variable))
      found.push_back({WeakTensor(sum->variable.getIntrusivePtr()), sum->variable.grad()});
  }
  return found;
}

void begin_pass(std::vector<Gradient> found) {
  const auto gradients = std::make_shared<std::vector<Gradient>>(std::move(found));
  const std::shared_ptr<void> pass = trace::begin_backward([gradients] {
    for (const auto& [leaf, old] : *gradients) {
      if (const auto living = leaf.lock()) living->mutable_grad() = old;
    }
  });
  const auto end = [gradients, pass] {
    locked([&] {
      // One that was added to in place needs no undo, and must be free to die.
      std::erase_if(*gradients, std::not_fn(&Gradient::is_replaced));
      if (pass) trace::end_backward();
    });
  };
  // The second is queued behind all that the pass queues, such as DistributedDataParallel's.
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine, end] { engine.queue_callback(end); });
}

}  // namespace

trace::Lane& lane_for(const std::shared_ptr<trace::Lane>& own) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  static const auto& key = *new std::string("wholeop.lane");
  // The last task of autograd's in which the thread worked for itself.
  thread_local std::optional<int> own_task;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == own_task) return *own;
  if (!Objects::contains(key)) Objects::set(key, std::make_shared<LaneTag>(own));
  const auto& found = static_cast<const LaneTag&>(*Objects::get(key)).lane;
  if (found == own) own_task = task;
  return *found;
}

void notice_backward() {
  // Each read and write asks, and no task can begin between those of one op.
  static std::uint64_t asked_in = 0;
  if (std::exchange(asked_in, trace::Lock::scope()) == trace::Lock::scope()) return;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == -1 || !trace::is_new_task(task)) return;
  begin_pass(gradients_of(*torch::autograd::get_current_graph_task_nodes_in_graph()));
}

void notice_backward(const std::vector<torch::autograd::Node*>& nodes) {
  if (trace::is_new_task(torch::autograd::get_current_graph_task_id()))
    begin_pass(gradients_of(nodes));
}

void note_new_data(TensorAddress tensor, TensorAddress successor) {
  thread_local bool is_undoing = false;
  const at::Tensor changed = tensor_at(tensor);
  const at::Tensor next = tensor_at(successor);
  // A cast is left out, since a model's weights would be held in both types at once.
  if (is_undoing || !is_ours(changed) || !is_ours(next) || changed.dtype() != next.dtype() ||
      !changed.has_storage() || !next.has_storage() || changed.is_alias_of(next))
    return;
  const auto undo = [weak = WeakTensor(changed.getIntrusivePtr()), old = changed.tensor_data()] {
    const auto living = weak.lock();
    is_undoing = true;
    if (living) at::Tensor(living).set_data(old);
    is_undoing = false;
  };
  locked([&] {
    storage_of(next.storage()).is_weight |= changed.requires_grad();
    note_successor(successor, undo);
  });
}

void note_successor(TensorAddress tensor, std::function<void()> undo) {
  trace::note_successor(storage_of(tensor_at(tensor).storage()), std::move(undo));
}

void make_irreversible(TensorAddress tensor) {
  storage_of(tensor_at(tensor).storage()).is_irreversible = true;
}

void describe_adam(TensorAddress exp_avg, const compiler::AdamSettings& settings) {
  const trace::ValueRef& value = storage_of(tensor_at(exp_avg).storage()).value();
  if (value && value->node && !value->node->adam)
    value->node->adam = std::make_unique<const compiler::AdamSettings>(settings);
}

}  // namespace wholeop::device
