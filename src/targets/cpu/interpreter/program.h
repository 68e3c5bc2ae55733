// A list of steps, and the loop that runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "compiler/interpreted.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {

/// All that the interpreter has made for one call.
struct Prepared {
  ops::CallRef call;
  Step step;
  std::optional<Checker> checker;
  /// Of its operands and results together.
  double bytes = 0;
};

/// Values lie in slots: the arguments, then the numbers, then the literals, then the others.
struct Program final : compiler::Uncompiled {
  struct Link {
    std::uint32_t slot = 0;
    /// Nothing reads the value afterwards.
    bool is_last = false;
  };

  struct Instruction {
    std::shared_ptr<const Prepared> prepared;
    /// Null if it has none.
    std::unique_ptr<Wishes> wishes;
    bool is_checked = false;
  };

  struct Input {
    const ir::Type* type = nullptr;
    bool is_donated = false;
  };

  [[nodiscard]] std::vector<Result> run(std::span<Argument> given,
                                        std::span<const ir::Number> numbers,
                                        bool may_donate) const override;
  [[nodiscard]] const ir::Type& argument_type(std::size_t index) const override {
    return *arguments[index].type;
  }
  [[nodiscard]] const ir::Type& result_type(std::size_t index) const override {
    return index < outputs.size() ? *outputs[index] : flags;
  }
  [[nodiscard]] double peak_bytes() const override { return peak; }

  std::vector<Instruction> instructions;
  /// For each instruction its operands and then its results, and after those the outputs.
  std::vector<Link> links;
  std::uint32_t slots = 0;
  /// The types lie in the instructions' calls.
  std::vector<Input> arguments;
  std::vector<const ir::Type*> outputs;
  /// Of the numbers, and then of the literals.
  std::vector<ir::DType> scalar_dtypes;
  std::vector<ir::Number> literals;
  /// If it has elements, it is one more result.
  ir::Type flags{ir::DType::I64, {0}};
  double peak = 0;
};

}  // namespace wholeop::interpreter
