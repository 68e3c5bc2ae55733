#include "runtime/trials.h"

#include <sstream>
#include <unordered_map>

#include "runtime/engine.h"
#include "runtime/host.h"
#include "runtime/program.h"

namespace wholeop::runtime {
namespace {

std::string verdict_of(const ir::Module& trial) {
  const std::int64_t seed = 0;
  const Handle executable = engine().compile(trial).executable;
  const Engine::Run run = engine().run(executable, {engine().upload({ir::DType::I64, {}}, &seed)});
  if (run.interruption) std::rethrow_exception(run.interruption);
  float tolerances = 0;
  engine().download(run.results.at(0), {ir::DType::F32, {}}, &tolerances);
  if (tolerances <= 1) return "";
  std::ostringstream text;
  text.precision(3);
  text << "on this device the kernel differs from the decomposition, by " << tolerances
       << " times the tolerance";
  return text.str();
}

}  // namespace

std::string doubt(const std::string& composite, const ir::Module& trial) {
  static auto& verdicts = *new std::unordered_map<std::string, std::string>;
  const std::string key = current_settings() + print(trial);
  if (const auto found = verdicts.find(key); found != verdicts.end()) return found->second;
  std::string verdict;
  try {
    verdict = verdicts[key] = verdict_of(trial);
  } catch (const std::exception& error) {
    if (host().is_interruption(std::current_exception())) throw;
    const std::string what = error.what();
    // That is no fault, and a kernel with smaller tiles may follow.
    if (what.find("Shared memory size limit") != std::string::npos)
      return verdicts[key] = "this device has too little shared memory for the kernel";
    verdict = "on this device the kernel's trial failed: " + what.substr(0, what.find('\n'));
    const auto* const ours = dynamic_cast<const Error*>(&error);
    if (ours == nullptr || ours->kind() != Error::Kind::OutOfMemory) verdicts[key] = verdict;
  }
  if (!verdict.empty()) host().log("a kernel for " + composite + " is not used, since " + verdict);
  return verdict;
}

}  // namespace wholeop::runtime
