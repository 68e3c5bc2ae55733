// The catalogue of ops. Each entry is one function under entries/; see docs/how-to/adding-an-op.md.
#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/call.h"
#include "ops/context.h"
#include "ops/index_range.h"
#include "ops/splits.h"

namespace wholeop::ops {

struct Requirement {
  /// Bools, all of which must be true.
  ir::Value holds;
  /// For the RuntimeError, after the op's name.
  std::string message;
};

/// The shapes of a call's tensors and the values of its integers, by their names in the schema.
using Sizes = std::map<std::string, ir::Dims>;

/// What an entry may say about itself beyond its name and body.
struct Traits {
  /// The functional ATen overloads that it records; by default the one with the entry's name.
  /// Their in-place and `out=` variants are derived.
  std::vector<std::string> aten;
  /// In place of `aten`, where no schema fits and the device or a pass builds the calls.
  std::string signature;
  /// Attributes beyond the schema's, as a signature has them. Only the device's own calls have any.
  std::string more_attributes;
  /// A composite's scalar arguments that may change from step to step, and so are operands.
  std::vector<std::string> scalar_operands;
  /// Names for the results, if a call can leave some out.
  std::vector<std::string> result_names;
  /// Arguments that the op overwrites, if present. The body gives their new values last.
  std::vector<std::string> updates;
  /// The bool argument that turns those updates on, if they are not always made.
  std::string updates_if;
  /// It has two more operands, `seed` and `offset`.
  bool random = false;
  /// It draws a mask, which differs between the ranks of a process group.
  bool mask = false;
  /// The body is right for complex numbers too. Otherwise those run on the CPU.
  bool complex = false;
  /// Eager PyTorch takes every dtype, so there is no need to ask it.
  bool any_dtype = false;
  /// Each size of a result is a size or an integer among the arguments, and whether eager takes a
  /// call depends only on how those compare. New sizes then need no planning. ATen's pointwise ops
  /// are taken to be so.
  bool keeps_sizes = false;
  /// Eager's threads race where an index is repeated.
  bool races = false;
  /// Its float32 products follow PyTorch's flags for matrix products, or those for convolutions.
  bool multiplies = false;
  bool convolves = false;
  /// A primitive that a kernel may replace. The options name it as they do a composite.
  bool has_kernel = false;
  /// It exchanges data with other processes; see entries/collectives.cpp.
  bool collective = false;
  /// Shape rules, which few entries need; see device/record/miniature.h. The first corrects a
  /// miniature whose sizes are all 2. The second gives the result, in place of the meta kernel.
  void (*miniature)(Sizes&) = nullptr;
  ir::Shape (*shape)(Sizes) = nullptr;
  /// Calls for which this is false run on the CPU.
  bool (*accepts)(const Call&) = nullptr;
  /// For operands that hold indices.
  std::vector<Bound> (*bounds)(const Call&) = nullptr;
  /// For other values that eager refuses, such as a divisor of zero.
  std::vector<Requirement> (*requirements)(Context& op) = nullptr;
  /// An operand with a bound. The requirements are met if it starts at 0 and never decreases.
  const char* ascends = nullptr;
  /// The range of the last result, if it is an integer, so that its use as an index can be checked
  /// for free.
  std::optional<IndexRange> (*range)(const Call&, const IndexRanges&) = nullptr;
  /// Which dimensions may be split, so that a kernel can run on each shard. By default none.
  Splits (*splits)(const Call&) = nullptr;
};

/// What a body returns: one value or several. Each is converted and broadcast to its result type.
struct Results : ir::Values {
  Results(ir::Value value) : ir::Values{value} {}
  Results(std::initializer_list<ir::Value> values) : ir::Values(values) {}
  Results(ir::Values values) : ir::Values(std::move(values)) {}
};

inline constexpr std::string_view kCompositePrefix = "composite.";

struct Entry {
  /// Only a user's has a namespace.
  std::string name;
  /// Zero for a primitive, which is always emitted as plain StableHLO.
  int version = 0;
  Traits traits;
  Results (*body)(Context& op) = nullptr;

  [[nodiscard]] bool is_composite() const { return version > 0; }
  [[nodiscard]] bool is_selectable() const { return is_composite() || traits.has_kernel; }
  [[nodiscard]] bool is_users() const { return name.find('.') != std::string::npos; }
  [[nodiscard]] std::string composite_name() const {
    return is_users() ? name : std::string(kCompositePrefix) + name;
  }
};

const std::map<std::string, Entry, std::less<>>& catalogue();
/// Throws if there is none.
const Entry& entry(std::string_view name);

bool add_entry(Entry entry);

}  // namespace wholeop::ops

#define WHOLEOP_COMPOSITE(name, version, ...)                          \
  static Results lower_##name(Context& op);                            \
  [[maybe_unused]] static const bool added_##name =                    \
      add_entry({#name, version, Traits{__VA_ARGS__}, &lower_##name}); \
  static Results lower_##name(Context& op)

#define WHOLEOP_PRIMITIVE(name, ...) WHOLEOP_COMPOSITE(name, 0, __VA_ARGS__)
