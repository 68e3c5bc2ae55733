// Tells those who watch for lost fusions of idioms that were nearly raised. The caller holds the
// Lock.
#pragma once

#include <string>

#include "device/raising/spellings.h"

namespace wholeop::device::raising {

void report_miss(const Whole& whole, const std::string& reason);

/// For the last step, which has matched no spelling that its composite would take.
void look_for_near_miss(const Use& result, const torch::autograd::Edge& edge);

}  // namespace wholeop::device::raising
