// How this processor gets the most from memory.
#pragma once

namespace wholeop::kernels::simd {

/// Whether a core must follow many runs at once, and be told what comes next, as Intel's must. On
/// AMD's Zen 5, four runs of each array take up to three times as long as one.
inline bool wants_many_runs() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace wholeop::kernels::simd
