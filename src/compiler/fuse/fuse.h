// Replaces chains of calls by the catalogue op that they spell out.
#pragma once

#include "compiler/graph.h"

namespace wholeop::compiler {

/// A fusion that nearly took place.
struct Miss {
  ops::CallRef call;
  const char* reason;
};

/// Finds the update of one parameter, as the for-loop and foreach paths of torch.optim's AdamW,
/// Adam and SGD record it.
void fuse_optimizers(Graph& graph);

/// Finds a linear layer whose logits go only to a cross entropy, with as much of their backward
/// pass as the graph holds.
std::vector<Miss> fuse_linear_cross_entropy(Graph& graph);

}  // namespace wholeop::compiler
