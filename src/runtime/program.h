// Makes programs that can be run, and keeps none. The caller holds the EngineLock.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/finish.h"
#include "compiler/graph.h"
#include "compiler/interpreted.h"
#include "runtime/engine.h"

namespace wholeop::runtime {

/// Its indices hold for every graph that it is found by.
struct Program {
  /// Exactly one of these two is set.
  Handle executable;
  std::shared_ptr<const compiler::Uncompiled> uncompiled;
  std::vector<std::size_t> arguments;
  /// The scalars that it takes all together: as one array, or as the interpreter's numbers.
  std::vector<std::size_t> packed;
  std::vector<compiler::NodeCheck> checks;
  /// Of its results, if it has a mesh.
  std::vector<ir::ShardingRef> shardings;
  std::shared_ptr<const compiler::Outcomes> outcomes;
  std::uint64_t number = 0;
  // These are as for compiler::Finished. Uses are kept only while there is a `run_reader`.
  std::vector<compiler::Use> uses;
  std::vector<compiler::Comparison> comparisons;
  /// If it is uncompiled.
  compiler::Forecast forecast;
};

/// What programs are compiled for now.
compiler::Destination current_destination();

/// All else that a compiled program depends on, and that may change between runs.
std::string current_settings();

/// Compiles what `finish` gives. `emitted` is as for the Engine, or empty for a program that has
/// been announced.
Program build(const std::function<compiler::Finished(const compiler::Destination&)>& finish,
              const std::function<std::string()>& emitted);

/// For the interpreter, if that takes the graph.
std::optional<Program> prepare(const compiler::Graph& graph);

}  // namespace wholeop::runtime
