// The innermost loops of a product: a tile of sums that stays in registers.
#include <algorithm>
#include <array>
#include <utility>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/amx.h"
#include "targets/cpu/kernels/matrix/block.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {
namespace {

namespace native = simd::native;
using native::Floats;
using native::kLanes;

constexpr int kTileRows = 6;
/// A tile asks for one line of memory in this many steps. More requests would fill the buffers
/// through which its operands come.
constexpr int kStepsPerLine = kLanes == 16 ? 4 : 8;

struct Tile {
  const float* left;
  std::int64_t left_stride;
  std::int64_t left_step;
  const float* right;
  std::int64_t right_stride;
  std::int64_t depth;
  Sums sums;
  int last_lanes;  ///< How much of each row's last register counts.
  Lines* ahead;
};

struct Singles {
  static Floats add_product(Floats a, Floats b, Floats sum) {
    return native::multiply_add(a, b, sum);
  }
};

#if defined(WHOLEOP_AVX512)
struct Pairs {
  /// In assembly, so that the compiler is never allowed these instructions elsewhere.
  static Floats add_product(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

/// The compiler would derive a pointer for each row and step from this one, and run out of
/// registers.
template <typename T>
[[gnu::always_inline]] inline void hide(T*& pointer) {
  asm("" : "+r"(pointer));
}

template <typename Words, int Rows, int Registers>
[[gnu::flatten]] void multiply_tile(const Tile& tile) {
  const float* left = tile.left;
  const float* right = tile.right;
  std::int64_t rest = tile.depth;
  const std::int64_t left_step = tile.left_step;
  const std::int64_t left_stride = tile.left_stride;
  const std::int64_t right_stride = tile.right_stride;
  std::array<std::array<Floats, Registers>, Rows> totals;
#pragma GCC unroll 6
  for (auto& row : totals) {
#pragma GCC unroll 4
    for (Floats& total : row) total = Floats{};
  }
  const auto step = [&] {
    std::array<Floats, Registers> columns;
#pragma GCC unroll 4
    for (std::int64_t part = 0; part < Registers; ++part)
      columns[part] = native::load(right + part * kLanes);
#pragma GCC unroll 6
    for (std::int64_t row = 0; row < Rows; ++row) {
      // As bits, since a pair of bfloat16 may look like a signalling NaN, or be out of alignment.
      std::uint32_t word = 0;
      std::memcpy(&word, left + row * left_stride, sizeof word);
      const auto factor = reinterpret_cast<Floats>(native::Bits{} + word);
#pragma GCC unroll 4
      for (int part = 0; part < Registers; ++part) {
        totals[row][part] = Words::add_product(factor, columns[part], totals[row][part]);
      }
    }
    left += left_step;
    right += right_stride;
    hide(left);
    hide(right);
  };

  const float* wanted = tile.sums.data;
  const std::int64_t row_steps = std::min<std::int64_t>(rest / Rows / 2, 16);
  for (int row = tile.sums.are_cached ? Rows : 0; row < Rows; ++row, wanted += tile.sums.stride) {
#pragma GCC unroll 4
    for (int lane = 0; lane < Registers * kLanes; lane += 16) __builtin_prefetch(wanted + lane, 1);
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < row_steps; ++i) step();
    rest -= row_steps;
  }
  if (tile.ahead->count > 0) {
    Lines lines = *tile.ahead;
    const std::int64_t count = std::min(lines.count, rest / kStepsPerLine);
    lines.count -= count;
    rest -= count * kStepsPerLine;
    for (std::int64_t line = 0; line < count; ++line) {
      lines.fetch();
#pragma GCC unroll 4
      for (int i = 0; i < kStepsPerLine; ++i) step();
    }
    *tile.ahead = lines;
  }
#pragma GCC unroll 2
  for (; rest > 0; --rest) step();

  const int last_lanes = tile.last_lanes;
  const auto finish = [&](bool is_whole) {
    const auto for_each_total = [&](auto* first, std::int64_t stride, auto body) {
#pragma GCC unroll 6
      for (std::int64_t row = 0; row < Rows; ++row, first += stride) {
        hide(first);
#pragma GCC unroll 4
        for (std::int64_t part = 0; part < Registers; ++part)
          body(totals[row][part], first + part * kLanes, part + 1 < Registers || is_whole);
      }
    };
    const auto add = [&](Floats& total, const float* place, bool is_full) {
      total += is_full ? native::load(place) : native::load_first(place, last_lanes);
    };
    const Sums& sums = tile.sums;
    if (sums.accumulates) for_each_total(sums.data, sums.stride, add);
    if (sums.bias != nullptr) for_each_total(sums.bias, 0, add);
    if (sums.addend != nullptr) for_each_total(sums.addend, sums.stride, add);
    for_each_total(sums.data, sums.stride, [&](Floats& total, float* place, bool is_full) {
      is_full ? native::store(place, total) : native::store_first(place, last_lanes, total);
    });
  };
  last_lanes < kLanes ? finish(false) : finish(true);
}

template <typename Words>
constexpr auto kBySize = []<int... Size>(std::integer_sequence<int, Size...>) {
  return std::array{&multiply_tile<Words, Size / kTileRegisters + 1, Size % kTileRegisters + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileRegisters>{});

const auto& tiles_of([[maybe_unused]] Unit unit) {
#if defined(WHOLEOP_AVX512)
  if (unit == Unit::Avx512Bfloat16) return kBySize<Pairs>;
#endif
  return kBySize<Singles>;
}

/// `visit(run, tile, row, column, rows)` sets each tile's sums, and calls `run(tile)`.
void for_each_tile(const Left& left, const Right& right, std::int64_t columns, Ahead& ahead,
                   const auto& visit) {
  const auto& by_size = tiles_of(left.unit);
  Tile tile{.left_stride = left.stride, .left_step = left.step, .depth = left.depth};
  const std::int64_t last = (columns - 1) / kPanelWidth * kPanelWidth;
  const std::int64_t last_registers = divide_up(columns - last, kLanes);
  const auto last_lanes = static_cast<int>(columns - last - (last_registers - 1) * kLanes);
  // A few rows of the left operand stay in the first cache while the panels pass from the second.
  for (std::int64_t row = 0; row < left.rows;) {
    // Two tiles of middling height beat a full one and a flat one.
    const std::int64_t rest = left.rows - row;
    std::int64_t rows = rest >= kTileRows + 4 ? kTileRows : rest;
    if (rows > kTileRows) rows = divide_up(rows, 2);
    tile.left = left.words + row * left.stride;
    for (std::int64_t column = 0; column < columns; column += kPanelWidth) {
      tile.right = right.words + right.place(0, column);
      tile.right_stride = right.stride(column);
      tile.last_lanes = column < last ? kLanes : last_lanes;
      tile.ahead = &ahead.lines();
      const std::int64_t registers = column < last ? kTileRegisters : last_registers;
      visit(by_size[(rows - 1) * kTileRegisters + registers - 1], tile, row, column, rows);
    }
    row += rows;
  }
}

[[gnu::flatten]] void round_tile(const Sums& sums, std::int64_t rows, std::int64_t columns,
                                 const Halves& result) {
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* const source = sums.data + row * sums.stride;
    const Halves line = result.from(row, 0);
    simd::for_each<kTileRegisters>(0, columns, [=](auto at) {
      const auto value = at.load(source);
      at.store(Output{line.data, true}, line.bias ? value + at.load(line.bias) : value);
    });
  }
}

}  // namespace

Unit unit_for([[maybe_unused]] bool are_halves) {
#if defined(WHOLEOP_AVX512)
  if (are_halves && is_amx_usable()) return Unit::Amx;
  if (are_halves && __builtin_cpu_supports("avx512bf16")) return Unit::Avx512Bfloat16;
#endif
  return Unit::Float32;
}

void multiply(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
              Ahead& ahead) {
#if defined(WHOLEOP_AVX512)
  if (left.unit == Unit::Amx) return multiply_with_amx(left, right, columns, sums, ahead);
#endif
  for_each_tile(left, right, columns, ahead,
                [&](auto run, Tile& tile, auto row, auto column, auto /*rows*/) {
                  tile.sums = sums.from(row, column);
                  run(tile);
                });
}

void multiply(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
              const Halves& result, Ahead& ahead) {
  alignas(64) std::array<float, kTileRows * kPanelWidth> nearby;
  const auto run_and_round = [&](auto run, Tile& tile, auto row, auto column, auto rows) {
    const Halves target = result.from(row, column);
    for (std::int64_t line = 0; line < rows; ++line) {
      for (std::int64_t lane = 0; lane < kPanelWidth; lane += Lines::kBytes / 2)
        __builtin_prefetch(target.data + line * target.stride + lane, 1);
    }
    tile.sums = sums.accumulates
                    ? sums.from(row, column)
                    : Sums{.data = nearby.data(), .stride = kPanelWidth, .are_cached = true};
    run(tile);
    round_tile(tile.sums, rows, std::min(kPanelWidth, columns - column), target);
  };
  for_each_tile(left, right, columns, ahead, run_and_round);
}

}  // namespace wholeop::kernels::matrix
