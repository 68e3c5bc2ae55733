#include "compiler/select/choice.h"

#include <algorithm>
#include <utility>

namespace wholeop::compiler {
namespace {

ir::KernelPlan ask(const ir::Kernel& kernel, const std::string& platform,
                   const ir::Signature& signature) {
  if (kernel.platform != platform) {
    return ir::Declined{"the kernel is for the platform " + kernel.platform + ", not " + platform};
  }
  if (kernel.version && *kernel.version != signature.version) {
    return ir::Declined{"the kernel is for version " + std::to_string(*kernel.version) + ", not " +
                        std::to_string(signature.version)};
  }
  return kernel.plan(signature);
}

}  // namespace

Choice choose_kernel(const Destination& destination, const std::string& composite,
                     const ir::Signature& signature, bool is_users) {
  std::string declined;
  int nearest = -1;
  for (const ir::Kernel& kernel : destination.kernels) {
    if (kernel.composite != composite || kernel.is_users != is_users) continue;
    ir::KernelPlan plan = ask(kernel, destination.platform, signature);
    auto* const call = std::get_if<ir::KernelCall>(&plan);
    std::string reason = call == nullptr ? std::get<ir::Declined>(plan).reason : "";
    if (call != nullptr && call->trial && destination.doubt)
      reason = destination.doubt(composite, call->trial());
    if (call != nullptr && reason.empty()) return {&kernel, std::move(*call)};
    const bool is_of_version = kernel.version.value_or(signature.version) == signature.version;
    const int nearness = kernel.platform != destination.platform ? 0 : 1 + int{is_of_version};
    if (nearness > nearest) {
      declined = std::move(reason);
    } else if (nearness == nearest && nearness == 2 && declined.find(reason) == std::string::npos) {
      declined += "; " + reason;
    }
    nearest = std::max(nearest, nearness);
  }
  return {.declined = std::move(declined)};
}

}  // namespace wholeop::compiler
