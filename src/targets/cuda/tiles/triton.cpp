#include "targets/cuda/tiles/triton.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <stdexcept>

namespace wholeop::cuda {
namespace {

using ir::DType;
using ir::Op;
using ir::Shape;
using ir::ValueId;
using std::string;
using std::to_string;

/// Triton's integers have no sign.
string element(DType dtype) { return string(ir::name(dtype).substr(is_unsigned(dtype) ? 1 : 0)); }

string tensor(const Shape& shape, const string& element) {
  string text;
  for (const std::int64_t size : shape) text += to_string(size) + 'x';
  return shape.empty() ? element : "tensor<" + text + element + '>';
}

string text_of(const ir::Type& type) { return tensor(type.shape, element(type.dtype)); }
string pointer(DType dtype) { return "!tt.ptr<" + element(dtype) + '>'; }

string array_name(std::int64_t number) {
  return number < 0 ? "%result" + to_string(-1 - number) : "%operand" + to_string(number);
}

/// Of floats, of signed integers and of unsigned ones.
using Spellings = std::array<const char*, 3>;

const char* spelling(const Spellings& spellings, DType dtype) {
  if (is_float(dtype)) return spellings[0];
  return spellings.at(is_unsigned(dtype) ? 2 : 1);
}

const std::map<string, Spellings>& elementwise() {
  static const std::map<string, Spellings> kAll{
      {"stablehlo.add", {"arith.addf", "arith.addi", "arith.addi"}},
      {"stablehlo.subtract", {"arith.subf", "arith.subi", "arith.subi"}},
      {"stablehlo.multiply", {"arith.mulf", "arith.muli", "arith.muli"}},
      {"stablehlo.divide", {"arith.divf", "arith.divsi", "arith.divui"}},
      {"stablehlo.maximum", {"arith.maximumf", "arith.maxsi", "arith.maxui"}},
      {"stablehlo.and", {nullptr, "arith.andi", "arith.andi"}},
      {"stablehlo.or", {nullptr, "arith.ori", "arith.ori"}},
      {"stablehlo.xor", {nullptr, "arith.xori", "arith.xori"}},
      {"stablehlo.shift_right_logical", {nullptr, "arith.shrui", "arith.shrui"}},
      {"stablehlo.log", {"math.log", nullptr, nullptr}}};
  return kAll;
}

class Writer {
 public:
  explicit Writer(const ir::Function& function) : function_(function) {}

  void write(const ir::Block& block) {
    for (const Op& op : block.ops) write(op);
  }

  string text;

 private:
  [[nodiscard]] string name(ValueId value) const {
    const auto found = aliases_.find(value);
    return found != aliases_.end() ? found->second : "%v" + to_string(value);
  }
  [[nodiscard]] const ir::Type& type(ValueId value) const { return function_.types[value]; }
  [[nodiscard]] string names(const std::vector<ValueId>& values) const {
    string list;
    for (const ValueId value : values) list += (list.empty() ? "" : ", ") + name(value);
    return list;
  }
  [[nodiscard]] string types(const std::vector<ValueId>& values) const {
    string list;
    for (const ValueId value : values) list += (list.empty() ? "" : ", ") + text_of(type(value));
    return list;
  }

  string line(const string& spelled) {
    string result = '%' + to_string(count_++);
    text += result + " = " + spelled + '\n';
    return result;
  }

  void write(const Op& op) {
    if (op.name == "scf.for") {
      open_loop(op);
    } else if (op.name == "scf.yield") {
      close_loop(op);
    } else if (op.name == "tt.store") {
      const auto [pointers, kind] = address(op, 1, type(op.operands[0]));
      const string exists = op.operands.size() > 3 ? ", " + name(op.operands[3]) : "";
      text += "tt.store " + pointers + ", " + name(op.operands[0]) + exists + " : " + kind + '\n';
    } else {
      aliases_[op.results.at(0)] = value_of(op, type(op.results[0]));
    }
  }

