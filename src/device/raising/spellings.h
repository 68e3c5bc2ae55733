// The ways in which models spell each idiom.
#pragma once

#include <vector>

#include "device/raising/pattern.h"
#include "device/raising/wholes.h"

namespace wholeop::device::raising {

struct Spelling {
  const Whole* whole;
  Pattern pattern;
};

/// In the order in which they are tried.
const std::vector<Spelling>& spellings();

}  // namespace wholeop::device::raising
