// A linear layer whose logits exist only a chunk of rows at a time, with its backward pass.
#pragma once

#include <functional>
#include <string>

#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::losses {

/// In pieces, so that the error does not grow with the vocabulary.
double long_sum(std::int64_t count, auto term) {
  constexpr std::int64_t kPiece = 4096;
  double total = 0;
  for (std::int64_t begin = 0; begin < count; begin += kPiece)
    total += simd::reduce<simd::Sum>(begin, std::min(count, begin + kPiece), term);
  return total;
}

struct HeadSizes {
  std::int64_t rows;
  std::int64_t width;
  std::int64_t classes;
};

/// Names the input, the weight and the bias, and takes the scale and the cap. All have this prefix.
HeadSizes plan_layer(Plan& plan, const std::string& prefix);
/// Names their gradients, and reserves the memory for the logits of this many layers.
void plan_head(Plan& plan, const HeadSizes& sizes, std::int64_t layers);

/// Gets a row's logits, scaled and capped, and a teacher's if there is one. It fills in `gradient`
/// unless that is null, which may take the place of the logits.
using RowLoss = std::function<void(std::int64_t row, Input logits, Input teacher, Output gradient)>;

/// Of finite logits, a row that `is_idle` has no loss and no gradient. It may then be left out.
void run_head(const Call& call, const RowLoss& loss,
              const std::function<bool(std::int64_t row)>& is_idle = nullptr);

}  // namespace wholeop::kernels::losses
