#include "ops/tidy.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "ops/catalogue.h"
#include "ops/versions.h"

namespace wholeop::ops {
namespace {

struct Tidying {
  int version = 0;
  std::vector<std::string> dropped;

  [[nodiscard]] bool drops(const std::string& name) const {
    constexpr std::array kAlways{"output_mask", "half_to_float", "input_dtype", "dtype"};
    return std::ranges::count(kAlways, name) + std::ranges::count(dropped, name) > 0;
  }
};

std::map<std::string, Tidying, std::less<>>& tidyings() {
  static auto& all = *new std::map<std::string, Tidying, std::less<>>;
  return all;
}

const Tidying* tidying_of(std::string_view entry) {
  const auto found = tidyings().find(entry);
  return found != tidyings().end() ? &found->second : nullptr;
}

void rename(std::string& name) {
  if (name == "grad_out") name = "grad_output";
  if (name == "train") name = "training";
  if (name == "group") name = "num_groups";
}

/// These reduce over all dimensions if they are given none.
bool reduces(std::string_view entry) {
  return entry == "mean" || entry == "logsumexp" || entry == "vector_norm";
}

ir::Attribute* find_in(ir::Attributes& attributes, std::string_view name) {
  const auto found = std::ranges::find(attributes, name, &ir::NamedAttribute::name);
  return found != attributes.end() ? &found->value : nullptr;
}

void tidy_dims(std::string_view entry, ir::Attributes& attributes, std::int64_t rank) {
  if (reduces(entry) && find_in(attributes, "dim") == nullptr)
    attributes.push_back({"dim", ir::List()});
  ir::Attribute* const dim = find_in(attributes, "dim");
  if (dim == nullptr) return;
  if (dim->as_if<ir::List>() == nullptr) {
    *dim = wrap_dim(dim->as<std::int64_t>(), std::max<std::int64_t>(rank, 1));
    return;
  }
  Dims dims = dim->integers();
  if (dims.empty() || rank == 0) dims = ir::dims_between(0, rank);
  for (std::int64_t& each : dims) each = wrap_dim(each, rank);
  std::ranges::sort(dims);
  *dim = ir::List(dims.begin(), dims.end());
}

/// Only those of two dimensions are tidy.
void tidy_windows(ir::Attributes& attributes) {
  const ir::Attribute* const size = find_in(attributes, "kernel_size");
  if (size == nullptr) return;
  for (const char* name : {"kernel_size", "stride", "padding", "dilation"}) {
    ir::Attribute* const given = find_in(attributes, name);
    if (given == nullptr) continue;
    ir::List values = (given->as<ir::List>().empty() ? size : given)->as<ir::List>();
    if (values.size() == 1) values.push_back(values[0]);
    *given = std::move(values);
  }
}

void tidy(std::string_view entry, const Tidying& tidying, ir::Attributes& attributes,
          std::int64_t rank) {
  std::erase_if(attributes, [&](const ir::NamedAttribute& each) {
    return tidying.drops(each.name) || (each.name == "padding_idx" && each.value.number() < 0);
  });
  for (auto& [name, value] : attributes) {
    rename(name);
    if (name == "reduction") value = std::string(reduction_named(value.as<std::int64_t>()));
  }
  if (entry == "dropout" && find_in(attributes, "training") == nullptr)
    attributes.push_back({"training", true});
  tidy_dims(entry, attributes, rank);
  tidy_windows(attributes);
}

}  // namespace

bool tidy_from(int version, const std::vector<std::string>& entries,
               const std::vector<std::string>& dropped) {
  for (const std::string& entry : entries) tidyings()[entry] = {version, dropped};
  return true;
}

std::string_view reduction_named(std::int64_t code) {
  if (code == 0) return "none";
  return code == 1 ? "mean" : "sum";
}

std::optional<Declaration> tidied(const std::string& entry, Declaration given) {
  const Tidying* const tidying = tidying_of(entry);
  if (tidying == nullptr) return given;
  if (tidying->drops(given.name)) return std::nullopt;
  rename(given.name);
  if (given.name == "reduction") given.type = "string";
  if (given.name == "training") given.type = "bool";
  if (given.name == "padding_idx") given.type = "i64?";
  if (given.name == "dim" && reduces(entry)) given.type = "i64[]";
  return given;
}

void tidy(Call& call) {
  const Tidying* const tidying = tidying_of(call.entry->name);
  if (tidying == nullptr) return;
  for (Operand& operand : call.operands) rename(operand.name);
  tidy(call.entry->name, *tidying, call.attributes, call.operands.at(0).type.rank());
}

bool upgrade(std::string_view composite, ir::Signature& signature) {
  if (!composite.starts_with(kCompositePrefix)) return false;
  composite.remove_prefix(kCompositePrefix.size());
  const Tidying* const tidying = tidying_of(composite);
  if (tidying == nullptr || signature.version < 1 || signature.version >= tidying->version)
    return false;
  ir::Attributes attributes = signature.attributes;
  std::vector<std::string> names;
  try {
    tidy(composite, *tidying, attributes, signature.operands.at(0).rank());
    for (auto& [name, value] : attributes) {
      names.push_back(name);
      if (name != "operand_names" && name != "result_names") continue;
      for (ir::Attribute& each : std::get<ir::List>(value)) {
        rename(std::get<std::string>(each));
        names.push_back(each.as<std::string>());
      }
    }
  } catch (const std::exception&) {
    return false;  // It only has the name of one of ours.
  }
  signature.attributes = std::move(attributes);
  signature.version = version_with(entry(composite), [&](const std::string& name) {
    return std::ranges::count(names, name) > 0;
  });
  return true;
}

}  // namespace wholeop::ops
