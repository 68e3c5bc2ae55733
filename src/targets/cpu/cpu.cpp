// XLA's CPU backend, through jaxlib's own client, which can call our kernels.

#include <algorithm>

#include "targets/cpu/interpreter/interpreter.h"
#include "targets/cpu/interpreter/threads.h"
#include "targets/cpu/kernels/registry.h"
#include "targets/cpu/passes/hold_order.h"
#include "targets/cpu/passes/hold_tables.h"
#include "targets/cpu/passes/keep_denormals.h"
#include "targets/cpu/passes/keep_roundings.h"
#include "targets/target.h"

namespace wholeop::cpu {
namespace {

const ir::Kernel& kernel_for(const char* composite) {
  return *std::ranges::find(kernels::builtin_kernels(), composite, &ir::Kernel::composite);
}

void after_kernels(ir::Module& module, bool has_kernels) {
  const ir::Kernel& hold = kernel_for("composite.hold");
  if (has_kernels && module.distribution.mesh == nullptr) hold_tables(module.main, hold);
  if (module.distribution.replicas > 1) hold_order(module.main, hold);
}

void before_compile(ir::Module& module) {
  keep_roundings(module);
  keep_denormals(module, kernel_for("composite.keep_denormals"));
}

targets::CompileOptions compile_options() {
  return {
      // The algebraic simplifier changes values: it makes 41 / 41 less than 1 by multiplying with a
      // reciprocal, regroups constants, and cancels log(exp(x)). Without it to clean up, the
      // reshape mover never ends, and can add so many ops that the compiler overflows its stack.
      {"xla_disable_hlo_passes", "algsimp,reshape-mover"},
      // The library's reductions, which are on by default, drop NaN from a maximum.
      {"xla_cpu_experimental_ynn_fusion_type",
       "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"},
      // Without this, weights are copied before they are updated in place.
      {"xla_cpu_copy_insertion_use_region_analysis", true},
      // This one also starts a program with the call that keeps denormals.
      {"xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
      // Otherwise LLVM takes a denormal constant for zero.
      {"xla_cpu_ftz", false},
  };
}

const targets::Registration kTarget("cpu", [] {
  return targets::Target{.kernels = kernels::builtin_kernels(),
                         // XLA drops barriers here before it schedules.
                         .checkpoints = targets::Checkpoints::Cuts,
                         .compile_options = compile_options(),
                         .packs_scalars = false,
                         .after_kernels = &after_kernels,
                         .before_compile = &before_compile,
                         .interpret = &interpreter::prepare,
                         .wake = &interpreter::wake_threads};
});

}  // namespace
}  // namespace wholeop::cpu
