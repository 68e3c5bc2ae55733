// Calls the built-in kernels, on PyTorch's threads.
#include <ATen/Parallel.h>

#include <algorithm>
#include <list>
#include <utility>

#include "compiler/outcomes.h"
#include "ops/emit.h"
#include "ops/versions.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/direct_call.h"
#include "targets/cpu/kernels/registry.h"

namespace wholeop::interpreter {
namespace {

/// The kernel's plan for operands that lie in one way.
struct Variant {
  Variant(ir::KernelCall agreed, const ir::Signature& signature)
      : call(std::move(agreed)), direct(call.config), result_strides(signature.results.size()) {
    for (const std::int64_t index : call.ordered_results) {
      const ir::Shape& shape = signature.results[index].shape;
      const ir::Dims& order = signature.result_orders[index];
      result_strides[index] = simplified(
          shape, ir::pick(ir::row_major_strides(ir::pick(shape, order)), ir::inverse(order)));
    }
  }

  ir::KernelCall call;
  kernels::Direct direct;
  std::vector<Strides> result_strides;
  std::vector<Strides> operand_strides;
  Wishes wishes;
};

class KernelRun {
 public:
  KernelRun(const ops::Call& call, const ir::Kernel& kernel) : call_(call), kernel_(kernel) {}

  /// Gives why the kernel declines, or nothing.
  std::string add_variant(const Arrays& operands, const Wishes& wishes) {
    ir::Signature signature{.results = call_.result_types(),
                            .attributes = composite_attributes(call_),
                            .unread_results = wishes.unread,
                            .result_places = call_.result_places(),
                            .version = version_of(call_),
                            .precision = call_.precision};
    signature.offers_addend = call_.find(kAddend).has_value();
    for (size_t i = 0; i + size_t{signature.offers_addend} < operands.size(); ++i) {
      const ir::Type& type = signature.operands.emplace_back(call_.operands[i].type);
      const Strides strides = strides_of(operands[i], type.shape);
      signature.placements.push_back({0, {strides.begin(), strides.end()}});
    }
    for (size_t i = 0; i < call_.results.size(); ++i) {
      const bool has_order = i < wishes.orders.size() && !wishes.orders[i].empty();
      signature.result_orders.push_back(
          has_order ? wishes.orders[i] : ir::dims_between(0, signature.results[i].rank()));
    }
    ir::KernelPlan plan = kernel_.plan(signature);
    if (const auto* const declined = std::get_if<ir::Declined>(&plan)) return declined->reason;

    // Views of a growing buffer each lie in another way.
    constexpr size_t kMostVariants = 8;
    if (variants_.size() == kMostVariants) variants_.pop_back();
    Variant& variant =
        variants_.emplace_front(std::get<ir::KernelCall>(std::move(plan)), signature);
    variant.wishes = wishes;
    for (const Array& operand : operands) variant.operand_strides.push_back(operand.strides);
    return "";
  }

  void operator()(Arrays& operands, Arrays& results, const Wishes& wishes) {
    Variant& variant = variant_for(operands, wishes);
    const ir::KernelCall& agreed = variant.call;
    results.resize(call_.results.size());
    for (const auto& [result, operand] : agreed.aliases) {
      make_writable(operands[operand], call_.operands[operand].type);
      results[result] = operands[operand];
    }
    c10::SmallVector<kernels::Output, 16> inputs;
    for (size_t i = 0; i < operands.size(); ++i) {
      const ir::Type& type = call_.operands[i].type;
      if (!operands[i].strides.empty() &&
          std::ranges::count(agreed.placed_operands, static_cast<std::int64_t>(i)) == 0)
        arrange(operands[i], type);
      inputs.emplace_back(operands[i].data, type.dtype == ir::DType::BF16);
    }
    for (const auto& [result, operand] : agreed.reusable) {
      if (claim_whole(operands[operand], call_.operands[operand].type,
                      variant.result_strides[result]))
        results[result] = operands[operand];
    }
    c10::SmallVector<kernels::Output, 8> outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      const ir::Type& type = call_.results[i].type;
      if (!results[i].memory) results[i] = allocate(type, variant.result_strides[i]);
      outputs.emplace_back(results[i].data, type.dtype == ir::DType::BF16);
    }
    const Array scratch =
        agreed.scratch_bytes > 0 ? allocate({ir::DType::U8, {agreed.scratch_bytes}}) : Array();
    outputs.emplace_back(scratch.data, false);
    variant.direct(inputs, outputs, {at::get_num_threads(), on_threads});
  }

  [[nodiscard]] double scratch_bytes() const {
    return static_cast<double>(variants_.front().call.scratch_bytes);
  }

 private:
  Variant& variant_for(const Arrays& operands, const Wishes& wishes) {
    for (Variant& variant : variants_) {
      if (std::ranges::equal(variant.operand_strides, operands, {}, {}, &Array::strides) &&
          variant.wishes == wishes)
        return variant;
    }
    // A kernel copies what it cannot read where it lies, so it does not change its mind.
    const std::string declined = add_variant(operands, wishes);
    if (!declined.empty()) throw std::logic_error(call_.entry->name + ": " + declined);
    return variants_.front();
  }

  const ops::Call& call_;
  const ir::Kernel& kernel_;
  std::list<Variant> variants_;
};

}  // namespace

Step kernel_step(const ops::Call& call) {
  const auto& all = kernels::builtin_kernels();
  const auto kernel = std::ranges::find(all, call.entry->composite_name(), &ir::Kernel::composite);
  if (kernel == all.end()) return {.declined = compiler::kNoKernel};
  const auto run = std::make_shared<KernelRun>(call, *kernel);
  std::string declined = run->add_variant(Arrays(call.operands.size()), {});
  if (!declined.empty()) return {.declined = std::move(declined)};
  return {.run = [run](Arrays& operands, Arrays& results,
                       const Wishes& wishes) { (*run)(operands, results, wishes); },
          .kind = Step::Kind::Kernel,
          .working_bytes = run->scratch_bytes()};
}

}  // namespace wholeop::interpreter
