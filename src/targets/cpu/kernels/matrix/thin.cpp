#include "targets/cpu/kernels/matrix/thin.h"

#include <algorithm>
#include <array>

#include "targets/cpu/kernels/matrix/dots.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

using simd::native::kLanes;

// A core gets most from memory when it follows many long runs at once, since the processor then
// fetches ahead in each. So the lines that are read side by side lie far apart, and each goes on
// into its neighbour.
constexpr int kLines = simd::native::kRegisterCount / 2;
/// In bytes. Asking for much more would take the buffers that the processor's own requests need.
constexpr std::int64_t kAhead = 256;

/// The elements of a right operand that is worth a second thread.
constexpr std::int64_t kLeastShared = 1U << 16U;

/// Some columns of one product, over some of its depth.
struct Part {
  const float* left;
  std::int64_t left_stride;
  Matrix right;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  float* sums;
  std::int64_t sums_stride;
};

const char* address_of(Input line, std::int64_t offset) {
  return static_cast<const char*>(line.data) + offset * (line.is_half ? 2 : 4);
}

/// Adds what the right operand's row `top` gives, and those that follow it at steps of `gap`.
template <int Lines>
[[gnu::flatten]] void add_rows(const Part part, std::int64_t top, std::int64_t gap) {
  std::array<std::array<float, Lines>, kMostThinRows> factors;
  for (std::int64_t row = 0; row < part.rows; ++row) {
    for (int line = 0; line < Lines; ++line)
      factors[row][line] = part.left[row * part.left_stride + top + line * gap];
  }
  const Input first = part.right.from(top, 0).data;
  const std::int64_t width = first.is_half ? 2 : 4;
  const std::int64_t step = gap * part.right.row_stride * width;
  const auto add = [&](auto at) {
    const bool is_near_end = at.offset * width + kAhead >= part.columns * width;
    const std::int64_t ahead = at.offset * width + kAhead +
                               (is_near_end ? (part.right.row_stride - part.columns) * width : 0);
    std::array<simd::Vector<1>, Lines> lines;
    const char* start = address_of(first, 0);
#pragma GCC unroll 16
    for (int line = 0; line < Lines; ++line, start += step) {
      lines[line] = at.load(Input(start, first.is_half));
      __builtin_prefetch(start + ahead);
    }
    for (std::int64_t row = 0; row < part.rows; ++row) {
      float* const sums = part.sums + row * part.sums_stride;
      // Two chains, so that neither waits long for its last sum.
      std::array<simd::Vector<1>, 2> chains{at.load(sums), 0.0F};
#pragma GCC unroll 16
      for (int line = 0; line < Lines; ++line)
        chains[line % 2] = multiply_add(lines[line], factors[row][line], chains[line % 2]);
      at.store(sums, chains[0] + chains[1]);
    }
  };
  simd::for_each<1>(0, part.columns, add);
}

void multiply_by_rows(const Part& part) {
  for (std::int64_t row = 0; row < part.rows; ++row)
    std::fill_n(part.sums + row * part.sums_stride, part.columns, 0.0F);
  const std::int64_t gap = part.depth / kLines;
  for (std::int64_t top = 0; top < gap; ++top) add_rows<kLines>(part, top, gap);
  for (std::int64_t top = gap * kLines; top < part.depth; ++top) add_rows<1>(part, top, 1);
}

template <int Rows>
[[gnu::flatten]] void store_dots(const Part part) {
  constexpr std::int64_t kColumns = kLanes / Rows;
  const std::int64_t gap = divide_up(part.columns, kColumns);
  const std::int64_t passes = divide_up(part.rows, Rows);
  const std::int64_t stride = part.right.column_stride;
  for (std::int64_t column = 0; column < gap; ++column) {
    const DotLines<Input> right{part.right.from(0, column).data, gap * stride,
                                divide_up(part.columns - column, gap)};
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      const std::int64_t top = pass * Rows;
      // Of several passes, each fetches its share of the next columns, so that memory is busy
      // during all.
      const auto fetch = [&](int line, std::int64_t offset) {
        if (Rows < kMostDotRows || passes == 1) {
          __builtin_prefetch(address_of(right[line], offset) + kAhead);
        } else if (line * passes / kColumns == pass) {
          __builtin_prefetch(address_of(right[line], offset + stride), 0, 2);
        }
      };
      const auto sums =
          dots<Rows>({part.left + top * part.left_stride, part.left_stride, part.rows - top}, right,
                     part.depth, fetch);
      for (std::int64_t row = 0; row < std::min<std::int64_t>(Rows, part.rows - top); ++row) {
        for (std::int64_t line = 0; line < right.count; ++line)
          part.sums[(top + row) * part.sums_stride + column + line * gap] =
              sums[row * kColumns + line];
      }
    }
  }
}

void multiply_by_columns(const Part& part) {
  if (part.rows == 1) return store_dots<1>(part);
  part.rows == 2 ? store_dots<std::min(2, kMostDotRows)>(part) : store_dots<kMostDotRows>(part);
}

