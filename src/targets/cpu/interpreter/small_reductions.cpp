// Reductions of so few elements that setting up an ATen op takes longer than the work.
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

/// The first place of the largest number, or of NaN.
std::int64_t argmax(Line<float> line) {
  std::int64_t best = 0;
  for (std::int64_t place = 1; place < line.length && !std::isnan(line[best]); ++place) {
    if (!(line[place] <= line[best])) best = place;
  }
  return best;
}

float largest_of(Line<float> line) { return line[argmax(line)]; }

float logsumexp(Line<float> line) {
  const float largest = largest_of(line);
  if (!std::isfinite(largest)) return largest;
  double total = 0;
  for (std::int64_t place = 0; place < line.length; ++place)
    total += line[place] == largest ? 1 : std::exp(line[place] - largest);
  return largest + std::log(static_cast<float>(total));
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
               std::int64_t most_elements = kMostInTurn) {
  const std::optional<Lines> lines = lines_of(call);
  // Along the last dimension, each sum waits for the one before.
  if (!lines || call.operands[0].type.elements() > (lines->inner > 1 ? most_elements : kMostInTurn))
    return {};
  const auto run = [&call, loop, lines = *lines](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], call.operands[0].type);
    loop(lines, operands[0].as<Element>(),
         results.emplace_back(allocate(call.result())).as<Result>());
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace

Step small_reduction_step(const ops::Call& call) {
  if (call.operands.size() != 1 || call.operands[0].type.elements() == 0) return {};
  const std::string& name = call.entry->name;
  const ir::DType given = call.operands[0].type.dtype;
  if (given == ir::DType::F32 && name == "argmax")
    return reduction(call, each_line<argmax, float, std::int64_t>);
  if (given != call.result().dtype) return {};
  if (given == ir::DType::F32) {
    if (name == "sum") return reduction(call, sum<false>, kMostSideBySide);
    if (name == "mean") return reduction(call, sum<true>, kMostSideBySide);
    if (name == "amax") return reduction(call, each_line<largest_of, float, float>);
    if (name == "logsumexp") return reduction(call, each_line<logsumexp, float, float>);
  }
  // Here an empty list of dimensions reduces none.
  if (given != ir::DType::Bool || (call.result().elements() == call.operands[0].type.elements() &&
                                   call.result().elements() > 1))
    return {};
  if (name == "all") return reduction(call, each_line<truth<true>, std::uint8_t, bool>);
  return name == "any" ? reduction(call, each_line<truth<false>, std::uint8_t, bool>) : Step();
}

}  // namespace wholeop::interpreter
