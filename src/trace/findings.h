// How far kernels were from their decompositions. The caller holds the Lock.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "passes/comparisons.h"

namespace wholeop::trace {

using Findings = std::vector<std::pair<passes::Comparison, passes::Deviation>>;

/// While it is set, each kernel also runs beside its decomposition, and it is told of each run.
inline std::function<void(const Findings&)>& findings_reader() {
  static auto& reader = *new std::function<void(const Findings&)>;
  return reader;
}

}  // namespace wholeop::trace