/// Into how many steps the depth is cut, each with sums of its own. Threads that shared short rows
/// would have only short runs to read.
std::int64_t steps_for(const Product& p) {
  constexpr std::int64_t kShortRow = 4096;
  if (p.right.column_stride != 1 || p.columns >= kShortRow || p.batches > 1 ||
      p.depth * p.columns < kLeastShared)
    return 1;
  const std::int64_t shallowest = 32 * std::max<std::int64_t>(p.rows, 4);
  return std::clamp<std::int64_t>(p.depth / shallowest / 2 * 2, 1, 8);
}

void gather_rows(const Matrix& source, std::int64_t rows, std::int64_t depth, float* target) {
  for (std::int64_t row = 0; row < rows; ++row, target += depth) {
    const Input line = source.from(row, 0).data;
    if (source.column_stride == 1) {
      simd::copy(line, depth, target);
    } else {
      for (std::int64_t i = 0; i < depth; ++i) target[i] = line[i * source.column_stride];
    }
  }
}

}  // namespace

void compute_thin(const Threads& threads, const Product& product) {
  const Product& p = product;
  const bool has_rows = p.right.column_stride == 1;
  const std::int64_t step = round_up(divide_up(p.depth, steps_for(p)), kLines);
  const std::int64_t steps = divide_up(p.depth, step);
  const bool is_shared = p.batches * p.depth * p.columns >= kLeastShared;
  // A part's sums stay in the first-level cache.
  constexpr std::int64_t kMostSums = 4096;
  const std::int64_t teams = divide_up(is_shared ? threads.threads() : 1, steps * p.batches);
  const std::int64_t parts = round_up(divide_up(p.columns, kMostSums / p.rows), teams);
  const std::int64_t width = round_up(divide_up(p.columns, parts), 32);
  const std::int64_t across = divide_up(p.columns, width);

  const std::int64_t left_elements = p.rows * p.depth;
  const Buffer left(p.batches * left_elements);
  for (std::int64_t batch = 0; batch < p.batches; ++batch) {
    Matrix source = p.left;
    source.data = source.data + batch * p.left_batch_stride;
    gather_rows(source, p.rows, p.depth, left.data() + batch * left_elements);
  }
  const auto store = [&](std::int64_t batch, std::int64_t row, std::int64_t column,
                         std::int64_t count, float* sums) {
    p.store({batch, row, column, count, sums,
             p.result + ((batch * p.rows + row) * p.result_stride + column)});
  };
  const std::int64_t shared_stride = across * width;
  const Buffer shared(steps > 1 ? steps * p.rows * shared_stride : 0);
  threads.parallel_for(
      p.batches * steps * across, 1, [&](std::int64_t index, std::int64_t /*end*/) {
        const std::int64_t batch = index / across / steps;
        const std::int64_t turn = index / across % steps;
        const std::int64_t column = index % across * width;
        const Buffer own(steps > 1 ? 0 : p.rows * width);
        Part part{
            .left = left.data() + batch * left_elements + turn * step,
            .left_stride = p.depth,
            .right = p.right.from(turn * step, column),
            .rows = p.rows,
            .depth = std::min(step, p.depth - turn * step),
            .columns = std::min(width, p.columns - column),
            .sums = steps > 1 ? shared.data() + turn * p.rows * shared_stride + column : own.data(),
            .sums_stride = steps > 1 ? shared_stride : width};
        part.right.data = part.right.data + batch * p.right_batch_stride;
        has_rows ? multiply_by_rows(part) : multiply_by_columns(part);
        for (std::int64_t row = 0; steps == 1 && row < p.rows; ++row)
          store(batch, row, column, part.columns, part.sums + row * width);
      });
  if (steps == 1) return;
  threads.parallel_for(p.rows, 4 * grain_for(steps * p.columns), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      float* const sums = shared.data() + row * shared_stride;
      simd::for_each(0, p.columns, [&](auto at) {
        auto total = at.load(sums);
        for (std::int64_t turn = 1; turn < steps; ++turn)
          total = total + at.load(sums + turn * p.rows * shared_stride);
        at.store(sums, total);
      });
      store(0, row, 0, p.columns, sums);
    }
  });
}

void compute_narrow(const Threads& threads, const Product& product) {
  const Product& p = product;
  Product turned{p.right.transposed(), p.left.transposed(), p.columns, p.depth, p.rows, {}};
  turned.batches = p.batches;
  turned.left_batch_stride = p.right_batch_stride;
  turned.right_batch_stride = p.left_batch_stride;
  turned.finish = [&](const Segment& each) {
    std::int64_t place = (each.batch * p.rows + each.column) * p.result_stride + each.row;
    for (std::int64_t i = 0; i < each.count; ++i, place += p.result_stride) {
      const float biased = p.bias ? each.sums[i] + p.bias[each.row] : each.sums[i];
      p.result.floats()[place] = p.addend ? biased + p.addend[place] : biased;
    }
  };
  compute_thin(threads, turned);
  if (!p.finish) return;
  threads.parallel_for(p.batches * p.rows, grain_for(kLanes), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      const Output target = p.result + row * p.result_stride;
      p.finish({row / p.rows, row % p.rows, 0, p.columns, target.floats(), target});
    }
  });
}

}  // namespace wholeop::kernels::matrix
