// Finds a graph's program, and decides when that is compiled. The caller holds the EngineLock.
//
// On the host a new program is interpreted, until its runs have lost as much time as compiling it
// should take. That follows from the order of the programs alone, and not from the clock or the
// disk, since an interpreted program may differ from a compiled one in the last bits.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/graph.h"
#include "runtime/program.h"

namespace wholeop::runtime {

/// `Always` is for tests.
enum class Interpreting : std::uint8_t { Never, UntilEarned, Always };

Interpreting& interpreting();
/// Whether a new program starts with no compile, however heavy it is.
bool may_interpret_all();

/// Recorded ops as they are before fusing, by which a program that recurs is found with no graph.
struct Trace {
  /// Empty for a graph that was not recorded.
  std::string key;
  /// Gives what must stay alive, since the key holds its addresses.
  std::function<std::vector<std::shared_ptr<const void>>()> referents;
  /// The scalar that has this index among the graph's values.
  std::function<const ir::Number&(std::size_t)> number;
};

/// Null unless `program_for` has met the trace before, and would now give the same program.
std::shared_ptr<const Program> recall(const Trace& trace);

/// Compiles or prepares it if needed. In a compiled program a scalar is a constant until the graph
/// comes with another value for it. It is then marked as varying, and compiled once more.
std::shared_ptr<const Program> program_for(compiler::Graph& graph, const Trace& trace = {});
bool has_program(const compiler::Graph& graph);

/// Whether it has no products, and tensors so small that the host is the best place for a shape
/// that comes once.
bool is_light(const compiler::Graph::Node& node);

/// Drops the programs in which a kernel may replace the composite with this full name.
void forget_programs_with(const std::string& composite);
/// How often that has been called with this name.
std::uint64_t kernel_changes(const std::string& composite);

}  // namespace wholeop::runtime
