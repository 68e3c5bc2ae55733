#include "targets/cpu/kernels/entries/spatial/depthwise_stacks.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/matrix/block.h"

namespace wholeop::kernels::depthwise {
namespace {

namespace native = simd::native;
using matrix::Unit;
using native::Floats;

constexpr std::int64_t kLanes = native::kLanes;
/// Points, or taps, whose sums are in registers together.
constexpr int kTogether = 4;

struct Term {
  std::int64_t shift;
  const float* factors;
};

/// For `count` points of a grid. Their sums are `step` points apart.
[[gnu::flatten]] void combine(std::span<const Term> terms, Floats start, const float* grid,
                              std::int64_t count, float* sums, std::int64_t step) {
  for (std::int64_t point = 0; point < count; point += kTogether) {
    auto totals = simd::Vector<kTogether>::generate([&](int) { return start; });
    for (const Term& term : terms) {
      const auto factors =
          simd::Vector<kTogether>::generate([&](int) { return native::load(term.factors); });
      totals = multiply_add(simd::Full<kTogether>{(point + term.shift) * kLanes}.load(grid),
                            factors, totals);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) {
      if (point + i < count) native::store(sums + (point + i) * step * kLanes, totals.parts[i]);
    }
  }
}

}  // namespace

/// The planes from `first` on, and the memory to turn them in.
class Stacks::Stack {
 public:
  Stack(const Stacks& all, std::int64_t first)
      : first(first),
        all_(all),
        most_(std::max(
            {all.g_.windows.input_plane(), all.g_.windows.output_plane(), all.g_.windows.taps()})),
        points_(round_up(most_, kLanes) * kLanes),
        rows_(left_size(Unit::Float32, kLanes, most_)),
        factors_((all.g_.windows.taps() + 1) * kLanes) {}

  /// A register for each point. It is valid until the next read, and is also room for sums.
  [[nodiscard]] float* read(Input tensor, std::int64_t size) const {
    as_right(Unit::Float32, {tensor + first * size, 1, size}, size, count(), points_.data());
    return points_.data();
  }
  [[nodiscard]] float* sums() const { return points_.data(); }

  void spread(Input tensor, std::int64_t size, const std::vector<Run>& runs, std::int64_t step,
              float* grids) const {
    const float* const points = read(tensor, size);
    for (const auto [grid, plane, length] : runs) {
      for (std::int64_t i = 0; i < length; ++i)
        native::store(grids + (grid + i) * kLanes,
                      native::load(points + (plane + i * step) * kLanes));
    }
  }

  void write(const float* points, std::int64_t size, Output tensor) const {
    const matrix::Left rows =
        as_left(Unit::Float32, {points, 1, kLanes}, count(), size, rows_.data());
    for (std::int64_t lane = 0; lane < rows.rows; ++lane)
      simd::copy(rows.words + lane * rows.stride, size, tensor + (first + lane) * size);
  }

  /// Fills in `factors`, and gives the biases.
  [[nodiscard]] Floats take_filters(Input weight, Input bias) const {
    const std::int64_t taps = all_.g_.windows.taps();
    std::int64_t group = first % all_.groups_;
    for (std::int64_t lane = 0; lane < kLanes; ++lane) {
      for (std::int64_t tap = 0; tap < taps; ++tap) factors(tap)[lane] = weight[group * taps + tap];
      factors(taps)[lane] = bias ? bias[group] : 0;
      if (++group == all_.groups_) group = 0;
    }
    return native::load(factors(taps));
  }
  [[nodiscard]] float* factors(std::int64_t tap) const { return factors_.data() + tap * kLanes; }

  std::int64_t first;

 private:
  [[nodiscard]] std::int64_t count() const { return std::min(kLanes, all_.planes_ - first); }

