// Reads the pending ops that make an attention mask, to find what it hides without computing it.
// The caller holds the Lock.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "trace/value.h"

namespace wholeop::device::raising {

/// A value that broadcasts against the scores.
struct Spread {
  /// The dimensions of the scores, and kNone for a size of 1.
  enum Axis : std::uint8_t { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis, kNone };

  trace::ValueRef value;
  /// For each of the value's dimensions.
  std::vector<Axis> axes;
};

/// A key is visible if all of these say so.
struct MaskStructure {
  struct KeyMask {
    Spread keys;
    bool is_negated;
  };

  /// What the mask has for the other keys. It has zero for the visible ones.
  double hidden = 0;
  /// How far a key may be before the query, and after it.
  std::optional<std::int64_t> left;
  std::optional<std::int64_t> right;
  /// What those are measured in, for the queries and for the keys. Absent for their numbers.
  std::array<std::optional<Spread>, 2> positions;
  /// Of the queries and of the keys, or neither.
  std::vector<Spread> segments;
  std::vector<KeyMask> key_masks;
};

/// A mask's number after a cast to this type.
double rounded(double number, ir::DType dtype);

std::optional<MaskStructure> structure_of(const trace::ValueRef& mask, const ir::Shape& scores);

}  // namespace wholeop::device::raising
