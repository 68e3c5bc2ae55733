#include "kernels/matrix/product.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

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

/// One rectangle of the result, over one stretch of the depth.
struct Step {
  std::int64_t batch;
  std::int64_t top;
  std::int64_t height;
  std::int64_t column;
  std::int64_t width;
  std::int64_t done;
  std::int64_t depth;
  /// At the corner of this step.
  Matrix left;
  Matrix right;
};

/// Appends the cache lines of `part` in `parts` of a matrix.
void add_lines(std::vector<const char*>& lines, const Matrix& source, std::int64_t rows, std::int64_t columns, std::int64_t part = 0, std::int64_t parts = 1) {
  if (source.column_stride != 1 && source.row_stride == 1) return add_lines(lines, source.transposed(), columns, rows, part, parts);
  constexpr std::int64_t kLine = 64;
  const std::int64_t bytes = source.data.is_half ? 2 : 4;
  const std::int64_t first = rows * part / parts;
  const std::int64_t last = rows * (part + 1) / parts;
  const std::int64_t in_row = divide_up(columns * bytes, kLine);
  auto line = lines.insert(lines.end(), (last - first) * in_row, nullptr);
  for (std::int64_t row = first; row < last; ++row) {
    const char* start = static_cast<const char*>(source.from(row, 0).data.data);
    for (std::int64_t index = 0; index < in_row; ++index) *line++ = start + index * kLine;
  }
}

class Worker {
 public:
  Worker(const Product& product, Unit unit, std::int64_t step, Tasks tasks)
      : p_(product),
        unit_(unit),
        step_(step),
        tasks_(tasks),
        left_(left_size(unit, std::min(tasks.height, kStripHeight), step)),
        right_(right_size(unit, step, tasks.width)),
        keeps_all_rows_(product.depth > step),
        sums_stride_(round_up(tasks.width, 32) + 16),
        sums_(product.result.is_half ? (keeps_all_rows_ ? tasks.height : kStripHeight) * sums_stride_ : 0) {}

  void run(std::int64_t begin, std::int64_t end) {
    for (std::optional<Step> step = step_at(begin, 0); step;) {
      std::optional<Step> next;
      if (step->done + step_ < p_.depth) {
        next = step_at(begin, step->done + step_);
      } else if (++begin < end) {
        next = step_at(begin, 0);
      }
      take(*step, next);
      step = next;
    }
  }

 private:
  [[nodiscard]] Step step_at(std::int64_t task, std::int64_t done) const {
    const std::int64_t down = divide_up(p_.rows, tasks_.height);
    const std::int64_t across = divide_up(p_.columns, tasks_.width);
    const std::int64_t batch = task / (down * across);
    const std::int64_t top = task % down * tasks_.height;
    const std::int64_t column = task / down % across * tasks_.width;
    Step step{batch, top, std::min(tasks_.height, p_.rows - top), column, std::min(tasks_.width, p_.columns - column),
              done, std::min(step_, p_.depth - done), p_.left.from(top, done), p_.right.from(done, column)};
    step.left.data = step.left.data + batch * p_.left_batch_stride;
    step.right.data = step.right.data + batch * p_.right_batch_stride;
    return step;
  }

  void take(const Step& step, const std::optional<Step>& next) {
    const Right panels = as_right(unit_, step.right, step.depth, step.width, right_.data());
    for (std::int64_t row = 0; row < step.height; row += kStripHeight) {
      const std::int64_t height = std::min(kStripHeight, step.height - row);
      const Output target = p_.result + ((step.batch * p_.rows + step.top + row) * p_.result_stride + step.column);
      Sums sums{target.floats(), p_.result_stride, p_.accumulates || step.done > 0};
      if (target.is_half) {
        sums.data = sums_.data() + (keeps_all_rows_ ? row : 0) * sums_stride_;
        sums.stride = sums_stride_;
      }
      look_ahead(step, row, next);
      multiply(as_left(unit_, step.left.from(row, 0), height, step.depth, left_.data()), panels, step.width, sums, ahead_);
      if (step.done + step.depth < p_.depth || (!p_.finish && !target.is_half)) continue;
      for (std::int64_t line = 0; line < height; ++line) {
        const Segment segment{step.batch, step.top + row + line, step.column, step.width, sums.data + line * sums.stride, target + line * p_.result_stride};
        p_.finish ? p_.finish(segment) : simd::copy(segment.sums, step.width, segment.target);
      }
    }
  }

  /// The next strip of the left operand, and this strip's share of the next right operand.
  void look_ahead(const Step& step, std::int64_t row, const std::optional<Step>& next) {
    ahead_.clear();
    if (unit_ == Unit::Amx) return;
    if (const std::int64_t below = step.height - row - kStripHeight; below > 0) {
      add_lines(ahead_, step.left.from(row + kStripHeight, 0), std::min(kStripHeight, below), step.depth);
    } else if (next) {
      add_lines(ahead_, next->left, std::min(kStripHeight, next->height), next->depth);
    }
    if (next) add_lines(ahead_, next->right, next->depth, next->width, row / kStripHeight, divide_up(step.height, kStripHeight));
  }

  const Product& p_;
  Unit unit_;
  std::int64_t step_;
  Tasks tasks_;
  Buffer left_;
  Buffer right_;
  bool keeps_all_rows_;
  std::int64_t sums_stride_;
  Buffer sums_;
  std::vector<const char*> ahead_;
};

}  // namespace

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

std::int64_t depth_step(Unit unit, std::int64_t depth) {
  const std::int64_t most = unit == Unit::Float32 ? 384 : 768;
  return std::min(depth, round_up(divide_up(depth, divide_up(depth, most)), 32));
}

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
  // Shares of the tasks get smaller, so that the threads finish together.
  const std::int64_t fewest = threads == 1 ? count : divide_up(kLeastWork / 2, divide_up(work, down * across));
  std::vector<std::int64_t> starts{0};
  while (starts.back() < count) {
    starts.push_back(std::min(count, starts.back() + std::max(fewest, (count - starts.back()) / (2 * threads))));
  }
  call.parallel_for(std::ssize(starts) - 1, 1, [&](std::int64_t begin, std::int64_t end) {
    Worker(product, unit, step, tasks).run(starts[begin], starts[end]);
  });
}

}  // namespace wholeop::kernels::matrix
