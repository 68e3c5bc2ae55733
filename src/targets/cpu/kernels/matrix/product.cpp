#include "targets/cpu/kernels/matrix/product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <optional>
#include <thread>
#include <vector>

#include "targets/cpu/kernels/matrix/schedule.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

/// The rows that are multiplied while the right operand is packed.
constexpr std::int64_t kLead = kStripHeight;
/// A task of up to this height is all lead. One short strip would end before the next task's
/// operands have been asked for.
constexpr std::int64_t kTallestLead = kLead * 3 / 2;
/// The columns that are packed at a time. Memory delivers long runs faster than short ones.
constexpr std::int64_t kBand = 192;

struct Job : Schedule {
  const Product& product;
  /// The last batch may have less than the others.
  std::int64_t last_depth = product.depth;
  std::int64_t strip =
      unit == Unit::Amx || product.left.column_stride != 1 ? kStripHeight : kStripHeight / 2;
  std::int64_t down = divide_up(product.rows, height);
  std::int64_t across = divide_up(product.columns, width);
  std::int64_t steps = divide_up(product.depth, step);
  std::int64_t sums_stride = round_up(width, 32) + 16;
  /// The sums are the result, once the tiles have added the bias and the addend.
  bool is_direct = !product.finish && product.holds_sums() && !product.bias.is_half &&
                   !product.addend.is_half &&
                   (unit != Unit::Amx || (!product.bias && !product.addend));
  /// The tiles store the result themselves, as bfloat16.
  bool rounds = !product.finish && !product.holds_sums() && !product.addend && unit != Unit::Amx;
};

/// One thread owns a task, but any may take its strips. Cores seldom run equally fast, and a thread
/// that has finished would otherwise wait for up to a whole task.
class Task {
 public:
  void locate(const Job& job, std::int64_t index) {
    const Product& p = job.product;
    j_ = &job;
    batch_ = index / (job.down * job.across);
    top_ = index % job.down * job.height;
    column_ = index / job.down % job.across * job.width;
    height_ = std::min(job.height, p.rows - top_);
    width_ = std::min(job.width, p.columns - column_);
    depth_ = batch_ + 1 < p.batches ? p.depth : job.last_depth;
    lead_ = height_ <= kTallestLead ? height_ : kLead;
    strips_ = divide_up(height_ - lead_, job.strip);
    offered_ = taken_ = finished_ = 0;
  }

  /// `sums` has room for the whole rectangle, if the result cannot hold them and there are steps.
  /// `next` gives the task that this thread does afterwards, or null. It is called near the end.
  void own(float* right, float* sums, float* memory, const auto& next) {
    sums_ = sums;
    for (std::int64_t step = 0; step < j_->steps; ++step) {
      const auto announce_end = [&](Ahead& ahead) {
        if (step + 1 < j_->steps) return announce_start(ahead, step + 1);
        if (const Task* const task = next()) task->announce_start(ahead, 0);
      };
      begin_step(step, right, memory, announce_end);
      offered_ += strips_;
      take_strips(memory, announce_end);
      while (finished_ < offered_) std::this_thread::yield();
    }
  }

  void take_strips(float* memory, const auto& announce_end) {
    for (std::int64_t next = taken_; next < offered_; next = taken_) {
      if (!taken_.compare_exchange_strong(next, next + 1)) continue;
      const std::int64_t step = next / strips_;
      const std::int64_t row = lead_ + next % strips_ * j_->strip;
      const std::int64_t height = std::min(j_->strip, height_ - row);
      Ahead ahead;
      row + height < height_ ? announce_strip(ahead, step, row + height) : announce_end(ahead);
      const Sums sums = sums_of(step, row, memory);
      const Left left = as_left(j_->unit, left_of(step, row), height, depth_of(step), memory);
      multiply_at(step, row, 0, left, panels_, width_, sums, ahead);
      finish(step, row, height, sums);
      ++finished_;
    }
  }

  [[nodiscard]] bool has_strips_left() const { return taken_ < j_->steps * strips_; }

 private:
  [[nodiscard]] std::int64_t depth_of(std::int64_t step) const {
    return std::min(j_->step, depth_ - step * j_->step);
  }

  [[nodiscard]] Matrix left_of(std::int64_t step, std::int64_t row) const {
    Matrix source = j_->product.left.from(top_ + row, step * j_->step);
    source.data = source.data + batch_ * j_->product.left_batch_stride;
    return source;
  }

  [[nodiscard]] Matrix right_of(std::int64_t step, std::int64_t column) const {
    Matrix source = j_->product.right.from(step * j_->step, column_ + column);
    source.data = source.data + batch_ * j_->product.right_batch_stride;
    return source;
  }

  [[nodiscard]] std::int64_t place_of(std::int64_t row) const {
    return (batch_ * j_->product.rows + top_ + row) * j_->product.result_stride + column_;
  }
  [[nodiscard]] Output target_of(std::int64_t row) const {
    return j_->product.result + place_of(row);
  }

