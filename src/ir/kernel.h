// What a kernel tells the compiler: which composite it replaces, when, and how it is called.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/attribute.h"
#include "ir/builder.h"
#include "ir/types.h"

namespace wholeop::ir {

/// Where a tensor's elements lie in a buffer, counted in elements.
struct Placement {
  std::int64_t offset = 0;
  Dims strides;
};

/// One use of a composite, and what its surroundings offer to a kernel.
struct Signature {
  std::vector<Type> operands;
  std::vector<Type> results;
  Attributes attributes;
  /// Where each operand lies in the value that it is a transpose, slice or broadcast of.
  std::vector<Placement> placements;
  /// For each result, its dimensions in the order that its reader will transpose them to.
  std::vector<Dims> result_orders;
  /// The first result is only ever added to a tensor of its own type.
  bool offers_addend = false;
  /// An elementwise composite that reads the first result, by bare name, with its attributes.
  std::optional<NamedAttribute> activation;
  /// Results that nothing reads, and that a kernel may leave unwritten.
  std::vector<std::int64_t> unread_results;
  /// Each result's place among all that the composite can give.
  std::vector<std::int64_t> result_places;
  int version = 1;
  Precision precision = Precision::Highest;
};

/// Why a kernel leaves a composite to its decomposition. Users read it.
struct Declined {
  std::string reason;
};

/// The custom call takes the composite's operands and gives its results, in row-major order unless
/// it says otherwise. An operand may arrive with another shape, unless it `needs_shapes`.
struct KernelCall {
  struct Alias {
    std::int64_t result;
    std::int64_t operand;
  };

  /// The handler's attributes: bools, integers, floats, strings and dense arrays.
  Attributes config;
  /// Results that the handler writes over an operand.
  std::vector<Alias> aliases;
  /// Results that it could write over an operand which lies as they do, if that is free.
  std::vector<Alias> reusable;
  /// If positive, the call has one more result, of this many bytes, as working memory.
  std::int64_t scratch_bytes = 0;
  /// Operands that the handler reads through their placements.
  std::vector<std::int64_t> placed_operands;
  /// Results that it writes in their readers' order.
  std::vector<std::int64_t> ordered_results;
  /// The addend is one more operand, and the first result is the sum.
  bool takes_addend = false;
  /// The activation's result is one more result, before the working memory.
  bool takes_activation = false;
  bool needs_shapes = false;

  /// If set, its ops replace the composite, and the fields above do not apply.
  Builder::Body emit;
  /// If set, the kernel is used only where this program gives at most 1. That takes a rank-0 int64
  /// and gives a rank-0 float32: how far the kernel is from the decomposition, in tolerances.
  std::function<Module()> trial;
};

using KernelPlan = std::variant<KernelCall, Declined>;

struct Kernel {
  std::string composite;  ///< The full name, such as "composite.gelu".
  /// Absent if it is for every version.
  std::optional<int> version = 1;
  std::string platform;
  std::string target;       ///< The custom-call target.
  void* handler = nullptr;  ///< The XLA FFI handler that the engine registers under `target`.
  std::function<KernelPlan(const Signature&)> plan;
  /// A user's kernel is asked before a built-in one. A program that calls it donates no buffer, so
  /// that nothing is lost if it fails.
  bool is_users = false;
};

}  // namespace wholeop::ir