  const Stacks& all_;
  std::int64_t most_;
  Buffer points_;
  Buffer rows_;
  Buffer factors_;
};

bool Stacks::are_worthwhile() const {
  constexpr std::int64_t kMostPoints = 2400;
  const Windows& w = g_.windows;
  // With a stride, single planes are slower still.
  return planes_ >= 32 && g_.grid_size <= kMostPoints &&
         std::max(g_.phases * g_.grid_size, w.input_plane()) <= 2 * kMostPoints &&
         std::min({w.input_plane(), w.output_plane(), w.taps()}) > 1;
}

void Stacks::for_stacks(const auto& body) const {
  const std::int64_t stacks = divide_up(planes_, kLanes);
  const std::int64_t least = grain_for(g_.grid_size * g_.windows.taps());
  const std::int64_t grain = kLanes * std::max(least, stacks / (8 * call_.threads()));
  call_.parallel_for(planes_, grain, [&](std::int64_t begin, std::int64_t end) {
    Stack stack(*this, begin);
    body(stack, end);
  });
}

void Stacks::to_narrow(Input wide, Input weight, Input bias, Output narrow) const {
  const Windows& w = g_.windows;
  for_stacks([&](Stack& stack, std::int64_t end) {
    const Grids phases(g_.grid_size * kLanes, g_.phases);
    std::vector<Term> terms;
    terms.reserve(w.taps());
    for (std::int64_t tap = 0; tap < w.taps(); ++tap)
      terms.push_back({g_.offsets[tap], stack.factors(tap)});
    for (; stack.first < end; stack.first += kLanes) {
      stack.spread(wide, w.input_plane(), g_.wide_runs, w.stride[2], phases.data());
      const Floats start = stack.take_filters(weight, bias);
      for (const auto [grid, plane, count] : g_.narrow_runs)
        combine(terms, start, phases.data() + grid * kLanes, count, stack.sums() + plane * kLanes,
                1);
      stack.write(stack.sums(), w.output_plane(), narrow);
    }
  });
}

void Stacks::to_wide(Input narrow, Input weight, Input bias, Output wide) const {
  const Windows& w = g_.windows;
  for_stacks([&](Stack& stack, std::int64_t end) {
    // Shifted back, a grid reads the zeros before it.
    const Grids grid(g_.grid_size * kLanes, 1);
    std::vector<std::vector<Term>> terms(g_.phases);
    for (std::int64_t tap = 0; tap < w.taps(); ++tap)
      terms[g_.offsets[tap] / g_.grid_size].push_back({-g_.offsets[tap], stack.factors(tap)});
    for (; stack.first < end; stack.first += kLanes) {
      stack.spread(narrow, w.output_plane(), g_.narrow_runs, 1, grid.data());
      const Floats start = stack.take_filters(weight, bias);
      for (std::int64_t point = 0; point < w.input_plane(); ++point)
        native::store(stack.sums() + point * kLanes, start);
      for (const auto [place, plane, count] : g_.wide_runs) {
        combine(terms[place / g_.grid_size], start, grid.data() + place * kLanes, count,
                stack.sums() + plane * kLanes, w.stride[2]);
      }
      stack.write(stack.sums(), w.input_plane(), wide);
    }
  });
}

void Stacks::to_weight(Input wide, Input narrow, Output weight) const {
  using Sums = simd::Vector<kTogether>;
  const Windows& w = g_.windows;
  const std::int64_t taps = w.taps();
  const Buffer shares(planes_ * taps);
  for_stacks([&](Stack& stack, std::int64_t end) {
    const Grids phases(g_.grid_size * kLanes, g_.phases);
    const Buffer sums(round_up(taps, kTogether) * kLanes);
    for (; stack.first < end; stack.first += kLanes) {
      stack.spread(wide, w.input_plane(), g_.wide_runs, w.stride[2], phases.data());
      const float* const results = stack.read(narrow, w.output_plane());
      for (std::int64_t tap = 0; tap < taps; tap += kTogether) {
        std::array<const float*, kTogether> sources;
        for (int i = 0; i < kTogether; ++i)
          sources[i] = phases.data() + g_.offsets[std::min(tap + i, taps - 1)] * kLanes;
        Sums total = 0.0F;
        for (const auto [grid, plane, count] : g_.narrow_runs) {
          Sums line = 0.0F;
          for (std::int64_t i = 0; i < count; ++i) {
            const Floats factors = native::load(results + (plane + i) * kLanes);
            line = Sums::generate([&, place = (grid + i) * kLanes](int part) {
              return native::multiply_add(native::load(sources[part] + place), factors,
                                          line.parts[part]);
            });
          }
          total = total + line;
        }
        simd::Full<kTogether>{tap * kLanes}.store(sums.data(), total);
      }
      stack.write(sums.data(), taps, shares.data());
    }
  });
  add_rows(call_, shares.data(), planes_ / groups_, groups_ * taps, weight);
}

}  // namespace wholeop::kernels::depthwise
