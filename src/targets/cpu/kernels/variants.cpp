#include "targets/cpu/kernels/variants.h"

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>
#include <string>
#include <vector>

#include "targets/cpu/kernels/registry.h"

namespace wholeop::kernels {
namespace {

struct Variant {
  std::string name;
  Exports exports;
};

/// Best first. The features are those that CMakeLists.txt compiles each variant with.
std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.emplace_back("avx512");
  }
  names.emplace_back("avx2");
#elif defined(__aarch64__)
  names.emplace_back("neon");
#endif
  return names;
}

/// The folder of the binary that holds this code, with its trailing slash.
std::string own_folder() {
  Dl_info binary{};
  if (dladdr(reinterpret_cast<void*>(&own_folder), &binary) == 0) {
    throw std::runtime_error("cannot find the file of wholeop's extension module");
  }
  const std::string path = binary.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}

/// The library stays open for the life of the process, since compiled programs call into it.
Exports load(const std::string& name) {
  const std::string path = own_folder() + "libwholeop_kernels_" + name + ".so";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "wholeop_kernel_exports") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error("cannot load the " + name + " kernels (" + dlerror() +
                             "); reinstall wholeop");
  }
  Exports exports{};
  reinterpret_cast<void (*)(Exports*)>(entry)(&exports);
  return exports;
}

const std::vector<Variant>& variants() {
  static const std::vector<Variant> loaded = [] {
    std::vector<Variant> found;
    for (const std::string& name : supported_instruction_sets()) {
      found.push_back({name, load(name)});
    }
    found.push_back({"portable", local_exports()});
    return found;
  }();
  return loaded;
}

std::atomic<const Variant*>& active() {
  static std::atomic<const Variant*> variant = &variants().front();
  return variant;
}

}  // namespace

const Definitions& active_definitions() { return *active().load()->exports.definitions; }

const Loops& active_loops() { return *active().load()->exports.loops; }

std::vector<std::string> available_variants() {
  std::vector<std::string> names;
  for (const Variant& variant : variants()) names.push_back(variant.name);
  return names;
}

std::string active_variant() { return active().load()->name; }

void select_variant(const std::string& name) {
  std::string choices;
  for (const Variant& variant : variants()) {
    if (variant.name == name) {
      active() = &variant;
      return;
    }
    choices += (choices.empty() ? "" : ", ") + variant.name;
  }
  throw std::invalid_argument("kernel variant '" + name +
                              "' is not available on this CPU; choose from " + choices);
}

}  // namespace wholeop::kernels
