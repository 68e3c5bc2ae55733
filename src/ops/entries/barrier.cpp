// A barrier that the user asks for. No compiler may move a computation across it.
#include "ops/catalogue.h"

namespace wholeop::ops {

WHOLEOP_PRIMITIVE(optimization_barrier, .signature = "(tensors[]){} -> (tensors[])") {
  const Values& tensors = op.all_operands();
  return op.builder().emit_many("optimization_barrier", tensors, types_of(tensors));
}

}  // namespace wholeop::ops
