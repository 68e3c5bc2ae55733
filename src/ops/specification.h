// What a composite means, for those who implement it. docs/how-to/adding-an-op.md has the format.
#pragma once

#include <string>
#include <string_view>

namespace wholeop::ops {

bool specify(const std::string& entry, std::string_view text);

/// Empty if it has none.
std::string_view specification_of(const std::string& entry);

}  // namespace wholeop::ops

#define WHOLEOP_SPECIFY(name, text) \
  [[maybe_unused]] static const bool specified_##name = specify(#name, text)
