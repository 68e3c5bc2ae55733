// Any convolution, as matrix products. A task unfolds only the windows that it is about to
// multiply, so they stay in the cache. convolution.cpp says what "wide" and "narrow" mean.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/windows.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/matrix/block.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::convolution {

using matrix::Matrix;

/// Positions in one product, and the distance between rows of that many.
inline constexpr std::int64_t kPositions = 256;
inline constexpr std::int64_t kRowStride = kPositions + 32;
/// Bounds the narrow channels of a task, and so its sums.
inline constexpr std::int64_t kMostRows = 256;

/// Channels count those of one group.
struct Sizes {
  std::int64_t batch;
  std::int64_t groups;
  std::int64_t wide_channels;
  std::int64_t narrow_channels;
  std::int64_t taps;
  std::int64_t narrow_plane;

  [[nodiscard]] std::int64_t positions() const { return batch * narrow_plane; }
  /// Of a weight's row.
  [[nodiscard]] std::int64_t depth() const { return wide_channels * taps; }
  /// How many wide channels are unfolded together.
  [[nodiscard]] std::int64_t channel_step() const {
    const std::int64_t most = std::max<std::int64_t>(320 / taps, 1);
    return divide_up(wide_channels, divide_up(wide_channels, most >= 16 ? most / 16 * 16 : most));
  }
  [[nodiscard]] std::int64_t row_step() const {
    return divide_up(narrow_channels, divide_up(narrow_channels, kMostRows));
  }
  [[nodiscard]] std::int64_t weight_tasks() const {
    return groups * divide_up(wide_channels, channel_step()) *
           divide_up(narrow_channels, row_step());
  }
  /// A small weight's gradient is summed in this many parts, so that there is work for all threads.
  [[nodiscard]] std::int64_t weight_parts() const {
    const std::int64_t blocks = divide_up(positions(), kPositions);
    return divide_up(blocks, divide_up(blocks, divide_up(16, weight_tasks())));
  }
};

class Unfolded {
 public:
  Unfolded(const Call& call, const Windows& windows, const Sizes& sizes, matrix::Unit unit)
      : call_(call),
        windows_(windows),
        unit_(unit),
        s_(sizes),
        wide_plane_(windows.input_plane()),
        wide_stride_(sizes.groups * sizes.wide_channels * wide_plane_) {}

  void to_narrow(Input wide, Input weight, Input bias, Output narrow) const {
    const std::int64_t step = s_.channel_step();
    const std::int64_t rows = s_.row_step();
    const std::int64_t row_blocks = divide_up(s_.narrow_channels, rows);
    const std::int64_t wanted = divide_up(call_.threads(), s_.groups * row_blocks);
    const std::int64_t span = std::min(
        kPositions,
        round_up(divide_up(s_.positions(), round_up(divide_up(s_.positions(), kPositions), wanted)),
                 16));
    const std::int64_t blocks = divide_up(s_.positions(), span);
    for_tasks(blocks * s_.groups * row_blocks, rows * s_.depth() * span,
              [&](std::int64_t begin, std::int64_t end) {
                Taps taps(windows_, wide_stride_);
                const Buffer unfolded(step * s_.taps * kRowStride);
                const Buffer right(right_size(unit_, step * s_.taps, span));
                const Buffer left(left_size(unit_, rows, step * s_.taps));
                const Buffer sums(rows * kRowStride);
                const Output columns{unfolded.data(), wide.is_half};
                for (std::int64_t task = begin; task < end; ++task) {
                  const std::int64_t first = task / (s_.groups * row_blocks) * span;
                  const std::int64_t count = std::min(span, s_.positions() - first);
                  const std::int64_t group = task / row_blocks % s_.groups;
                  const std::int64_t top = task % row_blocks * rows;
                  const std::int64_t height = std::min(rows, s_.narrow_channels - top);
                  const std::int64_t channel = group * s_.narrow_channels + top;
                  if (task == begin || task % (s_.groups * row_blocks) == 0)
                    start(taps, first, count, columns, step);
                  for (std::int64_t done = 0; done < s_.wide_channels; done += step) {
                    const std::int64_t channels = std::min(step, s_.wide_channels - done);
                    taps.unfold(wide + (group * s_.wide_channels + done) * wide_plane_, channels,
                                columns, kRowStride);
                    multiply(as_left(unit_, weights(weight).from(channel, done * s_.taps), height,
                                     channels * s_.taps, left.data()),
                             unfolded_right(columns, channels * s_.taps, count, right), count,
                             {sums.data(), kRowStride, done > 0});
                  }
                  for_narrow(first, count, channel, height,
                             [&](std::int64_t row, std::int64_t position, std::int64_t place,
                                 std::int64_t length) {
                               const float* source = sums.data() + row * kRowStride + position;
                               const float shift = bias ? bias[channel + row] : 0;
                               simd::for_each(0, length, [&](auto at) {
                                 at.store(narrow + place, at.load(source) + shift);
                               });
                             });
                }
              });
  }

