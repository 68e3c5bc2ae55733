// Records attention with a window and segments in place of a mask that spells those out, so that no
// tensor has an element for each query and key.
#pragma once

#include "device/record/own_call.h"

namespace wholeop::device::raising {

/// As the `raising` option names it.
inline constexpr const char* kMaskIdiom = "attention_mask";

/// As record_own, for attention or its gradient. A causal or padding mask alone stays as it is, for
/// those who know only the earlier versions, unless `is_always`.
void record_attention(OwnCall call, bool is_always = false);

}  // namespace wholeop::device::raising
