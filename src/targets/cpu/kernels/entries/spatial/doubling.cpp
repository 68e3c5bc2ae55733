// Nearest-neighbour resizing to twice the height and width, as decoders do it, and its gradient.

#include <algorithm>
#include <utility>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

using simd::native::Floats;
using simd::native::kLanes;
using Lanes = std::make_integer_sequence<int, kLanes>;

template <bool IsBackward>
void plan_doubling(Plan& plan) {
  const ir::Shape given = plan.floats("input");
  const ir::Shape result = plan.next_result().shape;
  plan.float_result("result", result);
  const ir::Shape& small = IsBackward ? result : given;
  const auto is_two = [&](const char* name) {
    const ir::Attribute* const scale = ir::find(plan.signature().attributes, name);
    return scale == nullptr || scale->number() == 2;
  };
  require(small.size() == 4 && is_two("scales_h") && is_two("scales_w") &&
              (IsBackward ? given : result) ==
                  ir::Shape{small[0], small[1], 2 * small[2], 2 * small[3]},
          "the height and the width are not doubled");
  plan.set("lines", ir::element_count(small) / small[3]);
  plan.set("width", small[3]);
}

/// Calls `body(at, small, large, left, right)` for each register of each small line. `small` and
/// `large` are where the line and its two doubles start. In those, `left` and `right` cover `at`.
void for_each_register(const Call& call, const auto& body) {
  const std::int64_t width = call.integer("width");
  call.parallel_for(call.integer("lines"), grain_for(4 * width), [&](auto begin, auto end) {
    for (auto line = begin; line < end; ++line) {
      simd::for_each<1>(0, width, [&](auto at) {
        const simd::Partial left{2 * at.offset, std::min(2 * at.count, kLanes)};
        const simd::Partial right{left.offset + left.count, 2 * at.count - left.count};
        body(at, line * width, 4 * line * width, left, right);
      });
    }
  });
}

template <int First, int... Lane>
simd::Vector<1> repeated(const simd::Vector<1>& x, std::integer_sequence<int, Lane...> /*lanes*/) {
  return simd::Vector<1>::map(
      [](Floats all) { return __builtin_shufflevector(all, all, (First + Lane / 2)...); }, x);
}

template <int... Lane>
simd::Vector<1> sums_of_pairs(const simd::Vector<1>& low, const simd::Vector<1>& high,
                              std::integer_sequence<int, Lane...> /*lanes*/) {
  return simd::Vector<1>::map(
      [](Floats a, Floats b) {
        return __builtin_shufflevector(a, b, (2 * Lane)...) +
               __builtin_shufflevector(a, b, (2 * Lane + 1)...);
      },
      low, high);
}

void enlarge(const Call& call) {
  const Input input = call.input("input");
  const Output result = call.output("result");
  const std::int64_t stride = 2 * call.integer("width");
  for_each_register(call, [=](auto at, auto small, auto large, auto left, auto right) {
    const auto x = at.load(input + small);
    for (const Output line : {result + large, result + (large + stride)}) {
      left.store(line, repeated<0>(x, Lanes()));
      right.store(line, repeated<kLanes / 2>(x, Lanes()));
    }
  });
}

void shrink(const Call& call) {
  const Input gradient = call.input("input");
  const Output result = call.output("result");
  const std::int64_t stride = 2 * call.integer("width");
  for_each_register(call, [=](auto at, auto small, auto large, auto left, auto right) {
    const auto columns = [&](const simd::Partial& part) {
      return part.load(gradient + large) + part.load(gradient + (large + stride));
    };
    at.store(result + small, sums_of_pairs(columns(left), columns(right), Lanes()));
  });
}

const Registration kForward("upsample_nearest2d",
                            {.version = 1, .plan = plan_doubling<false>, .run = enlarge});
const Registration kBackward("upsample_nearest2d_backward",
                             {.version = 1, .plan = plan_doubling<true>, .run = shrink});

}  // namespace
}  // namespace wholeop::kernels
