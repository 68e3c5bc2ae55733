// The PrivateUse1 backend, as the bindings see it. This header includes nothing from torch.
#pragma once

#include <cstdint>

namespace wholeop::device {

/// Registers the device with PyTorch, and each catalogue entry with its dispatcher.
void install();

/// The state of the counter-based generator. Each random op takes the next offset. The caller
/// holds the trace Lock.
struct RandomState {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
};

RandomState& random_state();

}  // namespace wholeop::device
