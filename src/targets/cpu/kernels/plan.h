// How a kernel says, at compile time, what it accepts and what its body will need to know.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ir/kernel.h"

namespace wholeop::kernels {

/// Declines a composite. The message is the reason that users read.
struct Unfit : std::runtime_error {
  using runtime_error::runtime_error;
};

void require(bool condition, const char* reason);

/// A plan names every operand and result, in order, with the type that it must have. The body
/// trusts it for the size of every buffer, and a module that was read from a file may declare any
/// types. "Floats" are float32 or bfloat16.
class Plan {
 public:
  explicit Plan(const ir::Signature& signature) : signature_(signature) {}

  [[nodiscard]] const ir::Signature& signature() const { return signature_; }
  [[nodiscard]] const ir::Attribute& attribute(std::string_view name) const;
  /// Whether `operand_names`, or `result_names`, has this name.
  [[nodiscard]] bool has(std::string_view operand) const;
  [[nodiscard]] bool gives(std::string_view result) const;
  /// The type of the operand, or result, that is `ahead` places past those named so far.
  [[nodiscard]] const ir::Type& next_operand(std::size_t ahead = 0) const;
  [[nodiscard]] const ir::Type& next_result() const;
  /// Whether the body may leave that result unwritten.
  [[nodiscard]] bool is_next_result_unread() const;

  /// Gives the shape, which may be any.
  ir::Shape floats(std::string_view name);
  void floats(std::string_view name, const ir::Shape& shape);
  void optional_floats(std::string_view name, const ir::Shape& shape);
  void operand(std::string_view name, const ir::Type& type);

  /// Floats that broadcast to `shape`, and that the body reads with the strides `<name>_strides`.
  /// If `accepts` takes those of the tensor that the operand is a view of, nothing is copied. A
  /// dimension of size 1 has the stride 1.
  void strided_floats(std::string_view name, const ir::Shape& shape,
                      bool (*accepts)(const ir::Dims& strides));

  void float_result(std::string_view name, const ir::Shape& shape);
  void optional_float_result(std::string_view name, const ir::Shape& shape);
  void result(std::string_view name, const ir::Type& type);
  /// Floats that the body writes with the strides `<name>_strides`, of which the last is 1.
  void strided_float_result(std::string_view name, const ir::Shape& shape);

  /// Has a result written over an operand of the same type.
  void alias(std::string_view result, std::string_view operand);
  /// Lets it be written there, which saves fetching other memory. Either may be absent.
  void may_alias(std::string_view result, std::string_view operand);
  /// Adds the operand "addend", if one is offered, and gives whether it was.
  bool take_addend();
  /// Adds the result "activated", for the activation that is offered.
  void take_activation();
  void reserve_scratch(std::int64_t floats) { call_.scratch_bytes = 4 * floats; }

  void set(std::string_view name, ir::Attribute value);
  /// Passes an attribute of the composite on to the body.
  void pass(std::string_view name) { set(name, attribute(name)); }

  [[nodiscard]] ir::KernelCall finish() &&;

 private:
  void add_operand(std::string_view name, std::int64_t offset = 0);
  void add_result(std::string_view name);

  const ir::Signature& signature_;
  ir::KernelCall call_;
  std::map<std::string, std::int64_t, std::less<>> operands_;
  std::map<std::string, std::int64_t, std::less<>> results_;
};

}  // namespace wholeop::kernels
