#include "targets/cpu/kernels/entries/spatial/windows.h"

#include <algorithm>
#include <cstring>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

template <typename Element>
[[gnu::flatten]] void copy_strided(const Element* source, std::int64_t step, std::int64_t count,
                                   Element* target) {
  namespace native = simd::native;
  if (step > 2 || count < native::kLanes / 2) {
    for (std::int64_t i = 0; i < count; ++i) target[i] = source[i * step];
    return;
  }
  for (std::int64_t done = 0; done < count; done += native::kLanes) {
    const auto lanes = static_cast<int>(std::min<std::int64_t>(native::kLanes, count - done));
    if constexpr (sizeof(Element) == sizeof(float)) {
      const native::Floats x = simd::load_strided(source + 2 * done, 2, lanes);
      lanes == native::kLanes ? native::store(target + done, x)
                              : native::store_first(target + done, lanes, x);
    } else {
      // Each wanted number is the low half of a word. The last has no word, as that could lie
      // outside.
      const int words = done + lanes < count ? lanes : lanes - 1;
      const native::Floats x =
          native::load_first(reinterpret_cast<const float*>(source + 2 * done), words);
      native::narrow(target + done, words, reinterpret_cast<native::Bits>(x) & 0xFFFFU);
    }
  }
  target[count - 1] = source[(count - 1) * step];
}

Windows windows_from(std::span<const std::int64_t> all) {
  const auto triple = [&](std::size_t index) {
    return Windows::Triple{all[3 * index], all[3 * index + 1], all[3 * index + 2]};
  };
  return {triple(0), triple(1), triple(2), triple(3), triple(4), triple(5)};
}

}  // namespace

Windows Windows::plan(Plan& plan, const ir::Shape& input, const ir::Shape& output,
                      const ir::Shape& size) {
  const std::size_t rank = input.size();
  require(rank >= 1 && rank <= 3, "a window must have one to three dimensions");
  ir::Dims all;
  const auto add = [&](ir::Dims values, std::int64_t filler) {
    if (values.size() == 1) values.resize(rank, values[0]);
    require(values.size() == rank, "an argument has the wrong number of dimensions");
    require(std::ranges::min(values) >= filler, "an argument is too small");
    all.insert(all.end(), 3 - rank, filler);
    all.insert(all.end(), values.begin(), values.end());
  };
  const ir::Dims stride = plan.attribute("stride").integers();
  for (const ir::Dims& values : {input, output, size, stride.empty() ? size : stride})
    add(values, 1);
  add(plan.attribute("padding").integers(), 0);
  const ir::Attribute* dilation = ir::find(plan.signature().attributes, "dilation");
  add(dilation != nullptr ? dilation->integers() : ir::Dims{1}, 1);
  plan.set("windows", ir::dense_array(all));
  return windows_from(all);
}

Windows Windows::plan_pooling(Plan& plan, int rank, const ir::Shape& input,
                              const ir::Shape& output) {
  require(std::ssize(input) >= rank && input.size() == output.size() &&
              std::equal(input.begin(), input.end() - rank, output.begin()),
          "the shapes do not fit together");
  plan.set("planes", ir::element_count({input.begin(), input.end() - rank}));
  return Windows::plan(plan, {input.end() - rank, input.end()}, {output.end() - rank, output.end()},
                       plan.attribute("kernel_size").integers());
}

Windows Windows::of(const Call& call) { return windows_from(call.integers("windows")); }

void Taps::cover(std::int64_t first, std::int64_t count) {
  const Windows& w = windows_;
  for (std::int64_t index = 0; index < w.taps(); ++index) {
    Tap& tap = taps_[index];
    tap.runs.clear();
    tap.holes.clear();
    const Windows::Triple place{index / w.size[2] / w.size[1], index / w.size[2] % w.size[1],
                                index % w.size[2]};
    Windows::Triple shift{};
    for (int dim = 0; dim < 3; ++dim) shift[dim] = place[dim] * w.dilation[dim] - w.padding[dim];
    // The positions in a line at which this tap is inside the input.
    const std::int64_t low = divide_up(std::max<std::int64_t>(-shift[2], 0), w.stride[2]);
    const std::int64_t high = std::min(
        w.output[2], divide_up(std::max<std::int64_t>(w.input[2] - shift[2], 0), w.stride[2]));

    for (std::int64_t line = first / w.output[2]; line * w.output[2] < first + count; ++line) {
      const std::int64_t y = line % w.output[1] * w.stride[1] + shift[1];
      const std::int64_t z = line / w.output[1] % w.output[0] * w.stride[0] + shift[0];
      const std::int64_t start = line * w.output[2] - first;
      const std::int64_t begin = std::max(low, -start);
      const std::int64_t end = std::min(high, count - start);
      if (y < 0 || y >= w.input[1] || z < 0 || z >= w.input[0] || begin >= end) continue;
      const std::int64_t image = line / (w.output[1] * w.output[0]);
      add_run(tap, {start + begin,
                    image * image_stride_ + (z * w.input[1] + y) * w.input[2] +
                        begin * w.stride[2] + shift[2],
                    end - begin});
    }
  }
}

void Taps::add_run(Tap& tap, const Run& run) const {
  constexpr std::int64_t kWidestHole = 3;
  if (!tap.runs.empty()) {
    Run& last = tap.runs.back();
    const std::int64_t distance = run.position - last.position;
    if (run.source - last.source == distance * windows_.stride[2] &&
        distance - last.count <= (allows_holes_ ? kWidestHole : 0)) {
      for (auto hole = last.position + last.count; hole < run.position; ++hole)
        tap.holes.push_back(static_cast<std::int32_t>(hole));
      last.count = distance + run.count;
      return;
    }
  }
  tap.runs.push_back(run);
}

void Taps::unfold(Input input, std::int64_t channels, Output rows, std::int64_t row_stride) const {
  const std::int64_t step = windows_.stride[2];
  const std::int64_t plane = windows_.input_plane();
  const auto copy = [&]<typename Element>(const Element* source, Element* row) {
    for (std::int64_t channel = 0; channel < channels; ++channel, source += plane) {
      for (const Tap& tap : taps_) {
        for (const auto [position, first, count] : tap.runs) {
          if (step == 1) {
            std::memcpy(row + position, source + first, count * sizeof(Element));
          } else {
            copy_strided(source + first, step, count, row + position);
          }
        }
        for (const std::int32_t hole : tap.holes) row[hole] = 0;
        row += row_stride;
      }
    }
  };
  input.is_half ? copy(input.halves(), rows.halves()) : copy(input.floats(), rows.floats());
}

[[gnu::flatten]] void Taps::fold(float* rows, std::int64_t row_stride, std::int64_t channels,
                                 float* input) const {
  const std::int64_t step = windows_.stride[2];
  const std::int64_t plane = windows_.input_plane();
  // One tap for all channels at a time: a load stalls if it overlaps part of a recent store.
  for (const Tap& tap : taps_) {
    const std::int64_t channel_stride = std::ssize(taps_) * row_stride;
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (const std::int32_t hole : tap.holes) rows[channel * channel_stride + hole] = 0;
    }
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (const auto [position, first, count] : tap.runs) {
        const float* source = rows + channel * channel_stride + position;
        float* target = input + channel * plane + first;
        if (step == 1) {
          simd::for_each(0, count,
                         [=](auto at) { at.store(target, at.load(target) + at.load(source)); });
          continue;
        }
#pragma GCC unroll 4
        for (std::int64_t i = 0; i < count; ++i) target[i * step] += source[i];
      }
    }
    rows += row_stride;
  }
}

}  // namespace wholeop::kernels
