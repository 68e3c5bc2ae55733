// Products of whole matrices, on all threads.
#pragma once

#include <cstdint>
#include <functional>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/block.h"

namespace wholeop::kernels::matrix {

/// Whether a matrix, or a stack of them, with these strides can be read where it is.
inline bool has_unit_stride(const ir::Dims& strides) {
  return strides.back() == 1 || strides[strides.size() - 2] == 1;
}

/// Part of one row of a product, whose sums are complete.
struct Segment {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
  std::int64_t count;
  float* sums;
  /// Its place in the result. `sums` may point there too.
  Output target;
};

struct Product {
  Matrix left;
  Matrix right;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  /// It may be null if there is a `finish`.
  Output result;
  std::int64_t result_stride = columns;
  /// Adds to a float32 result.
  bool accumulates = false;

  std::int64_t batches = 1;
  std::int64_t left_batch_stride = 0;
  std::int64_t right_batch_stride = 0;

  /// Float32 operands may be rounded to bfloat16.
  bool may_round = false;
  /// One row, and a tensor that lies as the result does. They are added to the complete sums.
  Input bias;
  Input addend;
  /// If set, it stores each segment in place of a plain copy, while that is still in the cache.
  std::function<void(const Segment&)> finish;

  [[nodiscard]] Unit unit() const {
    return unit_for(may_round || (left.data.is_half && right.data.is_half));
  }
  [[nodiscard]] bool holds_sums() const { return result && !result.is_half; }
  /// Whether it is one product, all in float32, that only has to be stored.
  [[nodiscard]] bool is_plain() const {
    return batches == 1 && holds_sums() && !finish && !accumulates && !left.data.is_half &&
           !right.data.is_half && !bias.is_half && !addend.is_half && left.places == nullptr &&
           right.places == nullptr && unit() == Unit::Float32;
  }
  /// Adds the bias and the addend first.
  void store(const Segment& segment) const;
};

class OneThread final : public Threads {
  [[nodiscard]] std::int64_t threads() const override { return 1; }
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) function(chunk);
  }
};

/// Each sum is taken in an order that does not depend on the threads.
void compute(const Threads& threads, const Product& product);

/// Calls `body(threads, group)` for groups of work of these sizes. A large one has all threads, and
/// the others have one each.
void for_each_group(const Threads& threads, std::span<const std::int64_t> sizes,
                    const std::function<void(const Threads&, std::int64_t)>& body);

}  // namespace wholeop::kernels::matrix
