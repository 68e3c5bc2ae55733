#include "ops/versions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

using Names = std::vector<std::string>;

std::map<std::pair<std::string, int>, Names>& extensions() {
  static auto& names = *new std::map<std::pair<std::string, int>, Names>;
  return names;
}

}  // namespace

bool extend_by(const std::string& entry, int version, Names names) {
  extensions()[{entry, version}] = std::move(names);
  return true;
}

int version_of(const Call& call) {
  const Names& results = call.entry->traits.result_names;
  const auto has = [&](const std::string& name) {
    return call.find(name) || ir::find(call.attributes, name) != nullptr ||
           std::ranges::any_of(call.results, [&](const Result& result) {
             return !results.empty() && results[result.index] == name;
           });
  };
  for (int version = call.entry->version;; --version) {
    const auto found = extensions().find({call.entry->name, version});
    if (found == extensions().end() || std::ranges::any_of(found->second, has)) return version;
  }
}

}  // namespace wholeop::ops
