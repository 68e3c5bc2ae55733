#include "targets/cpu/kernels/entries/spatial/depthwise_grids.h"

#include <algorithm>

namespace wholeop::kernels::depthwise {

Geometry::Geometry(const Windows& windows) : windows(windows) {
  const Windows& w = windows;
  Windows::Triple extent{};
  for (int dim = 0; dim < 3; ++dim)
    extent[dim] = w.output[dim] + (w.size[dim] - 1) * w.dilation[dim] / w.stride[dim];
  grid_size = round_up(extent[0] * extent[1] * extent[2], kStep);
  phases = w.stride[0] * w.stride[1] * w.stride[2];
  // Of a point of the padded plane.
  const auto place = [&](std::int64_t z, std::int64_t y, std::int64_t x) {
    const std::int64_t phase =
        (z % w.stride[0] * w.stride[1] + y % w.stride[1]) * w.stride[2] + x % w.stride[2];
    return phase * grid_size + (z / w.stride[0] * extent[1] + y / w.stride[1]) * extent[2] +
           x / w.stride[2];
  };

  for (std::int64_t tap = 0; tap < w.taps(); ++tap) {
    offsets.push_back(place(tap / w.size[2] / w.size[1] * w.dilation[0],
                            tap / w.size[2] % w.size[1] * w.dilation[1],
                            tap % w.size[2] * w.dilation[2]));
  }
  for (std::int64_t line = 0; line < w.output[0] * w.output[1]; ++line) {
    narrow_runs.push_back({(line / w.output[1] * extent[1] + line % w.output[1]) * extent[2],
                           line * w.output[2], w.output[2]});
  }
  // What lies past the grids is in no window.
  const std::int64_t width = std::min(w.input[2], extent[2] * w.stride[2] - w.padding[2]);
  for (std::int64_t line = 0; line < w.input[0] * w.input[1]; ++line) {
    const std::int64_t z = line / w.input[1] + w.padding[0];
    const std::int64_t y = line % w.input[1] + w.padding[1];
    if (z >= extent[0] * w.stride[0] || y >= extent[1] * w.stride[1]) continue;
    for (std::int64_t x = 0; x < std::min(width, w.stride[2]); ++x) {
      wide_runs.push_back({place(z, y, x + w.padding[2]), line * w.input[2] + x,
                           divide_up(width - x, w.stride[2])});
    }
  }
}

}  // namespace wholeop::kernels::depthwise
