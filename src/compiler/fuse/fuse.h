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

/// The width of the rows that the call normalizes, if a loss may be fused through it. Otherwise 0.
std::int64_t classes_of(const ops::Call& call);

/// Finds each linear layer whose logits go only to losses, with as much of their backward pass as
/// the graph holds.
std::vector<Miss> fuse_losses(Graph& graph);

/// The `source` of each node that makes logits which are outputs, if that alone keeps their losses
/// from being fused.
std::vector<std::size_t> makers_of_held_logits(Graph graph);

}  // namespace wholeop::compiler
