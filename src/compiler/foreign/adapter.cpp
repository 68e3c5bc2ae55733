#include "compiler/foreign/adapter.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "compiler/lower/clean_up.h"
#include "ir/stablehlo.h"
#include "ops/context.h"

namespace wholeop::compiler {
namespace {

using ir::Value;
using ir::Values;

Value adapted(Value x, const Port& port) {
  if (port.permutation) x = transpose(x, *port.permutation);
  if (port.shape) x = reshape(x, *port.shape);
  if (port.dtype) x = convert(x, *port.dtype);
  if (port.copies == 0) return x;
  ir::Shape shape = x.shape();
  shape.push_back(port.copies);
  return broadcast_in_dim(x, shape, ir::dims_between(0, x.rank()));
}

Value restored(Value x, const Port& port, const ir::Type& type) {
  if (port.copies > 0) x = narrow(x, x.rank() - 1, 0, 1);
  x = reshape(convert(x, type.dtype),
              port.permutation ? ir::pick(type.shape, *port.permutation) : type.shape);
  return port.permutation ? transpose(x, ir::inverse(*port.permutation)) : x;
}

Value filled(ir::Builder& builder, const Fill& fill) {
  if (fill.kind != Fill::Kind::CausalMask)
    return constant(builder, fill.type, fill.kind == Fill::Kind::Ones ? 1.0 : 0.0);
  const ir::Type places{ir::DType::I32, fill.type.shape};
  return select(
      iota(builder, places, places.rank() - 1) <= iota(builder, places, places.rank() - 2),
      constant(builder, fill.type, 0.0), -std::numeric_limits<double>::infinity());
}

Value rebuilt(ir::Builder& builder, const Constant& constant) {
  Values last;
  for (const auto& [op, type] : constant) last = {builder.emit(op.name, last, type, op.attributes)};
  return last.at(0);
}

class Adapter {
 public:
  Adapter(ParsedModule& parsed, const ir::Composite& ours, const Site& site, const Adaptation& to)
      : parsed_(parsed),
        ours_(ours),
        signature_(site.signature),
        constants_(site.constants),
        to_(to) {}

  /// Gives its name.
  std::string build() {
    ir::Builder builder(scratch_);
    Values own;
    for (const ir::Type& type : signature_.operands) own.push_back(builder.add_argument(type));
    Values all = own;
    for (const Fill& fill : to_.fills) all.push_back(filled(builder, fill));
    Values operands;
    for (const Port& port : to_.operands) operands.push_back(adapted(all.at(port.index), port));

    const Values theirs = builder.composite(to_.composite, operands, result_types(),
                                            [&](ir::Builder& inner, const Values& given) {
                                              return decomposition(inner, given, types_of(all));
                                            });
    Values results(signature_.results.size());
    for (size_t i = 0; i < theirs.size(); ++i) {
      const Port& port = to_.results[i];
      results.at(port.index) = restored(theirs[i], port, signature_.results[port.index]);
    }
    add_other_results(builder, own, results);
    builder.set_results(results);
    return adopt(scratch_.main, "adapter");
  }

 private:
  [[nodiscard]] std::vector<ir::Type> result_types() const {
    ir::Module unused;
    ir::Builder builder(unused);
    Values results;
    for (const Port& port : to_.results)
      results.push_back(adapted(builder.add_argument(signature_.results.at(port.index)), port));
    return types_of(results);
  }

  Values decomposition(ir::Builder& builder, const Values& given,
                       const std::vector<ir::Type>& types) {
    Values operands(types.size());
    for (size_t i = 0; i < given.size(); ++i) {
      const Port& port = to_.operands[i];
      operands[port.index] = restored(given[i], port, types[port.index]);
    }
    for (const size_t place : to_.folded) operands.at(place) = rebuilt(builder, constants_[place]);
    std::vector<size_t> wanted(to_.results.size());
    std::ranges::transform(to_.results, wanted.begin(), &Port::index);
    Values results = to_.fills.empty() ? call_ours(builder, operands, wanted)
                                       : from_catalogue(builder, operands, wanted);
    for (size_t i = 0; i < results.size(); ++i) results[i] = adapted(results[i], to_.results[i]);
    return results;
  }

  void add_other_results(ir::Builder& builder, const Values& operands, Values& results) {
    std::vector<size_t> wanted;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].builder != nullptr) continue;
      if (std::ranges::count(signature_.unread_results, static_cast<std::int64_t>(i)) == 0) {
        wanted.push_back(i);
      } else {
        results[i] = builder.emit(kUnread, {}, signature_.results[i]);
      }
    }
    if (wanted.empty()) return;
    const Values found = call_ours(builder, operands, wanted);
    for (size_t i = 0; i < wanted.size(); ++i) results[wanted[i]] = found[i];
  }

  /// The part of the module's own decomposition that gives these results.
  Values call_ours(ir::Builder& builder, const Values& operands,
                   const std::vector<size_t>& wanted) {
    ir::Function part = *parsed_.module.find(ours_.decomposition);
    std::vector<ir::ValueId> results;
    results.reserve(wanted.size());
    for (const size_t index : wanted) results.push_back(part.body.results[index]);
    part.body.results = results;
    remove_dead_ops(part, [](const ir::Op& op) {
      return !op.results.empty() && find(op.attributes, "has_side_effect") == nullptr;
    });
    const std::vector<ir::Type> types = part.types_of(results);
    return builder.emit_many("part", operands, types,
                             {{"function", parsed_.add_decomposition(std::move(part), "part")}});
  }

  Values from_catalogue(ir::Builder& builder, const Values& operands,
                        const std::vector<size_t>& wanted) const {
    ops::Call call{.entry = &ops::entry(bare_name(ours_.name))};
    const bool has_causal_mask =
        std::ranges::count(to_.fills, Fill::Kind::CausalMask, &Fill::kind) > 0;
    for (const auto& [name, value] : ours_.attributes) {
      if (name == "operand_names" || name == "result_names") continue;
      call.attributes.push_back({name, name == "is_causal" && has_causal_mask ? false : value});
    }
    for (size_t i = 0; i < operands.size(); ++i)
      call.operands.push_back({to_.operand_names.at(i), operands[i].type()});
    for (size_t i = 0; i < signature_.results.size(); ++i)
      call.results.push_back({i, signature_.results[i]});
    const Values all = ops::Context(builder, call, operands).lower();
    Values results;
    for (const size_t index : wanted) results.push_back(all[index]);
    return results;
  }

  /// Moves a function, and those that it needs, into the parsed module.
  std::string adopt(ir::Function function, const std::string& name) {
    remove_dead_ops(function, [](const ir::Op&) { return true; });
    for (ir::Op& op : function.body.ops) {
      if (op.composite) {
        const std::string inner = op.composite->decomposition;
        op.composite->decomposition = adopt(scratch_.decompositions.at(inner), inner);
      } else if (op.name == "stablehlo.part") {
        op.name = "stablehlo.composite";
        op.composite = {.name = kInlined,
                        .decomposition = op.attributes[0].value.as<std::string>()};
        op.attributes.clear();
      }
    }
    return parsed_.add_decomposition(std::move(function), name);
  }

  ParsedModule& parsed_;
  const ir::Composite& ours_;
  const ir::Signature& signature_;
  const std::vector<Constant>& constants_;
  const Adaptation& to_;
  ir::Module scratch_;
};

}  // namespace

std::string add_adapter(ParsedModule& parsed, const ir::Composite& ours, const Site& site,
                        const Adaptation& to) {
  return Adapter(parsed, ours, site, to).build();
}

}  // namespace wholeop::compiler
