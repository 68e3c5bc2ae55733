// Has a bfloat16 product store its result as the float32 that it is next cast to. Under autocast,
// that is how the gradient of each weight is made.
#include <memory>
#include <string>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/pairs.h"

namespace wholeop::interpreter {
namespace {

bool multiplies_halves(const ops::Call& call) {
  // A small cast costs less than looking for it.
  constexpr std::int64_t kFewestElements = 1U << 15U;
  return call.result().dtype == ir::DType::BF16 && call.result().elements() >= kFewestElements &&
         call.entry->name == "mm";
}

bool widens(const ops::Call& /*first*/, const ops::Call& reader, std::size_t /*side*/) {
  return reader.entry->name == "convert" &&
         reader.result() == ir::Type{ir::DType::F32, reader.operands[0].type.shape};
}

Step join_widening(const Pair& pair) {
  if (pair.first->step.kind != Step::Kind::Kernel) return {};
  const auto widening = std::make_shared<ops::Call>(*pair.first->call);
  widening->results[0].type.dtype = ir::DType::F32;
  widening->attributes.push_back({"rounds_to_bfloat16", true});
  Step step = kernel_step(*widening);
  if (!step.run) return {};
  step.run = [widening, at_once = step.run](Arrays& operands, Arrays& results, const Wishes&) {
    at_once(operands, results, {});
  };
  return step;
}

}  // namespace

const Pairing kWidenedProducts{multiplies_halves, widens, join_widening};

}  // namespace wholeop::interpreter
