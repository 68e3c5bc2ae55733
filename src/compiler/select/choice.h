// What a program is compiled for, and which of its kernels takes a composite.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ir/module.h"
#include "targets/target.h"

namespace wholeop::compiler {

struct Destination {
  [[nodiscard]] const targets::Target& target() const { return targets::target_for(platform); }

  std::string platform;
  /// The users' and the built-in ones, of any platform, in the order in which they are asked.
  std::vector<ir::Kernel> kernels;
  /// Each kernel also runs beside its decomposition; see comparisons.h.
  bool compares = false;
  /// Gives the sharding that Shardy finds for each result of a module with a mesh.
  std::function<std::vector<ir::ShardingRef>(const ir::Module&)> propagate;
  /// Runs a kernel's trial, and gives why it failed, or nothing. Unset where no device is at hand.
  std::function<std::string(const std::string& composite, const ir::Module& trial)> doubt;
};

struct Choice {
  /// Null if none takes it.
  const ir::Kernel* kernel = nullptr;
  ir::KernelCall call;
  /// Why the first kernel of that name did not take it, of those that came nearest.
  std::string declined;
};

/// Asks either the users' kernels or the built-in ones.
Choice choose_kernel(const Destination& destination, const std::string& composite,
                     const ir::Signature& signature, bool is_users);

}  // namespace wholeop::compiler
