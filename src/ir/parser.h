// Reads MLIR's generic op form. What a Module has no field for is kept as text, and printed again.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string_view>

#include "ir/module.h"

namespace wholeop::ir {

inline constexpr std::size_t kLargestText = std::size_t{1} << 28U;
inline constexpr std::size_t kDeepestNesting = 128;
/// JAX gives each frame of a traceback an alias that names the next.
inline constexpr std::size_t kDeepestAliases = 1024;

inline constexpr std::size_t kLongestNumber = 400;

/// Its message starts with the line, as "12: ", if it has one.
struct BadModule : std::runtime_error {
  using runtime_error::runtime_error;
};

/// For MLIR in any syntax, before anything parses it. Aliases count as what they stand for.
void require_within_limits(std::string_view text);

Module parse(std::string_view text);

}  // namespace wholeop::ir
