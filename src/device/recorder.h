// Turns ATen calls into records.
#pragma once

namespace wholeop::device {

/// Registers each entry's overloads by name, with their in-place and `out=` variants. A catch-all
/// fallback would miss the ops that PyTorch decomposes before it reaches one.
void register_catalogue();

}  // namespace wholeop::device
