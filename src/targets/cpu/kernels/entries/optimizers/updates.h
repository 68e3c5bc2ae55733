// What the optimizers' kernels share.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::optimizers {

inline constexpr std::int64_t kGrain = 8 * grain_for(1);

/// For loops without a sum. Memory delivers long chunks fastest, but a small parameter must reach
/// all threads too.
inline std::int64_t shared_grain(const Threads& threads, std::int64_t count) {
  return std::clamp(round_up(divide_up(count, 2 * threads.threads()), 64), grain_for(4), kGrain);
}

inline double scalar(const Call& call, const char* name, double absent = 0) {
  const auto* value = call.operand<float>(name);
  return value != nullptr ? *value : absent;
}

inline void plan_overwrite(Plan& plan, const std::string& name, const ir::Shape& shape) {
  plan.float_result(name, shape);
  plan.alias(name, name);
}

/// As ATen interpolates: from the nearer end, so that both ends are exact.
template <typename Vector>
Vector lerp(const Vector& start, const Vector& end, float weight) {
  const bool is_near_start = std::abs(weight) < 0.5F;
  return multiply_add(end - start, is_near_start ? weight : weight - 1,
                      is_near_start ? start : end);
}

inline float rounded_if(bool is_half, float x) {
  return is_half ? std::bit_cast<float>(std::uint32_t{to_bfloat16(x)} << 16U) : x;
}

/// Of `term(at)`, in pieces, so that the error does not grow with the count.
double sum_of_squares(std::int64_t begin, std::int64_t end, const auto& term) {
  constexpr std::int64_t kPiece = 2048;
  double total = 0;
  for (; begin < end; begin += kPiece) {
    total += simd::reduce<simd::Sum>(begin, std::min(end, begin + kPiece), [&](auto at) {
      const auto value = term(at);
      return value * value;
    });
  }
  return total;
}

/// Of what `part(begin, end)` gives for each chunk, in order.
double parallel_sum(const Call& call, std::int64_t count, std::int64_t grain, const auto& part) {
  std::vector<double> parts(divide_up(count, grain));
  call.parallel_for(count, grain,
                    [&](auto begin, auto end) { parts[begin / grain] = part(begin, end); });
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

inline double sum_of_squares(const Call& call, Input x, std::int64_t count) {
  return parallel_sum(call, count, kGrain, [&](auto begin, auto end) {
    return sum_of_squares(begin, end, [&](auto at) { return at.load(x); });
  });
}

}  // namespace wholeop::kernels::optimizers
