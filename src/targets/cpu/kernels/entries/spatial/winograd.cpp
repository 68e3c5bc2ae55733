// Between the transforms lie 16 matrix products, one for each point of a tile.
#include "targets/cpu/kernels/entries/spatial/winograd.h"

#include <algorithm>
#include <atomic>

#include "targets/cpu/kernels/entries/spatial/winograd_tiles.h"
#include "targets/cpu/kernels/entries/sums.h"

namespace wholeop::kernels::winograd {
namespace {

/// The part of a weight that has `count` input channels and `columns` output channels.
struct Piece {
  std::int64_t first;
  std::int64_t count;
  std::int64_t column;
  std::int64_t columns;
};

void announce(const Shape& shape, Input weight, bool is_reversed, const Piece& piece,
              matrix::Ahead& ahead) {
  const auto [first, count, column, columns] = piece;
  const std::int64_t row = 9 * (is_reversed ? shape.output : shape.input).channels;
  is_reversed ? ahead.add(weight + (first * row + 9 * column), row, count, 9 * columns)
              : ahead.add(weight + (column * row + 9 * first), row, columns, 9 * count);
}

/// The piece goes to this row and column of the panels.
[[gnu::flatten]] void transform_weight(const Shape& shape, Input weight, bool is_reversed,
                                       const Piece& piece, const Panels& panels,
                                       std::int64_t panel_row, std::int64_t panel_column) {
  const auto [first, count, column, columns] = piece;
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
      float* points = panels.at(panel_row + channel - first, panel_column + lane);
      transform(
          of_weight, [&](std::int64_t tap) { return native::load(source + tap * step + lane); },
          [&](std::int64_t point, Floats value) {
            native::store(points + point * panels.stride, value);
          });
    }
  }
}

/// The most output channels in one product.
constexpr std::int64_t kColumns = 64;
constexpr std::int64_t kWeightRows = 32;
/// The input channels of a transformed weight that fit in the cache beside the sums.
constexpr std::int64_t kOwnRows = 64;
/// The cache lines that the nine taps of 16 filters reach into.
constexpr std::int64_t kLinesOfTaps = 10;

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
  // A transformed weight that only one block of tiles uses is made where it is used, and so never
  // leaves the cache.
  const bool is_shared = Tiling(shape).blocks > 1;
  std::int64_t columns = kColumns;
  while (!is_shared && columns > 16 && 2 * divide_up(channels, columns) <= call.threads())
    columns /= 2;
  const std::int64_t slices = divide_up(channels, columns);
  const auto width_of = [&](std::int64_t slice) {
    return std::min(columns, channels - slice * columns);
  };
  const Tiling tiling(shape, is_shared ? divide_up(call.threads(), slices) : 1);
  const Panels shared(is_shared ? depth : 0, channels);
  const std::int64_t pieces = divide_up(depth, kWeightRows);
  const auto piece_at = [&](std::int64_t slice, std::int64_t first, std::int64_t most) {
    return Piece{first, std::min(most, depth - first), slice * columns, width_of(slice)};
  };
  if (is_shared) {
    call.parallel_for(slices * pieces, 1, [&](std::int64_t task, std::int64_t /*end*/) {
      const Piece piece = piece_at(task / pieces, task % pieces * kWeightRows, kWeightRows);
      transform_weight(shape, weight, is_reversed, piece, shared, piece.first, piece.column);
    });
  }

  // With few blocks, several tasks transform the same tiles and share the output channels.
  const std::int64_t shares =
      tiling.blocks >= 4 * call.threads() || tiling.blocks % call.threads() == 0
          ? 1
          : std::min(slices, call.threads());
  const std::int64_t step = is_shared ? depth : kOwnRows;
  std::atomic<bool> is_finite = true;
  call.parallel_for(tiling.blocks * shares, 1, [&](std::int64_t task, std::int64_t /*end*/) {
    const TileReader reader(tiling, shape.input, input, depth);
    const TileWriter writer(tiling, shape.output, columns);
    const Points inputs(tiling.tiles(), depth);
    const Points sums(tiling.tiles(), columns);
    const Panels own(is_shared ? 0 : kOwnRows, columns);
    const std::int64_t tiles = tiling.tiles_in(task / shares);
    reader.read_inputs(task / shares, 0, depth, shape, inputs);
    for (std::int64_t slice = task % shares; slice < slices; slice += shares) {
      for (std::int64_t first = 0; first < depth; first += step) {
        const Piece piece = piece_at(slice, first, step);
        matrix::Ahead ahead;
        if (!is_shared) {
          transform_weight(shape, weight, is_reversed, piece, own, 0, 0);
          const bool is_last = first + step >= depth;
          const Piece next =
              piece_at(is_last ? slice + shares : slice, is_last ? 0 : first + step, step);
          if (next.columns > 0) announce(shape, weight, is_reversed, next, ahead);
        }
        for (std::int64_t point = 0; point < kPoints; ++point) {
          multiply({kUnit, inputs.at(point) + first, inputs.row_stride, tiles, piece.count},
                   is_shared ? shared.right(point).from(piece.column) : own.right(point),
                   round_up(piece.columns, kLanes), {sums.at(point), sums.row_stride, first > 0},
                   ahead);
        }
      }
      if (!writer.write(task / shares, sums, slice * columns, width_of(slice), bias, output))
        is_finite = false;
    }
  });
  return is_finite;
}

