#include "targets/cpu/kernels/entries/spatial/depthwise.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

namespace native = simd::native;
using depthwise::Grids;
using depthwise::kStep;
using depthwise::Run;

struct Term {
  const float* source;
  float factor;
};

[[gnu::flatten]] void combine(const std::vector<Term>& terms, float start, std::int64_t count,
                              float* target) {
  for (simd::Full<4> at{0}; at.offset < count; at.offset += kStep) {
    simd::Vector<4> total = start;
    for (const Term& term : terms) total = multiply_add(at.load(term.source), term.factor, total);
    at.store(target, total);
  }
}

[[gnu::flatten]] float dot(const float* a, const float* b, std::int64_t count) {
  simd::Vector<4> total = 0.0F;
  for (simd::Full<4> at{0}; at.offset < count; at.offset += kStep)
    total = multiply_add(at.load(a), at.load(b), total);
  return fold_lanes(fold_registers(total, simd::Sum{}), simd::Sum{});
}

[[gnu::flatten]] void spread(Input plane, const std::vector<Run>& runs, std::int64_t step,
                             float* grids) {
  for (const auto [grid, first, count] : runs) {
    if (step == 1) {
      simd::copy(plane + first, count, grids + grid);
    } else if (plane.is_half) {
      for (std::int64_t i = 0; i < count; ++i) grids[grid + i] = plane[first + i * step];
    } else {
      for (std::int64_t i = 0; i < count; i += native::kLanes) {
        const auto lanes = static_cast<int>(std::min<std::int64_t>(native::kLanes, count - i));
        native::store_first(grids + grid + i, lanes,
                            simd::load_strided(plane.floats() + first + i * step, step, lanes));
      }
    }
  }
}

}  // namespace

Depthwise::Depthwise(const Call& call, const Windows& windows, std::int64_t batch,
                     std::int64_t groups, std::int64_t multiplier)
    : call_(call), g_(windows), batch_(batch), groups_(groups), multiplier_(multiplier) {}

std::optional<depthwise::Stacks> Depthwise::stacks() const {
  const depthwise::Stacks all(call_, g_, batch_, groups_);
  return multiplier_ == 1 && all.are_worthwhile() ? std::optional(all) : std::nullopt;
}

std::int64_t Depthwise::grain() const {
  return 8 * grain_for(g_.grid_size * multiplier_ * g_.windows.taps());
}

void Depthwise::to_narrow(Input wide, Input weight, Input bias, Output narrow) const {
  if (const auto all = stacks()) return all->to_narrow(wide, weight, bias, narrow);
  const std::int64_t taps = g_.windows.taps();
  call_.parallel_for(batch_ * groups_, grain(), [&](std::int64_t begin, std::int64_t end) {
    const Grids phases(g_.grid_size, g_.phases);
    const Buffer sums(g_.grid_size);
    std::vector<Term> terms(taps);
    for (std::int64_t plane = begin; plane < end; ++plane) {
      spread(wide + plane * g_.windows.input_plane(), g_.wide_runs, g_.windows.stride[2],
             phases.data());
      for (std::int64_t member = 0; member < multiplier_; ++member) {
        const std::int64_t channel = plane % groups_ * multiplier_ + member;
        for (std::int64_t tap = 0; tap < taps; ++tap)
          terms[tap] = {phases.data() + g_.offsets[tap], weight[channel * taps + tap]};
        combine(terms, bias ? bias[channel] : 0, g_.narrow_runs.back().grid + g_.windows.output[2],
                sums.data());
        const Output target = narrow + (plane * multiplier_ + member) * g_.windows.output_plane();
        for (const Run& run : g_.narrow_runs)
          simd::copy(sums.data() + run.grid, run.count, target + run.plane);
      }
    }
  });
}

void Depthwise::to_wide(Input narrow, Input weight, Input bias, Output wide) const {
  if (const auto all = stacks()) return all->to_wide(narrow, weight, bias, wide);
  const std::int64_t taps = g_.windows.taps();
  const std::int64_t step = g_.windows.stride[2];
  call_.parallel_for(batch_ * groups_, grain(), [&](std::int64_t begin, std::int64_t end) {
    // Shifted back, a grid reads the zeros before it.
    const Grids members(2 * g_.grid_size, multiplier_);
    const Buffer sums(g_.phases * g_.grid_size);
    std::vector<Term> terms;
    for (std::int64_t plane = begin; plane < end; ++plane) {
      const std::int64_t group = plane % groups_;
      for (std::int64_t member = 0; member < multiplier_; ++member) {
        spread(narrow + (plane * multiplier_ + member) * g_.windows.output_plane(), g_.narrow_runs,
               1, members.data() + 2 * member * g_.grid_size);
      }
      const float start = bias ? bias[group] : 0;
      for (std::int64_t first = 0; first < g_.phases * g_.grid_size; first += g_.grid_size) {
        terms.clear();
        for (std::int64_t member = 0; member < multiplier_; ++member) {
          for (std::int64_t tap = 0; tap < taps; ++tap) {
            const std::int64_t shift = g_.offsets[tap] - first;
            if (shift < 0 || shift >= g_.grid_size) continue;
            terms.push_back({members.data() + 2 * member * g_.grid_size - shift,
                             weight[(group * multiplier_ + member) * taps + tap]});
          }
        }
        combine(terms, start, g_.grid_size, sums.data() + first);
      }
      const Output target = wide + plane * g_.windows.input_plane();
      simd::fill(target, g_.windows.input_plane(), start);
      for (const auto [grid, first, count] : g_.wide_runs) {
        if (step == 1) simd::copy(sums.data() + grid, count, target + first);
        for (std::int64_t i = 0; step > 1 && i < count; ++i)
          target.set(first + i * step, sums.data()[grid + i]);
      }
    }
  });
}

bool Depthwise::to_weight(Input wide, Input narrow, Output weight) const {
  if (const auto all = stacks()) {
    all->to_weight(wide, narrow, weight);
    return true;
  }
  const std::int64_t taps = g_.windows.taps();
  std::atomic<bool> is_finite = true;
  call_.parallel_for(
      groups_, divide_up(grain(), batch_), [&](std::int64_t begin, std::int64_t end) {
        const Grids phases(g_.grid_size, g_.phases);
        const Grids results(g_.grid_size, 1);
        for (std::int64_t group = begin; group < end; ++group) {
          std::vector<double> sums(multiplier_ * taps);
          for (std::int64_t plane = group; plane < batch_ * groups_; plane += groups_) {
            spread(wide + plane * g_.windows.input_plane(), g_.wide_runs, g_.windows.stride[2],
                   phases.data());
            for (std::int64_t member = 0; member < multiplier_; ++member) {
              spread(narrow + (plane * multiplier_ + member) * g_.windows.output_plane(),
                     g_.narrow_runs, 1, results.data());
              for (std::int64_t tap = 0; tap < taps; ++tap) {
                sums[member * taps + tap] += dot(results.data(), phases.data() + g_.offsets[tap],
                                                 g_.narrow_runs.back().grid + g_.windows.output[2]);
              }
            }
          }
          for (std::int64_t index = 0; index < multiplier_ * taps; ++index) {
            if (!std::isfinite(sums[index])) is_finite = false;
            weight.set(group * multiplier_ * taps + index, static_cast<float>(sums[index]));
          }
        }
      });
  return is_finite;
}

}  // namespace wholeop::kernels
