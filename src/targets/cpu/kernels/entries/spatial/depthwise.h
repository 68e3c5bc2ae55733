// Convolutions with one wide channel in each group, which are too thin for a matrix product.
// convolution.cpp says what "wide" and "narrow" mean.
#pragma once

#include <cstdint>
#include <optional>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/depthwise_stacks.h"

namespace wholeop::kernels {

/// It takes one plane at a time, unless stacks of them are faster.
class Depthwise {
 public:
  Depthwise(const Call& call, const Windows& windows, std::int64_t batch, std::int64_t groups,
            std::int64_t multiplier);

  void to_narrow(Input wide, Input weight, Input bias, Output narrow) const;
  void to_wide(Input narrow, Input weight, Input bias, Output wide) const;
  /// False if a sum is not finite. It may then have met an element outside its windows, and the
  /// caller must compute it another way.
  [[nodiscard]] bool to_weight(Input wide, Input narrow, Output weight) const;

 private:
  [[nodiscard]] std::optional<depthwise::Stacks> stacks() const;
  [[nodiscard]] std::int64_t grain() const;

  const Call& call_;
  depthwise::Geometry g_;
  std::int64_t batch_;
  std::int64_t groups_;
  std::int64_t multiplier_;
};

}  // namespace wholeop::kernels
