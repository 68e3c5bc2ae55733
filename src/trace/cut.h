// Cuts a program out of the pending graph. The caller holds the Lock.
#pragma once

#include <vector>

#include "passes/graph.h"
#include "trace/value.h"

namespace wholeop::trace {

/// The ancestors of some values, fused, and with each node's treatment decided.
struct Cut {
  passes::Graph graph;
  /// The value behind each of the graph's; null for a result that nothing holds. Scalars that
  /// fusion made lie past its end.
  std::vector<ValueRef> values;
  // These keep alive what the graph points to.
  std::vector<std::shared_ptr<Node>> nodes;
  std::shared_ptr<const passes::Options> options;
};

/// The pending nodes that the roots depend on, in the order of recording.
std::vector<std::shared_ptr<Node>> ancestors(const std::vector<ValueRef>& roots);

/// A cut to run. Its outputs are the values in it that anything else holds, the roots among them.
/// A value that depends on an error takes that error and is left out.
Cut cut_to_run(const std::vector<ValueRef>& roots);

/// A cut to show. Its outputs are the roots, and it donates nothing.
Cut cut_to_show(const std::vector<ValueRef>& roots);

}  // namespace wholeop::trace
