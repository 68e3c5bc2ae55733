// A graph that runs in host memory with no compile. This header includes nothing from torch.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "compiler/lower/lower.h"
#include "compiler/outcomes.h"

namespace wholeop::compiler {

class Uncompiled {
 public:
  /// Points to elements in row-major order, and keeps them alive.
  using Memory = std::shared_ptr<void>;

  struct Argument {
    void* address = nullptr;
    /// Set by a run that has begun to write there.
    bool is_overwritten = false;
  };

  struct Result {
    Memory memory;
    /// In place of `memory`: the donated argument that holds it.
    std::optional<std::size_t> argument;
  };

  virtual ~Uncompiled() = default;
  /// If `may_donate`, and it is sure of its memory, it may write to the arguments that the graph
  /// donates.
  [[nodiscard]] virtual std::vector<Result> run(std::span<Argument> arguments,
                                                std::span<const ir::Number> numbers,
                                                bool may_donate) const = 0;

  [[nodiscard]] virtual const ir::Type& argument_type(std::size_t index) const = 0;
  [[nodiscard]] virtual const ir::Type& result_type(std::size_t index) const = 0;
  /// About the most that a run allocates at once, in bytes.
  [[nodiscard]] virtual double peak_bytes() const = 0;
};

/// What compiling a program is expected to bring, from the program alone.
struct Forecast {
  /// In each run. It is negative where XLA is the slower.
  double seconds_saved = 0;
  double seconds_to_compile = 0;
};

struct Interpreted {
  std::shared_ptr<const Uncompiled> program;
  /// The graph values that its arguments and its numbers stand for. No scalar is a constant of it.
  std::vector<std::size_t> arguments;
  std::vector<std::size_t> numbers;
  /// As for Lowered.
  std::vector<NodeCheck> checks;
  Outcomes outcomes;
  Forecast forecast;
};

}  // namespace wholeop::compiler
