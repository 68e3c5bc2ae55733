// What a kernel tells the compiler: which composite it replaces, when, and how it is called.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "ir/attribute.h"
#include "ir/types.h"

namespace wholeop::ir {

/// One use of a composite.
struct Signature {
  std::vector<Type> operands;
  std::vector<Type> results;
  Attributes attributes;
};

/// Why a kernel leaves a composite to its decomposition. Users read it.
struct Declined {
  std::string reason;
};

/// The custom call takes the composite's operands and gives its results, all in row-major order.
struct KernelCall {
  struct Alias {
    std::int64_t result;
    std::int64_t operand;
  };

  /// The handler's attributes: bools, integers, floats and strings.
  Attributes config;
  /// Results that the handler writes over an operand.
  std::vector<Alias> aliases;
  /// If positive, the call has one more result, of this many bytes, as working memory.
  std::int64_t scratch_bytes = 0;
};

using KernelPlan = std::variant<KernelCall, Declined>;

struct Kernel {
  std::string composite;  ///< The full name, such as "composite.gelu".
  int version = 1;
  std::string platform;
  std::string target;       ///< The custom-call target.
  void* handler = nullptr;  ///< The XLA FFI handler that the engine registers under `target`.
  std::function<KernelPlan(const Signature&)> plan;
};

}  // namespace wholeop::ir
