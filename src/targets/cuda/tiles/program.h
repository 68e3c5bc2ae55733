// Kernels of our own, which XLA compiles with Triton.
//
// A program runs once at each point of a grid, and works on tiles: values of up to two dimensions,
// each a power of two long. It is written with the elementwise ops, reductions and transposes of
// ir/stablehlo.h, so it can share formulas with the catalogue.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ir/stablehlo.h"

namespace wholeop::cuda {

constexpr std::int64_t tiles_in(std::int64_t size, std::int64_t tile) {
  return (size + tile - 1) / tile;
}

/// Where a tile lies along one dimension of an array: at one int32 place, or at `size` of them.
struct Span {
  Span(ir::Value place) : start(place) {}
  /// Without an `end` it ends with the array, and `start` must be a multiple of `size`.
  Span(ir::Value start, std::int64_t size, ir::Value end = {})
      : start(start), size(size), end(end) {}

  /// As the first or the second dimension of a matrix. Otherwise it is that of a vector.
  [[nodiscard]] Span down() const { return along(0); }
  [[nodiscard]] Span across() const { return along(1); }
  /// A vector with an element for each place, shaped to broadcast in this span's direction.
  [[nodiscard]] ir::Value shaped(ir::Value vector) const;
  /// `0, 1, ...`, as a vector.
  [[nodiscard]] ir::Value steps() const;
  [[nodiscard]] ir::Value places() const { return shaped(start + steps()); }

  ir::Value start;
  std::int64_t size = 0;
  ir::Value end;
  std::int64_t axis = -1;

 private:
  [[nodiscard]] Span along(std::int64_t given) const {
    Span turned = *this;
    turned.axis = given;
    return turned;
  }
};

/// An operand or a result of a program, in row-major order.
struct Array {
  /// What lies beyond a span's end reads as zero, and is not written.
  [[nodiscard]] ir::Value load(const std::vector<Span>& spans) const;
  /// The tile is converted to the array's type.
  void store(const std::vector<Span>& spans, ir::Value tile) const;

  ir::Builder* builder = nullptr;
  std::int64_t number = 0;
  ir::Type type;
};

struct Launch {
  /// Of a grid's second and third dimension.
  static constexpr std::int64_t kMostPoints = 65'535;
  /// The most elements between the first and the last of a tile.
  static constexpr std::int64_t kFarthest = 0x7FFF'FFFF;

  std::array<std::int64_t, 3> grid;
  int warps;
  /// How many turns of a loop have their loads under way at once.
  int stages;
};

class TileProgram {
 public:
  using Turn = std::function<ir::Values(ir::Value index, const ir::Values& state)>;

  explicit TileProgram(std::string name) : name_(std::move(name)) {}
  TileProgram(const TileProgram&) = delete;
  TileProgram(TileProgram&&) = delete;
  TileProgram& operator=(const TileProgram&) = delete;
  TileProgram& operator=(TileProgram&&) = delete;
  ~TileProgram() = default;

  /// `operand` is a value of the function that will launch the program. It may not hold bools.
  Array reads(ir::Value operand);
  Array writes(const ir::Type& result);

  /// This point's int32 place along a dimension of the grid.
  ir::Value place(std::int64_t dim);
  ir::Value integer(std::int64_t number);
  ir::Value zeros(const ir::Shape& shape);
  /// `state = turn(i, state)` from `first` up to `end`. The turn may use values from outside.
  ir::Values repeat(ir::Value first, ir::Value end, const ir::Values& state, const Turn& turn);

  /// Gives the results, in the order in which they were asked for.
  [[nodiscard]] ir::Values launch(const Launch& launch) const;

 private:
  std::string name_;
  ir::Module module_;
  ir::Builder builder_{module_};
  ir::Values operands_;
  std::vector<ir::Type> results_;
};

/// These two are for float32. The first gives 0 for a denormal result. The second's error is 1e-7
/// however small its result.
ir::Value quick_exp(ir::Value x);
ir::Value quick_tanh(ir::Value x);

/// `sums + a @ b`, for float32 sums. Each side is at least 16 long.
ir::Value add_product(ir::Value sums, ir::Value a, ir::Value b,
                      ir::Precision precision = ir::Precision::Highest);

}  // namespace wholeop::cuda
