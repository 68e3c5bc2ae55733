#include "targets/cpu/interpreter/views.h"

#include <algorithm>
#include <ranges>

namespace wholeop::interpreter {
namespace {

/// Dimensions of the base that follow each other in both layouts.
struct JoinedDims {
  std::int64_t size;
  std::int64_t assumed;
  std::int64_t actual;
  /// The furthest place in it that the view shows.
  std::int64_t reach = 0;
};

using Runs = c10::SmallVector<JoinedDims, 6>;

/// From the fastest on.
Runs runs_of(const ir::Shape& base, const Strides& assumed, const Strides& actual) {
  Runs all;
  for (std::size_t dim = 0; dim < base.size(); ++dim) {
    if (base[dim] > 1) all.push_back({base[dim], assumed[dim], actual[dim]});
  }
  std::ranges::sort(all, {}, &JoinedDims::assumed);
  Runs joined;
  for (const JoinedDims& each : all) {
    if (!joined.empty() && each.actual == joined.back().actual * joined.back().size) {
      joined.back().size *= each.size;
    } else {
      joined.push_back(each);
    }
  }
  return joined;
}

}  // namespace

std::optional<Placement> moved(const Placement& view, const ir::Shape& shape, const ir::Shape& base,
                               const Strides& assumed, const Strides& actual) {
  Runs runs = runs_of(base, assumed, actual);
  Placement found{Strides(shape.size(), 0)};
  for (JoinedDims& run : runs) {
    run.reach = view.offset / run.assumed % run.size;
    found.offset += run.reach * run.actual;
  }
  // A step may cross several runs, as a diagonal's does. None may carry into the next.
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::int64_t rest = shape[dim] > 1 ? view.strides[dim] : 0;
    for (JoinedDims& run : std::views::reverse(runs)) {
      const std::int64_t step = rest / run.assumed;
      rest %= run.assumed;
      run.reach += step * (shape[dim] - 1);
      found.strides[dim] += step * run.actual;
      if (run.reach >= run.size) return std::nullopt;
    }
  }
  return found;
}

}  // namespace wholeop::interpreter
