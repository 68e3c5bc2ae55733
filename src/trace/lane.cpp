#include "trace/lane.h"

#include <algorithm>
#include <string>

#include "ops/catalogue.h"
#include "runtime/host.h"
#include "runtime/per_thread.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

/// They die only here, under the Lock.
std::vector<std::shared_ptr<Lane>>& lanes() {
  static auto& all = *new std::vector<std::shared_ptr<Lane>>;
  return all;
}

/// While it lives, the calling thread works in another's lane.
class Borrowed {
 public:
  explicit Borrowed(Lane& other) { switch_to(&other); }
  ~Borrowed() { switch_to(nullptr); }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  static Lane*& current() { return runtime::per_thread<Lane*>(); }

 private:
  static void switch_to(Lane* other) {
    current() = other;
    LastLane::turn = kNever;
  }
};

Lane& find_lane() {
  thread_local std::shared_ptr<Lane> own;
  if (!own) {
    std::erase_if(lanes(), [](const std::shared_ptr<Lane>& each) {
      return each.use_count() == 1 && each->checks.empty() && !each->failure &&
             each->journal.is_empty();
    });
    own = lanes().emplace_back(std::make_shared<Lane>());
    own->thread = runtime::host().thread_life();
  }
  return recording().lane_for(own);
}

}  // namespace

void Lane::add_check(const std::shared_ptr<Node>& node) {
  checks.push_back({node, journal.savepoint(start_of(*node))});
}

Nodes Lane::checked_nodes() const {
  Nodes found(checks.size());
  std::ranges::transform(checks, found.begin(), &Check::node);
  return found;
}

bool Lane::predates_checks(const Value& value) const {
  if (checks.empty() || recording().in_backward()) return false;
  const auto is_new_copy = [&](const Value& each) {
    if (!each.node || each.node->sequence < *checks.front().savepoint) return false;
    const std::string& name = each.node->call->entry->name;
    return name == "convert" || name == "read_view";
  };
  const Value* source = &value;
  while (is_new_copy(*source)) source = source->node->operands[0].get();
  if (!source->node) return !source->error;
  return !source->node->needs_check &&
         (is_constant(*source) || source->node->sequence < *checks.front().savepoint);
}

Lane& LastLane::anew() {
  lane = Borrowed::current() != nullptr ? Borrowed::current() : &find_lane();
  turn = Lock::turn();
  return *lane;
}

Lane* lane_of(const Node& node) {
  const auto found = std::ranges::find(lanes(), node.owner, &Lane::nodes);
  return found == lanes().end() ? nullptr : found->get();
}

void commit_lanes() {
  // An undo that dies may run Python, and so add a lane.
  for (const auto& each : std::vector(lanes())) each->journal.commit();
}

void sweep_lanes(const std::function<void()>& finish) {
  if (Borrowed::current() != nullptr) return;
  for (const auto& each : std::vector(lanes())) {
    const bool is_held = each.use_count() > 2;
    const auto& thread = each->thread;
    if (is_held && (!thread || !thread->expired())) continue;
    const Borrowed borrowed(*each);
    finish();
    each->journal.commit();
    if (!is_held && each->journal.is_empty()) std::erase(lanes(), each);
  }
}

}  // namespace wholeop::trace
