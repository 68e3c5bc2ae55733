#include "ops/specification.h"

#include <map>

namespace wholeop::ops {
namespace {

std::map<std::string, std::string_view>& texts() {
  static auto& all = *new std::map<std::string, std::string_view>;
  return all;
}

}  // namespace

bool specify(const std::string& entry, std::string_view text) {
  return texts().emplace(entry, text).second;
}

std::string_view specification_of(const std::string& entry) {
  const auto found = texts().find(entry);
  return found != texts().end() ? found->second : "";
}

}  // namespace wholeop::ops
