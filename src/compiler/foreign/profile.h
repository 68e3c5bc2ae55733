// Gives composites the names and forms that another compiler knows, and decomposes the rest.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "compiler/foreign/adapter.h"
#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// Each function takes a composite's full name.
struct Profile {
  /// The consumer knows it as it is.
  std::function<bool(const std::string&)> keeps;
  /// It has a rule.
  std::function<bool(const std::string&)> knows;
  /// Called once for each use of one that has a rule.
  std::function<std::optional<Adaptation>(const std::string&, const Site&)> adapt;
  /// The consumer has no `while`.
  bool unrolls_loops = false;
};

/// What became of the composites of the entries that no rule took.
struct Applied {
  /// How many, by full name.
  std::map<std::string, std::size_t> kept;
  std::map<std::string, std::size_t> decomposed;
  /// From the origin of an op that came from a composite, to the outermost one's name.
  std::map<std::size_t, std::string> sources;
};

Applied apply_profile(ParsedModule& parsed, const Profile& profile);

}  // namespace wholeop::compiler
