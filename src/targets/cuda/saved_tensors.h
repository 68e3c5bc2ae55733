// Makes XLA keep what PyTorch saves for the backward pass, and no more.
#pragma once

#include "ir/module.h"

namespace wholeop::cuda {

/// The gradients of norms and activations compute part of the forward op again. XLA would merge the
/// two, and so write out and keep float32 values that are larger than the saved tensor. This puts a
/// barrier before what those gradients take from the forward pass.
void separate_saved_tensors(ir::Module& module);

}  // namespace wholeop::cuda
