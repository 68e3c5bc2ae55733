#include "trace/recovery.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <unordered_set>

#include "ops/catalogue.h"
#include "runtime/families.h"
#include "runtime/host.h"
#include "trace/cut.h"
#include "trace/launch.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

using Changes = std::vector<Journal::Change>;

double bytes_of(const ir::Type& type) {
  return static_cast<double>(type.elements()) * static_cast<double>(byte_width(type.dtype));
}

/// The first node with a result that the device could never hold, where eager would have stopped.
const Node* oversized(const Failure& failure) {
  if (error_from(failure.thrown).kind() != Error::Kind::OutOfMemory) return nullptr;
  double capacity = 0;
  try {
    capacity = static_cast<double>(runtime::engine().free_and_total_bytes().second);
  } catch (const std::exception&) {
    if (runtime::host().is_interruption(std::current_exception())) throw;
    return nullptr;  // Not every plugin tells.
  }
  const auto found = std::ranges::find_if(failure.unrun, [&](const auto& node) {
    // A view may repeat what it shows.
    return node->call->entry->name != "read_view" && bytes_of(node->call->result()) > capacity;
  });
  return found == failure.unrun.end() ? nullptr : found->get();
}

/// The nodes that did not run, and the pending ones that depend on those.
Nodes suspects_of(const Failure& failure) {
  Lane& own = lane();
  std::unordered_set<const Node*> seen;
  for (const auto& node : failure.unrun) seen.insert(node.get());
  Nodes suspects = failure.unrun;
  for (const auto& node : ancestors(own.journal.pending_values(), own.checked_nodes())) {
    const auto is_seen = [&](const ValueRef& operand) {
      return seen.contains(operand->node.get());
    };
    if (std::ranges::any_of(node->operands, is_seen) && seen.insert(node.get()).second)
      suspects.push_back(node);
  }
  std::erase_if(suspects, [&](const auto& node) { return node->owner != own.nodes; });
  return suspects;
}

/// If not, the work that failed is not to blame.
bool can_run_anything() {
  try {
    const Cut cut = cut_to_show({zeros({ir::DType::F32, {}})});
    const auto finished = [graph = cut.graph()](const auto& destination) {
      return finish(graph, destination);
    };
    const Unlocked unlocked;
    runtime::engine().run(runtime::build(finished, {}).executable, {});
    return true;
  } catch (const std::exception&) {
    if (runtime::host().is_interruption(std::current_exception())) throw;
    return false;
  }
}

bool computes_before(const Changes& changes, Time time) {
  std::vector<ValueRef> roots;
  for (const Journal::Change& change : changes) {
    const ValueRef value = change.value.lock();
    if (value && change.time < time && time <= change.until) roots.push_back(value);
  }
  if (const std::optional<Failure> failure = attempt(roots, {}, Cause::Read)) {
    discard_tainted(*failure);
    if (runtime::host().is_interruption(failure->thrown)) std::rethrow_exception(failure->thrown);
    return false;
  }
  return std::ranges::none_of(roots, [](const ValueRef& root) { return root->error != nullptr; });
}

/// Computes the oldest changes, as many as can be, and gives the time of the first that cannot.
/// None from `limit` on is tried.
Time salvage(const Changes& changes, Time limit) {
  std::vector<Time> times(changes.size());
  std::ranges::transform(changes, times.begin(), &Journal::Change::time);
  times.erase(std::ranges::unique(times).begin(), times.end());
  size_t most = std::ranges::lower_bound(times, limit) - times.begin();
  times.push_back(kNever);

  const bool tries_any = most > 0;
  size_t kept = 0;
  for (size_t count = most; kept < most; count = (kept + most + 1) / 2) {
    if (computes_before(changes, times[count])) {
      kept = count;
    } else {
      most = count - 1;
    }
  }
  return kept == 0 && tries_any && !can_run_anything() ? limit : times[kept];
}

/// A program fails whole, where eager stops at one op. Work that stayed pending would fail each
/// later program too, so changes are kept only if they can be computed, and the rest is abandoned.
void recover(const Failure& failure, const Node* culprit) {
  Lane& own = lane();
  const Nodes suspects = suspects_of(failure);
  std::unordered_set<const Node*> chosen;
  for (const auto& node : suspects) chosen.insert(node.get());
  const Changes changes =
      own.journal.changes([&](const Value& value) { return chosen.contains(value.node.get()); });
  own.journal.roll_back(salvage(changes, culprit != nullptr ? start_of(*culprit) : kNever));
  for (const auto& node : suspects) node->abandon();
  std::erase_if(own.checks, [](const Lane::Check& check) { return !check.node->owner; });
}

std::exception_ptr blaming(const Node& culprit, const std::exception_ptr& thrown) {
  const Error error = error_from(thrown);
  const std::string line = runtime::origin_of(culprit.call);
  return std::make_exception_ptr(Error(
      error.what() + ("\n  a result of shape [" + ir::join(culprit.call->result().shape) + "]") +
          (line.empty() ? "" : ", first recorded at " + line + ",") +
          " is larger than the device's memory",
      error.kind()));
}

}  // namespace

void note_failure(Failure failure) {
  Lane& own = lane();
  Time from = *failure.from;
  if (!failure.unrun.empty() && !own.steps.empty() && own.steps.front().is_ending) {
    from = own.steps.front().start;
    const auto latest = std::views::reverse(failure.unrun);
    const auto found = std::ranges::find_if(
        latest, [&](const auto& node) { return node->pass && node->owner == own.nodes; });
    if (found != latest.end()) from = std::min(from, start_of(**found));
  }
  if (const auto running = own.backward.lock()) from = std::min(from, running->pass->start);
  if (from != *failure.from) failure.from = own.journal.savepoint(from);
  own.failure = std::move(failure);
}

void release_peers() {
  Lane& own = lane();
  const auto running = own.backward.lock();
  if (!running || !own.failure) return;
  const EngineLock engine;
  Nodes pending;
  for (Exchange& exchange : running->exchanges) {
    const auto node = std::exchange(exchange.node, {}).lock();
    if (!node || !is_pending(*node)) continue;
    exchange.refuse(error_from(own.failure->thrown));
    const ir::Type& type = node->call->operands[0].type;
    const std::vector<char> blank(type.elements() * byte_width(type.dtype));
    node->operands[0] = std::make_shared<Value>(type);
    node->operands[0]->buffer = runtime::engine().upload(type, blank.data());
    pending.push_back(node);
  }
  // If this fails too, so has the group, as its next collective will say.
  attempt({}, pending, Cause::Sync);
}

void raise_failure() {
  Lane& own = lane();
  if (!own.failure) return;
  const EngineLock engine;
  release_peers();
  Failure failure = std::exchange(own.failure, std::nullopt).value_or(Failure());
  discard_tainted(failure);
  own.journal.roll_back(*failure.from);
  std::erase_if(own.checks,
                [&](const Lane::Check& check) { return check.node->sequence >= *failure.from; });
  if (!failure.unrun.empty()) {
    const Node* const culprit = oversized(failure);
    recover(failure, culprit);
    if (culprit != nullptr) failure.thrown = blaming(*culprit, failure.thrown);
  }
  const std::exception_ptr thrown = std::exchange(failure, {}).thrown;
  own.journal.commit();
  own.loops = {};
  own.ran_early = {};
  std::rethrow_exception(thrown);
}

}  // namespace wholeop::trace
