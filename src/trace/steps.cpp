#include "trace/steps.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "trace/collectives.h"
#include "trace/cut.h"
#include "trace/execute.h"
#include "trace/lane.h"
#include "trace/launch.h"
#include "trace/record.h"
#include "trace/recovery.h"
#include "trace/sink.h"

namespace wholeop::trace {
namespace {

/// Splits the state as its parameter is split. Gives false if its update names none of that shape.
bool follow_parameter(const Journal::NewState& state) {
  const Node& update = *state.updated->node;
  const std::optional<std::size_t> place = update.call->find("param");
  if (!place || update.operands[*place]->type.shape != state.first->type.shape) return false;
  if (state.first->sharding == nullptr && state.updated->sharding == nullptr)
    state.first->sharding = state.updated->sharding = update.operands[*place]->sharding;
  return true;
}

/// Left as constants, an optimizer's new state would give the first step a program of its own.
void fill_new_state(Lane& own) {
  std::vector<Journal::NewState> all = own.journal.new_state();
  // How other state is to be split, only the step's own program can tell.
  if (!all.empty() && std::ranges::any_of(pending_values(), ir::is_split, &Value::sharding))
    std::erase_if(all, std::not_fn(follow_parameter));
  if (all.empty()) return;
  std::vector<ValueRef> state(all.size());
  std::ranges::transform(all, state.begin(), &Journal::NewState::first);
  all.clear();
  const EngineLock engine;
  if (own.failure) return;
  if (std::optional<Failure> failure = attempt(state, {}, Cause::Sync)) {
    failure->unrun = ancestors(pending_values());
    note_failure(std::move(*failure));
  }
  own.journal.follow_new_state();
}

}  // namespace

bool is_new_task(int task) { return is_live() && std::exchange(lane().task, task) != task; }

std::shared_ptr<void> begin_backward(std::function<void()> undo) {
  Lane& own = lane();
  std::shared_ptr<Backward> running = own.backward.lock();
  const bool is_part = running != nullptr;
  if (!is_part) {
    runtime::engine().expect_run();
    own.backward = running = std::make_shared<Backward>(std::make_shared<const Pass>(take_id()));
    if (recording().has_peers) running->savepoint = own.journal.savepoint(running->pass->start);
  }
  own.journal.add_undo(running->pass->start, running->pass, std::move(undo));
  return is_part ? nullptr : running;
}

void end_backward() {
  Lane& own = lane();
  const auto running = own.backward.lock();
  if (!running) return;
  if (!own.checks.empty() || !running->exchanges.empty()) {
    if (runtime::has_users_kernels()) run({}, Cause::Sync, pending_collectives());
    run_backward();
  }
  for (const Exchange& exchange : running->exchanges) {
    if (own.failure) break;
    if (const std::optional<Error> refusal = exchange.refusal())
      note_failure({.thrown = std::make_exception_ptr(*refusal), .from = running->savepoint});
  }
  // Autograd may hold it for a while yet.
  const Backward ended = std::exchange(*running, {.pass = running->pass});
  own.backward.reset();
  raise_failure();
}

void begin_step(std::function<void()> undo) {
  if (!is_live()) return;
  Lane& own = lane();
  if (own.steps.empty() && (!own.checks.empty() || own.failure || runtime::has_users_kernels() ||
                            !pending_collectives().empty()))
    sync();
  runtime::engine().expect_run();
  const Time start = take_id();
  own.steps.push_back({start, own.journal.savepoint(start)});
  own.journal.add_undo(start, {}, std::move(undo));
}

void end_step() {
  Lane& own = lane();
  if (is_live() && own.steps.size() == 1) {
    own.steps.front().is_ending = true;
    fill_new_state(own);
    // Without checks the run gives all of the update or none, so it may overwrite the old values.
    if (own.checks.empty()) own.steps.front().savepoint.reset();
  }
  if (own.steps.size() <= 1) sync();
  leave_step();
}

void leave_step() {
  Lane& own = lane();
  if (!is_live() || own.steps.empty()) return;
  own.steps.pop_back();
  own.journal.commit();
}

std::size_t open_steps() { return lane().steps.size(); }

void abort_steps(std::size_t count) {
  Lane& own = lane();
  if (own.steps.size() <= count) return;
  const Time start = own.steps[count].start;
  own.journal.roll_back(start);
  own.steps.resize(count);
  std::erase_if(own.checks,
                [&](const Lane::Check& check) { return check.node->sequence >= start; });
  own.journal.commit();
}

void note_successor(Storage& storage, std::function<void()> undo) {
  const ValueRef& value = storage.value();
  Lane& own = lane();
  if (!is_live() || !value) return;
  // As for a write that loads or restores state.
  if (own.steps.empty() && (!value->node || (storage.is_weight && own.predates_checks(*value))))
    return;
  storage.is_successor = true;
  own.journal.add_undo(take_id(), value->node, std::move(undo));
}

}  // namespace wholeop::trace
