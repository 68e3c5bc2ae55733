// Tells the trace layer whose work an op is, and what an error has to put back beside storages. The
// caller holds the Lock.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device/backend/addresses.h"

namespace torch::autograd {
struct Node;
}  // namespace torch::autograd

namespace wholeop::trace {
struct Lane;
}  // namespace wholeop::trace

namespace wholeop::device {

/// As for trace::Recording. Autograd's thread works for the one that called `backward()`.
trace::Lane& lane_for(const std::shared_ptr<trace::Lane>& own);

/// Call it before recording. With the first op of a backward pass, it asks autograd to say when
/// that ends.
void notice_backward();
/// The same, before the first op of a pass over nodes that autograd does not know of.
void notice_backward(const std::vector<torch::autograd::Node*>& nodes);

/// Before `tensor.data = successor`. It takes the Lock itself.
void note_new_data(TensorAddress tensor, TensorAddress successor);
/// As trace::note_successor.
void note_successor(TensorAddress tensor, std::function<void()> undo);

/// No error will undo a write to it.
void make_irreversible(TensorAddress tensor);

/// Once an optimizer has recorded the new value of this first moment.
void describe_adam(TensorAddress exp_avg, const compiler::AdamSettings& settings);

}  // namespace wholeop::device
