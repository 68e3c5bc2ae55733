// Modules, functions and ops, as plain data.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attribute.h"
#include "ir/sharding.h"
#include "ir/types.h"

namespace wholeop::ir {

/// An index into the types of the enclosing function.
using ValueId = std::size_t;

struct Op;

struct Block {
  std::vector<ValueId> arguments;
  std::vector<Op> ops;
  std::vector<ValueId> results;
  /// For a block that was parsed: the op that returns the results, or empty if none does.
  std::optional<std::string> terminator;
  std::string terminator_location;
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
  /// Those that the Builder makes use only their own arguments.
  std::vector<Block> regions;
  std::optional<Composite> composite;
  /// Which recorded op this came from. It is not printed.
  std::size_t origin = 0;
  /// `loc(...)`, or empty.
  std::string location;
  /// `<{...}>`, for an op of another dialect.
  std::string properties;
};

/// Calls `visit` for each op of the block, and of the regions in it, the inner ones first.
template <typename AnyBlock, typename Visit>
void for_each_op(AnyBlock& block, const Visit& visit) {
  for (auto& op : block.ops) {
    for (auto& region : op.regions) for_each_op(region, visit);
    visit(op);
  }
}

struct Function {
  std::string name;
  std::vector<Type> types;
  Block body;
  /// Argument index to the index of the result that takes over its buffer.
  std::map<std::size_t, std::size_t> donations;

  std::map<ValueId, std::string> argument_locations;
  std::string location;
  /// For one that was parsed: all its attributes but its name and type.
  std::optional<Attributes> attributes;
  /// The text of each type that a Type cannot hold. `types` has an empty tensor in its place.
  std::map<ValueId, std::string> foreign_types;

  ValueId add_value(Type type);
  [[nodiscard]] std::string type_text(ValueId value) const;
  [[nodiscard]] bool has_foreign_types(const Op& op) const;
  [[nodiscard]] std::vector<Type> types_of(const std::vector<ValueId>& values) const;
};

/// What a parsed module has beside its functions, as text.
struct Surroundings {
  /// The name of a function, or else any other op.
  struct Item {
    std::string function;
    std::string text;
  };

  std::string opening;
  std::vector<Item> items;
  std::string closing;
};

/// Where a module of ours runs, if not on one device.
struct Distribution {
  /// The number of processes that its collectives go between.
  std::int64_t replicas = 1;
  /// If set, the other two have an entry for each of the main function's arguments and results.
  const Mesh* mesh = nullptr;
  std::vector<ShardingRef> arguments;
  std::vector<ShardingRef> results;
};

struct Module {
  /// Its name is empty if a parsed module has none.
  Function main{.name = "main"};
  /// The other functions, by name. In a module of ours, each is a decomposition.
  std::map<std::string, Function> decompositions;
  std::optional<Surroundings> surroundings;
  Distribution distribution;

  /// Null if there is none, or it has no body.
  [[nodiscard]] const Function* find(const std::string& name) const;
  std::vector<Function*> functions();
};

/// The module in MLIR's generic op form.
std::string print(const Module& module);
/// `loc("label"("file":line:0))`, or with no file, `loc("label")`.
std::string location(std::string_view label, std::string_view file = "", std::int64_t line = 0);

}  // namespace wholeop::ir
