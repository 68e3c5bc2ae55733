// The PrivateUse1 backend, as the bindings see it. This header includes nothing from torch.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

namespace wholeop::device {

/// Registers the device with PyTorch, and each catalogue entry with its dispatcher.
void install();

/// The names that the `raising` option takes.
std::set<std::string> idioms();

/// `define` takes an ATen overload and gives the name of an op with the same schema that computes
/// it from smaller ops, or an empty name if PyTorch's own generic kernel does.
void set_body_definer(std::function<std::string(const std::string& aten)> define);

/// Calls `body` without the thread's autocast, modes, hooks and the like.
void with_default_state(const std::function<void()>& body);

/// Calls on up to this many elements are planned by running eager's kernel; see eager_metadata.h.
/// Tests lower it to reach the other path with small tensors. Gives the old limit.
std::int64_t set_trial_limit(std::int64_t elements);

/// The state of the counter-based generator. Each random op takes the next offset. The caller
/// holds the trace Lock.
struct RandomState {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
};

RandomState& random_state();

bool wants_determinism();

}  // namespace wholeop::device
