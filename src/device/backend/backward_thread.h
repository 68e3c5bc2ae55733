// Autograd's thread for the device, which exists only once the device is used. It serves only the
// threads that have made no tensor there. The others run their backward passes themselves.
//
// PyTorch counts the devices once, in the first backward pass, and starts a thread for each. Where
// it has started one, no forked child can run a backward pass, not even on the CPU. Where it has
// counted none, a device that comes later has no thread.
#pragma once

namespace wholeop::device {

/// What autograd is told: 0 before `want_backward_thread`, and 1 from then on.
int devices_for_autograd() noexcept;

/// Starts the thread if autograd has already counted without the device, and keeps the calling
/// thread's backward passes on that thread. Cheap after the first call.
void want_backward_thread();

}  // namespace wholeop::device
