// Float32 loops that the interpreter calls with no plan, since the call of a kernel, or of ATen,
// would often take longer than the work. Each variant has its own. They run on the calling thread.
#pragma once

#include <cstdint>
#include <span>

namespace wholeop::kernels {

/// Of elements `a` and `b`, and a number `c`.
enum class Formula : std::uint8_t {
  Sum,  ///< a + c b
  Product,
  Quotient,
  Negation,
  Reciprocal,
  Relu,
  Tanh,
  Sigmoid,
  Exp,
  BinaryCrossEntropy,  ///< Of the probabilities `a`, with the targets `b`.
  // In these, `a` is the gradient.
  TanhBackward,
  SigmoidBackward,
  ThresholdBackward,
};

constexpr bool has_exponential(Formula formula) {
  return formula == Formula::Tanh || formula == Formula::Sigmoid || formula == Formula::Exp;
}

struct Elementwise {
  struct Operand {
    /// If it is null, `all` stands for each element.
    const float* data;
    float all;
  };

  Formula formula;
  Operand a;
  Operand b;
  float c;
  /// It may be where an operand is.
  float* result;
};

struct SmallProduct {
  /// One of the strides is 1.
  struct Operand {
    const float* data;
    std::int64_t row_stride;
    std::int64_t column_stride;
  };

  Operand left;
  Operand right;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  /// One row, or null.
  const float* bias;
  float* result;
};

/// A row-major tensor as three dimensions, of which the middle one is reduced.
struct Reduced {
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

struct Addition {
  const float* source;
  float* target;
};

struct Loops {
  void (*apply)(const Elementwise&, std::int64_t begin, std::int64_t end);
  void (*multiply)(const SmallProduct&);
  void (*logsumexp)(const Reduced&, const float* x, float* result);
  /// Adds each source's row to its target's, in turn. They may lie anywhere in memory.
  void (*add_rows)(std::span<const Addition>, std::int64_t width);
  /// Multiplies for an instant. After half a millisecond without that, some processors run
  /// products several times slower until they have raised their voltage again.
  void (*wake)();
};

/// Those of the binary that the caller is part of.
const Loops& local_loops();

}  // namespace wholeop::kernels
