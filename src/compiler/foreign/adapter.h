// Puts another compiler's composite in the place of one of ours, with the same meaning.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// The name of composites that stand only until they are inlined.
inline constexpr const char* kInlined = "";
/// The op that stands for a result that nothing reads, until it is dropped.
inline constexpr const char* kUnread = "stablehlo.unread";

/// An operand or a result as the consumer has it. The steps are taken in this order.
struct Port {
  /// Its place in the composite. For an operand, that counts the fills.
  std::size_t index = 0;
  std::optional<ir::Dims> permutation;
  std::optional<ir::Shape> shape;
  std::optional<ir::DType> dtype;
  /// If positive, a new last dimension holds this many copies.
  std::int64_t copies = 0;
};

/// An operand that the consumer needs, and that the composite may lack.
struct Fill {
  enum class Kind : std::uint8_t { Zeros, Ones, CausalMask };

  Kind kind = Kind::Zeros;
  ir::Type type;
};

/// A `constant`, and then the ops that convert, reshape or broadcast it. Only the names, attributes
/// and result types count. It is empty for a value that is made in any other way.
using Constant = std::vector<std::pair<ir::Op, ir::Type>>;

/// One use of a composite.
struct Site {
  /// It has no placements or orders.
  ir::Signature signature;
  /// One for each operand.
  std::vector<Constant> constants;
  /// If so, the signature's types mean nothing.
  bool has_foreign_types = false;
};

struct Adaptation {
  /// Tells apart the adaptations of one signature.
  std::size_t rule = 0;
  /// Its name, version and attributes.
  ir::Composite composite;
  /// Each operand is either here, once, or among `folded`.
  std::vector<Port> operands;
  /// A result that is not here, and is read, is computed by small ops.
  std::vector<Port> results;
  /// The places of the constant operands that move into the decomposition.
  std::vector<std::size_t> folded;
  /// These follow the composite's own operands. With any, the decomposition is the catalogue's, for
  /// operands of these names.
  std::vector<Fill> fills;
  std::vector<std::string> operand_names;
};

/// Adds a function with the types of `ours` that calls the new composite, and gives its name.
std::string add_adapter(ParsedModule& parsed, const ir::Composite& ours, const Site& site,
                        const Adaptation& to);

}  // namespace wholeop::compiler
