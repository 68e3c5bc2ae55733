#include "trace/loops.h"

#include <algorithm>
#include <unordered_set>

#include "trace/lane.h"

namespace wholeop::trace {
namespace {

/// Short turns share a program, so that running it is worth the call.
constexpr std::size_t kShortestProgram = 24;
constexpr std::size_t kRecentOps = 16;
constexpr std::size_t kLongestLog = 200'000;
/// In ops, for a read that may not come.
constexpr std::size_t kLongestWait = 4096;

// How much may be pending before a loop is cut. Until then it stays whole, for those who print it.
constexpr std::int64_t kPendingWithWeights = 48;
constexpr std::int64_t kPendingWithoutWeights = 512;
/// A recurrent layer in training, which takes no new data, should stay in its step's program.
constexpr std::int64_t kPendingWithGradients = 2048;
constexpr std::int64_t kUploadedBytes = 64L * 1024 * 1024;

// The hash of a run of ops is a polynomial, so that any part of the log is compared at once. A
// collision only moves a cut.
constexpr std::uint64_t kBase = 0x9E37'79B9'7F4A'7C15;

std::uint64_t base_to_the(std::size_t exponent) {
  std::uint64_t result = 1;
  for (std::uint64_t factor = kBase; exponent > 0; exponent /= 2, factor *= factor) {
    if (exponent % 2 == 1) result *= factor;
  }
  return result;
}

std::uint64_t token_of(const LoopFinder::Event& event) {
  // Shapes are left out, since they may change from batch to batch.
  const std::uint64_t mixed =
      (reinterpret_cast<std::uintptr_t>(event.entry) + static_cast<std::uint64_t>(event.phase)) *
      kBase;
  return mixed ^ (mixed >> 29U);
}

std::uint64_t read_key(std::uint64_t token, std::uint64_t value) { return token + value * kBase; }

}  // namespace

std::size_t LoopFinder::Places::slot_of(std::uint64_t key) const {
  const std::size_t mask = slots_.size() - 1;
  std::size_t slot = (key * kBase >> 32U) & mask;
  while (slots_[slot].second != 0 && slots_[slot].first != key) slot = (slot + 1) & mask;
  return slot;
}

std::optional<std::size_t> LoopFinder::Places::find(std::uint64_t key) const {
  const std::size_t found = slots_.empty() ? 0 : slots_[slot_of(key)].second;
  return found == 0 ? std::nullopt : std::optional(found - 1);
}

void LoopFinder::Places::set(std::uint64_t key, std::size_t place) {
  if (2 * count_ >= slots_.size()) {
    for (const auto& old :
         std::exchange(slots_, decltype(slots_)(std::max<std::size_t>(4 * slots_.size(), 256)))) {
      if (old.second != 0) slots_[slot_of(old.first)] = old;
    }
  }
  auto& slot = slots_[slot_of(key)];
  count_ += slot.second == 0 ? 1 : 0;
  slot = {key, place + 1};
}

bool LoopFinder::is_turn_over(const Event& event) {
  if (event.phase == Phase::Recomputation) {
    return backward_end_ > 0 && backward_end_ == marks_.size() &&
           runtime::engine().target().checkpoints == targets::Checkpoints::Cuts;
  }
  if (event.phase == Phase::Backward || event.phase == Phase::Optimizer) return false;
  if (turn.length > 0 && marks_.size() == turn.length && hash_ == turn.hash) return true;
  if (marks_.size() < turn.length) return false;
  turn.length = 0;
  if (marks_.empty() || (backward_end_ == 0 && !may_need_cut(event.phase))) return false;

  update_last_seen();
  for (const std::uint64_t value : event.reads) {
    const auto seen = last_seen_.find(read_key(token_of(event), value));
    if (seen && (starts_next_batch(*seen, event.phase) || repeats_since(*seen))) return true;
  }
  const auto seen = last_seen_.find(key_of_ops_before(marks_.size()));
  return seen && repeats_since(*seen);
}

bool LoopFinder::may_need_cut(Phase phase) const {
  const std::int64_t uploaded = lane().uploaded_bytes - marks_.front().uploaded_bytes;
  const bool is_recurrence = phase == Phase::Tracked && uploaded == 0;
  return uploaded >= kUploadedBytes ||
         (marks_.size() >= next_read_ &&
          *lane().nodes >= (is_recurrence ? kPendingWithGradients : kPendingWithWeights));
}

void LoopFinder::clear() {
  LoopFinder next;
  next.marks_ = std::move(marks_);
  next.reads_ = std::move(reads_);
  next.marks_.clear();
  next.reads_.clear();
  *this = std::move(next);
}

void LoopFinder::note_read() {
  const std::int64_t left = *lane().nodes;
  // If nothing piles up, the reads are all the cuts that the loop needs.
  if (left <= left_by_read_ && left < kPendingWithWeights && turn.length == 0) {
    const std::size_t length = std::min(marks_.size(), kLongestWait);
    clear();
    next_read_ = length;
  }
  left_by_read_ = left;
}

void LoopFinder::add(const Event& event) {
  if (marks_.size() >= kLongestLog) clear();
  marks_.push_back(now());
  if (event.phase == Phase::Untracked || event.phase == Phase::Tracked)
    marks_.back().token = token_of(event);
  reads_.insert(reads_.end(), event.reads.begin(), event.reads.end());
  hash_ = hash_ * kBase + token_of(event);
  if (event.phase == Phase::Tracked) ++tracked_ops_;
  if (event.phase == Phase::Backward) backward_end_ = marks_.size();
}

void LoopFinder::update_last_seen() {
  for (; seen_ops_ < marks_.size(); ++seen_ops_) {
    const Mark& mark = marks_[seen_ops_];
    if (!mark.token) continue;
    last_seen_.set(key_of_ops_before(seen_ops_), seen_ops_);
    const std::size_t end =
        seen_ops_ + 1 < marks_.size() ? marks_[seen_ops_ + 1].reads : reads_.size();
    for (std::size_t read = mark.reads; read < end; ++read)
      last_seen_.set(read_key(*mark.token, reads_[read]), seen_ops_);
  }
}

LoopFinder::Mark LoopFinder::now() const {
  const Lane& own = lane();
  return {hash_, *own.nodes, own.uploaded_bytes, next_value_id(), reads_.size(), tracked_ops_};
}

std::uint64_t LoopFinder::hash_of(std::size_t start, std::size_t end) const {
  const auto before = [&](std::size_t op) { return op < marks_.size() ? marks_[op].hash : hash_; };
  return before(end) - before(start) * base_to_the(end - start);
}

std::uint64_t LoopFinder::key_of_ops_before(std::size_t end) const {
  return hash_of(end - std::min(end, kRecentOps), end);
}

/// Gradient accumulation: a forward pass begins again while a backward pass is pending.
bool LoopFinder::starts_next_batch(std::size_t start, Phase phase) const {
  return phase == Phase::Tracked && start < backward_end_ &&
         *lane().nodes > marks_[start].pending_nodes + 1;
}

bool LoopFinder::repeats_since(std::size_t start) {
  const std::size_t end = marks_.size();
  const std::size_t period = end - start;
  const std::size_t length = (kShortestProgram + period - 1) / period * period;
  if (length + period > end) return false;
  const Mark& first = marks_[start - period];
  const Mark& second = marks_[start];
  const Mark last = now();

  // A loop that reads its results, or drops them, needs no help.
  if (first.pending_nodes >= second.pending_nodes || second.pending_nodes >= last.pending_nodes ||
      hash_of(end - length, end) != hash_of(start - length, start)) {
    return false;
  }
  const bool holds_much =
      last.uploaded_bytes - marks_[end - length - period].uploaded_bytes >= kUploadedBytes;
  const bool is_recurrence =
      last.tracked_ops > second.tracked_ops && last.uploaded_bytes == second.uploaded_bytes;
  const std::int64_t least = is_recurrence ? kPendingWithGradients : kPendingWithWeights;
  if ((last.pending_nodes < least && !holds_much) || end < retry_at_[period]) return false;

  // The turns of a loop read the same weights. The layers of a model each read their own.
  const auto reads = [&](const Mark& from, const Mark& to) {
    const std::span part = std::span(reads_).subspan(from.reads, to.reads - from.reads);
    return std::unordered_set<std::uint64_t>(part.begin(), part.end());
  };
  const std::unordered_set<std::uint64_t> before = reads(first, second);
  std::int64_t shared = 0;
  std::int64_t own = 0;
  for (const std::uint64_t value : reads(second, last)) {
    if (value < first.next_id) ++(before.contains(value) ? shared : own);
  }
  // So do the turns of a loop over gradients, such as clipping, which belongs to its step.
  const bool is_over_parts = own > 0 && (own >= shared || backward_end_ > 0);
  if (is_over_parts ||
      (shared == 0 && last.pending_nodes < kPendingWithoutWeights && !holds_much)) {
    retry_at_[period] = end + period;
    return false;
  }
  turn.length = length;
  turn.hash = hash_of(end - length, end);
  return true;
}

}  // namespace wholeop::trace
