#include "targets/target.h"

#include <algorithm>

namespace wholeop::targets {
namespace {

std::map<std::string, Target (*)()>& makers() {
  static std::map<std::string, Target (*)()> registered;
  return registered;
}

const std::map<std::string, Target>& all_targets() {
  static const auto& made = *[] {
    auto* const targets = new std::map<std::string, Target>;
    for (const auto& [platform, make] : makers()) targets->emplace(platform, make());
    return targets;
  }();
  return made;
}

}  // namespace

Registration::Registration(const char* platform, Target (*make)()) { makers()[platform] = make; }

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const auto& [name, make] : makers()) names.push_back(name);
  return names;
}

const Target& target_for(const std::string& platform) {
  return all_targets().at(all_targets().contains(platform) ? platform : kGeneric);
}

const Target& host_target() {
  return std::ranges::find_if(all_targets(), [](const auto& each) { return each.second.is_host(); })
      ->second;
}

std::vector<ir::Kernel> builtin_kernels() {
  std::vector<ir::Kernel> kernels;
  for (const auto& [platform, target] : all_targets())
    kernels.insert(kernels.end(), target.kernels.begin(), target.kernels.end());
  return kernels;
}

}  // namespace wholeop::targets
