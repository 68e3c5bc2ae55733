#include "targets/cpu/kernels/matrix/product.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <numeric>
#include <thread>
#include <vector>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

/// The largest right operand, in words: three quarters of a core's own cache.
std::int64_t cached_words() {
  static const std::int64_t words = [] {
    constexpr std::int64_t kKibibyte = 1024;
    std::int64_t bytes = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp(bytes > 0 ? bytes : 512 * kKibibyte, 256 * kKibibyte, 2048 * kKibibyte) * 3 /
           4 / 4;
  }();
  return words;
}

/// Cuts `depth` into equal parts that suit the first-level cache, and gives their size.
std::int64_t depth_step(Unit unit, std::int64_t depth) {
  const std::int64_t most = unit == Unit::Float32 ? 512 : 1024;
  return std::min(depth, round_up(divide_up(depth, divide_up(depth, most)), 32));
}

/// A task is a rectangle of the result. It packs its own part of the right operand, a step of the
/// depth at a time, and multiplies that by one strip of rows after another.
struct Tasks {
  std::int64_t height;
  std::int64_t width;
};

/// The rectangle with which the slowest thread should finish first.
Tasks divide(const Product& product, std::int64_t step_words, std::int64_t threads) {
  // Copying an element, or reading it from far away, costs about as much as this many of its uses.
  constexpr std::int64_t kRightCost = 24;
  const std::int64_t left_cost = product.left.column_stride == 1 ? 6 : 18;
  // Bounds the sums that a task holds for a result in bfloat16.
  constexpr std::int64_t kTallest = 22 * kStripHeight;

  const std::int64_t widest =
      std::clamp<std::int64_t>(cached_words() / step_words / kPanelWidth, 1, 1024 / kPanelWidth);
  const std::int64_t fewest = product.result.is_half ? divide_up(product.rows, kTallest) : 1;
  Tasks best{};
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (auto panels = std::min(widest, divide_up(product.columns, kPanelWidth)); panels > 0;
       --panels) {
    const std::int64_t width = std::min(panels * kPanelWidth, product.columns);
    for (std::int64_t cuts = fewest; cuts < fewest + threads; ++cuts) {
      const std::int64_t height =
          std::min(round_up(divide_up(product.rows, cuts), 32), product.rows);
      const std::int64_t count =
          product.batches * divide_up(product.rows, height) * divide_up(product.columns, width);
      const std::int64_t cost =
          divide_up(count, threads) * (height * width + kRightCost * width + left_cost * height);
      if (cost >= least) continue;
      least = cost;
      best = {height, width};
    }
  }
  return best;
}

struct Schedule {
  const Product& product;
  Unit unit;
  std::int64_t step;
  std::int64_t strip;
  Tasks tasks;
  std::int64_t down = divide_up(product.rows, tasks.height);
  std::int64_t across = divide_up(product.columns, tasks.width);
  std::int64_t steps = divide_up(product.depth, step);
  std::int64_t sums_stride = round_up(tasks.width, 32) + 16;
};

/// One thread owns a task, but any may take its strips. Cores seldom run equally fast, and a thread
/// that has finished would otherwise wait for up to a whole task.
class Task {
 public:
  void locate(const Schedule& schedule, std::int64_t index) {
    const Product& p = schedule.product;
    s_ = &schedule;
    batch_ = index / (schedule.down * schedule.across);
    top_ = index % schedule.down * schedule.tasks.height;
    column_ = index / schedule.down % schedule.across * schedule.tasks.width;
    height_ = std::min(schedule.tasks.height, p.rows - top_);
    width_ = std::min(schedule.tasks.width, p.columns - column_);
    strips_ = divide_up(height_, schedule.strip);
  }

  /// `sums` has room for the whole rectangle, if the result cannot hold them and there are steps.
  void own(float* right, float* sums, float* strip_memory) {
    const Product& p = s_->product;
    sums_ = sums;
    for (std::int64_t step = 0; step < s_->steps; ++step) {
      Matrix source = p.right.from(step * s_->step, column_);
      source.data = source.data + batch_ * p.right_batch_stride;
      panels_ = as_right(s_->unit, source, depth_of(step), width_, right);
      offered_ += strips_;
      take_strips(strip_memory);
      while (finished_ < offered_) std::this_thread::yield();
    }
  }

  void take_strips(float* strip_memory) {
    for (std::int64_t next = taken_; next < offered_; next = taken_) {
      if (!taken_.compare_exchange_strong(next, next + 1)) continue;
      multiply_strip(next / strips_, next % strips_ * s_->strip, strip_memory);
      ++finished_;
    }
  }

  [[nodiscard]] bool has_strips_left() const { return taken_ < s_->steps * strips_; }

 private:
  [[nodiscard]] std::int64_t depth_of(std::int64_t step) const {
    return std::min(s_->step, s_->product.depth - step * s_->step);
  }

