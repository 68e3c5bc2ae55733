// What differs between platforms. Each folder beside this file registers one Target, and nothing
// else asks which platform it is on. This header includes nothing from torch.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/kernel.h"
#include "ir/module.h"

namespace wholeop::compiler {
struct Destination;
struct Graph;
struct Interpreted;
}  // namespace wholeop::compiler

namespace wholeop::targets {

/// Left alone, XLA would merge a checkpoint's recomputation with the forward pass, or keep the
/// activations of all checkpoints at once.
enum class Checkpoints : std::uint8_t {
  /// Optimization barriers make each recomputation wait for the backward pass before it.
  Barriers,
  /// Each recomputation begins a program.
  Cuts,
};

/// XLA's debug options, by name.
using CompileOptions = std::map<std::string, std::variant<bool, std::string>>;

/// Each function may be null.
struct Target {
  std::vector<ir::Kernel> kernels;
  Checkpoints checkpoints = Checkpoints::Barriers;
  /// The passes in `xla_disable_hlo_passes` join those that are off for all targets.
  CompileOptions compile_options;
  /// More of those, for when torch.use_deterministic_algorithms is on.
  CompileOptions deterministic_options;
  /// A program's scalar arguments come as one array, since each transfer has a cost.
  bool packs_scalars = true;
  /// Float32 convolutions follow torch.backends.cudnn.allow_tf32.
  bool relaxes_convolutions = false;
  /// Passes for a module whose kernels have been selected. `has_kernels` says whether any were.
  void (*after_kernels)(ir::Module& module, bool has_kernels) = nullptr;
  /// Passes that only a module for XLA needs.
  void (*before_compile)(ir::Module& module) = nullptr;
  /// Only the host's target has this. It gives null for a graph that has to be compiled.
  std::unique_ptr<compiler::Interpreted> (*interpret)(
      const compiler::Graph& graph, const compiler::Destination& destination) = nullptr;

  /// Readies the interpreter's threads for a run that is about to come.
  void (*wake)() = nullptr;

  /// Whether its buffers are host memory, so that the interpreter needs no transfers.
  [[nodiscard]] bool is_host() const { return interpret != nullptr; }
};

/// The name of the target that serves each platform without one of its own.
inline constexpr const char* kGeneric = "generic";

/// A constant of this type makes a target known. `make` is called once, on first use.
struct Registration {
  Registration(const char* platform, Target (*make)());
};

std::vector<std::string> target_names();
const Target& target_for(const std::string& platform);
/// The one that runs on the host.
const Target& host_target();
/// Those of all targets, so that a composite that is left whole can say where it has a kernel.
std::vector<ir::Kernel> builtin_kernels();

}  // namespace wholeop::targets
