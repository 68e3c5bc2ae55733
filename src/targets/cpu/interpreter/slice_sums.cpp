// Adds the gradient of a slice straight into that part of another gradient. Each part of a tensor
// that was split by indexing would otherwise be padded with zeros to the whole size, and added so.
#include <cstdint>
#include <string>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/pairs.h"

namespace wholeop::interpreter {
namespace {

bool pads_slice(const ops::Call& call) {
  // A small sum costs less than looking for it.
  constexpr std::int64_t kFewestElements = 1U << 13U;
  const ir::Type& type = call.result();
  const std::string& name = call.entry->name;
  return type.elements() >= kFewestElements && is_float(type.dtype) &&
         (name == "select_backward" || name == "slice_backward");
}

at::Tensor part_of(const at::Tensor& whole, const ops::Call& call) {
  const auto integer = [&](const char* name) {
    return get(call.attributes, name).as<std::int64_t>();
  };
  if (call.entry->name == "select_backward") return whole.select(integer("dim"), integer("index"));
  return whole.slice(integer("dim"), integer("start"), integer("end"), integer("step"));
}

/// The operands are the slice's gradient, the other one, and the sum's `alpha`.
Step join_slice_sum(const Pair& pair) {
  const auto run = [pair](Arrays& operands, Arrays& results, const Wishes& wishes) {
    const ops::Call& call = *pair.first->call;
    const ir::Type& type = call.result();
    if (!adds_plainly(operands)) return pair.run_apart(operands, results, wishes);
    make_writable(operands[1], type);
    part_of(tensor_of(operands[1], type), call).add_(tensor_of(operands[0], call.operands[0].type));
    results.push_back(std::move(operands[1]));
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace

const Pairing kSliceSums{pads_slice, is_plain_sum, join_slice_sum};

}  // namespace wholeop::interpreter