bool weight_gradient(const Call& call, const Shape& shape, Input input, Input gradient,
                     Output result) {
  const auto squares_of = [&](std::int64_t side) {
    return divide_up(shape.input.channels, side) * divide_up(shape.output.channels, side);
  };
  // A small weight's gradient is summed in parts, so that there is work for all threads. Their
  // number decides the order of the sums, so more threads get smaller squares instead.
  std::int64_t side = 128;
  const Tiling tiling(shape);
  const std::int64_t parts =
      std::min(tiling.blocks, divide_up(tiling.blocks >= 64 ? 16 : 4, squares_of(side)));
  while (side > 16 && 2 * parts * squares_of(side) <= call.threads()) side /= 2;
  const auto step_for = [&](std::int64_t count) {
    return round_up(divide_up(count, divide_up(count, side)), 16);
  };
  const std::int64_t row_step = step_for(shape.input.channels);
  const std::int64_t column_step = step_for(shape.output.channels);
  const std::int64_t across = divide_up(shape.output.channels, column_step);
  const std::int64_t squares = divide_up(shape.input.channels, row_step) * across;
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
    const Buffer turned(left_size(kUnit, columns, 9 * kWeightRows));
    const std::int64_t first = tiling.blocks * part / parts;
    for (std::int64_t block = first; block < tiling.blocks * (part + 1) / parts; ++block) {
      const std::int64_t tiles = tiling.tiles_in(block);
      input_reader.read_inputs(block, top, rows, shape, inputs);
      gradient_reader.read<2, of_output>(
          block, column, columns, 0, 0, gradients.stride,
          [&](std::int64_t tile, std::int64_t lane) { return gradients.at(tile, lane); });
      for (std::int64_t point = 0; point < kPoints; ++point) {
        multiply({kUnit, inputs.at(point), 1, rows, tiles, inputs.row_stride},
                 gradients.right(point), round_up(columns, kLanes),
                 {sums.at(point), sums.row_stride, block > first});
      }
    }

    const Buffer taps(9 * kWeightRows * sums.row_stride);
    for (std::int64_t done = 0; done < rows; done += kWeightRows) {
      const std::int64_t count = std::min(kWeightRows, rows - done);
      const Output target = all_parts + (part * size + column * row_size + 9 * (top + done));
      matrix::Ahead ahead;
      ahead.add(target, row_size, columns, 9 * count);
      for (std::int64_t row = 0; row < count; ++row) {
        for (std::int64_t lane = 0; lane < columns; lane += kLanes) {
          ahead.fetch(kLinesOfTaps);
          transform(
              to_weight,
              [&](std::int64_t point) { return native::load(sums.at(point, done + row) + lane); },
              [&](std::int64_t tap, Floats value) {
                native::store(taps.data() + (9 * row + tap) * sums.row_stride + lane, value);
              });
        }
      }
      if (!store_transposed({taps.data(), sums.row_stride, 1}, columns, 9 * count, turned.data(),
                            {}, target, row_size))
        is_finite = false;
    }
  });
  if (parts > 1) add_rows(call, all_parts, parts, size, result);
  return is_finite;
}

}  // namespace wholeop::kernels::winograd
