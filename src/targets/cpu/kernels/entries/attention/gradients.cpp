#include "targets/cpu/kernels/entries/attention/gradients.h"

#include <cmath>

namespace wholeop::kernels::attention {

void IdleQueries::leave_out(Meeting& block, bool stores) {
  // Making sure that all is finite takes about as long as this many queries do.
  constexpr std::int64_t kFewest = 12;
  const auto is_idle = [&](std::int64_t line) {
    return size_of(block.rows(g_.upstream).from(line, 0), 1, p_.value_width) == 0;
  };
  Span busy{0, block.height};
  while (busy.size() > 0 && is_idle(busy.end - 1)) --busy.end;
  while (busy.size() > 0 && is_idle(busy.begin)) ++busy.begin;
  if (block.height - busy.size() < kFewest || !is_all_finite(block)) return;
  for (std::int64_t line = 0; stores && line < block.height; ++line) {
    if (line >= busy.begin && line < busy.end) continue;
    if (g_.query.data) simd::fill(block.row(g_.query, line), p_.key_width, 0);
    if (g_.sinks) g_.sinks.set(block.number(line), 0);
  }
  block.keep_lines(busy);
}

/// A finite logsumexp vouches for the masks and the weights.
bool IdleQueries::is_all_finite(const Meeting& block) {
  if (!size_of_keys_) {
    const auto [batch, head, row] = block.query(0);
    size_of_keys_ = size_of(p_.key.rows(batch, head / p_.group, 0), p_.keys, p_.key_width) +
                    size_of(p_.value.rows(batch, head / p_.group, 0), p_.keys, p_.value_width);
  }
  return std::isfinite(*size_of_keys_ + size_of(block.rows(p_.query), block.height, p_.key_width) +
                       size_of(block.rows(g_.output), block.height, p_.value_width) +
                       size_of({g_.logsumexp + block.number(0), 0, 1}, 1, block.height));
}

}  // namespace wholeop::kernels::attention
