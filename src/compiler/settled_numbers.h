// A composite's numbers are attributes, so one that changed with each step would cost a compile for
// each. Small ops take it as an argument, and so are then the better choice.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "ir/types.h"

namespace wholeop::compiler {

class SettledNumbers {
 public:
  /// Whether these are among the first few that have come with this shape.
  bool admits(const ir::Shape& shape, const std::vector<double>& numbers) {
    constexpr std::size_t kMostChanges = 16;
    constexpr std::size_t kMostShapes = 1024;
    if (seen_.size() >= kMostShapes) seen_.clear();
    auto& known = seen_[shape];
    if (known.size() < kMostChanges) known.insert(numbers);
    return known.contains(numbers);
  }

 private:
  std::map<ir::Shape, std::set<std::vector<double>>> seen_;
};

}  // namespace wholeop::compiler
