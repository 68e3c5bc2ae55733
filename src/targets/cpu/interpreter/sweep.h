// Large elementwise ops that follow each other are done together, a block at a time. Each block is
// then fetched from memory once, and the threads meet once.
#pragma once

#include <cstdint>
#include <vector>

#include "targets/cpu/interpreter/array.h"
#include "targets/cpu/kernels/loops.h"

namespace wholeop::interpreter {

/// Nothing else may touch a program's arrays until `finish` has been called.
class Sweep {
 public:
  /// Before an op on this many elements looks at its operands.
  void make_room(std::int64_t count);
  /// For that op's result: what an earlier op has no more use for, or else new memory.
  Array memory_for(const ir::Type& type);
  void add(const kernels::Elementwise& work) { waiting_.push_back(work); }
  /// Empties the list, and keeps what the waiting ops alone still need.
  void take(Arrays& arrays) {
    if (!waiting_.empty()) keep(arrays);
    arrays.clear();
  }

  void finish() {
    if (!waiting_.empty()) run();
  }

 private:
  void keep(Arrays& arrays);
  void run();

  std::int64_t count_ = 0;
  std::vector<kernels::Elementwise> waiting_;
  std::vector<Array> dead_;
};

}  // namespace wholeop::interpreter
