// Reductions of so few elements that setting up an ATen op takes longer than the work.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

/// The elements from which ATen's vector loops and threads make up for its set-up.
struct Limits {
  /// A longer sum in float32 would lose digits.
  static constexpr std::int64_t kLongestLine = 2048;
  std::int64_t in_rows = 1024;
  std::int64_t in_columns = 1024;
};

// In a row, each sum waits for the one before.
constexpr Limits kForSums{.in_columns = 4096};
constexpr Limits kForVectors{32768, 32768};

using Lines = kernels::Reduced;

/// Nothing unless the reduced dimensions are neighbours.
std::optional<Lines> lines_of(const ops::Call& call) {
  const ir::Type& type = call.operands[0].type;
  const ir::Attribute* const given = ir::find(call.attributes, "dim");
  ir::Dims dims;
  if (given != nullptr && given->as_if<ir::List>() != nullptr) dims = given->integers();
  if (const auto* one = given != nullptr ? given->as_if<std::int64_t>() : nullptr) dims = {*one};
  if (dims.empty() || type.rank() == 0) return Lines{1, type.elements(), 1};
  for (std::int64_t& dim : dims) dim = ops::wrap_dim(dim, type.rank());
  const auto [first, last] = std::ranges::minmax(dims);
  if (last - first + 1 != std::ssize(dims)) return std::nullopt;
  const auto count = [&](std::int64_t begin, std::int64_t end) {
    return ir::element_count({type.shape.begin() + begin, type.shape.begin() + end});
  };
  return Lines{count(0, first), count(first, last + 1), count(last + 1, type.rank())};
}

/// In float64, so that it is as exact as ATen's sum in pairs.
template <bool IsMean>
void sum(const Lines& lines, const float* x, float* result) {
  std::vector<double> sums(lines.inner);
  for (std::int64_t block = 0; block < lines.outer; ++block) {
    std::ranges::fill(sums, 0.0);
    for (std::int64_t step = 0; step < lines.length; ++step) {
      for (double& each : sums) each += *x++;
    }
    for (const double each : sums)
      *result++ = static_cast<float>(IsMean ? each / static_cast<double>(lines.length) : each);
  }
}

template <typename Element>
struct Line {
  const Element* first;
  std::int64_t step;
  std::int64_t length;

  Element operator[](std::int64_t place) const { return first[place * step]; }
};

/// The first place of the largest or the smallest number, or of NaN.
template <bool IsLargest>
std::int64_t place_of_extreme(Line<float> line) {
  std::int64_t best = 0;
  for (std::int64_t place = 1; place < line.length && !std::isnan(line[best]); ++place) {
    if (!(IsLargest ? line[place] <= line[best] : line[place] >= line[best])) best = place;
  }
  return best;
}

template <bool IsLargest>
float extreme(Line<float> line) {
  return line[place_of_extreme<IsLargest>(line)];
}

/// With Bessel's correction, as is the default.
template <bool IsRoot>
float spread_of(Line<float> line) {
  const auto count = static_cast<double>(line.length);
  double total = 0;
  for (std::int64_t place = 0; place < line.length; ++place) total += line[place];
  double squares = 0;
  for (std::int64_t place = 0; place < line.length; ++place)
    squares += (line[place] - total / count) * (line[place] - total / count);
  const double variance = squares / (count - 1);
  return static_cast<float>(IsRoot ? std::sqrt(variance) : variance);
}

void logsumexp(const Lines& lines, const float* x, float* result) {
  kernels::active_loops().logsumexp(lines, x, result);
}

/// Bools are read as bytes, which may have any bits.
template <bool IsAll>
bool truth(Line<std::uint8_t> line) {
  for (std::int64_t place = 0; place < line.length; ++place) {
    if ((line[place] != 0) != IsAll) return !IsAll;
  }
  return IsAll;
}

template <auto kReduce, typename Element, typename Result>
void each_line(const Lines& lines, const Element* x, Result* result) {
  for (std::int64_t block = 0; block < lines.outer; ++block, x += lines.length * lines.inner) {
    for (const Element& first : std::span(x, lines.inner))
      *result++ = kReduce({&first, lines.inner, lines.length});
  }
}

template <typename Element, typename Result>
Step reduction(const ops::Call& call, void (*loop)(const Lines&, const Element*, Result*),
               Limits limits = {}) {
  const std::optional<Lines> lines = lines_of(call);
  if (!lines || lines->length > Limits::kLongestLine ||
      call.operands[0].type.elements() > (lines->inner > 1 ? limits.in_columns : limits.in_rows))
    return {};
  const auto run = [&call, loop, lines = *lines](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], call.operands[0].type);
    loop(lines, operands[0].as<Element>(),
         results.emplace_back(allocate(call.result())).as<Result>());
  };
  return {.run = run, .kind = Step::Kind::Small};
}

template <bool IsLargest>
Step with_places(const ops::Call& call) {
  Step step = reduction(call, each_line<extreme<IsLargest>, float, float>);
  const std::optional<Lines> lines = lines_of(call);
  if (!step.run || !lines) return {};
  step.run = [&call, values = step.run, lines = *lines](Arrays& operands, Arrays& results,
                                                        const Wishes& wishes) {
    values(operands, results, wishes);
    each_line<place_of_extreme<IsLargest>>(
        lines, operands[0].as<float>(),
        results.emplace_back(allocate(call.results[1].type)).as<std::int64_t>());
  };
  return step;
}

}  // namespace

Step small_reduction_step(const ops::Call& call) {
  if (call.operands.size() != 1 || call.operands[0].type.elements() == 0) return {};
  const std::string& name = call.entry->name;
  const ir::DType given = call.operands[0].type.dtype;
  if (given == ir::DType::F32 && name == "argmax")
    return reduction(call, each_line<place_of_extreme<true>, float, std::int64_t>);
  if (given != call.result().dtype) return {};
  if (given == ir::DType::F32) {
    if (name == "sum") return reduction(call, sum<false>, kForSums);
    if (name == "mean") return reduction(call, sum<true>, kForSums);
    if (name == "amax") return reduction(call, each_line<extreme<true>, float, float>);
    if (name == "max_dim") return with_places<true>(call);
    if (name == "min_dim") return with_places<false>(call);
    const ir::Attribute* const correction = ir::find(call.attributes, "correction");
    if ((name == "std" || name == "var") && (correction == nullptr || correction->number() == 1))
      return reduction(call, name == "std" ? each_line<spread_of<true>, float, float>
                                           : each_line<spread_of<false>, float, float>);
    if (name == "logsumexp") return reduction(call, logsumexp, kForVectors);
  }
  // Here an empty list of dimensions reduces none.
  if (given != ir::DType::Bool || (call.result().elements() == call.operands[0].type.elements() &&
                                   call.result().elements() > 1))
    return {};
  if (name == "all") return reduction(call, each_line<truth<true>, std::uint8_t, bool>);
  return name == "any" ? reduction(call, each_line<truth<false>, std::uint8_t, bool>) : Step();
}

}  // namespace wholeop::interpreter
