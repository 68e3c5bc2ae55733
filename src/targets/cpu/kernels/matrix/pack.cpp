// Brings operands into the forms that block.h describes, a square of registers at a time.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/amx.h"
#include "targets/cpu/kernels/matrix/block.h"
#include "targets/cpu/kernels/simd/halves.h"

namespace wholeop::kernels::matrix {
namespace {

namespace native = simd::native;
using native::Bits;
using native::Floats;
using native::kLanes;
using Square = std::array<Floats, kLanes>;

/// Exchanges the off-diagonal blocks of each size in turn.
template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Square& square) {
  if constexpr (Distance > 0) {
    const auto exchange = []<int... Lane>(Floats& a, Floats& b,
                                          std::integer_sequence<int, Lane...>) {
      const Floats upper = __builtin_shufflevector(
          a, b, (Lane / Distance % 2 != 0 ? kLanes + Lane - Distance : Lane)...);
      b = __builtin_shufflevector(a, b,
                                  (Lane / Distance % 2 != 0 ? kLanes + Lane : Lane + Distance)...);
      a = upper;
    };
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if (row / Distance % 2 != 0) continue;
      exchange(square[row], square[row + Distance], std::make_integer_sequence<int, kLanes>{});
    }
    transpose<Distance / 2>(square);
  }
}

int lanes_of(std::int64_t count) {
  return static_cast<int>(std::clamp<std::int64_t>(count, 0, kLanes));
}

/// Makes registers of words from an array of `Element`. What lies past the end is zero.
template <typename Element, bool Paired>
struct Reader {
  static constexpr bool kIsHalf = sizeof(Element) == 2;
  static constexpr std::int64_t kInWord = Paired ? 2 : 1;
  using Source = const Element*;

  static Floats floats(Source source, int count) {
    if constexpr (kIsHalf) {
      return simd::load_halves(source, count);
    } else {
      return count == kLanes ? native::load(source) : native::load_first(source, count);
    }
  }

  static Bits halves(Source source, int count) {
    if constexpr (kIsHalf) {
      return native::widen(source, count);
    } else {
      return simd::rounded_bits(floats(source, count));
    }
  }

  /// Consecutive words of one line, of which `count` elements remain.
  static Floats along(Source source, std::int64_t count) {
    if constexpr (!Paired) {
      return floats(source, lanes_of(count));
    } else {
      if (kIsHalf && count >= kInWord * kLanes)
        return native::load(reinterpret_cast<const float*>(source));
      const Bits low = halves(source, lanes_of(count));
      const Bits high = halves(source + kLanes, lanes_of(count - kLanes));
      return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
        return reinterpret_cast<Floats>(__builtin_shufflevector(low, high, 2 * Lane...) |
                                        __builtin_shufflevector(low, high, 2 * Lane + 1 ...) << 16);
      }(std::make_integer_sequence<int, kLanes>{});
    }
  }

  /// One word of `lines` consecutive lines. `next` is the step of the depth after `source`, or
  /// null.
  static Floats across(Source source, Source next, int lines) {
    if constexpr (!Paired) {
      return floats(source, lines);
    } else {
      const Bits second = next != nullptr ? halves(next, lines) : Bits{};
      return reinterpret_cast<Floats>(halves(source, lines) | second << 16);
    }
  }
};

/// A line is a row of the left operand or a column of the right one.
struct Job {
  Matrix source;  ///< Lines x depth.
  std::int64_t lines;
  std::int64_t depth;
  std::int64_t words;  ///< In a line of the target.
  float* target;
  /// Between the rows of a left operand, or 0 for the panels of a right one.
  std::int64_t stride;
};

/// The square at (`line`, `word`), with `lines` and `depth` remaining from there.
template <typename Read, bool Along, bool HasPlaces>
[[gnu::always_inline]] inline void pack_square(const Job& job, std::int64_t line, std::int64_t word,
                                               std::int64_t lines, std::int64_t depth) {
  const std::int64_t stride = Along ? job.source.row_stride : job.source.column_stride;
  const std::int64_t first = word * Read::kInWord;
  const auto* const source =
      static_cast<Read::Source>(job.source.data.data) + (Along ? first : line);
  const auto start_of = [&](std::int64_t step) {
    const std::int64_t place = (Along ? line : first) + step;
    return source + (HasPlaces ? job.source.places[place] : place) * stride;
  };
  Square square;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    const std::int64_t step = Along ? i : i * Read::kInWord;
    if (step >= (Along ? lines : depth)) {
      square[i] = Floats{};
    } else if constexpr (Along) {
      square[i] = Read::along(start_of(step), depth);
    } else {
      square[i] = Read::across(start_of(step),
                               Read::kInWord > 1 && step + 1 < depth ? start_of(step + 1) : nullptr,
                               lanes_of(lines));
    }
  }

  const bool is_left = job.stride != 0;
  if (is_left != Along) transpose(square);
  const Right panels{job.target, round_up(job.words, kLanes), job.lines};
  const std::int64_t pitch = is_left ? job.stride : panels.stride(line);
  float* target = job.target + (is_left ? line * pitch + word : panels.place(word, line));
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) native::store(target + i * pitch, square[i]);
}

