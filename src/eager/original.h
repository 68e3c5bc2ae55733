// An ATen call without its operands. The recorder makes it, and the interpreter calls it on the
// CPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops/call.h"

namespace wholeop::eager {

struct Original : ops::Original {
  /// How an operand was passed. A number that Python passes for a tensor is wrapped, and then
  /// counts for less in type promotion than a tensor on the host does.
  enum class Form : std::uint8_t { Tensor, Number, WrappedNumber, HostTensor };

  struct Place {
    std::size_t argument = 0;
    /// If the argument is a list.
    std::optional<std::size_t> element;
    Form form = Form::Tensor;
    c10::ScalarType dtype = c10::kFloat;
    /// Those that a dense tensor had. Some kernels count on their callers for a layout.
    std::optional<ir::Dims> strides;
  };

  c10::OperatorHandle op;
  /// The same, written over the first argument.
  std::optional<c10::OperatorHandle> in_place;
  /// Operands are undefined tensors here.
  torch::jit::Stack arguments;
  /// One for each operand of the Call.
  std::vector<Place> places;
  /// The operands that the op overwrites. They are the Call's last results.
  std::vector<std::size_t> updated;
};

/// Null if it has none.
inline const Original* original_of(const ops::Call& call) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): there is no other kind.
  return static_cast<const Original*>(call.original.get());
}

}  // namespace wholeop::eager