  string value_of(const Op& op, const ir::Type& result) {
    const string kind = " : " + text_of(result);
    const auto integer = [&](const char* key) {
      return get(op.attributes, key).as<std::int64_t>();
    };
    if (const auto found = elementwise().find(op.name); found != elementwise().end()) {
      if (const char* const spelled = spelling(found->second, result.dtype))
        return line(spelled + (' ' + names(op.operands)) + kind);
    }
    if (op.name == "stablehlo.constant") {
      const string& given = get(op.attributes, "value").as<ir::Verbatim>().text;
      const size_t first = given.find('<') + 1;
      return line("arith.constant " + given.substr(first, given.find('>') - first) +
                  (result.dtype == DType::Bool ? "" : kind));
    }
    if (op.name == "stablehlo.iota" && result.rank() == 1)
      return line("tt.make_range {start = 0 : i32, end = " + to_string(result.shape[0]) +
                  " : i32}" + kind);
    if (op.name == "tt.get_program_id")
      return line("tt.get_program_id " + string(1, "xyz"[integer("axis")]) + kind);
    if (op.name == "tt.load") return load(op, result);

    const ValueId x = op.operands.at(0);
    const string from = " : " + text_of(type(x));
    // Triton's own keeps denormal results, which takes three more instructions.
    if (op.name == "tt.exp2")
      return line(
          R"(tt.elementwise_inline_asm "ex2.approx.ftz.f32 $0, $1;" {constraints = "=f,f", )"
          "packed_element = 1 : i32, pure = true} " +
          name(x) + from + " -> " + text_of(result));
    if (op.name == "stablehlo.compare") return compare(op);
    if (op.name == "stablehlo.convert") return convert(x, result);
    if (op.name == "stablehlo.reduce") return reduce(op, result);
    if (op.name == "stablehlo.select")
      return line("arith.select " + names(op.operands) + from + ", " + text_of(result));
    if (op.name == "stablehlo.transpose")
      return line("tt.trans " + name(x) + " {order = array<i32: 1, 0>}" + from + " -> " +
                  text_of(result));
    if (op.name == "stablehlo.reshape") return spread(x, result, result.shape.at(0) == 1 ? 1 : 0);
    if (op.name == "stablehlo.broadcast_in_dim") {
      const auto& dims = get(op.attributes, "broadcast_dimensions").as<ir::DenseArray>().values;
      return spread(x, result, dims.empty() ? 0 : dims[0]);
    }
    if (op.name == "tt.dot")
      return line("tt.dot " + names(op.operands) +
                  ", inputPrecision = " + get(op.attributes, "precision").as<string>() + from +
                  " * " + text_of(type(op.operands[1])) + " -> " + text_of(result));
    throw std::logic_error("a tile program cannot have " + op.name + " of " + text_of(result));
  }

  /// A vector becomes the result's dimension `dim`.
  string spread(ValueId x, const ir::Type& result, std::int64_t dim) {
    string value = name(x);
    ir::Type now = type(x);
    const auto change = [&](const string& spelled, const Shape& shape) {
      const string from = text_of(now);
      now.shape = shape;
      value = line(spelled + " : " + from + " -> " + text_of(now));
    };
    if (now.rank() == 0) change("tt.splat " + value, result.shape);
    if (now.rank() < result.rank()) {
      Shape thin{1, 1};
      thin[dim] = now.shape[0];
      change("tt.expand_dims " + value + " {axis = " + to_string(1 - dim) + " : i32}", thin);
    }
    if (now != result) change("tt.broadcast " + value, result.shape);
    return value;
  }

  string compare(const Op& op) {
    const ir::Type& given = type(op.operands[0]);
    const string& direction = get(op.attributes, "comparison_direction").as<ir::Verbatim>().text;
    string test = direction.substr(direction.size() - 3, 2);
    std::ranges::transform(test, test.begin(), [](unsigned char c) { return std::tolower(c); });
    Spellings prefixes{"cmpf o", "cmpi s", "cmpi u"};
    if (test == "eq") prefixes = {"cmpf o", "cmpi ", "cmpi "};
    if (test == "ne") prefixes = {"cmpf u", "cmpi ", "cmpi "};
    return line("arith." + (spelling(prefixes, given.dtype) + test) + ", " + names(op.operands) +
                " : " + text_of(given));
  }

  /// Between floats, or between integers.
  string convert(ValueId x, const ir::Type& result) {
    const DType from = type(x).dtype;
    if (element(from) == element(result.dtype)) return name(x);
    const Spellings spellings = byte_width(result.dtype) < byte_width(from)
                                    ? Spellings{"truncf ", "trunci ", "trunci "}
                                    : Spellings{"extf ", "extsi ", "extui "};
    return line("arith." + (spelling(spellings, from) + name(x)) + " : " + text_of(type(x)) +
                " to " + text_of(result));
  }

