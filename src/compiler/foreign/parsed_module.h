// The passes, for a module from anywhere. They change its composites and nothing else.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "compiler/select/select_kernels.h"
#include "ir/module.h"

namespace wholeop::compiler {

inline constexpr std::size_t kDeepestComposites = 64;

class ParsedModule {
 public:
  /// By bare name.
  using Chooses = std::function<bool(const std::string&)>;

  /// Throws BadModule if a composite does not fit its decomposition, or if inlining them all would
  /// never end, or pass the limits.
  explicit ParsedModule(ir::Module parsed);

  /// Of all its composites.
  [[nodiscard]] std::set<std::string> bare_names();

  /// Also inside the decompositions of those that stay.
  void decompose(const Chooses& chooses);
  /// Inlines each composite that no kernel takes, if one inside it may have a kernel, and it is not
  /// one of ours.
  void open_for_kernels(const Chooses& chooses, const Destination& destination);
  /// Does that, and then selects them.
  void select_kernels(const Chooses& chooses, const Destination& destination);
  /// `main` gives only these of its results, and computes no more than they need.
  void keep_results(const std::vector<std::size_t>& indices);

  /// Makes a module that we have exported run on one device.
  void drop_shardings();

  /// The functions that are no decomposition.
  std::vector<ir::Function*> entries();
  /// Adds a private function, and gives the name that it got.
  std::string add_decomposition(ir::Function function, const std::string& wanted);
  /// Drops the private decompositions that nothing refers to any more.
  void drop_unused();

  ir::Module module;
  /// The composites in entries that the passes have met.
  Selected selected;
  /// Its size as it was read, if all its composites were inlined.
  double inlined_bytes = 0;

 private:
  [[nodiscard]] bool holds_any(const std::string& function, const Chooses& chooses,
                               std::map<std::string, bool>& known) const;

  std::set<std::string> decompositions_;
  /// Those of ops that are kept as text too.
  std::set<std::string> symbols_;
  std::size_t next_suffix_ = 1;
};

/// For an op of a parsed module.
Offer offer_for(const ir::Op& op, const ParsedModule::Chooses& chooses);

}  // namespace wholeop::compiler
