// Calls ATen's CTC loss. The recorded call has its lengths as operands, so it has no original.
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>

#include <cstdint>
#include <limits>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

class Operands {
 public:
  Operands(const ops::Call& call, Arrays& arrays) : call_(call), arrays_(arrays) {
    for (size_t i = 0; i < arrays.size(); ++i) arrange(arrays[i], call.operands[i].type);
  }

  [[nodiscard]] at::Tensor operator[](const char* name) const {
    return tensor_of(arrays_[call_.index_of(name)], call_.type(name));
  }
  [[nodiscard]] at::IntArrayRef lengths(const char* name) const {
    return {arrays_[call_.index_of(name)].as<std::int64_t>(),
            static_cast<size_t>(call_.type(name).elements())};
  }
  [[nodiscard]] std::int64_t blank() const {
    return ir::get(call_.attributes, "blank").as<std::int64_t>();
  }

 private:
  const ops::Call& call_;
  const Arrays& arrays_;
};

void ctc_forward(const ops::Call& call, const Operands& given, Arrays& results) {
  const at::IntArrayRef steps = given.lengths("input_lengths");
  const at::IntArrayRef labels = given.lengths("target_lengths");
  const auto [loss, found] =
      at::_ctc_loss(given["log_probs"], given["targets"], steps, labels, given.blank());
  results.push_back(array_of(loss));
  // ATen's is only as wide as the longest target, and is left unwritten beyond each sample's end.
  const ir::Type& type = call.results[1].type;
  const at::Tensor alpha = tensor_of(results.emplace_back(allocate(type)), type);
  alpha.fill_(-std::numeric_limits<double>::infinity());
  for (std::int64_t sample = 0; sample < type.shape[0]; ++sample) {
    const auto own = [&](const at::Tensor& all) {
      return all[sample].narrow(0, 0, steps[sample]).narrow(1, 0, 2 * labels[sample] + 1);
    };
    own(alpha).copy_(own(found));
  }
}

void ctc_backward(const ops::Call& call, const Operands& given, Arrays& results) {
  results.push_back(array_of(at::_ctc_loss_backward(
      given["grad"].flatten(), given["log_probs"], given["targets"], given.lengths("input_lengths"),
      given.lengths("target_lengths"), given["neg_log_likelihood"].flatten(), given["log_alpha"],
      given.blank(), ir::get(call.attributes, "zero_infinity").as<bool>())));
}

}  // namespace

Step ctc_step(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name != "ctc_loss" && name != "ctc_loss_backward") return {};
  const auto run = [&call, pass = name == "ctc_loss" ? ctc_forward : ctc_backward](
                       Arrays& operands, Arrays& results, const Wishes&) {
    pass(call, Operands(call, operands), results);
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace wholeop::interpreter
