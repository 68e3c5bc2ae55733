// Tells the trace layer what is about to be recorded, so that it can cut. The caller holds the
// Lock.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/catalogue.h"
#include "runtime/per_thread.h"

namespace wholeop::device {

/// While one lives, the calling thread's ops stand for others, so they neither mark the turns of a
/// loop nor spell an idiom.
class Unwatched {
 public:
  Unwatched() { ++depth(); }
  ~Unwatched() { --depth(); }
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;

  static bool is_on() { return depth() > 0; }

 private:
  struct Depth {
    int count;
  };
  static int& depth() { return runtime::per_thread<Depth>().count; }
};

/// `operands` are on the device.
void before_op(const ops::Entry& entry, c10::ArrayRef<const at::Tensor*> operands);

/// For a copy or a fill, which it also admits. `source` may be null.
void before_write(const at::Tensor& target, const at::Tensor* source = nullptr);

}  // namespace wholeop::device
