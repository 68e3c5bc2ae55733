#include "compiler/foreign/profile.h"

#include <algorithm>
#include <utility>

#include "compiler/foreign/products.h"
#include "compiler/foreign/unrolling.h"
#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "ir/parser.h"

namespace wholeop::compiler {
namespace {

constexpr const char* kAdapted = "adapted";
constexpr const char* kProduct = "composite.mm";
constexpr const char* kConstant = "stablehlo.constant";

bool passes_constants_on(const ir::Op& op) {
  return op.name == "stablehlo.convert" || op.name == "stablehlo.reshape" ||
         op.name == "stablehlo.broadcast_in_dim";
}

/// Describes the composites of one function, which must keep its ops meanwhile.
class Sites {
 public:
  explicit Sites(const ir::Function& function)
      : function_(function), is_read_(function.types.size()), producers_(function.types.size()) {
    note_reads(function.body.results);
    for_each_op(function.body, [&](const ir::Op& op) {
      note_reads(op.operands);
      for (const ir::Block& region : op.regions) note_reads(region.results);
      for (const ir::ValueId result : op.results) producers_[result] = &op;
    });
  }

  [[nodiscard]] Site of(const ir::Op& op, const ir::Composite& composite) const {
    Site site{.signature = {function_.types_of(op.operands), function_.types_of(op.results),
                            composite.attributes},
              .has_foreign_types = function_.has_foreign_types(op)};
    site.signature.version = composite.version;
    for (size_t i = 0; i < op.results.size(); ++i) {
      if (!is_read_[op.results[i]])
        site.signature.unread_results.push_back(static_cast<std::int64_t>(i));
    }
    for (const ir::ValueId operand : op.operands) site.constants.push_back(constant_at(operand));
    return site;
  }

 private:
  void note_reads(const std::vector<ir::ValueId>& values) {
    for (const ir::ValueId value : values) is_read_[value] = true;
  }

  [[nodiscard]] Constant constant_at(ir::ValueId value) const {
    // These keep a module's weights, and chains that have no end, from being copied for each use.
    constexpr std::int64_t kMostElements = 1024;
    constexpr size_t kMostSteps = 16;
    Constant steps;
    for (const ir::Op* op = producers_[value]; op != nullptr && steps.size() < kMostSteps;
         op = producers_[op->operands.at(0)]) {
      const bool is_constant = op->name == kConstant;
      if ((!is_constant && !passes_constants_on(*op)) || function_.has_foreign_types(*op)) break;
      const ir::Type& type = function_.types[op->results.at(0)];
      if (is_constant && type.elements() > kMostElements) break;
      steps.emplace_back(*op, type);
      if (is_constant) return {steps.rbegin(), steps.rend()};
    }
    return {};
  }

  const ir::Function& function_;
  std::vector<bool> is_read_;
  std::vector<const ir::Op*> producers_;
};

class Applier {
 public:
  Applier(ParsedModule& parsed, const Profile& profile) : parsed_(parsed), profile_(profile) {}

  Applied run() {
    for (ir::Function* function : parsed_.entries()) {
      note_sources(*function);
      // Inlining a composite that no rule took can bring others to light.
      inline_unknown(*function);
      while (adapt_all(*function, true)) inline_unknown(*function);
    }
    // These come last, so that the products of decompositions are among them.
    if (is_known(kProduct)) adapt_products();
    for (ir::Function* function : parsed_.entries()) finish(*function);
    if (profile_.unrolls_loops) unroll_loops(parsed_);
    parsed_.drop_unused();
    for (ir::Function* function : parsed_.module.functions()) {
      decompose(parsed_.module, *function, [&](const ir::Op& op, size_t, const ir::Function&) {
        return op.composite && !stays(*op.composite);
      });
    }
    parsed_.drop_unused();
    return std::move(applied_);
  }

 private:
  bool is_known(const std::string& name) {
    if (!known_.contains(name)) known_[name] = !name.empty() && profile_.knows(name);
    return known_[name];
  }

  bool stays(const ir::Composite& composite) {
    const std::string& name = composite.name;
    if (!kept_.contains(name)) kept_[name] = !name.empty() && profile_.keeps(name);
    return kept_[name] || composite.identity == kAdapted ||
           parsed_.module.find(composite.decomposition) == nullptr;
  }

  /// What is inlined takes the origin of its composite, so each op gets one of its own.
  void note_sources(ir::Function& function) {
    for_each_op(function.body, [&](ir::Op& op) {
      op.origin = ++last_origin_;
      if (op.composite) applied_.sources[op.origin] = op.composite->name;
    });
  }

  void inline_unknown(ir::Function& function) {
    decompose(parsed_.module, function, [&](const ir::Op& op, size_t, const ir::Function&) {
      if (!op.composite || stays(*op.composite) || is_known(op.composite->name)) return false;
      if (op.composite->name != kInlined) ++applied_.decomposed[op.composite->name];
      return true;
    });
  }

  /// Marks for inlining what a rule takes, and perhaps the rest. Says whether it marked any.
  bool adapt_all(ir::Function& function, bool decomposes_rest) {
    const Sites sites(function);
    bool has_any = false;
    for_each_op(function.body, [&](ir::Op& op) {
      if (!op.composite || stays(*op.composite)) return;
      ir::Composite& composite = *op.composite;
      const Site site = sites.of(op, composite);
      if (std::optional<Adaptation> adaptation = profile_.adapt(composite.name, site)) {
        composite.decomposition = adapter_for(composite, site, *std::move(adaptation));
      } else if (decomposes_rest) {
        ++applied_.decomposed[composite.name];
      } else {
        return;
      }
      composite.name = kInlined;
      has_any = true;
    });
    return has_any;
  }

  void adapt_products() {
    name_products(parsed_);
    for (ir::Function* function : parsed_.entries()) {
      if (adapt_all(*function, false)) inline_unknown(*function);
    }
    unname_products(parsed_);
  }

  const std::string& adapter_for(const ir::Composite& composite, const Site& site, Adaptation to) {
    std::string key = ir::quote(composite.name) + ir::quote(composite.decomposition) +
                      to_string(composite.attributes) + std::to_string(composite.version) + ':' +
                      ir::join(site.signature.unread_results) + ':' + std::to_string(to.rule) +
                      to_string(to.composite.attributes);
    for (const size_t place : to.folded) {
      for (const auto& [op, type] : site.constants.at(place))
        key += op.name + to_string(op.attributes) + to_string(type);
      has_folded_ = true;
    }
    std::string& name = adapters_[key];
    if (!name.empty()) return name;
    to.composite.identity = kAdapted;
    try {
      return name = add_adapter(parsed_, composite, site, to);
    } catch (const std::exception& error) {
      throw ir::BadModule("a " + composite.name + " does not have its signature: " + error.what());
    }
  }

  void finish(ir::Function& function) {
    remove_dead_ops(function, [&](const ir::Op& op) {
      return op.name == kUnread ||
             (has_folded_ && (op.name == kConstant || passes_constants_on(op)));
    });
    for_each_op(function.body, [&](const ir::Op& op) {
      if (op.composite && op.composite->identity != kAdapted) ++applied_.kept[op.composite->name];
    });
  }

  ParsedModule& parsed_;
  const Profile& profile_;
  std::map<std::string, bool> known_;
  std::map<std::string, bool> kept_;
  std::map<std::string, std::string> adapters_;
  Applied applied_;
  size_t last_origin_ = 0;
  bool has_folded_ = false;
};

}  // namespace

Applied apply_profile(ParsedModule& parsed, const Profile& profile) {
  return Applier(parsed, profile).run();
}

}  // namespace wholeop::compiler
