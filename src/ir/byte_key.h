// Packs values into a string, as the key of a cache that compares whole keys.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <type_traits>

namespace wholeop::ir {

struct ByteKey {
  std::string bytes;

  template <typename... Scalars>
    requires(std::is_scalar_v<Scalars> && ...)
  void add(Scalars... values) {
    // NOLINTBEGIN(bugprone-sizeof-expression): a pointer is a key by its address.
    std::array<char, (sizeof(Scalars) + ...)> packed{};
    char* next = packed.data();
    ((next = std::copy_n(reinterpret_cast<const char*>(&values), sizeof(Scalars), next)), ...);
    // NOLINTEND(bugprone-sizeof-expression)
    bytes.append(packed.data(), packed.size());
  }

  /// A contiguous range of scalars, with its length.
  template <typename Range>
  void add_range(const Range& range) {
    add(range.size());
    bytes.append(reinterpret_cast<const char*>(range.data()), range.size() * sizeof(*range.data()));
  }
};

}  // namespace wholeop::ir
