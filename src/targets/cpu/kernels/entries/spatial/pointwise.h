// Convolutions whose filter is one tap and meets every position: a matrix product for each sample.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/entries/spatial/unfolded.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::convolution {

/// Small planes are better joined across samples, as unfolding does.
inline bool is_pointwise(const Windows& windows, const Sizes& sizes) {
  constexpr Windows::Triple kOnes{1, 1, 1};
  return windows.size == kOnes && windows.stride == kOnes && windows.padding == Windows::Triple{} &&
         windows.input == windows.output && sizes.groups == 1 && sizes.narrow_plane >= 128;
}

/// `weight` has a row for each channel of the result.
inline void mix_channels(const Call& call, const Sizes& sizes, const Matrix& weight,
                         std::int64_t rows, std::int64_t depth, Input input, Input bias,
                         Output result) {
  const std::int64_t plane = sizes.narrow_plane;
  matrix::Product product{.left = weight,
                          .right = {input, plane, 1},
                          .rows = rows,
                          .depth = depth,
                          .columns = plane,
                          .result = result,
                          .batches = sizes.batch,
                          .right_batch_stride = depth * plane,
                          .may_round = call.may_round()};
  if (bias) {
    product.finish = [bias](const matrix::Segment& part) {
      const float shift = bias[part.row];
      simd::for_each(0, part.count,
                     [&](auto at) { at.store(part.target, at.load(part.sums) + shift); });
    };
  }
  compute(call, product);
}

/// Sums each sample's share. Gives false, and does nothing, if those would outweigh the samples.
inline bool correlate_channels(const Call& call, const Sizes& sizes, Input wide, Input narrow,
                               Output weight) {
  const std::int64_t plane = sizes.narrow_plane;
  const std::int64_t rows = sizes.narrow_channels;
  const std::int64_t columns = sizes.wide_channels;
  if (4 * rows * columns > (rows + columns) * plane) return false;
  const Buffer shares(sizes.batch * rows * columns);
  matrix::compute(call, {.left = {narrow, plane, 1},
                         .right = {wide, 1, plane},
                         .rows = rows,
                         .depth = plane,
                         .columns = columns,
                         .result = shares.data(),
                         .batches = sizes.batch,
                         .left_batch_stride = rows * plane,
                         .right_batch_stride = columns * plane,
                         .may_round = call.may_round()});
  add_rows(call, shares.data(), sizes.batch, rows * columns, weight);
  return true;
}

}  // namespace wholeop::kernels::convolution
