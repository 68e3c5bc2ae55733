// Ends programs inside loops that never sync, at the same point of each turn, so that they share
// one program and the pending graph stays small. The caller holds the Lock.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ops/catalogue.h"

namespace wholeop::trace {

class LoopFinder {
 public:
  enum class Phase : std::uint8_t {
    Untracked,  ///< No gradient will be taken through it.
    Tracked,
    Backward,
    /// In a backward pass with gradients on: checkpointing, or `create_graph`.
    Recomputation,
    Optimizer,
  };

  /// An op that is about to be recorded.
  struct Event {
    const ops::Entry* entry = nullptr;
    /// The ids of the values in the storages that it reads.
    std::span<const std::uint64_t> reads;
    Phase phase = Phase::Untracked;
  };

  /// Whether to sync before the op.
  bool is_turn_over(const Event& event);
  void add(const Event& event);
  /// After any sync. The log's memory stays, since the next is likely to be as long.
  void clear();
  /// After a read that ran a program.
  void note_read();

  /// A loop that was found: a program's length in ops, and their hash.
  struct Turn {
    std::size_t length = 0;
    std::uint64_t hash = 0;
  };
  Turn turn;

 private:
  /// The state before one op.
  struct Mark {
    std::uint64_t hash = 0;
    std::int64_t pending_nodes = 0;
    std::int64_t uploaded_bytes = 0;
    std::uint64_t next_id = 0;
    std::size_t reads = 0;
    std::size_t tracked_ops = 0;
    /// That of the op, if a turn may begin with it.
    std::optional<std::uint64_t> token;
  };

  /// A map from hashes to places in the log. Each op adds to it, so it allocates nothing for an
  /// entry.
  class Places {
   public:
    [[nodiscard]] std::optional<std::size_t> find(std::uint64_t key) const;
    void set(std::uint64_t key, std::size_t place);

   private:
    /// The slot that has the key, or else the free one that it would take.
    [[nodiscard]] std::size_t slot_of(std::uint64_t key) const;

    /// The place is counted from 1, so that 0 marks a free slot.
    std::vector<std::pair<std::uint64_t, std::size_t>> slots_;
    std::size_t count_ = 0;
  };

  /// Whether enough is pending to look for a loop, with no backward pass in the log.
  [[nodiscard]] bool may_need_cut(Phase phase) const;
  [[nodiscard]] Mark now() const;
  [[nodiscard]] std::uint64_t hash_of(std::size_t start, std::size_t end) const;
  [[nodiscard]] std::uint64_t key_of_ops_before(std::size_t end) const;
  void update_last_seen();
  bool repeats_since(std::size_t start);
  [[nodiscard]] bool starts_next_batch(std::size_t start, Phase phase) const;

  std::vector<Mark> marks_;
  std::vector<std::uint64_t> reads_;
  std::uint64_t hash_ = 0;
  std::size_t tracked_ops_ = 0;
  /// Where an op last read a value, and where a run of ops last ended.
  Places last_seen_;
  /// How many ops it knows of. It is brought up to date only for a search.
  std::size_t seen_ops_ = 0;
  /// For each period that proved to be a stack of layers, where to try it again.
  std::unordered_map<std::size_t, std::size_t> retry_at_;
  std::size_t backward_end_ = 0;
  std::int64_t left_by_read_ = 0;
  /// Until the log is this long, another read is expected, and no turn is looked for.
  std::size_t next_read_ = 0;
};

}  // namespace wholeop::trace
