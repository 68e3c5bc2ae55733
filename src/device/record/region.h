// One call of a user's composite. python/wholeop/_composites drives it. This header includes
// nothing from torch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/backend/addresses.h"
#include "ir/attribute.h"
#include "ops/layout.h"
#include "trace/capture.h"

namespace wholeop::device {

/// The user's function runs between `enter` and `leave`, on twins of its tensors, and later so does
/// autograd. `seal` makes a decomposition of what ran, and `record` adds the composite to the
/// pending graph. The caller holds the Lock.
class Region {
 public:
  Region(const std::string& name, int version);

  /// The twins have storages of their own, and from now on hold stand-ins for their values. The
  /// first call gives those of the inputs, and each later one those of the outputs' gradients.
  void enter(const TensorAddresses& twins);
  /// The first of those twins that has been changed in place.
  [[nodiscard]] std::optional<size_t> find_changed(const TensorAddresses& twins) const;
  void seal(const TensorAddresses& results);
  void leave();

  /// Each target takes a result, and is paired with its place among all that the composite can
  /// give. The backward composite's operands are the gradients and then the inputs.
  void record(const TensorAddresses& operands,
              const std::vector<std::pair<size_t, TensorAddress>>& targets,
              ir::Attributes attributes);

  /// Whether a tensor from inside is alive, and so needs `release`.
  [[nodiscard]] bool has_escapes() const { return capture_.has_escapes(); }
  /// Gives values to the tensors inside, by small ops. `operands` are as for `record`, with or
  /// without the gradients.
  void release(const TensorAddresses& operands);

 private:
  [[nodiscard]] std::vector<trace::ValueRef> stand_ins() const;
  /// With the generator's state, if anything inside is random.
  std::vector<trace::ValueRef> values_of(const TensorAddresses& operands);

  std::string name_;
  int version_;
  trace::Capture capture_;
  bool is_backward_ = false;
  std::vector<trace::ValueRef> inputs_;
  std::vector<trace::Layout> input_layouts_;
  std::vector<trace::ValueRef> gradients_;
  /// The same for both composites, so that what they share is seen to be shared.
  std::array<trace::ValueRef, 2> random_state_;
  std::shared_ptr<const ops::Body> body_;
};

/// Marks a tensor that only the backward pass of the Region that it was made in will read.
void make_private(TensorAddress tensor);

}  // namespace wholeop::device
