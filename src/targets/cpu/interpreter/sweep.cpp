#include "targets/cpu/interpreter/sweep.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "targets/cpu/interpreter/threads.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {

void Sweep::make_room(std::int64_t count) {
  constexpr std::size_t kMostOps = 16;
  if (count != count_ || waiting_.size() == kMostOps) finish();
  count_ = count;
}

Array Sweep::memory_for(const ir::Type& type) {
  const auto found =
      std::ranges::find_if(dead_, [&](const Array& each) { return claim_whole(each, type); });
  if (found == dead_.end()) return allocate(type);
  Array free = std::move(*found);
  dead_.erase(found);
  return free;
}

void Sweep::keep(Arrays& arrays) {
  for (; !arrays.empty(); arrays.pop_back()) {
    if (arrays.back().memory && arrays.back().memory.use_count() == 1)
      dead_.push_back(std::move(arrays.back()));
  }
}

void Sweep::run() {
  constexpr std::int64_t kBlock = 1024;
  constexpr std::int64_t kLeastShare = 16384;
  const auto apply = kernels::active_loops().apply;
  // ATen shares ops from the same sizes on. A forked child whose parent had used threads would wait
  // for them for ever, and must get as far as it does in eager.
  const bool is_long =
      std::ranges::any_of(waiting_, kernels::has_exponential, &kernels::Elementwise::formula);
  const std::int64_t most = !is_long && count_ < 2 * kLeastShare
                                ? 1
                                : count_ * (std::ssize(waiting_) + (is_long ? 2 : 0)) / kLeastShare;
  // With equal shares, each thread tends to read what it wrote in the sweep before.
  const auto shares = std::clamp<std::int64_t>(most, 1, at::get_num_threads());
  for_each_chunk(count_, kernels::round_up(kernels::divide_up(count_, shares), kBlock),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (; begin < end; begin += kBlock) {
                     for (const kernels::Elementwise& work : waiting_)
                       apply(work, begin, std::min(end, begin + kBlock));
                   }
                 });
  waiting_.clear();
  dead_.clear();
}

}  // namespace wholeop::interpreter