  [[nodiscard]] Sums sums_of(std::int64_t step, std::int64_t row, float* memory) const {
    const Product& p = j_->product;
    const bool accumulates = p.accumulates || step > 0;
    if (j_->is_direct && step + 1 == j_->steps) {
      return {.data = target_of(row).floats(),
              .stride = p.result_stride,
              .accumulates = accumulates,
              .bias = (p.bias + column_).floats(),
              .addend = (p.addend + place_of(row)).floats()};
    }
    if (p.holds_sums()) return {target_of(row).floats(), p.result_stride, accumulates};
    return {j_->steps > 1 ? sums_ + row * j_->sums_stride
                          : memory + left_size(j_->unit, kTallestLead, j_->step),
            j_->sums_stride, accumulates};
  }

  void multiply_at(std::int64_t step, std::int64_t row, std::int64_t column, const Left& left,
                   const Right& right, std::int64_t width, const Sums& sums, Ahead& ahead) const {
    if (step + 1 < j_->steps || !j_->rounds) return multiply(left, right, width, sums, ahead);
    const Product& p = j_->product;
    const Halves result{target_of(row).halves(), p.result_stride, p.bias + column_};
    multiply(left, right, width, sums, result.from(0, column), ahead);
  }

  void announce_strip(Ahead& ahead, std::int64_t step, std::int64_t row) const {
    const std::int64_t height = std::min(j_->strip, height_ - row);
    left_of(step, row).announce(ahead, height, depth_of(step));
    if (step + 1 == j_->steps)
      ahead.add(j_->product.addend + place_of(row), j_->product.result_stride, height, width_);
  }

  void announce_band(Ahead& ahead, std::int64_t step, std::int64_t column) const {
    right_of(step, column).announce(ahead, depth_of(step), std::min(kBand, width_ - column));
  }

  void announce_start(Ahead& ahead, std::int64_t step) const {
    announce_band(ahead, step, 0);
    left_of(step, 0).announce(ahead, lead_, depth_of(step));
  }

  /// Packs the right operand a band at a time. The leading rows are multiplied by each band while
  /// the next is on its way from memory.
  void begin_step(std::int64_t step, float* right, float* memory, const auto& announce_end) {
    const Unit unit = j_->unit;
    const std::int64_t depth = depth_of(step);
    const Left left = as_left(unit, left_of(step, 0), lead_, depth, memory);
    const Sums sums = sums_of(step, 0, memory);
    const auto plain = as_plain_right(unit, right_of(step, 0), depth, width_, height_);
    for (std::int64_t column = 0; column < width_; column += kBand) {
      const std::int64_t width = std::min(kBand, width_ - column);
      const Right band = plain ? plain->from(column)
                               : as_right(unit, right_of(step, column), depth, width,
                                          right + right_size(unit, depth, column));
      Ahead ahead;
      if (column + width < width_) {
        announce_band(ahead, step, column + width);
      } else {
        strips_ > 0 ? announce_strip(ahead, step, lead_) : announce_end(ahead);
      }
      multiply_at(step, 0, column, left, band, width, sums.from(0, column), ahead);
      panels_ = plain.value_or(Right{right, band.depth, width_});
    }
    finish(step, 0, lead_, sums);
  }

  void finish(std::int64_t step, std::int64_t row, std::int64_t height, const Sums& sums) const {
    const Product& p = j_->product;
    if (step + 1 < j_->steps || j_->is_direct || j_->rounds) return;
    for (std::int64_t line = 0; line < height; ++line) {
      p.store({batch_, top_ + row + line, column_, width_, sums.data + line * sums.stride,
               target_of(row + line)});
    }
  }

  const Job* j_ = nullptr;
  std::int64_t batch_ = 0;
  std::int64_t top_ = 0;
  std::int64_t column_ = 0;
  std::int64_t height_ = 0;
  std::int64_t width_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t lead_ = 0;
  std::int64_t strips_ = 0;
  // These two change only while no strip is on offer or in hand.
  Right panels_{};
  float* sums_ = nullptr;
  // Strips are counted through all the steps.
  std::atomic<std::int64_t> offered_ = 0;
  std::atomic<std::int64_t> taken_ = 0;
  std::atomic<std::int64_t> finished_ = 0;
};

