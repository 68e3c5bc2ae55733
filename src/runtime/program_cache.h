// Compiled programs, found by comparing whole graphs. The caller holds the EngineLock.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "compiler/finish.h"
#include "compiler/graph.h"
#include "runtime/engine.h"

namespace wholeop::runtime {

/// Its indices hold for every graph that it is found by.
struct Program {
  Handle executable;
  std::vector<std::size_t> arguments;
  std::vector<std::size_t> packed;
  std::vector<compiler::NodeCheck> checks;
  /// Of its results, if it has a mesh.
  std::vector<ir::ShardingRef> shardings;
  compiler::Outcomes outcomes;
  std::uint64_t number = 0;
  // These are as for compiler::Finished. Uses are kept only while there is a `run_reader`.
  std::vector<compiler::Use> uses;
  std::vector<compiler::Comparison> comparisons;
  bool is_interpreted = false;
};

/// What programs are compiled for now.
compiler::Destination current_destination();

/// All else that a compiled program depends on, and that may change between runs.
std::string current_settings();

/// Compiles what `finish` gives, unless it may be interpreted and can be, and keeps nothing.
/// `emitted` is as for the Engine, or empty for a program that has been announced.
Program build(const std::function<compiler::Finished(const compiler::Destination&)>& finish,
              const std::function<std::string()>& emitted, bool may_interpret = false);

/// Compiles if needed. A scalar starts as a constant; when the graph comes again with another
/// value for it, it is marked as varying, and the program is compiled once more.
std::shared_ptr<const Program> program_for(compiler::Graph& graph);

/// Drops the programs in which a kernel may replace the composite with this full name.
void forget_programs_with(const std::string& composite);
/// How often that has been called with this name.
std::uint64_t kernel_changes(const std::string& composite);

}  // namespace wholeop::runtime
