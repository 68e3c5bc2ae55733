#include "kernels/matrix/product.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "kernels/simd/loops.h"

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

/// A task is a rectangle of the result. It packs its own part of the right operand, so that threads
/// share nothing and never wait for one another.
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
  for (std::int64_t panels = widest; panels > 0; --panels) {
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

class Worker {
 public:
  Worker(const Product& product, Unit unit, std::int64_t step, Tasks tasks)
      : product_(product),
        unit_(unit),
        step_(step),
        left_(left_size(unit, std::min(tasks.height, kStripHeight), step)),
        right_(right_size(unit, step, tasks.width)),
        keeps_all_rows_(product.depth > step),
        sums_stride_(round_up(tasks.width, 32) + 16),
        sums_(product.result.is_half
                  ? (keeps_all_rows_ ? tasks.height : kStripHeight) * sums_stride_
                  : 0) {}

  void run(std::int64_t batch, std::int64_t top, std::int64_t bottom, std::int64_t column,
           std::int64_t width) const {
    const Product& p = product_;
    Matrix left = p.left;
    Matrix right = p.right;
    left.data = left.data + batch * p.left_batch_stride;
    right.data = right.data + batch * p.right_batch_stride;
    for (std::int64_t done = 0; done < p.depth; done += step_) {
      const std::int64_t depth = std::min(step_, p.depth - done);
      const Right panels = as_right(unit_, right.from(done, column), depth, width, right_.data());
      for (std::int64_t row = top; row < bottom; row += kStripHeight) {
        const std::int64_t height = std::min(kStripHeight, bottom - row);
        const Output target = p.result + ((batch * p.rows + row) * p.result_stride + column);
        Sums sums{target.floats(), p.result_stride, p.accumulates || done > 0};
        if (target.is_half) {
          sums.data = sums_.data() + (keeps_all_rows_ ? row - top : 0) * sums_stride_;
          sums.stride = sums_stride_;
        }
        multiply(as_left(unit_, left.from(row, done), height, depth, left_.data()), panels, width,
                 sums);
        if (done + depth < p.depth || (!p.finish && !target.is_half)) continue;
        for (std::int64_t line = 0; line < height; ++line) {
          const Segment segment{batch,
                                row + line,
                                column,
                                width,
                                sums.data + line * sums.stride,
                                target + line * p.result_stride};
          p.finish ? p.finish(segment) : simd::copy(segment.sums, width, segment.target);
        }
      }
    }
  }

 private:
  const Product& product_;
  Unit unit_;
  std::int64_t step_;
  Buffer left_;
  Buffer right_;
  bool keeps_all_rows_;
  std::int64_t sums_stride_;
  Buffer sums_;
};

}  // namespace

void compute(const Call& call, const Product& product) {
  // Handing work to another thread takes about as long as this many multiplications.
  constexpr std::int64_t kLeastWork = 1U << 20U;
  const Unit unit = unit_for(product.left.data.is_half && product.right.data.is_half);
  const std::int64_t step = depth_step(unit, product.depth);
  // Packing, not multiplying, is the work of a thin product.
  const std::int64_t work = (product.rows + 16) * (product.columns + 16) * product.depth;
  const std::int64_t threads =
      std::clamp<std::int64_t>(product.batches * work / kLeastWork, 1, call.threads());
  const Tasks tasks = divide(product, unit == Unit::Float32 ? step : divide_up(step, 2), threads);
  const std::int64_t down = divide_up(product.rows, tasks.height);
  const std::int64_t across = divide_up(product.columns, tasks.width);
  const std::int64_t count = product.batches * down * across;
  const std::int64_t grain =
      threads == 1 ? count : divide_up(kLeastWork / 2, divide_up(work, down * across));

  call.parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    const Worker worker(product, unit, step, tasks);
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t top = task % down * tasks.height;
      const std::int64_t column = task / down % across * tasks.width;
      worker.run(task / (down * across), top, std::min(product.rows, top + tasks.height), column,
                 std::min(tasks.width, product.columns - column));
    }
  });
}

}  // namespace wholeop::kernels::matrix
