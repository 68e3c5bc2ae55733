// Hands tasks to threads so that each knows its next one early, and can have its operands fetched.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "targets/cpu/kernels/entries/attention/problem.h"

namespace wholeop::kernels::attention {

/// One thread's.
class Tasks {
 public:
  /// Calls `body(tasks)` on each thread that is worth starting.
  static void share(const Call& call, const Problem& problem, std::int64_t count,
                    const auto& body) {
    const std::int64_t grain =
        std::max(grain_for(problem.queries * (problem.keys + 64)), count / (8 * call.threads()));
    const std::int64_t threads = std::min(call.threads(), divide_up(count, grain));
    std::atomic<std::int64_t> claimed = 0;
    call.parallel_for(threads, 1, [&](auto /*begin*/, auto /*end*/) {
      if (claimed < count) body(Tasks(claimed, count, grain, threads));
    });
  }

  /// Nothing once all have been taken.
  std::optional<std::int64_t> take() {
    if (next_ >= end_) claim();
    return next_ < end_ ? std::optional(next_++) : std::nullopt;
  }

  /// What `take` will give, if that can be told. The last ones are left to whoever is free first.
  std::optional<std::int64_t> peek() {
    if (next_ >= end_ && *claimed_ + (threads_ - 1) * grain_ < count_) claim();
    return next_ < end_ ? std::optional(next_) : std::nullopt;
  }

 private:
  Tasks(std::atomic<std::int64_t>& claimed, std::int64_t count, std::int64_t grain,
        std::int64_t threads)
      : claimed_(&claimed), count_(count), grain_(grain), threads_(threads) {}

  void claim() {
    next_ = claimed_->fetch_add(grain_);
    end_ = std::min(count_, next_ + grain_);
  }

  std::atomic<std::int64_t>* claimed_;
  std::int64_t count_;
  std::int64_t grain_;
  std::int64_t threads_;
  std::int64_t next_ = 0;
  std::int64_t end_ = 0;
};

}  // namespace wholeop::kernels::attention
