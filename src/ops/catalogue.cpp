#include "ops/catalogue.h"

#include <stdexcept>

namespace wholeop::ops {
namespace {

std::map<std::string, Entry, std::less<>>& entries() {
  static auto& entries = *new std::map<std::string, Entry, std::less<>>;
  return entries;
}

}  // namespace

const std::map<std::string, Entry, std::less<>>& catalogue() { return entries(); }

const Entry& entry(std::string_view name) {
  const auto found = entries().find(name);
  if (found == entries().end()) throw std::logic_error("there is no op named " + ir::quote(name));
  return found->second;
}

bool add_entry(Entry entry) {
  if (entry.traits.aten.empty() && entry.traits.signature.empty()) entry.traits.aten = {entry.name};
  const std::string name = entry.name;
  if (!entries().emplace(name, std::move(entry)).second) {
    throw std::logic_error("two ops are named " + name);
  }
  return true;
}

}  // namespace wholeop::ops
