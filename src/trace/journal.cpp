#include "trace/journal.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <span>
#include <utility>

namespace wholeop::trace {
namespace {

bool has_time_between(const std::vector<Time>& sorted, Time after, Time last) {
  const auto next = std::ranges::upper_bound(sorted, after);
  return next != sorted.end() && *next <= last;
}

bool is_from_backward(const Value& value) { return value.node && value.node->is_backward; }

/// What an undo holds may run Python as it dies, so it must first be out of the list.
template <typename Item>
std::vector<Item> take_if(std::vector<Item>& items, const auto& is_taken) {
  std::vector<Item> taken;
  for (Item& item : std::exchange(items, {}))
    (is_taken(item) ? taken : items).push_back(std::move(item));
  return taken;
}

}  // namespace

void Journal::list(Storage& storage) {
  may_have_backward_values_ = may_have_backward_values_ || is_from_backward(*storage.value_);
  if (storage.journal_ != this) {
    commit_if_long();
    storage.journal_ = this;
    storage.listed_at_ = take_id();
    // Most die within a few ops. A listing would keep their memory from reuse while it is cached.
    const std::span last = std::span(storages_).last(std::min<size_t>(storages_.size(), 4));
    const auto dead =
        std::ranges::find_if(last, [](const Listing& each) { return each.storage.expired(); });
    (dead != last.end() ? *dead : storages_.emplace_back()) = {storage.weak_from_this(),
                                                               storage.listed_at_};
  }
  if (storage.history_.empty() || storage.history_listed_at_ == storage.listed_at_) return;
  storage.history_listed_at_ = storage.listed_at_;
  with_history_.push_back({storage.weak_from_this(), storage.listed_at_});
}

bool Journal::is_empty() {
  drop_computed();
  return storages_.empty();
}

std::vector<ValueRef> Journal::pending_values() const {
  std::vector<ValueRef> values;
  for_each_storage([&](const Storage& storage) {
    const Node* const node = storage.value_->node.get();
    if (node != nullptr && node->owner && node->shelved_by.expired())
      values.push_back(storage.value_);
  });
  return values;
}

bool Journal::has_backward_values() {
  const auto holds_one = [](const Listing& listing) {
    const auto storage = listing.lock();
    return storage && is_from_backward(*storage->value_);
  };
  may_have_backward_values_ =
      may_have_backward_values_ && std::ranges::any_of(storages_, holds_one);
  return may_have_backward_values_;
}

void Journal::add_undo(Time time, std::weak_ptr<const void> work, std::function<void()> undo) {
  commit_if_long();
  undos_.push_back({time, std::move(work), std::move(undo)});
}

Savepoint Journal::savepoint(Time time) {
  Savepoint made = std::make_shared<const Time>(time);
  savepoints_.emplace_back(made);
  latest_savepoint_ = std::max(latest_savepoint_, time);
  return made;
}

bool Journal::has_savepoints() {
  while (!savepoints_.empty() && savepoints_.back().expired()) savepoints_.pop_back();
  return !savepoints_.empty();
}

std::vector<const Value*> Journal::superseded(const std::function<bool(const Value&)>& is_run) {
  const std::vector<Time> times = savepoint_times();
  std::vector<const Value*> found;
  for (const Listing& listing : with_history_) {
    const auto storage = listing.lock();
    if (!storage) continue;
    for (const Storage::Version& version : storage->versions_before(is_run)) {
      if (!has_time_between(times, version.written_at, version.replaced_at))
        found.push_back(version.value.get());
    }
  }
  return found;
}

void Journal::commit() {
  const std::vector<Time> times = savepoint_times();
  const auto is_computed = [](const Value& value) { return !value.node; };
  std::erase_if(with_history_, [&](const Listing& listing) {
    const auto storage = listing.lock();
    if (!storage) return true;
    auto& history = storage->history_;
    const auto end = history.begin() + std::ssize(storage->versions_before(is_computed));
    const auto unneeded = std::ranges::remove_if(history.begin(), end, [&](const auto& version) {
      return !has_time_between(times, version.written_at, version.replaced_at);
    });
    history.erase(unneeded.begin(), unneeded.end());
    if (history.empty()) storage->history_listed_at_ = 0;
    return history.empty();
  });
  if (storages_.size() >= drop_at_) drop_computed();
  take_if(undos_, [&](const Undo& undo) {
    return undo.work.expired() && !has_time_between(times, 0, undo.time);
  });
  commit_at_ = 2 * (storages_.size() + undos_.size()) + 4096;
}

void Journal::drop_computed() {
  std::erase_if(storages_, [](const Listing& listing) {
    const auto storage = listing.lock();
    if (!storage) return true;
    if (storage->history_.empty() && !storage->value_->node) storage->journal_ = nullptr;
    return storage->journal_ == nullptr;
  });
  drop_at_ = 2 * storages_.size();
}

std::vector<Journal::NewState> Journal::new_state() const {
  std::vector<NewState> found;
  const auto is_update = [](const ValueRef& value) {
    return value->node && value->node->optimizer != compiler::Optimizer::None;
  };
  for_each_storage([&](const Storage& storage) {
    const auto& history = storage.history_;
    if (!history.empty() && is_constant(*history.front().value) && is_update(storage.value_) &&
        std::ranges::all_of(history | std::views::drop(1), is_update, &Storage::Version::value))
      found.push_back({history.front().value, storage.value_});
  });
  return found;
}

void Journal::follow_new_state() {
  for_each_storage([](Storage& storage) {
    if (storage.last_buffer_ != 0 || storage.history_.empty() || !storage.value_->node) return;
    const Value& first = *storage.history_.front().value;
    if (first.buffer) storage.value_->replaces = storage.last_buffer_ = first.id;
  });
}

std::vector<Journal::Change> Journal::changes(
    const std::function<bool(const Value&)>& chosen) const {
  std::vector<Change> found;
  for_each_storage([&](const Storage& storage) {
    const ValueRef& present = storage.value_;
    if (!present->node || storage.is_irreversible || !chosen(*present)) return;
    if (storage.history_.empty() && !storage.is_successor && !present->node->pass) return;
    Time until = kNever;
    const auto add = [&](const ValueRef& value, Time written_at) {
      if (!value->node) return;
      const Time time = value->node->pass ? value->node->pass->start : written_at;
      found.push_back({time, std::exchange(until, time), value});
    };
    add(present, storage.written_at_);
    for (const Storage::Version& version : std::views::reverse(storage.history_))
      add(version.value, version.written_at);
  });
  std::ranges::sort(found, {}, &Change::time);
  return found;
}

void Journal::roll_back(Time time) {
  may_have_backward_values_ = true;
  for_each_storage([&](Storage& storage) {
    if (storage.written_at_ < time || storage.is_irreversible) return;
    if (const Storage::Version* const version = storage.version_at(time)) {
      storage.go_back_to(*version);
    } else if (const auto& node = storage.value_->node; node && node->sequence >= time) {
      node->abandon();
    }
  });
  const std::vector<Undo> due =
      take_if(undos_, [&](const Undo& undo) { return undo.time >= time; });
  for (const Undo& undo : std::views::reverse(due)) undo.run();
}

void Journal::for_each_storage(const std::function<void(Storage&)>& visit) const {
  for (const Listing& listing : storages_) {
    if (const auto storage = listing.lock()) visit(*storage);
  }
}

std::shared_ptr<Storage> Journal::Listing::lock() const {
  const auto living = storage.lock();
  return living && living->listed_at_ == time ? living : nullptr;
}

std::vector<Time> Journal::savepoint_times() {
  std::vector<Time> times;
  std::erase_if(savepoints_, [&](const std::weak_ptr<const Time>& weak) {
    const Savepoint savepoint = weak.lock();
    if (savepoint) times.push_back(*savepoint);
    return !savepoint;
  });
  std::ranges::sort(times);
  return times;
}

void Journal::commit_if_long() {
  if (storages_.size() + undos_.size() >= commit_at_) commit();
}

}  // namespace wholeop::trace
