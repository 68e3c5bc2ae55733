#include "targets/cpu/kernels/matrix/schedule.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace wholeop::kernels::matrix {
namespace {

/// The largest right operand, in words: half of a core's own cache. What is on its way from memory
/// needs the rest.
std::int64_t cached_words() {
  static const std::int64_t words = [] {
    constexpr std::int64_t kKibibyte = 1024;
    std::int64_t bytes = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp(bytes > 0 ? bytes : 512 * kKibibyte, 256 * kKibibyte, 2048 * kKibibyte) / 8;
  }();
  return words;
}

/// Cuts the depth into equal parts that suit the first-level cache, and gives their size.
std::int64_t depth_step(Unit unit, const Product& product) {
  const std::int64_t depth = product.depth;
  if (unit != Unit::Float32 || product.left.column_stride == 1) {
    const std::int64_t most = unit == Unit::Float32 ? kLongestStep : 1024;
    return std::min(depth, round_up(divide_up(depth, divide_up(depth, most)), 32));
  }
  // A transposed left operand is packed again for each task. Shorter steps let a task be wider. If
  // threads share the steps, an even number keeps both of a pair busy.
  const std::int64_t most =
      product.columns > kLongestStep / 2 ? kLongestStep / 2 : kLongestStep * 3 / 4;
  const std::int64_t steps = divide_up(depth, most);
  return std::min(depth, round_up(divide_up(depth, steps > 2 ? round_up(steps, 2) : steps), 8));
}

/// Sets the rectangle with which the slowest thread should finish first, and gives that thread's
/// multiplications for each unit of depth.
std::int64_t choose_rectangle(const Product& product, std::int64_t batches, Schedule& schedule) {
  // Copying an element, or reading it from far away, costs about as much as this many of its uses.
  constexpr std::int64_t kRightCost = 24;
  const std::int64_t left_cost = product.left.column_stride == 1 ? 6 : 18;
  // Bounds the sums that a task holds for a result that cannot.
  constexpr std::int64_t kTallest = 22 * kStripHeight;

  const std::int64_t words = divide_up(schedule.step, schedule.unit == Unit::Float32 ? 1 : 2);
  const std::int64_t widest =
      std::clamp<std::int64_t>(cached_words() / words / kPanelWidth, 1, 1024 / kPanelWidth);
  const std::int64_t fewest = product.holds_sums() ? 1 : divide_up(product.rows, kTallest);
  const std::int64_t most = std::min(fewest + schedule.threads - 1, divide_up(product.rows, 32));
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (auto panels = std::min(widest, divide_up(product.columns, kPanelWidth)); panels > 0;
       --panels) {
    const std::int64_t width = std::min(panels * kPanelWidth, product.columns);
    for (std::int64_t cuts = fewest; cuts <= most; ++cuts) {
      const std::int64_t height =
          std::min(round_up(divide_up(product.rows, cuts), 32), product.rows);
      const std::int64_t count =
          batches * divide_up(product.rows, height) * divide_up(product.columns, width);
      const std::int64_t cost = divide_up(count, schedule.threads) *
                                (height * width + kRightCost * width + left_cost * height);
      if (cost >= least) continue;
      least = cost;
      schedule.height = height;
      schedule.width = width;
    }
  }
  return least;
}

}  // namespace

Schedule schedule_for(const Product& product, std::int64_t threads) {
  const Unit unit = product.unit();
  const std::int64_t work = product.batches * work_of(product.rows, product.depth, product.columns);
  Schedule whole{.unit = unit,
                 .threads = std::clamp<std::int64_t>(work / kLeastWork, 1, threads),
                 .step = depth_step(unit, product)};
  const std::int64_t cost = choose_rectangle(product, product.batches, whole) * product.depth;

  // Storing a step's sum, and reading it on another core, costs about this many multiplications.
  constexpr std::int64_t kSumCost = 64;
  constexpr std::int64_t kMostSums = 1U << 23U;
  const std::int64_t steps = divide_up(product.depth, whole.step);
  const std::int64_t sums = steps * product.rows * product.columns;
  // AMX continues a sum from step to step, so adding them up afterwards would change its last bits.
  if (steps == 1 || product.batches > 1 || sums > kMostSums || unit == Unit::Amx ||
      product.right.places != nullptr)
    return whole;
  Schedule split = whole;
  split.splits_depth = true;
  const std::int64_t split_cost =
      choose_rectangle(product, steps, split) * split.step + kSumCost * sums / split.threads;
  return split_cost < cost ? split : whole;
}

}  // namespace wholeop::kernels::matrix
