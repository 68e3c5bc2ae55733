// A program as a list of catalogue calls, before it is lowered. It borrows its pointers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/options.h"
#include "ir/sharding.h"
#include "ir/stablehlo.h"
#include "ops/call.h"

namespace wholeop::compiler {

/// Whose `step()` recorded an op. A sum alone does not say that it is SGD's update, and without
/// weight decay Adam records the same ops as AdamW.
enum class Optimizer : std::uint8_t { None, Other, Adam, Sgd };

/// The part of a step in which an op was recorded. `Recomputation` is a backward pass with
/// gradients on, as when a checkpoint runs its function again.
enum class Stage : std::uint8_t { Forward, Backward, Recomputation };

/// What an optimizer says of one parameter's update. `step` counts that update too.
struct AdamSettings {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double step;
};

struct Graph {
  /// The result of a node, a scalar, or else an input tensor.
  struct Value {
    const ir::Type* type = nullptr;
    std::optional<ir::Number> number;
    /// A scalar that is an argument of the program, not a constant in it.
    bool varies = false;
    ir::ShardingRef sharding = nullptr;
  };

  struct Node {
    ops::CallRef call;
    std::vector<std::size_t> operands;
    std::vector<std::size_t> results;
    const Options* options = nullptr;
    Treatment treatment = Treatment::Inline;
    /// Set if the program must check the node's operands: the user's line, for the error.
    const std::string* checked_at = nullptr;
    Stage stage = Stage::Forward;
    Optimizer optimizer = Optimizer::None;
    /// Set on the op that gives Adam's new first moment.
    const AdamSettings* adam = nullptr;
    /// Its place among the nodes that were cut, before any pass. A node that a pass makes takes
    /// that of one that it stands for.
    std::size_t source = 0;
  };

  std::vector<Value> values;
  /// Each after the nodes that give its operands.
  std::vector<Node> nodes;
  /// The first arguments of the program. Other inputs follow in the order of their use.
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> outputs;
  /// An input value to the index of the output that takes over its buffer.
  std::map<std::size_t, std::size_t> donations;
  /// Those under which it runs.
  const Options* options = nullptr;
  /// Null if it runs on one device. A value that is split over another mesh is taken whole.
  const ir::Mesh* mesh = nullptr;
  /// Whether it is to run on the host each time, though the device is another.
  bool stays_on_host = false;
  /// Whether fusing has read the values of scalars, so that the same ops may fuse otherwise.
  bool is_fused_by_scalars = false;
  /// Scalars that fusing has read, and made no new ones of. With these values it gives the same.
  std::vector<std::size_t> pinned_scalars;
};

}  // namespace wholeop::compiler
