// Average pooling over the last two or three dimensions, and its gradient. The input lines under a
// line of windows are summed first, so that only one line is read with a stride.

#include <algorithm>
#include <array>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/windows.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

template <int Rank, bool IsBackward>
void plan_pooling(Plan& plan) {
  const ir::Shape output = IsBackward ? plan.floats("gradient") : plan.next_result().shape;
  const ir::Shape input = plan.floats("input");
  plan.float_result("result", IsBackward ? input : output);
  const Windows w = Windows::plan_pooling(plan, Rank, input, output);
  for (int dim = 0; dim < 3; ++dim) {
    require(w.size[dim] <= 2 * w.input[dim] + 1 && w.padding[dim] <= w.size[dim] / 2 &&
                w.output[dim] - 1 <= (w.input[dim] + w.padding[dim] - 1) / w.stride[dim],
            "a window lies mostly outside the input");
  }
  plan.pass("count_include_pad");
  const ir::Attribute* const divisor = ir::find(plan.signature().attributes, "divisor_override");
  plan.set("divisor", divisor != nullptr ? divisor->number() : 0.0);
}

class Pooling {
 public:
  explicit Pooling(const Call& call)
      : w(Windows::of(call)), divisor_(static_cast<float>(call.real("divisor"))) {
    const bool counts_padding = call.flag("count_include_pad");
    for (int dim = 0; dim < 3; ++dim) {
      for (std::int64_t place = 0; place < w.output[dim]; ++place) {
        const std::int64_t start = place * w.stride[dim] - w.padding[dim];
        const std::int64_t end = std::min(start + w.size[dim], w.input[dim] + w.padding[dim]);
        const Span inside{std::max<std::int64_t>(start, 0), std::min(end, w.input[dim])};
        spans_[dim].push_back(inside);
        counts_[dim].push_back(
            static_cast<float>(counts_padding ? end - start : inside.end - inside.begin));
      }
    }
  }

  /// Of an input line with its padding, and all that the last window reaches.
  [[nodiscard]] std::int64_t padded_width() const {
    return std::max(w.padding[2] + w.input[2], (w.output[2] - 1) * w.stride[2] + w.size[2]);
  }

  /// Calls `body(place, for_inputs, divisors)` for each line of a plane's windows. `for_inputs`
  /// calls its argument with the place of each input line under them, and `divisors` takes a
  /// cursor.
  void for_each_line(const auto& body) const {
    for (std::int64_t z = 0, place = 0; z < w.output[0]; ++z) {
      for (std::int64_t y = 0; y < w.output[1]; ++y, place += w.output[2]) {
        const auto for_inputs = [&](const auto& visit) {
          for (auto layer = spans_[0][z].begin; layer < spans_[0][z].end; ++layer) {
            for (auto row = spans_[1][y].begin; row < spans_[1][y].end; ++row)
              visit((layer * w.input[1] + row) * w.input[2]);
          }
        };
        body(place, for_inputs, [&, lines = counts_[0][z] * counts_[1][y]](const auto& at) {
          return divisor_ != 0 ? simd::Vector<1>(divisor_) : at.load(counts_[2].data()) * lines;
        });
      }
    }
  }

  const Windows w;

 private:
  struct Span {
    std::int64_t begin;
    std::int64_t end;
  };

  /// Zero if there is none.
  float divisor_;
  std::array<std::vector<Span>, 3> spans_;
  std::array<std::vector<float>, 3> counts_;
};

[[gnu::flatten]] void pool_plane(const Pooling& pooling, Input input, float* line, Output result) {
  const Windows& w = pooling.w;
  pooling.for_each_line([&](std::int64_t place, const auto& for_inputs, const auto& divisors) {
    simd::for_each<1>(0, w.input[2], [&](auto at) {
      simd::Vector<1> total = 0.0F;
      for_inputs([&](std::int64_t start) { total = total + at.load(input + start); });
      at.store(line + w.padding[2], total);
    });
    simd::for_each<1>(0, w.output[2], [&](auto at) {
      simd::Vector<1> total = 0.0F;
      for (std::int64_t tap = 0; tap < w.size[2]; ++tap) {
        total.parts[0] +=
            simd::load_strided(line + at.offset * w.stride[2] + tap, w.stride[2], at.count);
      }
      at.store(result + place, total / divisors(at));
    });
  });
}

void pool(const Call& call) {
  const Pooling pooling(call);
  const std::int64_t wide = pooling.w.input_plane();
  const std::int64_t narrow = pooling.w.output_plane();
  const Input input = call.input("input");
  const Output result = call.output("result");
  call.parallel_for(call.integer("planes"), grain_for(wide + 32), [&](auto begin, auto end) {
    std::vector<float> line(pooling.padded_width());
    for (auto plane = begin; plane < end; ++plane)
      pool_plane(pooling, input + plane * wide, line.data(), result + plane * narrow);
  });
}

/// `memory` has room for a padded line, and for a plane of windows after it.
[[gnu::flatten]] void spread_plane(const Pooling& pooling, Input gradient, float* memory,
                                   float* sums) {
  const Windows& w = pooling.w;
  const std::int64_t width = pooling.padded_width();
  float* const shares = memory + width;
  simd::fill(sums, w.input_plane(), 0);
  pooling.for_each_line([&](std::int64_t place, const auto& /*for_inputs*/, const auto& divisors) {
    simd::for_each<1>(0, w.output[2], [&](auto at) {
      at.store(shares + place, at.load(gradient + place) / divisors(at));
    });
  });
  pooling.for_each_line([&](std::int64_t place, const auto& for_inputs, const auto& /*divisors*/) {
    std::fill_n(memory, width, 0.0F);
    for (std::int64_t tap = 0; tap < w.size[2]; ++tap) {
      for (std::int64_t x = 0; x < w.output[2]; ++x)
        memory[x * w.stride[2] + tap] += shares[place + x];
    }
    for_inputs([&](std::int64_t start) {
      simd::for_each<1>(0, w.input[2], [&](auto at) {
        at.store(sums + start, at.load(sums + start) + at.load(memory + w.padding[2]));
      });
    });
  });
}

void spread(const Call& call) {
  const Pooling pooling(call);
  const std::int64_t wide = pooling.w.input_plane();
  const std::int64_t narrow = pooling.w.output_plane();
  const Input gradient = call.input("gradient");
  const Output result = call.output("result");
  call.parallel_for(call.integer("planes"), grain_for(wide + 32), [&](auto begin, auto end) {
    const Buffer memory(pooling.padded_width() + narrow);
    const Buffer widened(result.is_half ? wide : 0);
    for (auto plane = begin; plane < end; ++plane) {
      const Output target = result + plane * wide;
      float* const sums = target.is_half ? widened.data() : target.floats();
      spread_plane(pooling, gradient + plane * narrow, memory.data(), sums);
      if (target.is_half) simd::copy(sums, wide, target);
    }
  });
}

const Registration kForward2("avg_pool2d",
                             {.version = 2, .plan = plan_pooling<2, false>, .run = pool});
const Registration kForward3("avg_pool3d",
                             {.version = 1, .plan = plan_pooling<3, false>, .run = pool});
const Registration kBackward2("avg_pool2d_backward",
                              {.version = 2, .plan = plan_pooling<2, true>, .run = spread});
const Registration kBackward3("avg_pool3d_backward",
                              {.version = 1, .plan = plan_pooling<3, true>, .run = spread});

}  // namespace
}  // namespace wholeop::kernels
