// A cache of what was last made for two layouts. The caller holds the Lock.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <utility>

#include "trace/layout.h"

namespace wholeop::trace {

/// Each key has one slot, which the latest takes. That is faster than a map, and bounded.
template <typename Made, unsigned kBits>
class Recent {
 public:
  /// `rest` is all else that it depends on. The result lasts until the next call.
  const Made& get(const Layout& first, const Layout& second, std::size_t rest, const auto& make) {
    const std::hash<const void*> address;
    const std::size_t mixed = 31 * address(first.identity()) + address(second.identity()) + rest;
    std::optional<Slot>& slot = slots_.at(mixed * 0x9E37'79B9'7F4A'7C15 >> (64 - kBits));
    if (!slot || slot->first.identity() != first.identity() ||
        slot->second.identity() != second.identity() || slot->rest != rest)
      slot = {first, second, rest, make()};
    return slot->made;
  }

 private:
  /// It keeps the layouts, so that their identities are not reused.
  struct Slot {
    Layout first;
    Layout second;
    std::size_t rest;
    Made made;
  };

  std::array<std::optional<Slot>, 1U << kBits> slots_;
};

}  // namespace wholeop::trace
