// Max pooling over the last two or three dimensions, and its gradient.

#include <algorithm>
#include <limits>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/windows.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

namespace native = simd::native;

template <int Rank>
void plan_planes(Plan& plan, const ir::Shape& input, const ir::Shape& output) {
  require(Windows::plan_pooling(plan, Rank, input, output).input_plane() <=
              std::numeric_limits<std::int32_t>::max(),
          "a plane has over 2^31 elements");
}

template <int Rank>
void plan_forward(Plan& plan) {
  const ir::Shape input = plan.floats("input");
  const ir::Shape output = plan.next_result().shape;
  plan.float_result("output", output);
  plan.result("indices", {ir::DType::I64, output});
  plan_planes<Rank>(plan, input, output);
}

/// The largest so far of each window, and its place in the plane.
struct Best {
  float* values;
  std::int32_t* places;
};

/// Eager keeps the first maximum, or the last NaN. A place of -1 has met nothing yet.
[[gnu::flatten]] void compare(const float* plane, const Taps::Run& run, std::int64_t step,
                              Best best) {
  const auto offsets = native::lane_numbers() * static_cast<std::int32_t>(step);
  for (std::int64_t done = 0; done < run.count; done += native::kLanes) {
    const std::int64_t first = run.source + done * step;
    const auto count = static_cast<int>(std::min<std::int64_t>(native::kLanes, run.count - done));
    const native::Floats met = simd::load_strided(plane + first, step, count);
    float* values = best.values + run.position + done;
    auto* places = reinterpret_cast<float*>(best.places + run.position + done);
    const native::Floats held = native::load(values);
    const auto held_places = reinterpret_cast<native::Integers>(native::load(places));
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone.
    const native::Integers wins =
        ((met > held) | (met != met) | (held_places < 0)) & native::first_lanes(count);
    native::store(values, wins ? met : held);
    native::store(places, reinterpret_cast<native::Floats>(
                              wins ? offsets + static_cast<std::int32_t>(first) : held_places));
  }
}

void max_pool(const Call& call) {
  const Windows windows = Windows::of(call);
  const std::int64_t wide = windows.input_plane();
  const std::int64_t narrow = windows.output_plane();
  const Input input = call.input("input");
  const Output output = call.output("output");
  auto* indices = call.result<std::int64_t>("indices");
  Taps taps(windows, 0, /*allows_holes=*/false);
  taps.cover(0, narrow);

  call.parallel_for(call.integer("planes"), grain_for(narrow * windows.taps()),
                    [&](auto begin, auto end) {
                      const Buffer widened(input.is_half ? wide : 0);
                      std::vector<float> values(narrow + native::kLanes);
                      std::vector<std::int32_t> places(values.size());
                      for (auto plane = begin; plane < end; ++plane) {
                        const Input source = input + plane * wide;
                        if (source.is_half) simd::copy(source, wide, widened.data());
                        std::ranges::fill(places, -1);
                        for (std::int64_t tap = 0; tap < windows.taps(); ++tap) {
                          for (const Taps::Run& run : taps[tap].runs) {
                            compare(source.is_half ? widened.data() : source.floats(), run,
                                    windows.stride[2], {values.data(), places.data()});
                          }
                        }
                        simd::copy(values.data(), narrow, output + plane * narrow);
                        std::copy_n(places.begin(), narrow, indices + plane * narrow);
                      }
                    });
}

template <int Rank>
void plan_backward(Plan& plan) {
  const ir::Shape output = plan.floats("gradient");
  const ir::Shape input = plan.floats("input");
  plan.operand("indices", {ir::DType::I64, output});
  plan.float_result("result", input);
  plan_planes<Rank>(plan, input, output);
}

void max_pool_backward(const Call& call) {
  const Windows windows = Windows::of(call);
  const std::int64_t wide = windows.input_plane();
  const std::int64_t narrow = windows.output_plane();
  const Input gradient = call.input("gradient");
  const auto* indices = call.operand<std::int64_t>("indices");
  const Output result = call.output("result");

  call.parallel_for(call.integer("planes"), 2 * grain_for(wide), [=](auto begin, auto end) {
    const Buffer widened(result.is_half ? wide : 0);
    for (auto plane = begin; plane < end; ++plane) {
      const Output target = result + plane * wide;
      float* sums = target.is_half ? widened.data() : target.floats();
      simd::fill(sums, wide, 0);
      for (std::int64_t window = plane * narrow; window < (plane + 1) * narrow; ++window) {
        if (indices[window] >= 0 && indices[window] < wide)
          sums[indices[window]] += gradient[window];
      }
      if (target.is_half) simd::copy(sums, wide, target);
    }
  });
}

const Registration kForward2("max_pool2d",
                             {.version = 2, .plan = plan_forward<2>, .run = max_pool});
const Registration kForward3("max_pool3d",
                             {.version = 1, .plan = plan_forward<3>, .run = max_pool});
const Registration kBackward2("max_pool2d_backward",
                              {.version = 2, .plan = plan_backward<2>, .run = max_pool_backward});
const Registration kBackward3("max_pool3d_backward",
                              {.version = 1, .plan = plan_backward<3>, .run = max_pool_backward});

}  // namespace
}  // namespace wholeop::kernels
