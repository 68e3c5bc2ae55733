// Lowers a graph to the module that users see, with its composites.
#pragma once

#include <cstddef>
#include <vector>

#include "compiler/graph.h"
#include "ir/module.h"
#include "ops/checks.h"
#include "targets/target.h"

namespace wholeop::compiler {

struct NodeCheck {
  std::size_t node = 0;
  ops::Check check;
};

/// In place of an argument's value: the array that holds the packed scalars.
inline constexpr std::size_t kPackedScalars = -1;

/// A scalar as a program takes it, in the low bytes. `dtype` is Bool, I64, F32 or F64.
std::uint64_t bits_of(const ir::Number& number, ir::DType dtype);

struct Lowered {
  /// Each op's origin is the index of its node.
  ir::Module module;
  /// The graph value that each argument of the main function stands for.
  std::vector<std::size_t> arguments;
  /// The scalars in that array. Each is a row of two ui32: the low and the high half of its bits.
  std::vector<std::size_t> packed;
  /// If there are any, one more result follows the outputs. It holds the flag of each.
  std::vector<NodeCheck> checks;
};

/// Also runs the decompose pass, on the nodes whose treatment is Inline, and simplifies the result.
/// With `has_barriers`, a checkpoint's recomputation waits behind them for the backward pass.
Lowered lower(const Graph& graph, bool has_barriers = false);

/// What `select_kernels` takes: the same, but primitives that a kernel may replace are whole too.
/// Users' composites that are to be inlined must have been expanded.
Lowered lower_for_kernels(const Graph& graph, const targets::Target& target);

}  // namespace wholeop::compiler
