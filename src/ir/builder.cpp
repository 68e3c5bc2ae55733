#include "ir/builder.h"

#include <stdexcept>
#include <utility>

namespace wholeop::ir {
namespace {

std::vector<ValueId> ids_of(const Values& values, const Builder* owner) {
  std::vector<ValueId> ids;
  ids.reserve(values.size());
  for (const Value& value : values) {
    if (value.builder != owner) throw std::logic_error("a value is used outside its own block");
    ids.push_back(value.id);
  }
  return ids;
}

}  // namespace

Type Value::type() const { return builder->type(id); }
DType Value::dtype() const { return builder->type(id).dtype; }
Shape Value::shape() const { return builder->type(id).shape; }
std::int64_t Value::rank() const { return builder->type(id).rank(); }
std::int64_t Value::elements() const { return builder->type(id).elements(); }
std::int64_t Value::size(std::int64_t dim) const {
  return builder->type(id).shape.at(dim < 0 ? dim + rank() : dim);
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

Builder::Builder(Module& module, const Mesh* mesh)
    : module_(&module),
      mesh_(mesh),
      function_(&module.main),
      block_(&module.main.body),
      signatures_(std::make_shared<Signatures>()) {}

Builder::Builder(const Builder& outer, Function& function, Block& block)
    : precision(outer.precision),
      relaxes_convolutions(outer.relaxes_convolutions),
      module_(outer.module_),
      mesh_(outer.mesh_),
      function_(&function),
      block_(&block),
      signatures_(outer.signatures_) {}

Value Builder::add_argument(Type type) {
  block_->arguments.push_back(function_->add_value(std::move(type)));
  return {this, block_->arguments.back()};
}

void Builder::set_results(const Values& results) { block_->results = ids_of(results, this); }

Value Builder::emit(const std::string& name, const Values& operands, Type result,
                    Attributes attributes, std::vector<Block> regions) {
  return emit_many(name, operands, {std::move(result)}, std::move(attributes), std::move(regions))
      .front();
}

Values Builder::emit_many(const std::string& name, const Values& operands,
                          const std::vector<Type>& results, Attributes attributes,
                          std::vector<Block> regions) {
  Op op{.name = name.find('.') == std::string::npos ? "stablehlo." + name : name,
        .attributes = std::move(attributes),
        .regions = std::move(regions)};
  return append(std::move(op), operands, results);
}

Block Builder::region(const std::vector<Type>& arguments, const Body& body) {
  Block block;
  Builder(*this, *function_, block).build(arguments, body);
  return block;
}

Values Builder::composite(Composite composite, const Values& operands,
                          const std::vector<Type>& results, const Body& body) {
  const std::vector<Type> arguments = types_of(operands);
  std::string signature = quote(composite.name) + to_string(composite.attributes);
  for (const Type& type : arguments) signature += to_string(type);
  signature += quote(composite.identity) + "->";
  for (const Type& type : results) signature += to_string(type);

  std::string& name = (*signatures_)[signature];
  if (name.empty()) {
    name = composite.name + ".impl";
    for (int suffix = 1; module_->decompositions.contains(name); ++suffix) {
      name = composite.name + ".impl_" + std::to_string(suffix);
    }
    Function& function = module_->decompositions[name];
    function.name = name;
    Builder(*this, function, function.body).build(arguments, body);
  }
  composite.decomposition = name;
  return append({.name = "stablehlo.composite", .composite = std::move(composite)}, operands,
                results);
}

const Op* Builder::producer(Value value, std::string_view name) const {
  const auto found = producers_.find(value.id);
  if (found == producers_.end()) return nullptr;
  const Op& op = block_->ops[found->second];
  return op.name == name ? &op : nullptr;
}

void Builder::build(const std::vector<Type>& arguments, const Body& body) {
  Values values;
  values.reserve(arguments.size());
  for (const Type& type : arguments) values.push_back(add_argument(type));
  set_results(body(*this, values));
}

Values Builder::append(Op op, const Values& operands, const std::vector<Type>& results) {
  op.operands = ids_of(operands, this);
  op.origin = origin_;
  Values values;
  for (const Type& type : results) {
    op.results.push_back(function_->add_value(type));
    producers_[op.results.back()] = block_->ops.size();
    values.push_back({this, op.results.back()});
  }
  block_->ops.push_back(std::move(op));
  return values;
}

}  // namespace wholeop::ir
