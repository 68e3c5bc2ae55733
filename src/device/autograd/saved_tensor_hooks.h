// What the calling thread's hooks for saved tensors may do. A composite saves other tensors than
// the ops that it stands for, so it is right only under hooks that give back what they were given.
#pragma once

#include <cstdint>

namespace wholeop::device {

enum class Hooks : std::uint8_t {
  None,
  /// Such as a checkpoint's.
  KeepValues,
  /// Those inside a user's composite. They keep values, and follow later writes to its operands.
  OfComposite,
  Unknown,
};

Hooks saved_tensor_hooks();
bool has_saved_tensor_hooks();

/// False without hooks, and under those that are known to keep values, such as a checkpoint's.
bool hooks_may_change_tensors();

/// Call it for each op, and after making an autograd node.
void notice_saved_tensor_hooks();
/// The calling thread's nodes from this sequence number on were made after its last such hooks.
std::uint64_t first_node_without_hooks();

/// `kind_of` takes the Python object of a pack hook.
void set_hook_judge(Hooks (*kind_of)(void* pack_hook));

}  // namespace wholeop::device
