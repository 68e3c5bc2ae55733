// What the forward and the backward pass of attention share. Both go through the scores a block at
// a time, and so need memory that is linear in the length.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/block.h"
#include "targets/cpu/kernels/simd/loops.h"
#include "targets/cpu/kernels/simd/random.h"

namespace wholeop::kernels::attention {

/// The most queries in a block.
inline constexpr std::int64_t kQueryBlock = 128;
inline constexpr std::int64_t kKeyBlock = 256;
/// Between the rows of a block of scores.
inline constexpr std::int64_t kScoreStride = kKeyBlock + 16;
/// In a spelled-out call with a bfloat16 mask, scores under this are rounded to that type.
inline constexpr float kDeepScore = -1024;
/// Bounds windows and positions, so that their sums cannot overflow.
inline constexpr std::int64_t kFarthest = 0x1000'0000'0000'0000;

struct Shapes {
  ir::Shape query;
  ir::Shape key;
  ir::Shape value;
  ir::Shape output;
  ir::Shape logsumexp;
  ir::Shape mask;  ///< With four dimensions.
};

/// Names the operands from the query to the positions.
Shapes plan_inputs(Plan& plan);
bool is_spelled_out(const Plan& plan);
/// Names seed and offset.
void plan_dropout(Plan& plan);
bool has_contiguous_rows(const ir::Dims& strides);

struct Query {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t row = 0;
};

/// A tensor of (batch, head, row, column).
template <typename Data>
struct Heads {
  Data data;
  std::span<const std::int64_t> strides;

  [[nodiscard]] Data row(std::int64_t batch, std::int64_t head, std::int64_t index) const {
    return data + (batch * strides[0] + head * strides[1] + index * strides[2]);
  }
  [[nodiscard]] matrix::Matrix rows(std::int64_t batch, std::int64_t head,
                                    std::int64_t first) const {
    return {row(batch, head, first), strides[2], 1};
  }
  /// Has that many rows fetched, if there is such a tensor.
  void announce(matrix::Ahead& ahead, const Query& first, std::int64_t count,
                std::int64_t width) const {
    if (data) ahead.add(row(first.batch, first.head, first.row), strides[2], count, width);
  }
};

Heads<Input> input_heads(const Call& call, const std::string& name);
Heads<Output> output_heads(const Call& call, const std::string& name);

/// The sum of the magnitudes.
float size_of(const matrix::Matrix& matrix, std::int64_t rows, std::int64_t width);

/// A number for each token of each sample.
template <typename T>
struct Tokens {
  const T* data = nullptr;
  std::int64_t batch_stride = 0;

  T operator()(std::int64_t batch, std::int64_t token) const {
    return data[batch * batch_stride + token];
  }
};

template <typename Vector>
Vector rounded_if_deep(const Vector& score) {
  return where_negative(score - kDeepScore, simd::rounded_to_half(score), score);
}

struct Problem {
  explicit Problem(const Call& call);

  std::int64_t batches;
  std::int64_t heads;
  std::int64_t group;  ///< How many heads share a key head.
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t key_width;
  std::int64_t value_width;
  /// The queries in each block but the last.
  std::int64_t block;
  float scale;
  float fill;
  /// Zero if there is none.
  float softcap = 0;
  bool is_causal;
  bool is_spelled_out;
  Heads<Input> query;
  Heads<Input> key;
  Heads<Input> value;
  Heads<Input> mask;
  Heads<const std::uint8_t*> hidden{};
  Heads<Input> sinks;
  /// Whether it has a window, segments or a key mask. `mask_value` is added to what those hide.
  bool has_limits = false;
  float mask_value = 0;
  std::int64_t window_left = 0;
  std::int64_t window_right = 0;
  Tokens<std::int64_t> query_segments;
  Tokens<std::int64_t> key_segments;
  Tokens<std::int64_t> positions;
  Tokens<std::int64_t> key_positions;
  Tokens<std::uint8_t> key_mask;
  matrix::Unit unit;
  std::optional<simd::Dropout> dropout;

  /// No query attends to the keys past the last one's.
  [[nodiscard]] std::int64_t keys_in_use() const {
    return is_causal ? std::min(keys, queries) : keys;
  }
  /// Whether deep scores are rounded, and could have any weight in a row with this largest one.
  [[nodiscard]] bool rounds(float peak) const {
    return is_spelled_out && mask.data.is_half && peak < kDeepScore / 2;
  }
  [[nodiscard]] std::int64_t blocks() const { return divide_up(queries, block); }
  [[nodiscard]] std::int64_t height_from(std::int64_t row) const {
    return std::min(block, queries - row);
  }
  /// Has the first keys and values of that query's head fetched.
  void announce_keys(matrix::Ahead& ahead, const Query& query) const;
};

/// The keys or values of one head, packed as right operands, one for each block of keys.
class Blocks {
 public:
  /// With `is_transposed`, the keys are the columns of a block, and otherwise its depth.
  Blocks(const Problem& problem, std::int64_t width, bool is_transposed);
  void take(const matrix::Matrix& rows);
  /// The block that starts at this key. It is packed when it is first asked for.
  const matrix::Right& operator[](std::int64_t first);

 private:
  const Problem& problem_;
  std::int64_t width_;
  bool is_transposed_;
  std::int64_t block_size_;
  std::vector<matrix::Right> blocks_;
  Buffer memory_;
  matrix::Matrix source_;
};

}  // namespace wholeop::kernels::attention
