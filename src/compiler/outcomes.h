// What became of a program's composites.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ops/catalogue.h"

namespace wholeop::compiler {

enum class Fate : std::uint8_t { Kept, Decomposed, Kernel };

inline constexpr const char* kNoKernel = "no kernel";
inline constexpr const char* kLeftOut = "the kernels option leaves it out";
inline constexpr const char* kSwitchedOff = "the composites or the decompose option inlines it";

struct Use {
  std::string name;
  /// As MLIR spells them.
  std::vector<std::string> operands;
  std::vector<std::string> results;
  Fate fate = Fate::Kept;
  /// Why no kernel took it, or why a user's did not.
  std::string reason;
  /// Orders the uses as the program does.
  std::size_t place = 0;
};

/// Those of one place keep their order.
inline void sort_by_place(std::vector<Use>& uses) {
  std::multimap<std::size_t, Use> sorted;
  for (Use& use : std::exchange(uses, {})) {
    const std::size_t place = use.place;
    sorted.emplace(place, std::move(use));
  }
  for (auto& [place, use] : sorted) uses.push_back(std::move(use));
}

/// Ours go without their namespace.
inline std::string bare_name(const std::string& composite) {
  const bool is_ours = composite.starts_with(ops::kCompositePrefix);
  return composite.substr(is_ours ? ops::kCompositePrefix.size() : 0);
}

/// By bare name.
struct Outcomes {
  /// Those that survived the decompose pass.
  std::map<std::string, std::int64_t> composites;
  std::map<std::string, std::int64_t> kernels;
  /// The last reason for each.
  std::map<std::string, std::string> declined;

  void add(const Use& use, std::int64_t count = 1) {
    if (use.fate == Fate::Decomposed) return;
    // It has a kernel, and yet is emitted as a dot_general.
    if (use.name != "mm") composites[use.name] += count;
    if (use.fate == Fate::Kernel) kernels[use.name] += count;
    if (!use.reason.empty()) declined[use.name] = use.reason;
  }
};

}  // namespace wholeop::compiler
