// A block of StableHLO as a list of steps on ATen tensors, and what the makers of steps share.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/module.h"

namespace wholeop::interpreter::stablehlo {

using at::Tensor;
/// They may be views, with any strides.
using Tensors = c10::SmallVector<Tensor, 4>;
/// An operand that nothing reads later is handed over, so that the step may be its only owner.
using Step = std::function<Tensors(Tensors)>;

/// Thrown while steps are made.
struct Unsupported : std::exception {};

inline void require(bool is_supported) {
  if (!is_supported) throw Unsupported();
}

class Routine;
using RoutineRef = std::shared_ptr<const Routine>;

/// A module, and those of its decompositions that have been made into routines.
struct Library {
  const ir::Module* module;
  std::map<std::string, RoutineRef> routines;
};

class Routine {
 public:
  Routine(Library& library, const ir::Function& function, const ir::Block& block);

  Tensors operator()(Tensors arguments) const;

  /// Such a routine takes tensors of any shape in place of scalars.
  [[nodiscard]] bool is_elementwise() const { return is_elementwise_; }

 private:
  struct Read {
    std::size_t slot;
    bool is_last = false;
  };

  struct Instruction {
    Step step;
    std::vector<Read> operands;
    /// Each result's slot, or kUnread.
    std::vector<std::size_t> results;
  };

  static constexpr std::size_t kUnread = -1;

  Step step_for(Library& library, const ir::Function& function, const ir::Block& block,
                const ir::Op& op);
  void mark_last_reads();

  std::vector<Instruction> instructions_;
  std::vector<Read> results_;
  std::size_t slots_ = 0;
  bool is_elementwise_ = true;
};

/// An op that a step is wanted for.
struct Site {
  Library* library;
  const ir::Function* function;
  const ir::Block* block;
  const ir::Op* op;
  /// Without the dialect.
  std::string_view name;

  [[nodiscard]] const ir::Type& operand(std::size_t index = 0) const {
    return function->types[op->operands[index]];
  }
  [[nodiscard]] const ir::Type& result() const { return function->types[op->results.front()]; }
  [[nodiscard]] const ir::Attribute& attribute(std::string_view key) const {
    return ir::get(op->attributes, key);
  }
  [[nodiscard]] const ir::Dims& dims(std::string_view key) const {
    return attribute(key).as<ir::DenseArray>().values;
  }
  [[nodiscard]] const std::string& text(std::string_view key) const {
    return attribute(key).as<ir::Verbatim>().text;
  }
  [[nodiscard]] RoutineRef region(std::size_t index) const;
  /// The name of the one op that its region consists of, or empty.
  [[nodiscard]] std::string combiner() const;
};

// Each gives an empty step for an op that is not of its kind.
Step elementwise_step(const Site& site);
Step shaping_step(const Site& site);
Step combining_step(const Site& site);
Step lookup_step(const Site& site);
/// An elementwise step that takes a faster way where it can.
Step with_own_loop(const Site& site, const Step& general);

/// ATen has few ops on unsigned integers of over 8 bits, so signed ones hold their bits.
at::ScalarType held_as(ir::DType dtype);
constexpr bool is_held_signed(ir::DType dtype) {
  return is_unsigned(dtype) && dtype != ir::DType::U8;
}
/// A tensor whose own order is that of the values.
Tensor ordered(const Tensor& x, ir::DType dtype);

Tensor allocate(const ir::Type& type);
/// Whether it is in row-major order, in memory that nothing else uses.
bool is_writable(const Tensor& x);
/// The elements in row-major order, in memory that nothing else uses: that of `x`, if it can be.
Tensor writable(Tensor x);
/// Negative padding cuts.
Tensor padded(const Tensor& x, const Tensor& padding, const ir::Dims& low, const ir::Dims& high,
              const ir::Dims& interior);

/// The integers in an attribute's text, from `field` up to `end`.
ir::Dims integers_in(std::string_view text, std::string_view field, char end = ']');

}  // namespace wholeop::interpreter::stablehlo
