// The few numbers for each row that losses take from logits, and the gradients that come back.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "compiler/fuse/logits.h"

namespace wholeop::compiler {

struct Statistic {
  enum class Kind : std::uint8_t {
    CrossEntropy,
    LogProbability,  ///< Of the class at an index.
    Logit,           ///< Likewise.
    Logsumexp,
    LogProbabilitySum,
    Entropy,  ///< The sum of p * log p. It has no gradient.
    Divergence,
    CrossTerms,  ///< The sum of q * log p, whose gradient is that of minus the divergence.
  };

  Kind kind = Kind::CrossEntropy;
  /// What takes it, or starts its gradient.
  const Graph::Node* node = nullptr;
  Logits logits;
  Logits teacher;
  /// The node gives it times this. Or the gradient counts this many times.
  double factor = 1;
  /// The classes, for the first three kinds.
  std::size_t target = 0;
};

/// Nothing if the node takes none.
std::optional<Statistic> statistic_of(const Graph::Node& node, const Forms& forms);

/// The part of a wide gradient that comes from one statistic.
struct Term : Statistic {
  /// How far back it has come. Before it reaches the logits, the statistic is still open.
  enum class Progress : std::uint8_t { Open, Logits, Uncapped };

  /// The statistic's gradient: a tensor that broadcasts to `shape`, or a view that is broadcast
  /// along rows of that shape, whose last size is 1.
  std::size_t upstream = 0;
  ir::Shape shape;
  /// For each row of the wide gradient, the statistic's.
  Rows places;
  Progress progress = Progress::Open;
  /// The half type that it has been rounded to, if any.
  ir::DType rounding = ir::DType::F32;
};

struct Gradient {
  std::vector<Term> terms;
  /// It is the transpose of a matrix of such rows.
  bool is_transposed = false;
};

class Gradients {
 public:
  Gradients(Reader& reader, const Forms& forms, const std::vector<Statistic>& taken)
      : reader_(reader), forms_(forms), taken_(taken) {}

  /// Call it for each node in turn.
  void add(const Graph::Node& node);
  [[nodiscard]] const Gradient* of(std::size_t value) const;
  /// The terms, if they are the whole gradient of one linear layer's products.
  std::optional<std::vector<Term>> of_products(const Gradient& gradient);

 private:
  using Terms = std::optional<std::vector<Term>>;

  Terms start(const Graph::Node& node);
  Terms weighted(const Graph::Node& node);
  Terms joined(const Graph::Node& node);
  Terms carried(const Graph::Node& node, std::size_t place, std::vector<Term> terms);
  /// For an open term that has met no log_softmax.
  bool close(Term& term);

  Reader& reader_;
  const Forms& forms_;
  const std::vector<Statistic>& taken_;
  std::map<std::size_t, Gradient> gradients_;
};

}  // namespace wholeop::compiler