void run_tasks(const Threads& team, const Job& job) {
  const std::int64_t count = job.product.batches * job.down * job.across;
  const std::int64_t grain =
      divide_up(kLeastWork / 2, work_of(job.height, job.product.depth, job.width));
  const std::int64_t sums_size = job.product.holds_sums() ? 0 : job.sums_stride;

  // Only the last tasks are shared. A thread claims a task once it has its memory, and helps once
  // all are claimed, so it never waits for an owner that has not started or has failed.
  std::vector<Task> last(job.threads > 1 ? std::min(job.threads, count) : 0);
  const std::int64_t first_shared = count - std::ssize(last);
  for (std::int64_t i = 0; i < std::ssize(last); ++i) last[i].locate(job, first_shared + i);
  std::atomic<std::int64_t> claimed = 0;
  team.parallel_for(job.threads, 1, [&](auto /*begin*/, auto /*end*/) {
    // Each part is a whole number of cache lines.
    const auto strip_size = left_size(job.unit, kTallestLead, job.step) + kTallestLead * sums_size;
    const auto packed_size = round_up(right_size(job.unit, job.step, job.width), 16);
    const Buffer memory(strip_size + packed_size + (job.steps > 1 ? job.height * sums_size : 0));
    float* const strip = memory.data();
    float* const right = strip + strip_size;

    std::array<Task, 2> alone;
    std::int64_t index = 0;
    std::int64_t end = 0;
    std::size_t turn = 0;
    const auto claim = [&]() -> Task* {
      if (++index >= end) {
        index = claimed.fetch_add(grain);
        end = std::min(count, index + grain);
      }
      if (index >= first_shared) return index < count ? &last[index - first_shared] : nullptr;
      Task& task = alone.at(++turn % 2);
      task.locate(job, index);
      return &task;
    };
    for (Task* task = claim(); task != nullptr;) {
      std::optional<Task*> following;
      const auto next = [&] { return following ? *following : following.emplace(claim()); };
      // With one task for each thread, claiming early would take that of a thread that is late.
      task->own(right, right + packed_size, strip,
                [&] { return count > job.threads ? next() : nullptr; });
      task = next();
    }
    while (std::ranges::any_of(last, &Task::has_strips_left)) {
      for (Task& other : last) other.take_strips(strip, [](Ahead& /*ahead*/) {});
      std::this_thread::yield();
    }
  });
}

/// Adds the steps' sums in the order in which one task would.
void run_steps_apart(const Threads& team, const Product& product, const Schedule& schedule) {
  const std::int64_t steps = divide_up(product.depth, schedule.step);
  const std::int64_t stride = round_up(product.columns, 16);
  const Buffer memory(steps * product.rows * stride);
  Product parts{product.left,    product.right, product.rows, schedule.step,
                product.columns, memory.data(), stride};
  parts.batches = steps;
  parts.left_batch_stride = schedule.step * product.left.column_stride;
  parts.right_batch_stride = schedule.step * product.right.row_stride;
  run_tasks(team, {schedule, parts, product.depth - (steps - 1) * schedule.step});

  team.parallel_for(product.rows, grain_for(steps * stride), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      float* const sums = memory.data() + row * stride;
      const Output target = product.result + row * product.result_stride;
      simd::for_each(0, product.columns, [&](auto at) {
        auto total = product.accumulates ? at.load(sums) + at.load(target) : at.load(sums);
        for (std::int64_t step = 1; step < steps; ++step)
          total = total + at.load(sums + step * product.rows * stride);
        at.store(sums, total);
      });
      product.store({0, row, 0, product.columns, sums, target});
    }
  });
}

/// The floats of a right operand that is packed on the stack.
constexpr std::int64_t kSmallRight = 8192;

/// Whether it is one step for one thread, on operands that fit in the nearest caches.
bool is_small(const Product& p) {
  return p.depth <= kLongestStep && work_of(p.rows, p.depth, p.columns) < 2 * kLeastWork &&
         p.rows * p.depth <= 4 * kSmallRight &&
         right_size(Unit::Float32, p.depth, p.columns) <= kSmallRight && p.is_plain();
}

void compute_small(const Product& p) {
  constexpr Unit kUnit = Unit::Float32;
  alignas(64) std::array<float, kSmallRight> memory;
  const std::optional<Right> plain = as_plain_right(kUnit, p.right, p.depth, p.columns);
  multiply(as_cached_left(kUnit, p.left, p.rows, p.depth, nullptr),
           plain ? *plain : as_right(kUnit, p.right, p.depth, p.columns, memory.data()), p.columns,
           {.data = p.result.floats(),
            .stride = p.result_stride,
            .are_cached = true,
            .bias = p.bias.floats(),
            .addend = p.addend.floats()});
}

}  // namespace

void Product::store(const Segment& segment) const {
  const Input biases = bias + segment.column;
  const Input addends =
      addend + ((segment.batch * rows + segment.row) * result_stride + segment.column);
  const Output target = finish ? segment.sums : segment.target;
  if (biases || addends || !finish) {
    simd::for_each(0, segment.count, [=, sums = segment.sums](auto at) {
      auto value = at.load(sums);
      if (biases) value = value + at.load(biases);
      at.store(target, addends ? value + at.load(addends) : value);
    });
  }
  if (finish) finish(segment);
}

void compute(const Threads& threads, const Product& product) {
  if (is_small(product)) return compute_small(product);
  const Schedule schedule = schedule_for(product, threads.threads());
  schedule.splits_depth ? run_steps_apart(threads, product, schedule)
                        : run_tasks(threads, {schedule, product});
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
