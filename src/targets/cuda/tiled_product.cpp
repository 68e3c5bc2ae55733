#include "targets/cuda/tiled_product.h"

#include <utility>

namespace wholeop::cuda {
namespace {

using std::string;
using std::to_string;

string tensor(const ir::Shape& shape, const string& element) {
  string text = "tensor<";
  for (const std::int64_t size : shape) text += to_string(size) + 'x';
  return text + element + '>';
}

/// Writes Triton's IR. Each function gives the name of its result.
class Writer {
 public:
  /// `size` consecutive indices along one side of a tile, of which those below `end` exist.
  struct Side {
    string start;
    string end;
    std::int64_t size;
    std::int64_t stride;
  };

  struct Tile {
    string pointers;
    string exists;
    ir::Shape shape;
  };

  explicit Writer(ir::DType dtype)
      : element_(ir::name(dtype)), pointer_("!tt.ptr<" + element_ + '>') {}

  void line(const string& text) { text_ += text + '\n'; }
  string value(const string& text) {
    string name = '%' + to_string(count_++);
    line(name + " = " + text);
    return name;
  }
  string integer(std::int64_t number) {
    return value("arith.constant " + to_string(number) + " : i32");
  }
  string arithmetic(const string& op, const string& a, const string& b,
                    const string& type = "i32") {
    return value("arith." + op + ' ' + a + ", " + b + " : " + type);
  }
  string times(const string& a, std::int64_t b) { return arithmetic("muli", a, integer(b)); }

  string entry(const string& row, std::int64_t width, std::int64_t column) {
    const string place = arithmetic("addi", times(row, width), integer(column));
    return value("tt.load " + value("tt.addptr %table, " + place + " : !tt.ptr<i32>, i32") +
                 " : !tt.ptr<i32>");
  }

  /// A stack may have more elements than an int32 counts.
  string matrix(const string& stack, const string& group, std::int64_t elements) {
    const string size = value("arith.constant " + to_string(elements) + " : i64");
    const string offset =
        arithmetic("muli", value("arith.extsi " + group + " : i32 to i64"), size, "i64");
    return value("tt.addptr " + stack + ", " + offset + " : " + pointer_ + ", i64");
  }

  Tile tile(const string& base, const Side& down, const Side& across) {
    const ir::Shape shape{down.size, across.size};
    const auto [row_offsets, has_row] = spread(down, shape, 1);
    const auto [column_offsets, has_column] = spread(across, shape, 0);
    const string offsets = arithmetic("addi", row_offsets, column_offsets, tensor(shape, "i32"));
    return {value("tt.addptr " + splat(base, shape, pointer_) + ", " + offsets + " : " +
                  tensor(shape, pointer_) + ", " + tensor(shape, "i32")),
            arithmetic("andi", has_row, has_column, tensor(shape, "i1")), shape};
  }

  string zeros(const ir::Shape& shape, const string& element) {
    return value("arith.constant dense<0.0> : " + tensor(shape, element));
  }
  string load(const Tile& tile) {
    return value("tt.load " + tile.pointers + ", " + tile.exists + ", " +
                 zeros(tile.shape, element_) + " : " + tensor(tile.shape, pointer_));
  }
  void store(const Tile& tile, const string& sums) {
    const string rounded = value("arith.truncf " + sums + " : " + tensor(tile.shape, "f32") +
                                 " to " + tensor(tile.shape, element_));
    line("tt.store " + tile.pointers + ", " + rounded + ", " + tile.exists + " : " +
         tensor(tile.shape, pointer_));
  }

  [[nodiscard]] const string& element() const { return element_; }
  [[nodiscard]] const string& text() const { return text_; }

 private:
  string splat(const string& scalar, const ir::Shape& shape, const string& type = "i32") {
    return value("tt.splat " + scalar + " : " + type + " -> " + tensor(shape, type));
  }

