// The transforms work on vectors of channels, so each task first transposes its part of a tensor.
// Between them lie 16 matrix products, one for each point of a transformed tile.
#include "kernels/cpu/winograd.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "kernels/cpu/sums.h"
#include "kernels/matrix/block.h"
#include "kernels/simd/loops.h"

namespace wholeop::kernels::winograd {
namespace {

namespace native = simd::native;
using matrix::Left;
using matrix::Matrix;
using native::Floats;
using native::kLanes;

constexpr auto kUnit = matrix::Unit::Float32;
constexpr std::int64_t kPoints = 16;
/// Tiles in one product.
constexpr std::int64_t kTiles = 96;

template <std::size_t Count>
using Line = std::array<Floats, Count>;

Line<4> of_input(const Line<4>& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
Line<4> of_weight(const Line<3>& g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
}
Line<2> to_output(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
// The transposes of the last two.
Line<3> to_weight(const Line<4>& u) {
  return {u[0] + (u[1] + u[2]) * 0.5F, (u[1] - u[2]) * 0.5F, (u[1] + u[2]) * 0.5F + u[3]};
}
Line<4> of_output(const Line<2>& y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }

/// Applies `function` to the rows of a square and then to its columns. `load` and `store` take
/// row-major places.
template <std::size_t From, std::size_t To>
[[gnu::always_inline]] inline void transform(Line<To> (*function)(const Line<From>&), auto load,
                                             auto store) {
  std::array<Line<From>, To> columns;
#pragma GCC unroll 4
  for (std::size_t y = 0; y < From; ++y) {
    Line<From> row;
#pragma GCC unroll 4
    for (std::size_t x = 0; x < From; ++x) row[x] = load(static_cast<std::int64_t>(y * From + x));
    const Line<To> done = function(row);
#pragma GCC unroll 4
    for (std::size_t x = 0; x < To; ++x) columns[x][y] = done[x];
  }
#pragma GCC unroll 4
  for (std::size_t x = 0; x < To; ++x) {
    const Line<To> done = function(columns[x]);
#pragma GCC unroll 4
    for (std::size_t y = 0; y < To; ++y) store(static_cast<std::int64_t>(y * To + x), done[y]);
  }
}

/// A matrix for each point. The distances keep points, and rows, in different sets of the cache.
struct Points {
  Points(std::int64_t rows, std::int64_t columns)
      : row_stride(round_up(columns, 32) + 16),
        stride(round_up(rows * row_stride, 32) + 16),
        memory(kPoints * stride) {}

  [[nodiscard]] float* at(std::int64_t point, std::int64_t row = 0) const {
    return memory.data() + point * stride + row * row_stride;
  }

  std::int64_t row_stride;
  std::int64_t stride;
  Buffer memory;
};

/// A right operand for each point, which a transform writes directly.
struct Panels {
  Panels(std::int64_t depth, std::int64_t columns)
      : depth(depth),
        columns(columns),
        stride(round_up(depth * round_up(columns, kLanes), 32) + 16),
        memory(kPoints * stride) {}

  [[nodiscard]] matrix::Right right(std::int64_t point) const {
    return {memory.data() + point * stride, depth, columns};
  }
  [[nodiscard]] float* at(std::int64_t row, std::int64_t column) const {
    return memory.data() + right(0).place(row, column);
  }

  std::int64_t depth;
  std::int64_t columns;
  std::int64_t stride;
  Buffer memory;
};

/// The lines of tiles of all images, numbered through the batch and cut into blocks.
struct Tiling {
  Tiling(const Shape& shape, std::int64_t fewest_blocks = 1)
      : across(divide_up(shape.output.width, 2)),
        down(divide_up(shape.output.height, 2)),
        lines(shape.batch * down),
        block(divide_up(
            lines,
            round_up(divide_up(lines, std::max<std::int64_t>(kTiles / across, 1)), fewest_blocks))),
        blocks(divide_up(lines, block)) {}

  /// Calls `body(image, top, bottom, tile)` for the lines of a block that lie in each image, and
  /// gives how many tiles the block has.
  std::int64_t for_bands(std::int64_t index, auto body) const {
    const std::int64_t first = index * block;
    const std::int64_t last = std::min(lines, first + block);
    for (std::int64_t line = first; line < last;) {
      const std::int64_t count = std::min(down - line % down, last - line);
      body(line / down, line % down, line % down + count, (line - first) * across);
      line += count;
    }
    return (last - first) * across;
  }
  [[nodiscard]] std::int64_t tiles() const { return block * across; }
  /// The most pixels that a band of tiles covers.
  [[nodiscard]] std::int64_t pixels() const {
    return (2 * std::min(block, down) + 2) * (2 * across + 2);
  }

  std::int64_t across;
  std::int64_t down;
  std::int64_t lines;
  std::int64_t block;
  std::int64_t blocks;
};

/// Transforms the tiles of some channels of a tensor.
class TileReader {
 public:
  TileReader(const Tiling& tiling, const Images& images, Input data, std::int64_t most_channels)
      : tiling_(tiling),
        images_(images),
        data_(data),
        pixels_(left_size(kUnit, tiling.pixels(), most_channels)),
        zeros_(round_up(most_channels, kLanes)) {
    simd::fill(zeros_.data(), round_up(most_channels, kLanes), 0);
  }

  /// Each tile is `Side` pixels wide. `target(tile, channel)` gives the place of its first point.
  template <std::size_t Side, auto Function>
  [[gnu::flatten]] std::int64_t read(std::int64_t block, std::int64_t channel,
                                     std::int64_t channels, std::int64_t above, std::int64_t before,
                                     std::int64_t point_stride, auto target) const {
    const auto [all_channels, height, width] = images_;
    constexpr auto kSide = static_cast<std::int64_t>(Side);
    return tiling_.for_bands(block, [&](std::int64_t image, std::int64_t top, std::int64_t bottom,
                                        std::int64_t tile) {
      const std::int64_t first = std::max<std::int64_t>(2 * top - above, 0);
      const std::int64_t last = std::min(2 * bottom - 2 + kSide - above, height);
      const Matrix planes{data_ + ((image * all_channels + channel) * height + first) * width, 1,
                          height * width};
      const Left pixels = as_left(kUnit, planes, (last - first) * width, channels, pixels_.data());
      for (std::int64_t line = top; line < bottom; ++line) {
        for (std::int64_t column = 0; column < tiling_.across; ++column, ++tile) {
          std::array<const float*, Side * Side> sources;
          for (std::int64_t place = 0; place < kSide * kSide; ++place) {
            const std::int64_t y = 2 * line - above + place / kSide;
            const std::int64_t x = 2 * column - before + place % kSide;
            const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
            sources[place] = is_inside ? pixels.words + ((y - first) * width + x) * pixels.stride
                                       : zeros_.data();
          }
          for (std::int64_t lane = 0; lane < channels; lane += kLanes) {
            float* points = target(tile, lane);
            transform(
                Function, [&](std::int64_t place) { return native::load(sources[place] + lane); },
                [&](std::int64_t point, Floats value) {
                  native::store(points + point * point_stride, value);
                });
          }
        }
      }
    });
  }

  std::int64_t read_inputs(std::int64_t block, std::int64_t channel, std::int64_t channels,
                           const Shape& shape, const Points& points) const {
    return read<4, of_input>(
        block, channel, channels, shape.padding_top, shape.padding_left, points.stride,
        [&](std::int64_t tile, std::int64_t lane) { return points.at(0, tile) + lane; });
  }

 private:
  const Tiling& tiling_;
  Images images_;
  Input data_;
  Buffer pixels_;
  Buffer zeros_;
};

/// Stores the transpose of `source` as `rows` rows, each plus its bias. Gives whether all is
/// finite.
[[gnu::flatten]] bool store_transposed(const Matrix& source, std::int64_t rows, std::int64_t count,
                                       float* memory, Input bias, Output target,
                                       std::int64_t target_stride) {
  const Left turned = as_left(kUnit, source.transposed(), rows, count, memory);
  simd::Accumulator<simd::Sum> zero;
  for (std::int64_t row = 0; row < rows; ++row) {
    const float shift = bias ? bias[row] : 0;
    const Output line = target + row * target_stride;
    simd::for_each(0, count, [&](auto at) {
      const auto value = at.load(turned.words + row * turned.stride);
      zero.add(at, value * 0.0F);
      at.store(line, value + shift);
    });
  }
  return zero.result() == 0;
}

/// Some input channels of the weight, for `columns` output channels from `column` on.
[[gnu::flatten]] void transform_weight(const Shape& shape, Input weight, bool is_reversed,
                                       std::int64_t first, std::int64_t count, std::int64_t column,
                                       std::int64_t columns, const Panels& panels,
                                       std::int64_t panel_column) {
  const Buffer memory(left_size(kUnit, 9 * count, columns));
  Left taps{};
  if (!is_reversed) {
    const std::int64_t row = 9 * shape.input.channels;
    taps = as_left(kUnit, {weight + (column * row + 9 * first), 1, row}, 9 * count, columns,
                   memory.data());
  }
  for (std::int64_t channel = first; channel < first + count; ++channel) {
    if (is_reversed)
      taps = as_left(kUnit, {weight + 9 * (channel * shape.output.channels + column), 1, 9}, 9,
                     columns, memory.data());
    // The reverse of a convolution has its taps in the opposite order.
    const float* source = taps.words + (is_reversed ? 8 : 9 * (channel - first)) * taps.stride;
    const std::int64_t step = is_reversed ? -taps.stride : taps.stride;
    for (std::int64_t lane = 0; lane < columns; lane += kLanes) {
      float* points = panels.at(channel, panel_column + lane);
      transform(
          of_weight, [&](std::int64_t tap) { return native::load(source + tap * step + lane); },
          [&](std::int64_t point, Floats value) {
            native::store(points + point * panels.stride, value);
          });
    }
  }
}

/// Turns the sums of a block of tiles into results, for some output channels.
class TileWriter {
 public:
  TileWriter(const Tiling& tiling, const Images& images, std::int64_t most_channels)
      : tiling_(tiling),
        images_(images),
        stride_(round_up(most_channels, 32) + 16),
        pixels_((tiling.pixels() + 1) * stride_),
        turned_(left_size(kUnit, most_channels, tiling.pixels())) {}

  [[gnu::flatten]] bool write(std::int64_t block, const Points& sums, std::int64_t channel,
                              std::int64_t channels, Input bias, Output output) const {
    const auto [all_channels, height, width] = images_;
    bool is_finite = true;
    tiling_.for_bands(block, [&](std::int64_t image, std::int64_t top, std::int64_t bottom,
                                 std::int64_t tile) {
      for (std::int64_t line = top; line < bottom; ++line) {
        for (std::int64_t column = 0; column < tiling_.across; ++column, ++tile) {
          std::array<float*, 4> targets;
          for (std::int64_t place = 0; place < 4; ++place) {
            const std::int64_t x = 2 * column + place % 2;
            // What lies past the right edge goes to a spare pixel.
            targets[place] =
                pixels_.data() +
                (x < width ? (2 * (line - top) + place / 2) * width + x : tiling_.pixels()) *
                    stride_;
          }
          for (std::int64_t lane = 0; lane < channels; lane += kLanes) {
            transform(
                to_output,
                [&](std::int64_t point) { return native::load(sums.at(point, tile) + lane); },
                [&](std::int64_t place, Floats value) {
                  native::store(targets[place] + lane, value);
                });
          }
        }
      }
      const std::int64_t count = (std::min(2 * bottom, height) - 2 * top) * width;
      is_finite &= store_transposed(
          {pixels_.data(), stride_, 1}, channels, count, turned_.data(), bias + channel,
          output + ((image * all_channels + channel) * height + 2 * top) * width, height * width);
    });
    return is_finite;
  }

 private:
  const Tiling& tiling_;
  Images images_;
  std::int64_t stride_;
  Buffer pixels_;
  Buffer turned_;
};

/// Output channels in one product.
constexpr std::int64_t kColumns = 64;
constexpr std::int64_t kWeightRows = 32;

}  // namespace

bool Shape::is_worthwhile() const {
  const std::int64_t tiles = batch * divide_up(output.height, 2) * divide_up(output.width, 2);
  return std::min(input.channels, output.channels) >= 16 && tiles >= 32 &&
         std::min({input.height, input.width, output.height, output.width}) >= 4 &&
         std::max(padding_top, padding_left) <= 2;
}

bool convolve(const Call& call, const Shape& shape, Input input, Input weight, bool is_reversed,
              Input bias, Output output) {
  const std::int64_t depth = shape.input.channels;
  const std::int64_t channels = shape.output.channels;
  const std::int64_t slices = divide_up(channels, kColumns);
  const auto width_of = [&](std::int64_t slice) {
    return std::min(kColumns, channels - slice * kColumns);
  };
  // A transformed weight that only one block of tiles uses is made where it is used, and so never
  // leaves the cache.
  const bool is_shared = Tiling(shape).blocks > 1;
  const Tiling tiling(shape, is_shared && slices < call.threads() ? call.threads() : 1);
  const Panels shared(is_shared ? depth : 0, channels);
  const std::int64_t pieces = divide_up(depth, kWeightRows);
  const auto transform_piece = [&](std::int64_t slice, std::int64_t piece, const Panels& panels,
                                   std::int64_t column) {
    transform_weight(shape, weight, is_reversed, piece * kWeightRows,
                     std::min(kWeightRows, depth - piece * kWeightRows), slice * kColumns,
                     width_of(slice), panels, column);
  };
  if (is_shared) {
    call.parallel_for(slices * pieces, 2, [&](std::int64_t begin, std::int64_t end) {
      for (auto task = begin; task < end; ++task)
        transform_piece(task / pieces, task % pieces, shared, task / pieces * kColumns);
    });
  }

  // With few blocks, several tasks transform the same tiles and share the output channels.
  const std::int64_t shares =
      tiling.blocks >= 4 * call.threads() || tiling.blocks % call.threads() == 0
          ? 1
          : std::min(slices, call.threads());
  std::atomic<bool> is_finite = true;
  call.parallel_for(tiling.blocks * shares, 1, [&](std::int64_t task, std::int64_t /*end*/) {
    const TileReader reader(tiling, shape.input, input, depth);
    const TileWriter writer(tiling, shape.output, kColumns);
    const Points inputs(tiling.tiles(), depth);
    const Points sums(tiling.tiles(), kColumns);
    const Panels own(is_shared ? 0 : depth, kColumns);
    const std::int64_t tiles = reader.read_inputs(task / shares, 0, depth, shape, inputs);
    for (std::int64_t slice = task % shares; slice < slices; slice += shares) {
      for (std::int64_t piece = 0; !is_shared && piece < pieces; ++piece)
        transform_piece(slice, piece, own, 0);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        multiply({kUnit, inputs.at(point), inputs.row_stride, tiles, depth},
                 is_shared ? shared.right(point).from(slice * kColumns) : own.right(point),
                 round_up(width_of(slice), kLanes), {sums.at(point), sums.row_stride});
      }
      if (!writer.write(task / shares, sums, slice * kColumns, width_of(slice), bias, output))
        is_finite = false;
    }
  });
  return is_finite;
}

bool weight_gradient(const Call& call, const Shape& shape, Input input, Input gradient,
                     Output result) {
  constexpr std::int64_t kMostChannels = 128;
  const auto step_for = [](std::int64_t count) {
    return round_up(divide_up(count, divide_up(count, kMostChannels)), 16);
  };
  const std::int64_t row_step = step_for(shape.input.channels);
  const std::int64_t column_step = step_for(shape.output.channels);
  const std::int64_t across = divide_up(shape.output.channels, column_step);
  const std::int64_t squares = divide_up(shape.input.channels, row_step) * across;
  // A small weight's gradient is summed in parts, so that there is work for all threads.
  const Tiling tiling(shape);
  const std::int64_t parts =
      std::min(tiling.blocks, divide_up(tiling.blocks >= 64 ? 16 : 4, squares));
  const std::int64_t row_size = 9 * shape.input.channels;
  const std::int64_t size = shape.output.channels * row_size;
  const Buffer partial(parts > 1 ? parts * size : 0);
  const Output all_parts = parts > 1 ? partial.data() : result;

  std::atomic<bool> is_finite = true;
  call.parallel_for(parts * squares, 1, [&](std::int64_t task, std::int64_t /*end*/) {
    const std::int64_t part = task / squares;
    const std::int64_t top = task % squares / across * row_step;
    const std::int64_t column = task % across * column_step;
    const std::int64_t rows = std::min(row_step, shape.input.channels - top);
    const std::int64_t columns = std::min(column_step, shape.output.channels - column);
    const TileReader input_reader(tiling, shape.input, input, rows);
    const TileReader gradient_reader(tiling, shape.output, gradient, columns);
    const Points inputs(tiling.tiles(), rows);
    const Panels gradients(tiling.tiles(), columns);
    const Points sums(rows, columns);
    const Buffer turned(std::max(left_size(kUnit, rows, tiling.tiles()),
                                 left_size(kUnit, columns, 9 * kWeightRows)));
    const std::int64_t first = tiling.blocks * part / parts;
    for (std::int64_t block = first; block < tiling.blocks * (part + 1) / parts; ++block) {
      const std::int64_t tiles = input_reader.read_inputs(block, top, rows, shape, inputs);
      gradient_reader.read<2, of_output>(
          block, column, columns, 0, 0, gradients.stride,
          [&](std::int64_t tile, std::int64_t lane) { return gradients.at(tile, lane); });
      for (std::int64_t point = 0; point < kPoints; ++point) {
        multiply(
            as_left(kUnit, {inputs.at(point), 1, inputs.row_stride}, rows, tiles, turned.data()),
            gradients.right(point), round_up(columns, kLanes),
            {sums.at(point), sums.row_stride, block > first});
      }
    }

    const Buffer taps(9 * kWeightRows * sums.row_stride);
    for (std::int64_t done = 0; done < rows; done += kWeightRows) {
      const std::int64_t count = std::min(kWeightRows, rows - done);
      for (std::int64_t row = 0; row < count; ++row) {
        for (std::int64_t lane = 0; lane < columns; lane += kLanes) {
          transform(
              to_weight,
              [&](std::int64_t point) { return native::load(sums.at(point, done + row) + lane); },
              [&](std::int64_t tap, Floats value) {
                native::store(taps.data() + (9 * row + tap) * sums.row_stride + lane, value);
              });
        }
      }
      const Output target = all_parts + (part * size + column * row_size + 9 * (top + done));
      if (!store_transposed({taps.data(), sums.row_stride, 1}, columns, 9 * count, turned.data(),
                            {}, target, row_size))
        is_finite = false;
    }
  });
  if (parts > 1) add_rows(call, all_parts, parts, size, result);
  return is_finite;
}

}  // namespace wholeop::kernels::winograd
