// Modules, functions and ops, as plain data.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attribute.h"
#include "ir/types.h"

namespace wholeop::ir {

/// An index into the types of the enclosing function.
using ValueId = std::size_t;

struct Op;

struct Block {
  std::vector<ValueId> arguments;
  std::vector<Op> ops;
  std::vector<ValueId> results;
};

/// What a `stablehlo.composite` op says beyond its operands and results.
struct Composite {
  std::string name;
  int version = 1;
  Attributes attributes;
  std::string decomposition;
  /// Tells apart uses that agree in all else and yet decompose differently. It is not printed.
  std::string identity;
};

struct Op {
  std::string name;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  Attributes attributes;
  /// Regions use only their own arguments.
  std::vector<Block> regions;
  std::optional<Composite> composite;
  /// Which recorded op this came from. It is not printed.
  std::size_t origin = 0;
};

struct Function {
  std::string name;
  std::vector<Type> types;
  Block body;
  /// Argument index to the index of the result that takes over its buffer.
  std::map<std::size_t, std::size_t> donations;

  ValueId add_value(Type type);
  [[nodiscard]] std::vector<Type> types_of(const std::vector<ValueId>& values) const;
};

struct Module {
  Function main{.name = "main"};
  /// Private functions by name.
  std::map<std::string, Function> decompositions;
};

/// The module in MLIR's generic op form.
std::string print(const Module& module);

}  // namespace wholeop::ir