  void to_wide(Input narrow, Input weight, Input bias, Output wide) const {
    // A task owns whole planes of the result, and enough of them to make up for packing the weight.
    // How they are grouped decides the order of the sums, so it does not depend on the threads.
    const std::int64_t images =
        divide_up(s_.batch, divide_up(s_.batch, divide_up(4 * kPositions, s_.narrow_plane)));
    const std::int64_t step = shared_step(s_.groups * divide_up(s_.batch, images));
    const std::int64_t channel_blocks = divide_up(s_.wide_channels, step);
    const std::int64_t depth_step = s_.row_step();
    const std::int64_t tasks = divide_up(s_.batch, images) * s_.groups * channel_blocks;
    for_tasks(tasks, step * s_.taps * s_.narrow_channels * images * s_.narrow_plane,
              [&](std::int64_t begin, std::int64_t end) {
                const std::int64_t image_stride = step * wide_plane_;
                Taps taps(windows_, image_stride);
                const std::int64_t left_step = left_size(unit_, step * s_.taps, depth_step);
                const Buffer left(divide_up(s_.narrow_channels, depth_step) * left_step);
                const Buffer gathered(depth_step * kRowStride);
                const Buffer right(right_size(unit_, depth_step, kPositions));
                const Buffer unfolded(step * s_.taps * kRowStride);
                const Buffer sums(images * image_stride);
                std::vector<matrix::Left> lefts;
                for (std::int64_t task = begin; task < end; ++task) {
                  const std::int64_t image = task / (s_.groups * channel_blocks) * images;
                  const std::int64_t image_count = std::min(images, s_.batch - image);
                  const std::int64_t group = task / channel_blocks % s_.groups;
                  const std::int64_t channel = task % channel_blocks * step;
                  const std::int64_t channels = std::min(step, s_.wide_channels - channel);
                  lefts.clear();
                  for (std::int64_t done = 0; done < s_.narrow_channels; done += depth_step) {
                    lefts.push_back(
                        as_left(unit_,
                                weights(weight)
                                    .from(group * s_.narrow_channels + done, channel * s_.taps)
                                    .transposed(),
                                channels * s_.taps, std::min(depth_step, s_.narrow_channels - done),
                                left.data() + done / depth_step * left_step));
                  }
                  simd::fill(sums.data(), image_count * image_stride, 0);
                  const std::int64_t positions = image_count * s_.narrow_plane;
                  const std::int64_t span =
                      round_up(divide_up(positions, divide_up(positions, kPositions)), 16);
                  for (std::int64_t first = 0; first < positions; first += span) {
                    const std::int64_t count = std::min(span, positions - first);
                    for (std::int64_t done = 0; done < s_.narrow_channels; done += depth_step) {
                      const std::int64_t depth = std::min(depth_step, s_.narrow_channels - done);
                      const Matrix rows =
                          narrow_rows(narrow, image * s_.narrow_plane + first, count,
                                      group * s_.narrow_channels + done, depth, gathered);
                      multiply(lefts[done / depth_step],
                               as_right(unit_, rows, depth, count, right.data()), count,
                               {unfolded.data(), kRowStride, done > 0});
                    }
                    taps.cover(first, count);
                    taps.fold(unfolded.data(), kRowStride, channels, sums.data());
                  }
                  store_planes(sums.data(), image_stride, image, image_count,
                               group * s_.wide_channels + channel, channels, bias, wide);
                }
              });
  }

  void to_weight(Input wide, Input narrow, Output weight) const {
    const std::int64_t parts = s_.weight_parts();
    const std::int64_t rows = s_.row_step();
    const std::int64_t row_blocks = divide_up(s_.narrow_channels, rows);
    const std::int64_t step = shared_step(parts * s_.groups * row_blocks);
    const std::int64_t channel_blocks = divide_up(s_.wide_channels, step);
    const std::int64_t part_tasks = s_.groups * row_blocks * channel_blocks;
    const std::int64_t part_span =
        divide_up(divide_up(s_.positions(), kPositions), parts) * kPositions;
    const std::int64_t size = s_.groups * s_.narrow_channels * s_.depth();
    const bool is_direct = parts == 1 && !weight.is_half;
    float* all_sums = is_direct ? weight.floats() : call_.scratch();
    for_tasks(parts * part_tasks, rows * step * s_.taps * part_span,
              [&](std::int64_t begin, std::int64_t end) {
                Taps taps(windows_, wide_stride_);
                const Buffer unfolded(step * s_.taps * kRowStride);
                const Buffer right(right_size(unit_, kPositions, step * s_.taps));
                const Buffer gathered(rows * kRowStride);
                const Buffer left(left_size(unit_, rows, kPositions));
                const Output columns{unfolded.data(), wide.is_half};
                for (std::int64_t task = begin; task < end; ++task) {
                  const std::int64_t part = task / part_tasks;
                  const std::int64_t group = task / (channel_blocks * row_blocks) % s_.groups;
                  const std::int64_t top = task / channel_blocks % row_blocks * rows;
                  const std::int64_t height = std::min(rows, s_.narrow_channels - top);
                  const std::int64_t channel = task % channel_blocks * step;
                  const std::int64_t channels = std::min(step, s_.wide_channels - channel);
                  const std::int64_t row = group * s_.narrow_channels + top;
                  const std::int64_t last = std::min(s_.positions(), (part + 1) * part_span);
                  for (std::int64_t first = part * part_span; first < last; first += kPositions) {
                    const std::int64_t count = std::min(kPositions, last - first);
                    start(taps, first, count, columns, channels);
                    taps.unfold(wide + (group * s_.wide_channels + channel) * wide_plane_, channels,
                                columns, kRowStride);
                    multiply(
                        as_left(unit_, narrow_rows(narrow, first, count, row, height, gathered),
                                height, count, left.data()),
                        as_right(unit_, {columns, 1, kRowStride}, count, channels * s_.taps,
                                 right.data()),
                        channels * s_.taps,
                        {all_sums + part * size + row * s_.depth() + channel * s_.taps, s_.depth(),
                         first > part * part_span});
                  }
                }
              });
    if (!is_direct) add_rows(call_, all_sums, parts, size, weight);
  }

