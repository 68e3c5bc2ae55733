#include "compiler/foreign/parsed_module.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "ir/parser.h"
#include "ir/scanner.h"
#include "ir/stablehlo.h"

namespace wholeop::compiler {
namespace {

using Names = std::set<std::string>;

template <typename Visit>
void for_each_composite(const ir::Function& function, const Visit& visit) {
  for_each_op(function.body, [&](const ir::Op& op) {
    if (op.composite) visit(op, *op.composite);
  });
}

/// Adds each `@name`, and with `marker` in its place, each name that follows that.
void add_symbols(std::string_view text, Names& names, std::string_view marker = "@") {
  for (size_t at = text.find(marker); at != std::string_view::npos;
       at = text.find(marker, at + 1)) {
    ir::Scanner in(text.substr(at + marker.size()));
    if (in.rest().empty() || (in.rest()[0] != '"' && !ir::is_word_letter(in.rest()[0]))) continue;
    try {
      names.insert(in.peek() == '"' ? in.string() : std::string(in.word()));
    } catch (const ir::BadModule&) {
      continue;  // The marker was the last letter of a string.
    }
  }
}

void add_symbols(const ir::Attributes& attributes, Names& names);

void add_symbols(const ir::Attribute& attribute, Names& names) {
  if (const auto* text = attribute.as_if<ir::Verbatim>())
    add_symbols(std::string_view(text->text), names);
  if (const auto* named = attribute.as_if<ir::Attributes>()) add_symbols(*named, names);
  if (const auto* list = attribute.as_if<ir::List>()) {
    for (const ir::Attribute& element : *list) add_symbols(element, names);
  }
}

void add_symbols(const ir::Attributes& attributes, Names& names) {
  for (const auto& [name, value] : attributes) add_symbols(value, names);
}

bool is_private(const ir::Function& function) {
  if (!function.attributes) return true;
  const ir::Attribute* const visibility = find(*function.attributes, "sym_visibility");
  return visibility != nullptr && to_string(*visibility) == "\"private\"";
}

/// Finds how large each function is with all its composites inlined.
class Sizer {
 public:
  explicit Sizer(const ir::Module& module) : module_(module) {}

  double bytes_of(const ir::Function& function) { return measure(function, 0).bytes; }

 private:
  struct Size {
    double bytes = 0;
    size_t depth = 0;
  };

  Size measure(const ir::Function& function, size_t above) {
    const auto [found, is_new] = sizes_.try_emplace(&function);
    if (!is_new && !found->second)
      throw ir::BadModule("the decomposition " + ir::quote(function.name) + " needs itself");
    Size size = found->second.value_or(Size());
    if (above + size.depth > kDeepestComposites)
      throw ir::BadModule("composites are nested more than " + std::to_string(kDeepestComposites) +
                          " deep");
    if (!is_new) return size;

    for_each_op(function.body, [&](const ir::Op& op) {
      constexpr size_t kValueBytes = 24;
      size.bytes += static_cast<double>(kValueBytes * (1 + op.operands.size() + op.results.size()) +
                                        to_string(op.attributes).size() + op.properties.size());
      const ir::Function* const callee =
          op.composite ? module_.find(op.composite->decomposition) : nullptr;
      if (callee == nullptr) return;
      if (callee->types_of(callee->body.arguments) != function.types_of(op.operands) ||
          callee->types_of(callee->body.results) != function.types_of(op.results))
        throw ir::BadModule("the decomposition " + ir::quote(callee->name) +
                            " has other types than its composite");
      const Size inner = measure(*callee, above + 1);
      size = {size.bytes + inner.bytes, std::max(size.depth, inner.depth + 1)};
    });
    found->second = size;
    return size;
  }

