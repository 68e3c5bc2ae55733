// How the backward pass shares its heads among threads.
//
// A head is one task, unless that would leave many threads idle. Then some tasks find the gradients
// of its keys and others those of its queries. Both compute the weights, which makes seven products
// of five, but each sum keeps its order and so its bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "targets/cpu/kernels/entries/attention/masking.h"

namespace wholeop::kernels::attention {

/// What one task finds for one head.
struct Part {
  Query first;
  std::int64_t end_row;
  /// Whether it finds the gradients of the queries up to there.
  bool gives_queries;
  /// It finds the gradients of these, and of their values.
  Span keys;
};

class Division {
 public:
  Division(const Problem& problem, std::int64_t threads) : p_(problem) {
    const std::int64_t heads = problem.batches * problem.heads;
    if (2 * heads > threads || problem.blocks() == 1) return;
    const std::int64_t wanted = divide_up(2 * threads, heads);
    keys_ = round_up(divide_up(problem.keys, wanted), kKeyTile);
    rows_ = divide_up(problem.blocks(), wanted) * problem.block;
    key_parts_ = divide_up(problem.keys, keys_);
    parts_ = key_parts_ + divide_up(problem.queries, rows_);
  }

  [[nodiscard]] std::int64_t parts() const { return parts_; }

  /// Under a causal mask, the larger of each kind come first.
  [[nodiscard]] Part part(Query head, std::int64_t index) const {
    if (parts_ == 1) return {head, p_.queries, true, {0, p_.keys}};
    if (index < key_parts_)
      return {head, p_.queries, false, {index * keys_, std::min(p_.keys, (index + 1) * keys_)}};
    head.row = (parts_ - 1 - index) * rows_;
    return {head, std::min(p_.queries, head.row + rows_), true, {}};
  }

 private:
  const Problem& p_;
  std::int64_t keys_ = 0;
  std::int64_t rows_ = 0;
  std::int64_t key_parts_ = 0;
  std::int64_t parts_ = 1;
};

}  // namespace wholeop::kernels::attention