template <typename Read, bool Along, bool HasPlaces>
[[gnu::flatten]] void pack_squares(const Job job) {
  constexpr std::int64_t kDepth = kLanes * Read::kInWord;
  // The inner loop follows the source through memory.
  for (std::int64_t outer = 0; outer < (Along ? job.lines : job.words); outer += kLanes) {
    for (std::int64_t inner = 0; inner < (Along ? job.words : job.lines); inner += kLanes) {
      const std::int64_t line = Along ? outer : inner;
      const std::int64_t word = Along ? inner : outer;
      const std::int64_t lines = job.lines - line;
      const std::int64_t depth = job.depth - word * Read::kInWord;
      if (lines >= kLanes && depth >= kDepth) {
        pack_square<Read, Along, HasPlaces>(job, line, word, kLanes, kDepth);
      } else {
        pack_square<Read, Along, HasPlaces>(job, line, word, lines, depth);
      }
    }
  }
}

template <bool Paired>
void pack_as(const Job& job) {
  const auto from = [&]<typename Element>(Element) {
    using Read = Reader<Element, Paired>;
    const bool is_along = job.source.column_stride == 1;
    if (job.source.places == nullptr)
      return is_along ? pack_squares<Read, true, false>(job)
                      : pack_squares<Read, false, false>(job);
    is_along ? pack_squares<Read, true, true>(job) : pack_squares<Read, false, true>(job);
  };
  job.source.data.is_half ? from(std::uint16_t{}) : from(float{});
}

void pack([[maybe_unused]] Unit unit, const Job& job) {
#if defined(WHOLEOP_AVX512)
  if (unit != Unit::Float32) return pack_as<true>(job);
#endif
  pack_as<false>(job);
}

/// AMX takes whole tiles, so the depth is padded with zeros.
std::int64_t words_in(Unit unit, std::int64_t depth) {
  if (unit == Unit::Float32) return depth;
  return round_up(divide_up(depth, 2), unit == Unit::Amx ? kAmxSide : 1);
}

/// An odd number of cache lines, so that the rows fall into different sets of the cache.
std::int64_t left_stride(std::int64_t words) { return round_up(words, 32) + 16; }

}  // namespace

std::int64_t left_size(Unit unit, std::int64_t rows, std::int64_t depth) {
  return round_up(rows, 2 * kAmxSide) * left_stride(words_in(unit, depth));
}

std::int64_t right_size(Unit unit, std::int64_t depth, std::int64_t columns) {
  return round_up(words_in(unit, depth), kLanes) * round_up(columns, kLanes);
}

Left as_left(Unit unit, const Matrix& source, std::int64_t rows, std::int64_t depth,
             float* memory) {
  const std::int64_t words = words_in(unit, depth);
  // Rows that are chosen from a run without gaps lie evenly too.
  const std::int64_t skipped = source.places != nullptr ? source.places[0] : 0;
  const auto is_even = [&] {
    return source.places == nullptr || source.places[rows - 1] == skipped + rows - 1;
  };
  if (source.column_stride == 1 && is_even() && source.data.is_half == (unit != Unit::Float32)) {
    const std::int64_t in_word = source.data.is_half ? 2 : 1;
    const bool is_whole = words * in_word == depth && source.row_stride % in_word == 0;
    // AMX reads whole tiles of rows, and does best if each starts a cache line.
    if (is_whole && unit != Unit::Amx) {
      return {unit, (source.data + skipped * source.row_stride).floats(),
              source.row_stride / in_word, rows, words};
    }
  }
  pack(unit, {source, rows, depth, words, memory, left_stride(words)});
  return {unit, memory, left_stride(words), rows, words};
}

Left as_cached_left(Unit unit, const Matrix& source, std::int64_t rows, std::int64_t depth,
                    float* memory) {
  if (unit != Unit::Float32 || source.data.is_half || source.places != nullptr)
    return as_left(unit, source, rows, depth, memory);
  return {unit, source.data.floats(), source.row_stride, rows, depth, source.column_stride};
}

Right as_right(Unit unit, const Matrix& source, std::int64_t depth, std::int64_t columns,
               float* memory) {
  const std::int64_t words = words_in(unit, depth);
  pack(unit, {source.transposed(), columns, depth, words, memory, 0});
  return {memory, round_up(words, kLanes), columns};
}

std::optional<Right> as_plain_right(Unit unit, const Matrix& source, std::int64_t depth,
                                    std::int64_t columns, std::int64_t rows) {
  // The processor foresees no longer stride than this.
  constexpr std::int64_t kLongestStride = 512;
  // A narrower panel takes one cache line from each row, which is slower than packing it.
  if (kPanelWidth < 64) return std::nullopt;
  const std::int64_t stride = source.row_stride;
  // Long rows are read up to a tenth faster from panels.
  if (rows > 4 * kStripHeight && stride >= kLongestStride / 2) return std::nullopt;
  const bool has_whole_registers =
      reinterpret_cast<std::uintptr_t>(source.data.data) % sizeof(Floats) == 0 &&
      stride % kLanes == 0 && columns % kLanes == 0;
  // Narrow rows that are a power of two apart would crowd into few sets of the cache.
  const bool is_spread = std::gcd(stride, kLongestStride) <= std::max<std::int64_t>(columns, 128);
  if (unit != Unit::Float32 || source.data.is_half || source.column_stride != 1 || stride <= 0 ||
      stride > kLongestStride || !has_whole_registers || !is_spread || source.places != nullptr)
    return std::nullopt;
  return Right{source.data.floats(), depth, columns, 0, stride};
}

}  // namespace wholeop::kernels::matrix