  string reduce(const Op& op, const ir::Type& result) {
    const ir::Block& combiner = op.regions.at(0);
    const std::int64_t axis = get(op.attributes, "dimensions").as<ir::DenseArray>().values.at(0);
    const string scalar = element(result.dtype);
    string reduced =
        line("\"tt.reduce\"(" + name(op.operands[0]) + ") <{axis = " + to_string(axis) +
             " : i32}> ({ ^bb0(" + name(combiner.arguments[0]) + ": " + scalar + ", " +
             name(combiner.arguments[1]) + ": " + scalar + "):");
    write(combiner);
    text += "tt.reduce.return " + name(combiner.results[0]) + " : " + scalar + " }) : (" +
            text_of(type(op.operands[0])) + ") -> " + text_of(result) + '\n';
    return reduced;
  }

  /// The pointers and their type, from the operands that start at `first`.
  std::pair<string, string> address(const Op& op, size_t first, const ir::Type& tile) {
    const string scalar = pointer(tile.dtype);
    string kind = tensor(tile.shape, scalar);
    string base = line("tt.addptr " + array_name(get(op.attributes, "array").as<std::int64_t>()) +
                       ", " + name(op.operands[first]) + " : " + scalar + ", i64");
    if (tile.rank() == 0) return {base, kind};
    const string all = line("tt.splat " + base + " : " + scalar + " -> " + kind);
    return {line("tt.addptr " + all + ", " + name(op.operands[first + 1]) + " : " + kind + ", " +
                 tensor(tile.shape, "i32")),
            kind};
  }

  string load(const Op& op, const ir::Type& tile) {
    const auto [pointers, kind] = address(op, 0, tile);
    if (op.operands.size() == 2) return line("tt.load " + pointers + " : " + kind);
    const string zeros = line(string("arith.constant dense<") +
                              (is_float(tile.dtype) ? "0.0" : "0") + "> : " + text_of(tile));
    return line("tt.load " + pointers + ", " + name(op.operands[2]) + ", " + zeros + " : " + kind);
  }

  void open_loop(const Op& op) {
    const std::vector<ValueId> state(op.results.begin() + 1, op.results.end());
    string starts;
    for (size_t i = 0; i < state.size(); ++i)
      starts += (i == 0 ? "" : ", ") + name(state[i]) + " = " + name(op.operands[i + 2]);
    const string one = line("arith.constant 1 : i32");
    loops_.push_back('%' + to_string(count_++));
    text += loops_.back() + ':' + to_string(state.size()) + " = scf.for " + name(op.results[0]) +
            " = " + name(op.operands[1]) + " to " + name(op.operands[0]) + " step " + one +
            " iter_args(" + starts + ") -> (" + types(state) + ") : i32 {\n";
  }

  void close_loop(const Op& op) {
    text += "scf.yield " + names(op.operands) + " : " + types(op.operands) + "\n}\n";
    for (size_t i = 0; i < op.results.size(); ++i)
      aliases_[op.results[i]] = loops_.back() + '#' + to_string(i);
    loops_.pop_back();
  }

  const ir::Function& function_;
  std::map<ValueId, string> aliases_;
  std::vector<string> loops_;
  int count_ = 0;
};

}  // namespace

string triton_text(const string& name, const ir::Function& function,
                   const std::vector<ir::Type>& operands, const std::vector<ir::Type>& results) {
  string arguments;
  // Triton loads whole vectors only from what it knows to be aligned.
  const auto add = [&](std::int64_t number, const ir::Type& type) {
    arguments += (arguments.empty() ? "" : ", ") + array_name(number) + ": " + pointer(type.dtype) +
                 " {tt.divisibility = 16 : i32}";
  };
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) add(i, operands[i]);
  for (std::int64_t i = 0; i < std::ssize(results); ++i) add(-1 - i, results[i]);
  Writer writer(function);
  writer.write(function.body);
  return "module { tt.func public @" + name + '(' + arguments + ") {\n" + writer.text +
         "tt.return\n} }";
}

}  // namespace wholeop::cuda
