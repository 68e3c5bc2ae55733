// Appends ops to a function. stablehlo.h has the ops themselves.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ir/module.h"

namespace wholeop::ir {

class Builder;

/// How float32 operands of a product may be rounded, as torch.set_float32_matmul_precision has it.
enum class Precision : std::uint8_t { Highest, High, Medium };

/// A value of the function that `builder` is building.
struct Value {
  Builder* builder = nullptr;
  ValueId id = 0;

  [[nodiscard]] Type type() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] std::int64_t rank() const;
  [[nodiscard]] std::int64_t elements() const;
  /// A negative `dim` counts from the end.
  [[nodiscard]] std::int64_t size(std::int64_t dim) const;
};

using Values = std::vector<Value>;

std::vector<Type> types_of(const Values& values);

class Builder {
 public:
  using Body = std::function<Values(Builder&, const Values& arguments)>;

  /// Builds the module's main function. `mesh` is given if XLA is to partition it.
  explicit Builder(Module& module, const Mesh* mesh = nullptr);

  [[nodiscard]] const Mesh* mesh() const { return mesh_; }

  Value add_argument(Type type);
  void set_results(const Values& results);
  /// Stamped on the ops that follow.
  void set_origin(std::size_t origin) { origin_ = origin; }

  /// A name with no dialect is StableHLO's.
  Value emit(const std::string& name, const Values& operands, Type result,
             Attributes attributes = {}, std::vector<Block> regions = {});
  Values emit_many(const std::string& name, const Values& operands,
                   const std::vector<Type>& results, Attributes attributes = {},
                   std::vector<Block> regions = {});

  /// A region over arguments of the given types. It may use no value from outside.
  Block region(const std::vector<Type>& arguments, const Body& body);

  /// A composite whose decomposition is built by `body`. Uses with equal signatures share one.
  Values composite(Composite composite, const Values& operands, const std::vector<Type>& results,
                   const Body& body);

  [[nodiscard]] const Type& type(ValueId id) const { return function_->types[id]; }
  /// The op that gave `value`, if it is named `name`. Valid until the next op is added.
  [[nodiscard]] const Op* producer(Value value, std::string_view name) const;

  /// For the products that follow. Regions and decompositions inherit both.
  Precision precision = Precision::Highest;
  /// Whether it holds for convolutions too, as it does in PyTorch on CUDA alone.
  bool relaxes_convolutions = false;

 private:
  using Signatures = std::map<std::string, std::string>;

  Builder(const Builder& outer, Function& function, Block& block);
  void build(const std::vector<Type>& arguments, const Body& body);
  Values append(Op op, const Values& operands, const std::vector<Type>& results);

  Module* module_;
  const Mesh* mesh_;
  Function* function_;
  Block* block_;
  std::shared_ptr<Signatures> signatures_;  ///< To the name of the decomposition.
  std::map<ValueId, std::size_t> producers_;
  std::size_t origin_ = 0;
};

}  // namespace wholeop::ir
