// The ways in which models spell each idiom.
#pragma once

#include <vector>

#include "device/raising/pattern.h"
#include "device/raising/wholes.h"

namespace wholeop::device::raising {

/// Rare ops, one of which any match has, with no product of matrices between that and its end.
/// None if there are no such.
Ops signs_of(const Pattern& pattern, bool is_end);

/// The ops that every match has there.
Ops needs_of(const Pattern& pattern, bool is_end);

struct Spelling {
  [[nodiscard]] bool may_end(Ops ancestry) const {
    return (signs == 0 || (signs & ancestry) != 0) && (needs & ancestry) == needs;
  }

  const Whole* whole;
  Pattern pattern;
  /// What its free numbers must satisfy.
  bool (*holds)(const Match&) = [](const Match& /*match*/) { return true; };
  /// A step whose ancestry has none of these cannot end it. That spares most searches.
  Ops signs = signs_of(pattern, true);
  /// Nor can one whose ancestry lacks any of these.
  Ops needs = needs_of(pattern, true);
};

/// In the order in which they are tried.
const std::vector<Spelling>& spellings();
/// Whether a step with this ancestry may end any of them.
bool may_end_any(Ops ancestry);

}  // namespace wholeop::device::raising