 private:
  /// `work` is the multiplications of one task.
  void for_tasks(std::int64_t tasks, std::int64_t work,
                 const std::function<void(std::int64_t, std::int64_t)>& body) const {
    call_.parallel_for(tasks, divide_up(1U << 20U, work), body);
  }

  /// How many wide channels a task takes, if there are this many tasks for each such group.
  [[nodiscard]] std::int64_t shared_step(std::int64_t tasks) const {
    const std::int64_t even = divide_up(s_.wide_channels, divide_up(2 * call_.threads(), tasks));
    return std::min(s_.channel_step(), std::max(even, divide_up(16, s_.taps)));
  }

  [[nodiscard]] Matrix weights(Input weight) const { return {weight, s_.depth(), 1}; }

  [[nodiscard]] matrix::Right unfolded_right(Input columns, std::int64_t depth, std::int64_t count,
                                             const Buffer& memory) const {
    const Matrix rows{columns, kRowStride, 1};
    const auto plain = as_plain_right(unit_, rows, depth, round_up(count, 16));
    return plain ? *plain : as_right(unit_, rows, depth, count, memory.data());
  }

  void start(Taps& taps, std::int64_t first, std::int64_t count, Output columns,
             std::int64_t channels) const {
    taps.cover(first, count);
    std::memset(columns.data, 0, channels * s_.taps * kRowStride * (columns.is_half ? 2 : 4));
  }

  /// Calls `body(row, position, place, length)` for each contiguous piece of the narrow tensor.
  void for_narrow(std::int64_t first, std::int64_t count, std::int64_t channel, std::int64_t rows,
                  auto body) const {
    for (std::int64_t position = 0; position < count;) {
      const std::int64_t image = (first + position) / s_.narrow_plane;
      const std::int64_t within = (first + position) % s_.narrow_plane;
      const std::int64_t length = std::min(s_.narrow_plane - within, count - position);
      const std::int64_t place =
          (image * s_.groups * s_.narrow_channels + channel) * s_.narrow_plane + within;
      for (std::int64_t row = 0; row < rows; ++row)
        body(row, position, place + row * s_.narrow_plane, length);
      position += length;
    }
  }

  /// Channels x positions. They are copied together only if they come from several samples.
  [[nodiscard]] Matrix narrow_rows(Input narrow, std::int64_t first, std::int64_t count,
                                   std::int64_t channel, std::int64_t rows,
                                   const Buffer& memory) const {
    const std::int64_t image = first / s_.narrow_plane;
    if (image == (first + count - 1) / s_.narrow_plane) {
      return {narrow + (image * s_.groups * s_.narrow_channels + channel) * s_.narrow_plane +
                  first % s_.narrow_plane,
              s_.narrow_plane, 1};
    }
    const Output target{memory.data(), narrow.is_half};
    for_narrow(
        first, count, channel, rows,
        [&](std::int64_t row, std::int64_t position, std::int64_t place, std::int64_t length) {
          std::memcpy((target + row * kRowStride + position).data, (narrow + place).data,
                      length * (narrow.is_half ? 2 : 4));
        });
    return {target, kRowStride, 1};
  }

  void store_planes(const float* sums, std::int64_t image_stride, std::int64_t image,
                    std::int64_t images, std::int64_t channel, std::int64_t channels, Input bias,
                    Output wide) const {
    for (std::int64_t index = 0; index < images; ++index, sums += image_stride) {
      const Output target = wide + ((image + index) * wide_stride_ + channel * wide_plane_);
      if (!bias) simd::copy(sums, channels * wide_plane_, target);
      for (std::int64_t plane = 0; bias && plane < channels; ++plane) {
        const float shift = bias[channel + plane];
        simd::for_each(plane * wide_plane_, (plane + 1) * wide_plane_,
                       [=](auto at) { at.store(target, at.load(sums) + shift); });
      }
    }
  }

  const Call& call_;
  Windows windows_;
  matrix::Unit unit_;
  Sizes s_;
  std::int64_t wide_plane_;
  std::int64_t wide_stride_;
};

}  // namespace wholeop::kernels::convolution