  void multiply_strip(std::int64_t step, std::int64_t row, float* memory) const {
    const Product& p = s_->product;
    const std::int64_t height = std::min(s_->strip, height_ - row);
    const Output target = p.result + ((batch_ * p.rows + top_ + row) * p.result_stride + column_);
    Sums sums{target.floats(), p.result_stride, p.accumulates || step > 0};
    if (target.is_half) {
      sums.data = s_->steps > 1 ? sums_ + row * s_->sums_stride
                                : memory + left_size(s_->unit, s_->strip, s_->step);
      sums.stride = s_->sums_stride;
    }
    Matrix source = p.left.from(top_ + row, step * s_->step);
    source.data = source.data + batch_ * p.left_batch_stride;
    multiply(as_left(s_->unit, source, height, depth_of(step), memory), panels_, width_, sums);
    if (step + 1 < s_->steps || (!p.finish && !target.is_half)) return;
    for (std::int64_t line = 0; line < height; ++line) {
      p.store({batch_, top_ + row + line, column_, width_, sums.data + line * sums.stride,
               target + line * p.result_stride});
    }
  }

  const Schedule* s_ = nullptr;
  std::int64_t batch_ = 0;
  std::int64_t top_ = 0;
  std::int64_t column_ = 0;
  std::int64_t height_ = 0;
  std::int64_t width_ = 0;
  std::int64_t strips_ = 0;
  // These two change only while no strip is on offer or in hand.
  Right panels_{};
  float* sums_ = nullptr;
  // Strips are counted through all the steps.
  std::atomic<std::int64_t> offered_ = 0;
  std::atomic<std::int64_t> taken_ = 0;
  std::atomic<std::int64_t> finished_ = 0;
};

class OneThread final : public Threads {
  [[nodiscard]] std::int64_t threads() const override { return 1; }
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) function(chunk);
  }
};

}  // namespace

void Product::store(const Segment& segment) const {
  finish ? finish(segment) : simd::copy(segment.sums, segment.count, segment.target);
}

void compute(const Threads& team, const Product& product) {
  // Handing work to another thread takes about as long as this many multiplications.
  constexpr std::int64_t kLeastWork = 1U << 20U;
  const Unit unit = unit_for(product.left.data.is_half && product.right.data.is_half);
  const std::int64_t step = depth_step(unit, product.depth);
  // Packing, not multiplying, is the work of a thin product.
  const std::int64_t work = (product.rows + 16) * (product.columns + 16) * product.depth;
  const std::int64_t threads =
      std::clamp<std::int64_t>(product.batches * work / kLeastWork, 1, team.threads());
  const Schedule schedule{
      product, unit, step, unit == Unit::Amx ? kStripHeight : kStripHeight / 2,
      divide(product, unit == Unit::Float32 ? step : divide_up(step, 2), threads)};
  const std::int64_t count = product.batches * schedule.down * schedule.across;
  const std::int64_t grain =
      divide_up(kLeastWork / 2, divide_up(work, schedule.down * schedule.across));
  const std::int64_t sums_size = product.result.is_half ? schedule.sums_stride : 0;

  // Only the last tasks are shared. A thread claims a task once it has its memory, and helps once
  // all are claimed, so it never waits for an owner that has not started or has failed.
  std::vector<Task> last(threads > 1 ? std::min(threads, count) : 0);
  const std::int64_t first_shared = count - std::ssize(last);
  for (std::int64_t i = 0; i < std::ssize(last); ++i) last[i].locate(schedule, first_shared + i);
  std::atomic<std::int64_t> claimed = 0;
  team.parallel_for(threads, 1, [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
    // Each part is a whole number of cache lines.
    const auto strip_size = left_size(unit, schedule.strip, step) + schedule.strip * sums_size;
    const auto packed_size = round_up(right_size(unit, step, schedule.tasks.width), 16);
    const Buffer memory(strip_size + packed_size +
                        (schedule.steps > 1 ? schedule.tasks.height * sums_size : 0));
    float* const strip = memory.data();
    float* const right = strip + strip_size;
    for (auto begin = claimed.fetch_add(grain); begin < count; begin = claimed.fetch_add(grain)) {
      for (std::int64_t index = begin; index < std::min(count, begin + grain); ++index) {
        Task alone;
        if (index < first_shared) alone.locate(schedule, index);
        (index < first_shared ? alone : last[index - first_shared])
            .own(right, right + packed_size, strip);
      }
    }
    while (std::ranges::any_of(last, &Task::has_strips_left)) {
      for (Task& task : last) task.take_strips(strip);
      std::this_thread::yield();
    }
  });
}

void for_each_group(const Threads& threads, std::span<const std::int64_t> sizes,
                    const std::function<void(const Threads&, std::int64_t)>& body) {
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](std::int64_t group) { return sizes[group]; });
  const std::int64_t most = std::reduce(sizes.begin(), sizes.end()) / (3 * threads.threads());
  auto next = order.begin();
  for (; next != order.end() && sizes[*next] > most; ++next) body(threads, *next);
  threads.parallel_for(order.end() - next, 1,
                       [&](auto place, auto /*end*/) { body(OneThread(), next[place]); });
}

}  // namespace wholeop::kernels::matrix
