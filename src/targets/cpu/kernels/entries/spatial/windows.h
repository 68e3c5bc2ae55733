// Windows that slide over the planes of a (batch, channels, plane...) tensor, as in convolution and
// pooling. The positions of a window are numbered through the whole batch.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels {

/// In three dimensions; fewer are filled up at the front.
struct Windows {
  using Triple = std::array<std::int64_t, 3>;

  Triple input;
  Triple output;
  Triple size;
  Triple stride;
  Triple padding;
  Triple dilation;

  /// The shapes have only the dimensions of a plane. The rest comes from the attributes.
  static Windows plan(Plan& plan, const ir::Shape& input, const ir::Shape& output,
                      const ir::Shape& size);
  /// For whole tensors, whose last `rank` dimensions are the plane. It also sets "planes".
  static Windows plan_pooling(Plan& plan, int rank, const ir::Shape& input,
                              const ir::Shape& output);
  static Windows of(const Call& call);

  [[nodiscard]] std::int64_t input_plane() const { return input[0] * input[1] * input[2]; }
  [[nodiscard]] std::int64_t output_plane() const { return output[0] * output[1] * output[2]; }
  [[nodiscard]] std::int64_t taps() const { return size[0] * size[1] * size[2]; }
};

/// What each tap of the window meets, over a range of positions. The same serves every channel.
class Taps {
 public:
  /// Positions from `position` on meet the elements from `source` on, a window's stride apart.
  struct Run {
    std::int64_t position;
    std::int64_t source;
    std::int64_t count;
  };
  struct Tap {
    std::vector<Run> runs;
    /// Positions inside a run that meet padding. Passing over them makes one run of many lines.
    std::vector<std::int32_t> holes;
  };

  /// `image_stride` is the distance between the samples of the input.
  Taps(const Windows& windows, std::int64_t image_stride, bool allows_holes = true)
      : windows_(windows),
        image_stride_(image_stride),
        allows_holes_(allows_holes),
        taps_(windows.taps()) {}

  /// Runs count their positions from `first`.
  void cover(std::int64_t first, std::int64_t count);
  const Tap& operator[](std::int64_t tap) const { return taps_[tap]; }

  /// Fills a row for each tap of each channel. Only what is not padding is sure to be written, so
  /// the rows must start as zeros. They have the type of `input`.
  void unfold(Input input, std::int64_t channels, Output rows, std::int64_t row_stride) const;
  /// The transpose of `unfold`: it adds the rows, which it may change, to `input`.
  void fold(float* rows, std::int64_t row_stride, std::int64_t channels, float* input) const;

 private:
  void add_run(Tap& tap, const Run& run) const;

  Windows windows_;
  std::int64_t image_stride_;
  bool allows_holes_;
  std::vector<Tap> taps_;
};

}  // namespace wholeop::kernels
