// What is added to the scores, and which keys can be skipped because they would get no weight.
//
// A key is skipped only where that changes no result: its mask must lie so far below another of the
// row's that no product could make up for it, and no zero weight may meet an infinity or a NaN.
#pragma once

#include <array>
#include <vector>

#include "targets/cpu/kernels/entries/attention/problem.h"

namespace wholeop::kernels::attention {

/// Keys are skipped in whole tiles, which every panel and every step of a product's depth divides.
inline constexpr std::int64_t kKeyTile = 64;
/// The loops over a block's scores fetch this many lines for each row.
inline constexpr std::int64_t kLinesPerRow = 4;

struct Span {
  [[nodiscard]] std::int64_t size() const { return end - begin; }
  [[nodiscard]] Span within(const Span& other) const {
    const std::int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Turns one row of products of a query and keys into scores.
struct Scoring {
  float scale;
  Input mask;
  /// The mask has one value for the whole row.
  bool is_flat;
  /// Bools, or null.
  const std::uint8_t* hidden;
  float fill;

  template <typename Cursor>
  [[nodiscard]] auto operator()(const Cursor& at, const float* products) const {
    const auto scaled = unless_hidden(at, at.load(products) * scale, fill);
    if (!mask) return scaled;
    return scaled + (is_flat ? mask[0] : at.load(mask));
  }

  template <typename Vector>
  [[nodiscard]] Vector unless_hidden(const auto& at, const Vector& x, float replacement) const {
    if (hidden == nullptr) return x;
    return Vector::generate([&](int part) {
      return simd::native::widen(hidden + at.place(part), at.count) != 0
                 ? simd::native::broadcast(replacement)
                 : x.parts[part];
    });
  }
};

class Masking {
 public:
  Masking(const Call& call, const Problem& problem);

  /// The keys that count in the block that starts at `first`, counted from there.
  [[nodiscard]] Span seen(const Query& query, std::int64_t first) const;
  /// For those keys. It may use `memory`, which has room for a block.
  [[nodiscard]] Scoring scoring(const Query& query, std::int64_t first, const Span& keys,
                                float* memory) const;

 private:
  /// All keys that the window, the segments and the key mask leave to a query lie in `keys`.
  struct Reach {
    Span keys;
    bool has_holes = true;
  };

  /// Where the query stands among keys that are numbered as this one is. It may be far outside.
  [[nodiscard]] std::int64_t seat_of(const Query& query, std::int64_t key) const;
  [[nodiscard]] bool is_visible(const Query& query, std::int64_t key) const;
  [[nodiscard]] std::int64_t place_of(const Query& query) const;
  // These give how far, at least, what they would skip lies below what they keep.
  float find_reaches();
  float find_tiles(const Call& call);
  float find_tiles(const Query& query, std::vector<float>& peaks);

  const Problem& p_;
  /// For each sample and query, if those three are all that hides keys.
  std::vector<Reach> reaches_;
  /// Otherwise, for each distinct row of the masks and each block: a bit for each tile that counts.
  std::vector<std::uint8_t> tiles_;
  std::array<std::int64_t, 3> distinct_{};
};

/// The queries and the keys that one thread has in hand.
class Meeting {
 public:
  Meeting(const Problem& problem, const Masking& masking) : p_(problem), masking_(masking) {}

  void take_queries(const Query& top);
  /// Leaves out the others.
  void keep_lines(const Span& lines) {
    top_.row += lines.begin;
    height = lines.size();
  }
  /// Calls `body()` for each block of keys of which any counts. Gives whether there was one.
  bool for_each_block(const auto& body) { return for_each_block({0, p_.keys}, body); }
  /// The same for some of the keys, which start at a multiple of kKeyTile.
  bool for_each_block(const Span& chosen, const auto& body) {
    is_later = false;
    for (first = chosen.begin / kKeyBlock * kKeyBlock; first < chosen.end; first += kKeyBlock) {
      if (!find_keys({chosen.begin - first, chosen.end - first})) continue;
      body();
      is_later = true;
    }
    return is_later;
  }

  /// Of `left` with the block's keys or values, into rows of kScoreStride.
  void multiply(const matrix::Left& left, Blocks& right, float* products);
  /// The same, and with a soft cap its tanh.
  void multiply_keys(const matrix::Left& left, Blocks& right, float* products);
  /// Adds up the block's rows of `right` under such weights.
  void combine(const float* weights, Blocks& right, std::int64_t width, float* sums, float* memory);
  /// Valid until the next call.
  [[nodiscard]] Scoring scoring(std::int64_t line) {
    return masking_.scoring(query(line), first, seen[line], memory_.data());
  }
  /// Zeros for the keys that count only for other queries.
  void clear_unseen(std::int64_t line, float* row) const {
    simd::fill(row + keys.begin, seen[line].begin - keys.begin, 0);
    simd::fill(row + seen[line].end, keys.end - seen[line].end, 0);
  }
  [[nodiscard]] Query query(std::int64_t line) const {
    return {top_.batch, top_.head, top_.row + line};
  }
  /// The row-major number of a query.
  [[nodiscard]] std::int64_t number(std::int64_t line) const {
    return (top_.batch * p_.heads + top_.head) * p_.queries + top_.row + line;
  }
  template <typename Data>
  [[nodiscard]] Data row(const Heads<Data>& tensor, std::int64_t line) const {
    return tensor.row(top_.batch, top_.head, top_.row + line);
  }
  [[nodiscard]] matrix::Matrix rows(const Heads<Input>& tensor) const {
    return tensor.rows(top_.batch, top_.head, top_.row);
  }

  std::int64_t height = 0;
  /// The block's first key, from which the spans count.
  std::int64_t first = 0;
  Span keys;
  std::array<Span, kQueryBlock> seen{};
  /// Whether another block has come before.
  bool is_later = false;
  /// A head's rows are short and far apart, so the processor does not foresee them.
  matrix::Ahead ahead;

 private:
  bool find_keys(const Span& chosen);

  const Problem& p_;
  const Masking& masking_;
  Query top_;
  std::array<float, kKeyBlock> memory_{};
};

}  // namespace wholeop::kernels::attention
