#include "targets/cpu/kernels/entries/sums.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

/// The sums of the two vectors that `terms(at)` gives. Float32 holds only a piece's worth, so the
/// error does not grow with the size.
[[gnu::flatten]] std::pair<double, double> two_sums(const Runs& runs, auto terms) {
  constexpr std::int64_t kPiece = 4096;
  std::pair<double, double> totals;
  simd::Accumulator<simd::Sum> first;
  simd::Accumulator<simd::Sum> second;
  std::int64_t held = 0;
  const auto flush = [&] {
    totals.first += std::exchange(first, {}).result();
    totals.second += std::exchange(second, {}).result();
    held = 0;
  };
  for (std::int64_t run = 0; run < runs.count; ++run) {
    const std::int64_t end = run * runs.stride + runs.length;
    for (std::int64_t begin = run * runs.stride; begin < end; begin += kPiece) {
      if (held >= kPiece) flush();
      simd::for_each(begin, std::min(end, begin + kPiece), [&](auto at) {
        const auto [a, b] = terms(at);
        first.add(at, a);
        second.add(at, b);
      });
      held += std::max<std::int64_t>(end - begin, 64);
    }
  }
  flush();
  return totals;
}

double one_sum(const Runs& runs, auto term) {
  return two_sums(runs, [=](auto at) { return std::pair(term(at), term(at)); }).first;
}

double size_of(const Runs& runs) { return static_cast<double>(runs.count * runs.length); }

double total_of(Input x, const Runs& runs) {
  return one_sum(runs, [=](auto at) { return at.load(x); });
}

}  // namespace

float sum_of(Input x, const Runs& runs) { return static_cast<float>(total_of(x, runs)); }

float mean_square_of(Input x, const Runs& runs) {
  return static_cast<float>(one_sum(runs, [=](auto at) { return at.load(x) * at.load(x); }) /
                            size_of(runs));
}

// The deviations from a first estimate of the mean are small however large the mean is. Their own
// mean is the rounding error of that estimate.
Moments moments_of(Input x, const Runs& runs) {
  const double share = 1 / size_of(runs);
  const auto estimate = static_cast<float>(total_of(x, runs) * share);
  const auto [deviations, squares] = two_sums(runs, [=](auto at) {
    const auto deviation = at.load(x) - estimate;
    return std::pair(deviation, deviation * deviation);
  });
  const double correction = deviations * share;
  return {std::isinf(estimate) ? estimate : static_cast<float>(estimate + correction),
          static_cast<float>(std::max(squares * share - correction * correction, 0.0))};
}

Projection project(Input gradient, Input x, float mean, const Runs& runs) {
  const auto [total, along] = two_sums(runs, [=](auto at) {
    const auto upstream = at.load(gradient);
    return std::pair(upstream, upstream * (at.load(x) - mean));
  });
  return {static_cast<float>(total), static_cast<float>(along)};
}

void add_rows(const Call& call, Input first, std::int64_t rows, std::int64_t width, Output result) {
  // Whole cache lines, and enough of them to be worth a second round of threads.
  const std::int64_t grain = 64 * grain_for(16 * rows);
  call.parallel_for(width, grain, [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      auto total = at.load(first);
      for (std::int64_t row = 1; row < rows; ++row) total = total + at.load(first + row * width);
      at.store(result, total);
    });
  });
}

}  // namespace wholeop::kernels
