// State of a thread's own that each op reads. In a shared library, every use of a `thread_local`
// is a call into the loader. The thread that loaded this one, which seldom has others beside it,
// does without.
#pragma once

#include <type_traits>

namespace wholeop::runtime {

inline const void* const first_thread = __builtin_thread_pointer();

/// The calling thread's T. A thread that starts after the first has ended may take over that one's.
template <typename T>
  requires std::is_trivially_destructible_v<T>
T& per_thread() {
  static constinit T first{};
  if (__builtin_thread_pointer() == first_thread) [[likely]]
    return first;
  thread_local constinit T own{};
  return own;
}

}  // namespace wholeop::runtime
