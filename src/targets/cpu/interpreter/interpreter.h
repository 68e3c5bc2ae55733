// Runs a graph call by call in host memory, with no lowering and no compile: by a kernel where one
// takes the call, and otherwise by ATen. This header includes nothing from torch.
#pragma once

#include <memory>

#include "compiler/graph.h"
#include "compiler/interpreted.h"
#include "compiler/select/choice.h"

namespace wholeop::interpreter {

/// Null if the graph needs XLA. The caller holds the engine's lock, here and in each run.
std::unique_ptr<compiler::Interpreted> prepare(const compiler::Graph& graph,
                                               const compiler::Destination& destination);

}  // namespace wholeop::interpreter
