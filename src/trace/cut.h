// Cuts a program out of the pending graph. The caller holds the Lock.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "compiler/graph.h"
#include "runtime/program_cache.h"
#include "trace/journal.h"
#include "trace/value.h"

namespace wholeop::trace {

/// The ancestors of some values. That is enough to find and run a program that has run before.
struct Cut {
  /// Fused, and with each node's treatment decided. It points into the cut, and has its values
  /// under the same indices. Those that fusing made come after them.
  [[nodiscard]] compiler::Graph graph() const;
  [[nodiscard]] compiler::Graph unfused_graph() const;
  [[nodiscard]] bool fuses_losses() const;
  /// It points into the cut.
  [[nodiscard]] runtime::Trace trace() const;
  /// For a cut to run that is not run after all.
  void spare() const;

  Nodes nodes;
  /// Null for a result that nothing holds.
  std::vector<ValueRef> values;
  /// For each node in turn, the indices of its operands and then of its results.
  std::vector<std::uint32_t> links;
  std::vector<std::size_t> outputs;
  /// Each is an input, and the place of the output that takes over its buffer.
  std::vector<std::pair<std::size_t, std::size_t>> donations;
  std::shared_ptr<const compiler::Options> options;
  /// As for a Graph.
  bool stays_on_host = false;
};

/// `more`, and the pending nodes that those and the roots depend on, in the order of recording.
Nodes ancestors(const std::vector<ValueRef>& roots, const Nodes& more = {});

/// A cut to run. Its outputs are the values in it that anything else holds, the roots among them.
/// A value that depends on an error takes that error and is left out.
/// The journal's references that end with the run do not count.
Cut cut_to_run(const std::vector<ValueRef>& roots, const Nodes& more, Journal& journal);

/// A cut to show. Its outputs are the roots, and it donates nothing. `inputs` need no buffers.
Cut cut_to_show(const std::vector<ValueRef>& roots, const Nodes& more = {},
                const std::vector<ValueRef>& inputs = {});

}  // namespace wholeop::trace
