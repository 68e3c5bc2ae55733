#include "device/raising/kept.h"

#include <torch/csrc/autograd/generated/Functions.h>

#include <map>
#include <string_view>
#include <typeinfo>
#include <utility>

namespace wholeop::device::raising {
namespace {

using torch::autograd::Node;
using torch::autograd::SavedVariable;

class Finder {
 public:
  explicit Finder(const Returned& call) : call_(call) {}

  void argument(const SavedVariable& variable, std::string_view name) {
    add(variable, call_.arguments[call_.schema.argumentIndexWithName(name).value_or(0)]);
  }
  void result(const SavedVariable& variable, size_t place) { add(variable, call_.results[place]); }

  c10::SmallVector<Kept, 2> kept;

 private:
  /// A variable with hooks does not show its tensor, so that is taken from the call.
  void add(const SavedVariable& variable, const c10::IValue& source) {
    const at::Tensor tensor = variable.get_raw_data().value_or(source.toTensor());
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      kept.emplace_back(tensor, &variable);
  }

  const Returned& call_;
};

/// PyTorch names each member after the argument or the result that it holds.
template <typename Generated>
void find_in(const Node& base, Finder& finder) {
  const auto& node = static_cast<const Generated&>(base);
  if constexpr (requires { node.self_; }) finder.argument(node.self_, "self");
  if constexpr (requires { node.other_; }) finder.argument(node.other_, "other");
  if constexpr (requires { node.mat2_; }) finder.argument(node.mat2_, "mat2");
  if constexpr (requires { node.batch1_; }) finder.argument(node.batch1_, "batch1");
  if constexpr (requires { node.batch2_; }) finder.argument(node.batch2_, "batch2");
  if constexpr (requires { node.mask_; }) finder.argument(node.mask_, "mask");
  if constexpr (requires { node.condition_; }) finder.argument(node.condition_, "condition");
  if constexpr (requires { node.result_; }) finder.result(node.result_, 0);
  if constexpr (requires { node.result1_; }) finder.result(node.result1_, 1);
}

using Find = void (*)(const Node&, Finder&);

template <typename Generated>
std::pair<std::string_view, Find> saver() {
  return {typeid(Generated).name(), find_in<Generated>};
}

/// The nodes of the ops in describe.cpp that save a tensor.
const std::map<std::string_view, Find>& savers() {
  using namespace torch::autograd::generated;
  static const auto& all = *new std::map<std::string_view, Find>{
      saver<BaddbmmBackward0>(),
      saver<BmmBackward0>(),
      saver<DivBackward0>(),
      saver<ErfBackward0>(),
      saver<MaskedFillBackward0>(),
      saver<MaskedFillBackward1>(),
      saver<MmBackward0>(),
      saver<MulBackward0>(),
      saver<NativeDropoutBackward0>(),
      saver<PowBackward0>(),
      saver<ReciprocalBackward0>(),
      saver<RsqrtBackward0>(),
      saver<SigmoidBackward0>(),
      saver<SiluBackward0>(),
      saver<SoftmaxBackward0>(),
      saver<SqrtBackward0>(),
      saver<TanhBackward0>(),
      saver<VarBackward0>(),
      saver<WhereBackward0>(),
      saver<ClampBackward1>(),
      saver<ClampMinBackward0>(),
      saver<LinalgVectorNormBackward0>(),
  };
  return all;
}

}  // namespace

c10::SmallVector<Kept, 2> kept_by(const Node& node, const Returned& call) {
  Finder finder(call);
  if (const auto found = savers().find(typeid(node).name()); found != savers().end())
    found->second(node, finder);
  return std::move(finder.kept);
}

}  // namespace wholeop::device::raising
