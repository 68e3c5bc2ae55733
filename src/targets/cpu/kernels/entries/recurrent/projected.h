// An LSTM whose hidden state is a projection of what its cell gives. That takes a second product in
// each turn.
#pragma once

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels::recurrent {

void projected_forward(const Call& call);
/// Its scratch memory has room for the gates, the hidden state and the cell's output at all times.
void projected_backward(const Call& call);

}  // namespace wholeop::kernels::recurrent
