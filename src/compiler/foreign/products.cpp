#include "compiler/foreign/products.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "compiler/lower/clean_up.h"

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;

constexpr const char* kName = "composite.mm";
constexpr const char* kNumbers = "dot_dimension_numbers";

/// A letter for each operand: whether it is plain or transposed. It is the composite's identity.
constexpr std::array<std::string_view, 4> kForms{"pp", "pt", "tp", "tt"};

ir::Verbatim numbers_of(std::string_view form, std::int64_t rank) {
  const std::string batch =
      rank == 3 ? "lhs_batching_dimensions = [0], rhs_batching_dimensions = [0], " : "";
  return {"#stablehlo.dot<" + batch + "lhs_contracting_dimensions = [" +
          std::to_string(rank - (form[0] == 'p' ? 1 : 2)) + "], rhs_contracting_dimensions = [" +
          std::to_string(rank - (form[1] == 'p' ? 2 : 1)) + "]>"};
}

void set_form(Op& product, std::string_view form, std::int64_t rank) {
  std::ranges::find(product.attributes, kNumbers, &ir::NamedAttribute::name)->value =
      numbers_of(form, rank);
}

std::optional<std::string_view> form_of(const ir::Function& function, const Op& op) {
  const auto is_known = [](const ir::NamedAttribute& each) {
    return each.name == kNumbers || each.name == "precision_config";
  };
  if (op.name != "stablehlo.dot_general" || function.has_foreign_types(op) ||
      !std::ranges::all_of(op.attributes, is_known))
    return std::nullopt;
  const ir::Type& left = function.types[op.operands[0]];
  const ir::Type& right = function.types[op.operands[1]];
  if ((left.rank() != 2 && left.rank() != 3) || right.rank() != left.rank() ||
      right.dtype != left.dtype || function.types[op.results[0]].dtype != widened(left.dtype))
    return std::nullopt;
  for (const std::string_view form : kForms) {
    if (to_string(get(op.attributes, kNumbers)) == numbers_of(form, left.rank()).text) return form;
  }
  return std::nullopt;
}

class Namer {
 public:
  explicit Namer(ParsedModule& parsed) : parsed_(parsed) {}

  void run(ir::Function& function) {
    std::vector<int> reads(function.types.size());
    for (const ValueId result : function.body.results) ++reads[result];
    for_each_op(function.body, [&](const Op& op) {
      for (const ValueId operand : op.operands) ++reads[operand];
      for (const ir::Block& region : op.regions) {
        for (const ValueId result : region.results) ++reads[result];
      }
    });
    for_each_op(function.body, [&](Op& op) {
      for (ir::Block& region : op.regions) run(function, region, reads);
    });
    run(function, function.body, reads);
  }

 private:
  void run(ir::Function& function, ir::Block& block, const std::vector<int>& reads) {
    std::vector<Op> given = std::exchange(block.ops, {});
    for (size_t i = 0; i < given.size(); ++i) {
      Op& op = given[i];
      const auto form = form_of(function, op);
      const ir::DType dtype = form ? function.types[op.operands[0]].dtype : ir::DType::F32;
      const Op* const next = i + 1 < given.size() ? &given[i + 1] : nullptr;
      const bool is_rounded = is_half(dtype) && next != nullptr &&
                              next->name == "stablehlo.convert" && next->attributes.empty() &&
                              next->operands == op.results && reads[op.results[0]] == 1 &&
                              function.types[next->results[0]].dtype == dtype;
      if (!form || is_half(dtype) != is_rounded) {
        block.ops.push_back(std::move(op));
        continue;
      }
      Op named{.name = "stablehlo.composite",
               .operands = op.operands,
               .results = is_rounded ? given[++i].results : op.results,
               .origin = op.origin,
               .location = op.location};
      for (size_t side = 0; side < 2; ++side) {
        if ((*form)[side] == 'p') continue;
        block.ops.push_back(transposed(function, named.operands[side], op));
        named.operands[side] = block.ops.back().results[0];
      }
      named.composite = {.name = kName,
                         .version = 0,
                         .decomposition = decomposition(function, named, op),
                         .identity = std::string(*form)};
      block.ops.push_back(std::move(named));
    }
  }

