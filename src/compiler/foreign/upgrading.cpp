#include "compiler/foreign/upgrading.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "compiler/constants.h"
#include "ops/emit.h"
#include "ops/tidy.h"

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;
using Names = std::vector<std::string>;
using Wants = std::function<bool(const ir::Composite&)>;

/// Version 2 of these optimizers takes `1 - x` for some of its scalars, after the operand `last`.
struct Complements {
  Names of;
  std::string last;
};

const Complements* complements_for(const ir::Composite& composite) {
  static const Complements kAdam{{"beta1", "beta2"}, "step"};
  static const Complements kSgd{{"dampening"}, "weight_decay"};
  if (composite.version != 1) return nullptr;
  if (composite.name == "composite.adam" || composite.name == "composite.adamw") return &kAdam;
  return composite.name == "composite.sgd" ? &kSgd : nullptr;
}

/// As version 1 found it. It read a float32 as the decimal of seven places that rounds to it.
double complement(double given, ir::DType dtype) {
  if (dtype != ir::DType::F32) return 1 - given;
  const auto x = static_cast<float>(given);
  const float decimal = std::nearbyint((1 - x) * 1e7F) / 1e7F;
  return 1 - decimal == x ? decimal : 1 - x;
}

Names names_in(const ir::Composite& composite, const char* attribute, Names otherwise) {
  const ir::Attribute* const given = find(composite.attributes, attribute);
  if (given == nullptr) return otherwise;
  Names names;
  for (const ir::Attribute& each : given->as<ir::List>()) names.push_back(each.as<std::string>());
  return names;
}

class Upgrader {
 public:
  Upgrader(ParsedModule& parsed, ir::Function& function, const Wants& wants)
      : parsed_(parsed), function_(function), wants_(wants) {}

  void run(ir::Block& block) {
    for (Op& op : std::exchange(block.ops, {})) {
      for (ir::Block& region : op.regions) run(region);
      if (const auto number = scalar_in(function_, op))
        numbers_[op.results[0]] = ir::number_as<double>(*number);
      if (!function_.has_foreign_types(op)) upgrade(op, block);
      block.ops.push_back(std::move(op));
    }
  }

 private:
  void upgrade(Op& op, ir::Block& block) {
    if (!op.composite) return;
    ir::Composite& composite = *op.composite;
    if (!wants_(composite)) return;
    ir::Signature signature{.operands = function_.types_of(op.operands),
                            .attributes = composite.attributes,
                            .version = composite.version};
    if (ops::upgrade(composite.name, signature)) {
      composite.attributes = std::move(signature.attributes);
      composite.version = signature.version;
    } else if (const Complements* const added = complements_for(composite)) {
      try {
        add_complements(op, composite, *added, block);
      } catch (const std::exception&) {
        return;  // A scalar is no constant, or it only has the name of one of ours.
      }
    }
  }

  /// Changes nothing if it throws.
  void add_complements(Op& op, ir::Composite& composite, const Complements& added,
                       ir::Block& block) {
    Names names = names_in(composite, "operand_names",
                           {"param", "grad", "exp_avg", "exp_avg_sq", "lr", "beta1", "beta2", "eps",
                            "weight_decay", "step"});
    const auto place_of = [&](const std::string& name) {
      return std::ranges::find(names, name) - names.begin();
    };
    std::vector<ValueId> operands = op.operands;
    std::vector<Op> constants;
    for (const std::string& name : added.of) {
      const ValueId given = operands.at(place_of(name));
      const ir::Type type = function_.types[given];
      ir::Module scratch;
      ir::Builder builder(scratch);
      constant(builder, {type.dtype, {}}, complement(numbers_.at(given), type.dtype));
      const std::int64_t place = place_of(added.last) + 1 + std::ssize(constants);
      if (scratch.main.body.ops.size() != 1 || type.rank() > 0 || place > std::ssize(operands) ||
          names.size() != operands.size())
        throw std::invalid_argument("it has other operands");
      Op& made = constants.emplace_back(std::move(scratch.main.body.ops[0]));
      made.results = {function_.add_value(type)};
      made.origin = op.origin;
      names.insert(names.begin() + place, "one_minus_" + name);
      operands.insert(operands.begin() + place, made.results[0]);
    }
    composite = emitted(composite, names, operands, op.results);
    op.operands = std::move(operands);
    std::ranges::move(constants, std::back_inserter(block.ops));
  }

  /// With the catalogue's decomposition.
  ir::Composite emitted(const ir::Composite& old, const Names& names,
                        const std::vector<ValueId>& operands, const std::vector<ValueId>& results) {
    ops::Call call{.entry = &ops::entry(bare_name(old.name)),
                   .attributes = old.attributes,
                   .has_optional_operands = find(old.attributes, "operand_names") != nullptr};
    std::erase_if(call.attributes, [](const auto& each) { return each.name.ends_with("_names"); });
    for (size_t i = 0; i < names.size(); ++i)
      call.operands.push_back({names[i], function_.types[operands[i]]});
    const Names& all = call.entry->traits.result_names;
    const Names given = names_in(old, "result_names", {});
    for (size_t i = 0; i < results.size(); ++i) {
      const size_t index = all.empty() ? i : std::ranges::find(all, given.at(i)) - all.begin();
      call.results.push_back({index, function_.types[results[i]]});
    }
    ir::Module alone = ops::emit_alone(call);
    ir::Composite made = alone.main.body.ops.at(0).composite.value_or(old);
    std::string& shared = decompositions_[old.decomposition];
    if (shared.empty())
      shared = parsed_.add_decomposition(alone.decompositions.at(made.decomposition),
                                         made.decomposition);
    made.decomposition = shared;
    return made;
  }

  ParsedModule& parsed_;
  ir::Function& function_;
  const Wants& wants_;
  std::map<ValueId, double> numbers_;
  /// From old to new.
  std::map<std::string, std::string> decompositions_;
};

void upgrade(ParsedModule& parsed, const Wants& wants) {
  const size_t functions = parsed.module.decompositions.size();
  for (ir::Function* function : parsed.module.functions())
    Upgrader(parsed, *function, wants).run(function->body);
  if (parsed.module.decompositions.size() > functions) parsed.drop_unused();
}

}  // namespace

void upgrade(ParsedModule& parsed) {
  upgrade(parsed, [](const ir::Composite&) { return true; });
}

void upgrade_for_kernels(ParsedModule& parsed, const ParsedModule::Chooses& chooses,
                         const Destination& destination) {
  upgrade(parsed, [&](const ir::Composite& composite) {
    bool has_kernel = false;
    for (const ir::Kernel& kernel : destination.kernels) {
      if (kernel.composite != composite.name || kernel.platform != destination.platform) continue;
      if (kernel.is_users && kernel.version.value_or(composite.version) == composite.version)
        return false;
      has_kernel = true;
    }
    return has_kernel && chooses(bare_name(composite.name));
  });
}

}  // namespace wholeop::compiler
