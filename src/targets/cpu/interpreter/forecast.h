// Weighs XLA against the interpreter, from a program alone.
#pragma once

#include "compiler/graph.h"
#include "compiler/interpreted.h"
#include "targets/cpu/interpreter/program.h"

namespace wholeop::interpreter {

/// The program has an instruction for each of the graph's nodes.
compiler::Forecast forecast(const compiler::Graph& graph, const Program& program);

}  // namespace wholeop::interpreter
