// What differs between platforms. Each folder beside this file registers one Target, and nothing
// else asks which platform it is on. This header includes nothing from torch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/kernel.h"
#include "ir/module.h"

namespace wholeop::targets {

/// A program that runs in host memory, with no compile.
class Uncompiled {
 public:
  /// Points to elements in row-major order, and keeps them alive.
  using Memory = std::shared_ptr<void>;

  struct Result {
    ir::Type type;
    Memory memory;
    /// In place of `memory`: the donated argument that was overwritten with it.
    std::optional<std::size_t> argument;
  };

  virtual ~Uncompiled() = default;
  /// The arguments that the module donates, or none if a run might now fail for want of memory.
  [[nodiscard]] virtual std::vector<std::size_t> donors() const = 0;
  /// Writes to no argument but the `donors`.
  [[nodiscard]] virtual std::vector<Result> run(const std::vector<void*>& arguments,
                                                const std::vector<std::size_t>& donors) const = 0;
};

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
  /// Gives null for a module that has to be compiled.
  std::shared_ptr<const Uncompiled> (*without_compile)(const ir::Module& module) = nullptr;
};

/// The name of the target that serves each platform without one of its own.
inline constexpr const char* kGeneric = "generic";

/// A constant of this type makes a target known. `make` is called once, on first use.
struct Registration {
  Registration(const char* platform, Target (*make)());
};

std::vector<std::string> target_names();
const Target& target_for(const std::string& platform);
/// Those of all targets, so that a composite that is left whole can say where it has a kernel.
std::vector<ir::Kernel> builtin_kernels();

}  // namespace wholeop::targets
