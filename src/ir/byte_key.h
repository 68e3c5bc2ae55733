// Packs values into bytes, as the key of a cache that compares whole keys. Each recorded op makes
// one, so a short key allocates nothing.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

namespace wholeop::ir {

class ByteKey {
 public:
  // NOLINTNEXTLINE(*-member-init, *-use-equals-default): the room is not to be cleared.
  ByteKey() {}
  ByteKey(const ByteKey&) = delete;
  ByteKey& operator=(const ByteKey&) = delete;

  template <typename... Scalars>
    requires(std::is_scalar_v<Scalars> && ...)
  void add(Scalars... values) {
    // NOLINTBEGIN(bugprone-sizeof-expression): a pointer is a key by its address.
    char* next = take((sizeof(Scalars) + ...));
    ((next = std::copy_n(reinterpret_cast<const char*>(&values), sizeof(Scalars), next)), ...);
    // NOLINTEND(bugprone-sizeof-expression)
  }

  /// A contiguous range of scalars, with its length.
  template <typename Range>
  void add_range(const Range& range) {
    add(range.size());
    const std::size_t size = range.size() * sizeof(*range.data());
    std::copy_n(reinterpret_cast<const char*>(range.data()), size, take(size));
  }

  [[nodiscard]] std::string_view view() const { return {data_, size_}; }
  [[nodiscard]] std::string str() const { return {data_, size_}; }

 private:
  char* take(std::size_t count) {
    if (count > capacity_ - size_) [[unlikely]]
      grow(2 * size_ + count);
    return data_ + std::exchange(size_, size_ + count);
  }

  [[gnu::noinline]] void grow(std::size_t capacity) {
    long_.resize(capacity);
    if (data_ == short_.data()) std::copy_n(data_, size_, long_.data());
    data_ = long_.data();
    capacity_ = capacity;
  }

  std::array<char, 512> short_;
  std::vector<char> long_;
  char* data_ = short_.data();
  std::size_t size_ = 0;
  std::size_t capacity_ = short_.size();
};

struct KeyHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name.
};

/// Its `find` takes a key's view.
template <typename Value>
using KeyMap = std::unordered_map<std::string, Value, KeyHash, std::equal_to<>>;

}  // namespace wholeop::ir
