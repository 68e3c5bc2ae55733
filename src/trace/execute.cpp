#include "trace/execute.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <unordered_set>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "runtime/host.h"
#include "trace/cut.h"
#include "trace/lane.h"
#include "trace/launch.h"
#include "trace/record.h"
#include "trace/recovery.h"
#include "trace/sink.h"

namespace wholeop::trace {
namespace {

// XLA's compile time grows faster than the depth of a program.
constexpr std::int64_t kDeepest = 4096;
constexpr std::int64_t kMostNodes = 100'000;

void require_transferable(const ir::Type& type) {
  constexpr std::int64_t kMostDimensions = 64;  // As for NumPy, and for most of eager's ops.
  if (type.rank() <= kMostDimensions) return;
  throw Error("wholeop moves tensors of up to " + std::to_string(kMostDimensions) +
              " dimensions, not " + std::to_string(type.rank()));
}

template <typename T>
void note_integers(Value& value, const void* data) {
  ops::IndexRange& range = value.range.emplace();
  const std::span values(static_cast<const T*>(data), value.type.elements());
  if (values.empty()) return;
  value.ascends = values[0] == 0 && std::ranges::is_sorted(values);
  T lowest = values[0];
  T highest = values[0];
  for (const T each : values) {
    lowest = std::min(lowest, each);
    highest = std::max(highest, each);
  }
  range.add(lowest);
  range.add(highest);
  for (const T each : lowest < 0 ? values : values.first(0)) range.add(each);
}

bool must_defer_failures() {
  const auto running = lane().backward.lock();
  return running && running->savepoint && recording().in_backward();
}

/// With the losses that go with them: one that stayed pending would compute its logits again.
std::vector<ValueRef> backward_values() {
  std::vector<ValueRef> values;
  if (!lane().journal.has_backward_values()) return values;
  std::vector<ValueRef> numbers;
  for (ValueRef& value : pending_values()) {
    if (value->node->is_backward || value->type.elements() == 1)
      (value->node->is_backward ? values : numbers).push_back(std::move(value));
  }
  if (values.empty()) return values;
  std::unordered_set<const Node*> losses;
  const auto is_loss = [&](const ValueRef& value) { return losses.contains(value->node.get()); };
  for (const auto& node : ancestors(numbers)) {
    if (compiler::classes_of(*node->call) > 0 || std::ranges::any_of(node->operands, is_loss))
      losses.insert(node.get());
  }
  std::ranges::copy_if(numbers, std::back_inserter(values), is_loss);
  return values;
}

/// Its pending work would hold memory for ever, and no caller is left to get its error.
void finish_ended_thread() {
  try {
    run(pending_values(), Cause::Sync, lane().checked_nodes());
  } catch (const std::exception&) {
    if (runtime::host().is_interruption(std::current_exception())) throw;
    runtime::host().show_uncaught(error_from(std::current_exception()));
  }
}

}  // namespace

void run(const std::vector<ValueRef>& roots, Cause cause, const Nodes& more) {
  require_values();
  const EngineLock engine;
  if (!lane().failure) {
    if (std::optional<Failure> failure = attempt(roots, more, cause))
      note_failure(std::move(*failure));
  }
  if (cause != Cause::Read && must_defer_failures()) {
    release_peers();
  } else {
    raise_failure();
  }
}

std::vector<ValueRef> pending_values() { return lane().journal.pending_values(); }

void sync(Cause cause) {
  require_values();
  if (!is_live()) return;
  const EngineLock engine;
  Lane& own = lane();
  own.depth = 0;
  own.loops.clear();
  own.ran_early = {};
  run(pending_values(), cause, own.checked_nodes());
  own.left_by_sync = *own.nodes;
  if (!recording().in_backward()) sweep_lanes(finish_ended_thread);
}

void wait() {
  const EngineLock engine;
  const Unlocked unlocked;
  runtime::engine().wait();
}

void sync_if_large() {
  if (!has_values()) return;
  const Lane& own = lane();
  // Another thread has found it.
  if (own.failure && !must_defer_failures()) raise_failure();
  if (own.depth >= kDeepest || *own.nodes - own.left_by_sync >= kMostNodes) sync(Cause::Size);
}

void sync_if_due(const LoopFinder::Event& event) {
  if (!is_live()) return;
  LoopFinder& loops = lane().loops;
  if (loops.is_turn_over(event)) {
    const LoopFinder::Turn found = loops.turn;
    sync(Cause::Loop);
    loops.turn = found;
  }
  sync_if_large();
  loops.add(event);
}

void run_checks() {
  if (is_exporting()) return;
  sweep_lanes(finish_ended_thread);
  run({}, Cause::Read, lane().checked_nodes());
}

void run_backward() {
  Lane& own = lane();
  const std::vector<ValueRef> roots = backward_values();
  own.ran_early.add(ancestors(roots, own.checked_nodes()), own.nodes);
  run(roots, Cause::Sync, own.checked_nodes());
}

void prepare_read(const std::vector<ValueRef>& values) {
  require_values();
  if (!is_live()) return;
  const bool is_pending =
      std::ranges::any_of(values, [](const ValueRef& value) { return value->node != nullptr; });
  const auto ran_early = [](const ValueRef& value) { return lane().ran_early.gives(*value); };
  if (is_pending || std::ranges::any_of(values, ran_early)) lane().ran_early = {};
  std::vector<ValueRef> roots = is_pending ? backward_values() : std::vector<ValueRef>();
  roots.insert(roots.end(), values.begin(), values.end());
  run(roots, Cause::Read, lane().checked_nodes());
  if (is_pending) lane().loops.note_read();
}

void admit(const ValueRef& value) {
  // A backward pass may record on two threads, and must not change a lane under its own run.
  if (lane().is_running) const EngineLock wait;
  const Node* const node = value ? value->node.get() : nullptr;
  if (node == nullptr || !node->needs_check || node->owner == lane().nodes) return;
  if (is_live()) run({value});
}

ValueRef upload(const ir::Type& type, const void* data) {
  require_transferable(type);
  const std::int64_t bytes = type.elements() * byte_width(type.dtype);
  ValueRef value;
  if (!has_values()) {
    value = literal(type, data);
  } else {
    value = std::make_shared<Value>(type);
    value->buffer = runtime::engine().upload(type, data);
  }
  lane().uploaded_bytes += bytes;
  if (type.dtype == ir::DType::I64) note_integers<std::int64_t>(*value, data);
  if (type.dtype == ir::DType::I32) note_integers<std::int32_t>(*value, data);
  return value;
}

void download(const ValueRef& value, void* data) {
  require_transferable(value->type);
  const EngineLock engine;
  if (Sink* const sink = Sink::current()) {
    sink->read(value, data);
    return;
  }
  run({value});
  if (value->error) throw Error(*value->error);
  const Unlocked unlocked;
  runtime::engine().download(value->buffer, value->type, data);
}

std::string program_text(const std::vector<ValueRef>& values, bool with_kernels) {
  require_values();
  const EngineLock engine;
  Sketch sketch = lane().ran_early;
  sketch.add(ancestors(values), lane().nodes);
  std::vector<ValueRef> roots;
  roots.reserve(values.size());
  for (const ValueRef& value : values) roots.push_back(sketch.copy_of(value));
  const Cut cut = cut_to_show(roots);
  const compiler::Graph graph = cut.graph();
  return runtime::engine().pretty(
      print(with_kernels ? finish(graph, runtime::current_destination()).lowered.module
                         : lower(graph).module));
}

}  // namespace wholeop::trace
