// One use of a catalogue entry, with everything but the values of its operands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attribute.h"
#include "ir/builder.h"
#include "ir/types.h"

namespace wholeop::ir {
class ByteKey;
}  // namespace wholeop::ir

namespace wholeop::ops {

struct Body;
struct Entry;

struct Operand {
  std::string name;
  ir::Type type;
  /// Its place in the argument, if that is a list of tensors.
  std::optional<std::int64_t> position;
  /// Whether it was a Python number.
  bool is_scalar = false;
};

struct Result {
  /// Its place among all that the entry can give; masked results are left out of a call.
  std::size_t index = 0;
  ir::Type type;
};

/// The ATen call that a Call was planned from. eager/original.h has the rest of it.
struct Original {
  /// Tells apart those that give equal Calls.
  std::string identity;
};

struct Call {
  const Entry* entry = nullptr;
  std::vector<Operand> operands;
  ir::Attributes attributes;
  std::vector<Result> results;
  /// What PyTorch's type promotion makes of the operands.
  ir::DType promoted = ir::DType::F32;
  ir::Precision precision = ir::Precision::Highest;
  /// Whether other calls of this entry may have other operands.
  bool has_optional_operands = false;
  /// For an entry whose decomposition is recorded, from PyTorch or from a user's function.
  std::shared_ptr<const Body> body;
  /// Follows from the rest.
  bool has_value_checks = false;
  /// Null if eager has no such op on the CPU, or would draw other random numbers.
  std::shared_ptr<const Original> original;

  /// The index of the first operand of that name.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  /// Throws if there is no operand of that name.
  [[nodiscard]] std::size_t index_of(std::string_view name) const;
  [[nodiscard]] const ir::Type& type(std::string_view name) const {
    return operands[index_of(name)].type;
  }
  [[nodiscard]] const ir::Type& result() const { return results.front().type; }
  [[nodiscard]] std::vector<ir::Type> result_types() const;
  [[nodiscard]] std::vector<std::int64_t> result_places() const;
};

using CallRef = std::shared_ptr<const Call>;

void add_attributes(ir::ByteKey& key, const ir::Attributes& attributes);

/// Equal calls share one address for as long as any is alive, so addresses compare whole calls.
CallRef intern(Call call);

/// The indices that an operand may hold. StableHLO clamps the others, so the caller checks them.
struct Bound {
  std::size_t operand = 0;
  std::int64_t low = 0;
  std::int64_t end = 0;
  std::optional<std::int64_t> ignored;
  /// What is indexed, for the error: "a table of 8 rows".
  std::string extent;
  /// Whether eager raises RuntimeError. The IndexError is then that too.
  bool is_runtime_error = false;

  [[nodiscard]] bool allows(std::int64_t index) const {
    return (index >= low && index < end) || index == ignored;
  }
};

}  // namespace wholeop::ops
