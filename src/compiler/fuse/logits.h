// Finds what each tensor that is as wide as the vocabulary is, in terms of a linear layer's logits.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "compiler/fuse/rows.h"

namespace wholeop::compiler {

/// Rows of `scale * products`, or of `softcap * tanh(that / softcap)`.
struct Logits {
  bool operator==(const Logits&) const = default;
  /// Whether they are equal but for their rows.
  [[nodiscard]] bool is_like(const Logits& other) const {
    return linear == other.linear && scale == other.scale && softcap == other.softcap;
  }

  /// An mm or an addmm.
  const Graph::Node* linear = nullptr;
  double scale = 1;
  /// Zero if there is none.
  double softcap = 0;
  Rows rows;
};

/// `p` is the softmax of `own`, and `q` that of `teacher`.
struct Form {
  enum class Kind : std::uint8_t {
    Raw,
    Probabilities,
    LogProbabilities,  ///< factor * log p
    LogRatio,          ///< log q - log p
    CrossTerms,        ///< q * log p
    Divergence,        ///< q * (log q - log p)
  };

  Kind kind = Kind::Raw;
  Logits own;
  Logits teacher;
  double factor = 1;
};

class Forms {
 public:
  /// It looks for linear layers with these numbers of classes.
  Forms(Reader& reader, std::set<std::int64_t> widths)
      : reader_(reader), widths_(std::move(widths)) {}

  /// Call it for each node in turn.
  void add(const Graph::Node& node);
  /// Null if the value has no form, or one of another kind.
  [[nodiscard]] const Form* of(std::size_t value, std::optional<Form::Kind> kind = {}) const;
  [[nodiscard]] bool is_wide(const ir::Type& type) const {
    return type.rank() > 0 && is_float(type.dtype) && type.elements() > 0 &&
           widths_.contains(type.shape.back());
  }

 private:
  std::optional<Form> form_of(const Graph::Node& node);
  std::optional<Form> of_one(const Graph::Node& node, Form form);
  std::optional<Form> of_two(const Graph::Node& node, const Form& left);

  Reader& reader_;
  std::set<std::int64_t> widths_;
  std::map<std::size_t, Form> forms_;
};

/// Whether the node's `dim` is the last dimension of its first operand, and no other.
bool is_along_rows(const Graph::Node& node);
/// For a cast that keeps the shape: the half type that it rounds to, or float32 if it does not.
std::optional<ir::DType> rounding_of(const Graph::Node& node);
/// For a negation, or a product or quotient of the operand at `place` with a number.
std::optional<double> factor_of(Reader& reader, const Graph::Node& node, std::size_t place);
/// Whether it is a sum or a difference with no factor.
bool is_plain_sum(Reader& reader, const Graph::Node& node, std::string_view name);

}  // namespace wholeop::compiler
