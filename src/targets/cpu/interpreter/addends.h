// Has a kernel add its result to another tensor, in place of the sum that follows it. A product
// then needs no second pass for a residual. An embedding's gradient goes straight into another of
// its table, where a second table of mostly zeros would be written and read in each step.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "compiler/graph.h"
#include "targets/cpu/interpreter/program.h"

namespace wholeop::interpreter {

struct Joined {
  compiler::Graph graph;
  /// For each node, its place in the given graph.
  std::vector<std::size_t> sources;
  /// For the calls that stand for two.
  std::map<const ops::Call*, std::shared_ptr<Prepared>> prepared;
};

using Preparer = std::function<std::shared_ptr<Prepared>(const compiler::Graph::Node&)>;

/// Absent if the graph has no such sum.
std::optional<Joined> join_addends(const compiler::Graph& graph, const Preparer& prepare);

}  // namespace wholeop::interpreter
