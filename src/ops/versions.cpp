#include "ops/versions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

using Names = std::vector<std::string>;

struct Extension {
  Names names;
  Meaning meaning;
};

std::map<std::pair<std::string, int>, Extension>& extensions() {
  static auto& all = *new std::map<std::pair<std::string, int>, Extension>;
  return all;
}

}  // namespace

bool extend_by(const std::string& entry, int version, Names names, Meaning meaning) {
  extensions()[{entry, version}] = {std::move(names), meaning};
  return true;
}

int version_with(const Entry& entry, const std::function<bool(const std::string&)>& has) {
  for (int version = entry.version;; --version) {
    const auto found = extensions().find({entry.name, version});
    if (found == extensions().end() || std::ranges::any_of(found->second.names, has))
      return version;
  }
}

int version_of(const Call& call) {
  const Names& results = call.entry->traits.result_names;
  return version_with(*call.entry, [&](const std::string& name) {
    return call.find(name) || ir::find(call.attributes, name) != nullptr ||
           std::ranges::any_of(call.results, [&](const Result& result) {
             return !results.empty() && results[result.index] == name;
           });
  });
}

std::vector<int> versions_of(const Entry& entry, bool plain) {
  std::vector<int> versions{version_with(entry, [](const std::string&) { return false; })};
  while (versions.back() < entry.version) {
    const int next = versions.back() + 1;
    if (plain && extensions().at({entry.name, next}).meaning == Meaning::Changed) break;
    versions.push_back(next);
  }
  return versions;
}

}  // namespace wholeop::ops
