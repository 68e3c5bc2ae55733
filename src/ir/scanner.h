// The tokens, types and attributes of MLIR text. Errors are BadModule.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ir/attribute.h"

namespace wholeop::ir {

/// Each method that reads first passes over space and comments.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  [[noreturn]] void fail(const std::string& message) const;
  [[nodiscard]] std::size_t position() const { return at_; }
  [[nodiscard]] std::string_view since(std::size_t start) const {
    return text_.substr(start, at_ - start);
  }
  [[nodiscard]] std::string_view rest() const { return text_.substr(at_); }

  /// Zero at the end.
  char peek();
  bool sees(std::string_view token);
  bool take(std::string_view token);
  void expect(std::string_view token);
  /// Letters, digits and `_$.-`.
  std::string_view word();
  std::string string();
  /// The text up to one of `stops` outside all brackets and strings.
  std::string_view until(std::string_view stops);

  std::string_view type();
  Attribute attribute();
  Attributes dictionary();
  /// Empty if there is none.
  std::string location();

  /// Calls `element` for each one, separated by commas, and then takes `close`.
  template <typename Element>
  void list(std::string_view close, const Element& element) {
    if (take(close)) return;
    element();
    while (take(",")) element();
    expect(close);
  }

 private:
  void skip_string();

  std::string_view text_;
  std::size_t at_ = 0;
};

/// Nothing unless it is a tensor of a fixed shape and one of our element types.
std::optional<Type> type_from(std::string_view text);

bool is_word_letter(char letter);

}  // namespace wholeop::ir