  static Op transposed(ir::Function& function, ValueId operand, const Op& product) {
    ir::Type type = function.types[operand];
    const ir::Dims order = type.rank() == 2 ? ir::Dims{1, 0} : ir::Dims{0, 2, 1};
    std::swap(type.shape.back(), type.shape[type.shape.size() - 2]);
    return {.name = "stablehlo.transpose",
            .operands = {operand},
            .results = {function.add_value(std::move(type))},
            .attributes = {{"permutation", ir::dense_array(order)}},
            .origin = product.origin,
            .location = product.location};
  }

  const std::string& decomposition(const ir::Function& function, const Op& named,
                                   const Op& product) {
    ir::Function made;
    for (const ValueId operand : named.operands)
      made.body.arguments.push_back(made.add_value(function.types[operand]));
    Op& plain = made.body.ops.emplace_back(
        Op{.name = product.name,
           .operands = made.body.arguments,
           .results = {made.add_value(function.types[product.results[0]])},
           .attributes = product.attributes});
    set_form(plain, kForms[0], made.types[0].rank());
    const std::string key =
        to_string(made.types[0]) + to_string(made.types[1]) + to_string(plain.attributes);
    if (named.results != product.results) {
      made.body.ops.push_back({.name = "stablehlo.convert",
                               .operands = plain.results,
                               .results = {made.add_value(function.types[named.results[0]])}});
    }
    made.body.results = made.body.ops.back().results;
    std::string& name = names_[key];
    if (name.empty()) name = parsed_.add_decomposition(std::move(made), "composite.mm.impl");
    return name;
  }

  ParsedModule& parsed_;
  std::map<std::string, std::string> names_;
};

/// `transposed` has the operand of each transpose. Adds to `spare` those that may now be dead.
void unname(const ir::Module& module, ir::Function& function, ir::Block& block,
            const std::map<ValueId, ValueId>& transposed, std::set<ValueId>& spare) {
  for (Op& op : std::exchange(block.ops, {})) {
    if (!op.composite || op.composite->name != kName || op.composite->identity.empty()) {
      block.ops.push_back(std::move(op));
      continue;
    }
    const ir::Function& body = *module.find(op.composite->decomposition);
    std::string form = op.composite->identity;
    for (size_t side = 0; side < 2; ++side) {
      const auto found = transposed.find(op.operands[side]);
      if (found == transposed.end()) form[side] = 'p';
      if (form[side] == 'p') continue;
      spare.insert(std::exchange(op.operands[side], found->second));
    }
    std::vector<ValueId> operands = op.operands;
    for (Op each : body.body.ops) {
      if (each.operands.size() == 2) set_form(each, form, body.types[0].rank());
      each.operands = operands;
      each.results = each.results == body.body.results
                         ? op.results
                         : std::vector{function.add_value(body.types[each.results[0]])};
      each.origin = op.origin;
      each.location = op.location;
      operands = each.results;
      block.ops.push_back(std::move(each));
    }
  }
}

}  // namespace

void name_products(ParsedModule& parsed) {
  Namer namer(parsed);
  for (ir::Function* function : parsed.entries()) namer.run(*function);
}

void unname_products(ParsedModule& parsed) {
  for (ir::Function* function : parsed.entries()) {
    std::map<ValueId, ValueId> transposed;
    for_each_op(function->body, [&](const Op& op) {
      if (op.name == "stablehlo.transpose") transposed[op.results[0]] = op.operands[0];
    });
    std::set<ValueId> spare;
    for_each_op(function->body, [&](Op& op) {
      for (ir::Block& region : op.regions)
        unname(parsed.module, *function, region, transposed, spare);
    });
    unname(parsed.module, *function, function->body, transposed, spare);
    remove_dead_ops(*function, [&](const Op& op) {
      return op.results.size() == 1 && spare.contains(op.results[0]);
    });
  }
  parsed.drop_unused();
}

}  // namespace wholeop::compiler