  const ir::Module& module_;
  /// Empty while it is being measured.
  std::map<const ir::Function*, std::optional<Size>> sizes_;
};

/// Empty for a user's composite that names its results, since only its definition has them all.
std::vector<std::int64_t> result_places(const ir::Op& op, const ir::Composite& composite) {
  const ir::Attribute* const given = find(composite.attributes, "result_names");
  if (given == nullptr) return ir::dims_between(0, std::ssize(op.results));
  const auto entry = ops::catalogue().find(bare_name(composite.name));
  const auto* const names = given->as_if<ir::List>();
  if (entry == ops::catalogue().end() || names == nullptr) return {};
  const std::vector<std::string>& all = entry->second.traits.result_names;
  std::vector<std::int64_t> places;
  for (const ir::Attribute& name : *names)
    places.push_back(std::ranges::find(all, to_string(name), ir::quote) - all.begin());
  return places;
}

}  // namespace

ParsedModule::ParsedModule(ir::Module parsed) : module(std::move(parsed)) {
  Sizer sizer(module);
  for (const ir::Function* function : module.functions()) {
    inlined_bytes += sizer.bytes_of(*function);
    for_each_composite(*function, [&](const ir::Op&, const ir::Composite& composite) {
      decompositions_.insert(composite.decomposition);
    });
  }
  if (inlined_bytes > 2.0 * ir::kLargestText)
    throw ir::BadModule("with its composites inlined it would be larger than 512 MiB");
  if (!module.surroundings) return;
  for (const auto& [function, text] : module.surroundings->items) {
    add_symbols(std::string_view(text), symbols_);
    add_symbols(text, symbols_, "sym_name = ");
  }
}

Names ParsedModule::bare_names() {
  Names names;
  for (const ir::Function* function : module.functions()) {
    for_each_composite(*function, [&](const ir::Op&, const ir::Composite& composite) {
      names.insert(bare_name(composite.name));
    });
  }
  return names;
}

std::vector<ir::Function*> ParsedModule::entries() {
  std::vector<ir::Function*> found = module.functions();
  std::erase_if(found,
                [&](const ir::Function* each) { return decompositions_.contains(each->name); });
  return found;
}

void ParsedModule::decompose(const Chooses& chooses) {
  const auto inline_in = [&](ir::Function& function, bool is_entry) {
    compiler::decompose(
        module, function, [&](const ir::Op& op, size_t origin, const ir::Function& from) {
          if (!op.composite || !chooses(bare_name(op.composite->name))) return false;
          if (is_entry)
            selected.uses.emplace_back(use_of(from, op, Fate::Decomposed, kSwitchedOff)).place =
                origin;
          return true;
        });
  };
  for (ir::Function* function : entries()) inline_in(*function, true);
  drop_unused();
  for (ir::Function* function : module.functions()) {
    if (decompositions_.contains(function->name)) inline_in(*function, false);
  }
  drop_unused();
}

bool ParsedModule::holds_any(const std::string& function, const Chooses& chooses,
                             std::map<std::string, bool>& known) const {
  if (const auto found = known.find(function); found != known.end()) return found->second;
  bool holds = false;
  if (const ir::Function* const body = module.find(function)) {
    for_each_composite(*body, [&](const ir::Op&, const ir::Composite& inner) {
      holds = holds || chooses(inner.name) || holds_any(inner.decomposition, chooses, known);
    });
  }
  return known[function] = holds;
}

void ParsedModule::open_for_kernels(const Chooses& chooses, const Destination& destination) {
  const auto may_have_kernel = [&](const std::string& name) {
    return chooses(bare_name(name)) &&
           std::ranges::count(destination.kernels, name, &ir::Kernel::composite) > 0;
  };
  std::map<std::string, bool> known;
  const auto opens = [&](const ir::Op& op, size_t origin, const ir::Function& from) {
    if (!op.composite) return false;
    const ir::Composite& composite = *op.composite;
    if (composite.name.starts_with(ops::kCompositePrefix) ||
        !holds_any(composite.decomposition, may_have_kernel, known))
      return false;
    std::string reason = kLeftOut;
    if (chooses(composite.name)) {
      const Choice choice = choose_kernel(destination, composite.name,
                                          {.operands = from.types_of(op.operands),
                                           .results = from.types_of(op.results),
                                           .attributes = composite.attributes,
                                           .result_places = result_places(op, composite),
                                           .version = composite.version},
                                          true);
      if (choice.kernel != nullptr) return false;
      reason = choice.declined.empty() ? kNoKernel : choice.declined;
    }
    selected.uses.emplace_back(use_of(from, op, Fate::Kept, std::move(reason))).place = origin;
    return true;
  };
  for (ir::Function* function : entries()) compiler::decompose(module, *function, opens);
}

Offer offer_for(const ir::Op& op, const ParsedModule::Chooses& chooses) {
  if (!op.composite) return {};
  return {chooses(bare_name(op.composite->name)), result_places(op, *op.composite)};
}

void ParsedModule::select_kernels(const Chooses& chooses, const Destination& destination) {
  open_for_kernels(chooses, destination);
  const auto offer = [&](const ir::Op& op) { return offer_for(op, chooses); };
  const auto is_left_behind = [&](const ir::Op& op) {
    const auto is = [&](const char* name) { return op.name == name; };
    if (!is("stablehlo.custom_call"))
      return is("stablehlo.reshape") || is("stablehlo.transpose") || is("stablehlo.slice") ||
             is("stablehlo.broadcast_in_dim");
    const ir::Attribute* const called = find(op.attributes, "call_target_name");
    return called != nullptr && to_string(*called).starts_with("\"wholeop_");
  };

  for (ir::Function* function : entries()) {
    const auto first = std::ssize(selected.uses);
    compiler::select_kernels(*function, offer, destination, selected);
    const auto is_kernel = [](const Use& use) { return use.fate == Fate::Kernel; };
    if (std::any_of(selected.uses.begin() + first, selected.uses.end(), is_kernel))
      remove_dead_ops(*function, is_left_behind);
  }
  // A comparison still needs the decomposition.
  if (!destination.compares) drop_unused();
}

void ParsedModule::keep_results(const std::vector<size_t>& indices) {
  std::vector<ir::ValueId> kept;
  kept.reserve(indices.size());
  for (const size_t index : indices) kept.push_back(module.main.body.results.at(index));
  module.main.body.results = std::move(kept);
  module.main.attributes.reset();
  remove_dead_ops(module.main, [](const ir::Op&) { return true; });
  drop_unused();
}

void ParsedModule::drop_shardings() {
  const auto is_mesh = [](const ir::Surroundings::Item& item) {
    return item.text.starts_with("\"sdy.mesh\"");
  };
  if (!module.surroundings || std::erase_if(module.surroundings->items, is_mesh) == 0) return;
  module.main.attributes.reset();
  for (ir::Op& op : module.main.body.ops) {
    if (op.name != ir::kShardingConstraint) continue;
    op.name = "stablehlo.reshape";
    op.attributes.clear();
    op.properties.clear();
  }
}

std::string ParsedModule::add_decomposition(ir::Function function, const std::string& wanted) {
  std::string name = wanted;
  while (module.find(name) != nullptr || symbols_.contains(name))
    name = wanted + '_' + std::to_string(next_suffix_++);
  function.name = name;
  function.attributes.reset();
  module.decompositions[name] = std::move(function);
  decompositions_.insert(name);
  return name;
}

void ParsedModule::drop_unused() {
  Names reached = symbols_;
  if (module.surroundings) add_symbols(std::string_view(module.surroundings->closing), reached);
  for (const ir::Function* function : module.functions()) {
    if (!decompositions_.contains(function->name) || !is_private(*function))
      reached.insert(function->name);
  }
  for (std::vector<std::string> pending(reached.begin(), reached.end()); !pending.empty();) {
    const ir::Function* const function = module.find(pending.back());
    pending.pop_back();
    if (function == nullptr) continue;
    Names used;
    for_each_op(function->body, [&](const ir::Op& op) {
      add_symbols(op.attributes, used);
      add_symbols(std::string_view(op.properties), used);
      if (!op.composite) return;
      used.insert(op.composite->decomposition);
      add_symbols(op.composite->attributes, used);
    });
    std::ranges::copy_if(used, std::back_inserter(pending),
                         [&](const auto& name) { return reached.insert(name).second; });
  }
  std::erase_if(module.decompositions,
                [&](const auto& named) { return !reached.contains(named.first); });
}

}  // namespace wholeop::compiler