  /// The offsets of one side, and which exist, repeated along the `other` dimension.
  std::pair<string, string> spread(const Side& side, const ir::Shape& shape, std::size_t other) {
    const ir::Shape flat{side.size};
    ir::Shape thin = shape;
    thin[other] = 1;
    const auto repeated = [&](const string& x, const string& type) {
      const string expanded =
          value("tt.expand_dims " + x + " {axis = " + to_string(other) +
                " : i32} : " + tensor(flat, type) + " -> " + tensor(thin, type));
      return value("tt.broadcast " + expanded + " : " + tensor(thin, type) + " -> " +
                   tensor(shape, type));
    };
    const string vector = tensor(flat, "i32");
    const string range = value("tt.make_range {start = 0 : i32, end = " + to_string(side.size) +
                               " : i32} : " + vector);
    const string places = arithmetic("addi", splat(side.start, flat), range, vector);
    return {repeated(arithmetic("muli", places, splat(integer(side.stride), flat), vector), "i32"),
            repeated(arithmetic("cmpi slt,", places, splat(side.end, flat), vector), "i1")};
  }

  string element_;
  string pointer_;
  string text_;
  int count_ = 0;
};

}  // namespace

// Triton loads whole vectors only along a side whose bounds it knows to be aligned. So the side
// that the table does not split has constant bounds.
string TiledProduct::text() const {
  Writer w(dtype);
  const string aligned = "> {tt.divisibility = 16 : i32}";
  const string matrix = ": !tt.ptr<" + w.element() + aligned;
  w.line(string("module { tt.func public @") + kName + "(%left" + matrix + ", %right" + matrix +
         ", %table: !tt.ptr<i32" + aligned + ", %result" + matrix + ") {");
  const string first_column = w.times(w.value("tt.get_program_id x : i32"), kTile);
  const string y = w.value("tt.get_program_id y : i32");
  const string group = splits_terms ? w.value("tt.get_program_id z : i32") : w.entry(y, 4, 3);
  const string first_row = splits_terms ? w.times(y, kTile) : w.entry(y, 4, 0);
  const string row_end = splits_terms ? w.integer(rows) : w.entry(y, 4, 1);
  const string first_term = splits_terms ? w.entry(group, 2, 0) : w.integer(0);
  const string loop_end = splits_terms ? w.entry(group, 2, 1) : w.entry(y, 4, 2);
  const string term_end = splits_terms ? loop_end : w.integer(terms);
  const string column_end = w.integer(columns);
  const string right = splits_terms ? "%right" : w.matrix("%right", group, terms * columns);
  const string result = splits_terms ? w.matrix("%result", group, rows * columns) : "%result";

  const string sums = tensor({kTile, kTile}, "f32");
  const string start = w.zeros({kTile, kTile}, "f32");
  const string step = w.integer(kTermsAtOnce);
  const string total =
      w.value("scf.for %term = " + first_term + " to " + loop_end + " step " + step +
              " iter_args(%sums = " + start + ") -> (" + sums + ") : i32 {");
  const string a =
      w.load(w.tile("%left", {first_row, row_end, kTile, is_left_transposed ? 1 : terms},
                    {"%term", term_end, kTermsAtOnce, is_left_transposed ? rows : 1}));
  const string b =
      w.load(w.tile(right, {"%term", term_end, kTermsAtOnce, is_right_transposed ? 1 : columns},
                    {first_column, column_end, kTile, is_right_transposed ? terms : 1}));
  const string next = w.value("tt.dot " + a + ", " + b + ", %sums, inputPrecision = tf32 : " +
                              tensor({kTile, kTermsAtOnce}, w.element()) + " * " +
                              tensor({kTermsAtOnce, kTile}, w.element()) + " -> " + sums);
  w.line("scf.yield " + next + " : " + sums + "\n}");
  w.store(
      w.tile(result, {first_row, row_end, kTile, columns}, {first_column, column_end, kTile, 1}),
      total);
  w.line("tt.return\n} }");
  return w.text();
}

}  // namespace wholeop::cuda
