// Float32 reductions of so few elements that setting up an ATen op takes longer than the work.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

// ATen's vector loops make up for the set-up from about here.
constexpr std::int64_t kMostSideBySide = 4096;
constexpr std::int64_t kMostInTurn = 1024;

/// A row-major tensor as three dimensions, of which the middle one is reduced.
struct Lines {
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

/// Nothing unless the reduced dimensions are neighbours.
std::optional<Lines> lines_of(const ops::Call& call) {
  const ir::Type& type = call.operands[0].type;
  const ir::Attribute* const given = ir::find(call.attributes, "dim");
  ir::Dims dims;
  if (given != nullptr && given->as_if<ir::List>() != nullptr) dims = given->integers();
  if (const auto* one = given != nullptr ? given->as_if<std::int64_t>() : nullptr) dims = {*one};
  if (dims.empty() || type.rank() == 0) return Lines{1, type.elements(), 1};
  for (std::int64_t& dim : dims) dim += dim < 0 ? type.rank() : 0;
  const auto [first, last] = std::ranges::minmax(dims);
  if (last - first + 1 != std::ssize(dims)) return std::nullopt;
  const auto count = [&](std::int64_t begin, std::int64_t end) {
    return ir::element_count({type.shape.begin() + begin, type.shape.begin() + end});
  };
  return Lines{count(0, first), count(first, last + 1), count(last + 1, type.rank())};
}

/// In float64, so that it is as exact as ATen's sum in pairs.
void sum(const Lines& lines, const float* x, float* result) {
  std::vector<double> sums(lines.inner);
  for (std::int64_t block = 0; block < lines.outer; ++block) {
    std::ranges::fill(sums, 0.0);
    for (std::int64_t step = 0; step < lines.length; ++step) {
      for (double& each : sums) each += *x++;
    }
    for (const double each : sums) *result++ = static_cast<float>(each);
  }
}

/// The first place of the largest number, or of NaN.
void argmax(const Lines& lines, const float* x, std::int64_t* result) {
  for (std::int64_t block = 0; block < lines.outer; ++block, x += lines.length * lines.inner) {
    for (const float& first : std::span(x, lines.inner)) {
      const auto at = [&](std::int64_t step) { return (&first)[step * lines.inner]; };
      std::int64_t best = 0;
      for (std::int64_t step = 1; step < lines.length && !std::isnan(at(best)); ++step) {
        if (!(at(step) <= at(best))) best = step;
      }
      *result++ = best;
    }
  }
}

template <typename Result>
Step reduction(const ops::Call& call, void (*loop)(const Lines&, const float*, Result*),
               const Lines& lines) {
  const auto run = [&call, loop, lines](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], call.operands[0].type);
    loop(lines, operands[0].as<float>(),
         results.emplace_back(allocate(call.result())).as<Result>());
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace

Step small_reduction_step(const ops::Call& call) {
  const bool is_sum = call.entry->name == "sum" && call.result().dtype == ir::DType::F32;
  if (!is_sum && call.entry->name != "argmax") return {};
  const ir::Type& type = call.operands[0].type;
  const std::optional<Lines> lines = lines_of(call);
  if (!lines || type.dtype != ir::DType::F32 || type.elements() == 0) return {};
  // Along the last dimension, each sum waits for the one before.
  if (type.elements() > (is_sum && lines->inner > 1 ? kMostSideBySide : kMostInTurn)) return {};
  return is_sum ? reduction(call, sum, *lines) : reduction(call, argmax, *lines);
}

}  // namespace wholeop::interpreter
