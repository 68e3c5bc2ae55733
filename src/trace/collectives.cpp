#include "trace/collectives.h"

#include <utility>

#include "ops/catalogue.h"
#include "trace/capture.h"
#include "trace/record.h"
#include "trace/tape.h"

namespace wholeop::trace {

void require_collectives_allowed() {
  if (const Capture* capture = Capture::current())
    capture->refuse("calls a collective", "Call it outside, and pass the result in.");
  if (Tape::current() != nullptr) {
    Tape::refuse("calls a collective",
                 "Export the module inside DistributedDataParallel, or use wholeop.shard.");
  }
}

std::vector<ValueRef> record_collective(const std::string& name, ir::Attributes attributes,
                                        std::vector<ValueRef> operands, const ir::Type& result) {
  const ir::Type token = operands.at(1)->type;
  const ops::CallRef call =
      ops::intern({.entry = &ops::entry(name),
                   .operands = {{"self", operands[0]->type}, {"token", token}},
                   .attributes = std::move(attributes),
                   .results = {{0, result}, {1, token}}});
  return record(call, std::move(operands));
}

}  // namespace wholeop::trace
