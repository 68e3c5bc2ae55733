// The notation in which spellings.cpp declares idioms.
//
// A product matches its factors in any order and grouping, with its constants gathered, a repeated
// factor also as a power, and a negative power also as a divisor. A sum matches either way round.
// Casts between floats may stand anywhere.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "device/raising/step.h"

namespace wholeop::device::raising {

/// The tensors that a pattern can name.
enum Tensor : std::uint8_t {
  kInput,
  kGradient,
  kWeight,
  kBias,
  kUp,
  kCos,
  kSin,
  kKey,
  kValue,
  kMask,
  kSecondMask,
  kHidden,
  kVisible,
  kSinks,
  kSeed,
  kOffset,
  kTensorCount,
};

enum Number : std::uint8_t {
  kEps,
  kScale,
  kAlpha,
  kFill,
  kDropoutP,
  kCap,
  kCount,
  kFloor,
  kNumberCount
};

/// Which elements of the last dimension.
enum class Part : std::uint8_t { All, FirstHalf, SecondHalf, Even, Odd };

class Pattern {
 public:
  struct Form {
    enum class Kind : std::uint8_t { Variable, Operation, Product, Either };

    Kind kind = Kind::Product;
    std::vector<Pattern> children;
    Tensor name = kInput;
    Part part = Part::All;
    Op op = Op::Add;
    /// A product's coefficient, or the number of an operation's Step.
    double number = 1;
    /// If set, that may be anything, and gets this name.
    std::optional<Number> free;
  };

  Pattern(double constant) : Pattern(Form{.number = constant}) {}
  Pattern(Number any) : Pattern(Form{.free = any}) {}
  Pattern(Tensor name, Part part = Part::All)
      : Pattern(Form{.kind = Form::Kind::Variable, .name = name, .part = part}) {}
  explicit Pattern(Form form) : form_(std::make_shared<const Form>(std::move(form))) {}

  const Form* operator->() const { return form_.get(); }
  /// Whether one is a copy of the other.
  bool operator==(const Pattern&) const = default;

 private:
  std::shared_ptr<const Form> form_;
};

using Kind = Pattern::Form::Kind;

inline Pattern apply(Op op, std::vector<Pattern> operands, const Pattern& number = 1.0) {
  return Pattern({.kind = Kind::Operation,
                  .children = std::move(operands),
                  .op = op,
                  .number = number->number,
                  .free = number->free});
}

/// The first that leads to a match.
inline Pattern either(std::vector<Pattern> choices) {
  return Pattern({.kind = Kind::Either, .children = std::move(choices)});
}

inline Pattern operator*(const Pattern& left, const Pattern& right) {
  Pattern::Form product;
  for (const Pattern& side : {left, right}) {
    if (side->kind != Kind::Product) {
      product.children.push_back(side);
      continue;
    }
    product.children.insert(product.children.end(), side->children.begin(), side->children.end());
    product.number *= side->number;
    if (side->free) product.free = side->free;
  }
  return Pattern(std::move(product));
}

inline Pattern operator+(const Pattern& left, const Pattern& right) {
  return apply(Op::Add, {left, right});
}
inline Pattern operator-(const Pattern& x) { return -1.0 * x; }
inline Pattern operator-(const Pattern& left, const Pattern& right) { return left + -right; }

}  // namespace wholeop::device::raising
