#include "targets/cpu/interpreter/threads.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

/// The most that have worked for the calling thread at once, in the runs between its last wakings.
thread_local std::int64_t recent_threads = 0;
thread_local bool has_woken = false;

}  // namespace

// at::parallel_for would need OpenMP at build time, and might then bring a second runtime. An
// iterator's loop is libtorch's own.
void on_threads(std::int64_t count, const std::function<void()>& work) {
  thread_local std::unordered_map<std::int64_t, at::TensorIterator> iterators;
  const auto [found, is_new] = iterators.try_emplace(count);
  if (is_new) {
    const at::Tensor turns = at::detail::empty_cpu({count}, at::kByte);
    found->second = at::TensorIteratorConfig().add_owned_const_input(turns).build();
  }
  recent_threads = std::max(recent_threads, count);
  found->second.for_each([&](char**, const std::int64_t*, std::int64_t, std::int64_t) { work(); },
                         /*grain_size=*/1);
}

void for_each_chunk(std::int64_t count, std::int64_t grain,
                    const std::function<void(std::int64_t, std::int64_t)>& body) {
  std::atomic<std::int64_t> claimed = 0;
  const auto work = [&, mode = kernels::float_mode()] {
    const kernels::InFloatMode callers(mode);
    for (auto begin = claimed.fetch_add(grain); begin < count; begin = claimed.fetch_add(grain))
      body(begin, std::min(count, begin + grain));
  };
  const auto threads = std::min<std::int64_t>(at::get_num_threads(), (count + grain - 1) / grain);
  if (threads <= 1) return work();
  on_threads(threads, work);
}

void forget_threads() {
  if (std::exchange(has_woken, false)) recent_threads = 0;
}

void wake_threads() {
  has_woken = true;
  const auto wake = kernels::active_loops().wake;
  recent_threads > 1 ? on_threads(recent_threads, wake) : wake();
}

}  // namespace wholeop::interpreter
