// What is remembered of the last few ops, so that the end of an idiom can be traced to its start.
// Nothing here keeps a value or an autograd node alive. The caller holds the Lock.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "trace/storage.h"
#include "trace/value.h"

namespace torch::autograd {
class SavedVariable;
}  // namespace torch::autograd

namespace wholeop::device::raising {

/// The ops that idioms are spelled in. Several ATen ops can be one of these.
enum class Op : std::uint8_t {
  Add,
  Multiply,
  Power,
  Tanh,
  Erf,
  Sigmoid,
  Silu,
  Cast,
  AtLeast,  ///< The larger of its operand and the step's number.
  Rotate,   ///< A product of complex numbers, of which the first are pairs of floats.
  // These work along the last dimension. The first four give one number for each row.
  Mean,  ///< Times the step's number.
  Variance,
  Norm,
  Maximum,
  DropLast,  ///< A view, and so no step.
  Softmax,
  Concatenate,
  Stack,
  Dropout,     ///< (input, seed, offset)
  Matmul,      ///< Times the step's number.
  AddMatmul,   ///< The first operand, plus such a product of the other two.
  FillWhere,   ///< (input, mask): the step's number where the mask is true.
  FillUnless,  ///< The same where it is false.
};

/// One bit for each op.
using Ops = std::uint32_t;
constexpr Ops bit_of(Op op) { return 1U << static_cast<unsigned>(op); }

/// The values that a tensor had at one time.
struct Snapshot {
  Snapshot() = default;
  explicit Snapshot(const at::Tensor& tensor);
  explicit Snapshot(const trace::ValueRef& whole);

  [[nodiscard]] const ir::Type& type() const { return view.type(); }
  /// Whether it is all of `value`, in that shape.
  [[nodiscard]] bool is_whole() const { return view.matches(layout); }
  /// Whether it is all of `value`, in row-major order and any shape.
  [[nodiscard]] bool is_reshape() const;
  [[nodiscard]] bool equals(const Snapshot& other) const;
  /// A tensor with a storage of its own, which holds the values if asked to, and otherwise zeros.
  [[nodiscard]] at::Tensor restored(bool with_values) const;

  /// Zero if the storage was never written.
  std::uint64_t id = 0;
  // These two are the storage's.
  std::weak_ptr<trace::Value> value;
  trace::Layout layout;
  trace::Layout view;
};

/// A tensor that autograd saved for a gradient, as it was then. Autograd reads it anew in the
/// backward pass, and so sees a write through `.data`.
class Kept {
 public:
  /// `variable` holds the tensor, and must outlive each call of `is_intact()`.
  explicit Kept(const at::Tensor& tensor, const torch::autograd::SavedVariable* variable = nullptr);

  /// Whether `saved`, which autograd gave back for it, has the same values.
  [[nodiscard]] bool is_intact(const at::Tensor& saved) const;
  /// The same for what the variable holds now.
  [[nodiscard]] bool is_intact() const;
  [[nodiscard]] const Snapshot& snapshot() const { return snapshot_; }

 private:
  Snapshot snapshot_;
  /// In place of the snapshot, for a scalar on the CPU.
  std::optional<double> number_;
  const torch::autograd::SavedVariable* variable_;
  /// Under hooks, which give a tensor back only once and perhaps as a copy, this is watched
  /// instead.
  std::optional<std::weak_ptr<trace::Storage>> storage_;
};

/// An operand. It may be both a tensor and a number.
struct Use {
  Snapshot tensor;
  std::optional<double> number;
  /// Its place among the edges of the op's autograd node.
  std::optional<std::size_t> edge;
  /// What it is multiplied by first.
  double coefficient = 1;
  /// It is a divisor.
  bool is_inverted = false;
};

/// No idiom reaches from one of these into another.
struct Scope {
  static Scope current();
  bool operator==(const Scope&) const = default;

  /// The hooks for saved tensors, as checkpointing sets.
  std::array<const void*, 2> hooks{};
  int backward_pass = -1;
  bool tracks_gradients = false;
};

struct Step {
  Op op = Op::Add;
  c10::SmallVector<Use, 2> operands;
  double number = 1;

  /// Of the result.
  trace::Layout layout;
  Scope scope;
  /// The values with this id and higher, up to the result, were made by this step.
  std::uint64_t first_id = 0;
  std::weak_ptr<trace::Value> result;
  /// The result's autograd node, only to be compared. Addresses are reused, but not with a number.
  const void* node = nullptr;
  std::uint64_t node_number = 0;
  /// What that node saved.
  c10::SmallVector<Kept, 2> kept;
  /// Its result is an idiom's. The op's own node is then behind that node's last edge.
  bool is_raised = false;
  /// Its own op and those that lead to it, as far back as a product of matrices.
  Ops ancestry = 0;

  [[nodiscard]] const ir::Type& type() const { return layout.type(); }
  void set_result(const at::Tensor& tensor);
};

/// Remembers it for the calling thread, and forgets the oldest. Gives its ancestry.
Ops remember(Step&& step);
/// The step that gave the value with this id, or null.
const Step* step_of(std::uint64_t id);

}  // namespace wholeop::device::raising
