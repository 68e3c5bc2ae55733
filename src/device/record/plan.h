// Works out, once for each signature, how an ATen call is recorded.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/catalogue.h"

namespace wholeop::device {

using Arguments = c10::ArrayRef<c10::IValue>;

/// A functional ATen overload and the entry that records it.
struct Binding {
  Binding(const ops::Entry& entry, const c10::OperatorHandle& op);

  [[nodiscard]] bool keeps_sizes() const {
    return entry.traits.keeps_sizes || op.hasTag(at::Tag::pointwise);
  }

  const ops::Entry& entry;
  c10::OperatorHandle op;
  std::optional<c10::OperatorHandle> in_place;
  /// For each argument, whether a number there is an operand rather than an attribute.
  std::vector<bool> takes_scalar_operand;
  /// The index of its Generator argument.
  std::optional<std::size_t> generator;
};

/// Why a call is left to the CPU.
struct Unlowerable : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Plan {
  /// Where an operand comes from: an argument, or an element of one that is a list.
  struct Source {
    std::size_t argument = 0;
    std::optional<std::size_t> element;

    [[nodiscard]] const c10::IValue& in(Arguments arguments) const {
      return element ? arguments[argument].toListRef()[*element] : arguments[argument];
    }
  };

  struct Result {
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    at::ScalarType dtype = at::kFloat;
  };

  /// Null if the op runs on the CPU.
  ops::CallRef call;
  std::string fallback_reason;
  bool is_cacheable = true;
  /// Whether every result is empty, so that there is nothing to record.
  bool is_empty = false;
  /// For all operands but `seed` and `offset`.
  std::vector<Source> sources;
  /// One for each of the schema's returns; masked ones are absent.
  std::vector<std::optional<Result>> results;
  /// The arguments that take the call's last results.
  std::vector<std::size_t> updated;
};

/// What PyTorch's flags now allow this op's float32 products.
ir::Precision precision_for(const ops::Entry& entry);

/// Whether it is Ctrl-C or the like, from a kernel that is written in Python.
bool is_interruption(const std::exception& error);

Plan make_plan(const Binding& binding, Arguments arguments);

}  // namespace wholeop::device
