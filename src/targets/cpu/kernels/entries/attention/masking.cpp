#include "targets/cpu/kernels/entries/attention/masking.h"

#include <bit>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::attention {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::int64_t kTilesInBlock = kKeyBlock / kKeyTile;
/// With fewer queries, looking for keys to skip takes as long as attending to them.
constexpr std::int64_t kFewestQueries = 16;
/// A mask counts as hiding a key from this far down, so that -10000 does.
constexpr float kHidingDepth = 8192;
/// The exponential of minus this is zero.
constexpr float kUnderflow = 128;
/// What a search gives if it has found nothing to skip.
constexpr float kNothing = 0;

struct MaximumOrNan {
  static constexpr float kIdentity = -kInfinity;
  auto operator()(const auto& a, const auto& b) const { return larger_or_nan(a, b); }
};

[[gnu::flatten]] simd::Vector<1> largest_squares(Input row, std::int64_t count, std::int64_t stride,
                                                 std::int64_t width) {
  simd::Vector<1> most = 0.0F;
  for (; count > 0; --count, row = row + stride) {
    simd::Vector<1> total = 0.0F;
    simd::for_each(0, width, [&](auto at) {
      const auto value = at.load(row);
      total = total + fold_registers(value * value, simd::Sum{});
    });
    most = larger_or_nan(most, total);
  }
  return most;
}

/// No row is longer than this. It is infinite if one is not finite.
float length_bound(const Call& call, const Heads<Input>& tensor, std::int64_t batches,
                   std::int64_t heads, std::int64_t rows, std::int64_t width) {
  // Memory is read in its own order, whichever of heads and rows comes first there.
  const bool are_heads_inner = tensor.strides[1] < tensor.strides[2];
  const std::int64_t outer = are_heads_inner ? rows : heads;
  const std::int64_t inner = are_heads_inner ? heads : rows;
  const std::int64_t stride = tensor.strides[are_heads_inner ? 1 : 2];
  const std::int64_t grain = 4 * grain_for(inner * width);
  std::vector<float> squares(divide_up(batches * outer, grain));
  call.parallel_for(batches * outer, grain, [&](auto begin, auto end) {
    // The largest share of each lane, which saves adding up the lanes of each row.
    simd::Vector<1> most = 0.0F;
    for (auto place = begin; place < end; ++place) {
      const std::int64_t index = place % outer;
      const Input first =
          tensor.row(place / outer, are_heads_inner ? 0 : index, are_heads_inner ? index : 0);
      most = larger_or_nan(most, largest_squares(first, inner, stride, width));
    }
    const float square = fold_lanes(most, simd::Sum{});
    squares[begin / grain] = std::isnan(square) ? kInfinity : square;
  });
  return std::sqrt(std::ranges::max(squares));
}

/// Whether the numbers are small enough to skip the keys whose mask is `depth` below another's.
bool may_skip(const Call& call, const Problem& p, float depth) {
  if (depth == kNothing) return false;
  const auto of_queries = [&](const Heads<Input>& tensor, std::int64_t width) {
    return length_bound(call, tensor, p.batches, p.heads, p.queries, width);
  };
  const auto of_keys = [&](const Heads<Input>& tensor, std::int64_t width) {
    return length_bound(call, tensor, p.batches, p.heads / p.group, p.keys, width);
  };
  constexpr float kNearOverflow = 1e30F;
  const float product = of_queries(p.query, p.key_width) * of_keys(p.key, p.key_width);
  const float score = product * std::abs(p.scale);
  const float bound = p.softcap > 0 ? std::min(score, p.softcap) : score;
  if (!std::isless(product + score, kNearOverflow) || 2 * bound + kUnderflow >= depth) return false;
  float slope = of_keys(p.value, p.value_width);
  if (const Input logsumexp = call.input("logsumexp")) {
    slope *= of_queries(input_heads(call, "grad_output"), p.value_width);
    slope += simd::reduce<simd::Sum>(0, p.batches * p.heads * p.queries,
                                     [=](auto at) { return at.load(logsumexp) * 0.0F; });
  }
  return std::isless(slope, kNearOverflow);
}

std::int64_t position_of(const Tokens<std::int64_t>& positions, std::int64_t batch,
                         std::int64_t token) {
  return positions.data != nullptr ? positions(batch, token) : token;
}

/// Exact up to the widest window.
std::int64_t distance(std::int64_t from, std::int64_t to) {
  std::int64_t found = 0;
  if (__builtin_sub_overflow(to, from, &found)) found = to > from ? kFarthest + 1 : -kFarthest - 1;
  return std::clamp(found, -kFarthest - 1, kFarthest + 1);
}

}  // namespace

Masking::Masking(const Call& call, const Problem& problem) : p_(problem) {
  const bool is_dense = p_.mask.data || p_.hidden.data != nullptr;
  if (p_.queries < kFewestQueries || !(is_dense ? p_.keys > kKeyTile : p_.has_limits)) return;
  if (may_skip(call, p_, is_dense ? find_tiles(call) : find_reaches())) return;
  reaches_.clear();
  tiles_.clear();
}

Span Masking::seen(const Query& query, std::int64_t first) const {
  Span keys{first, std::min(first + kKeyBlock, p_.keys)};
  if (p_.is_causal) keys = keys.within({0, query.row + 1});
  if (!reaches_.empty()) keys = keys.within(reaches_[query.batch * p_.queries + query.row].keys);
  if (!tiles_.empty()) {
    const unsigned bits =
        tiles_[place_of(query) * divide_up(p_.keys, kKeyBlock) + first / kKeyBlock];
    keys = keys.within({first + kKeyTile * std::countr_zero(bits),
                        first + kKeyTile * static_cast<std::int64_t>(std::bit_width(bits))});
  }
  return {keys.begin - first, keys.end - first};
}

Scoring Masking::scoring(const Query& query, std::int64_t first, const Span& keys,
                         float* memory) const {
  const auto [batch, head, row] = query;
  Scoring made{.scale = p_.softcap > 0 ? p_.softcap : p_.scale, .fill = p_.fill};
  if (p_.hidden.data != nullptr) made.hidden = p_.hidden.row(batch, head, row) + first;
  if (p_.mask.data) {
    made.mask = p_.mask.row(batch, head, row) + first * p_.mask.strides[3];
    made.is_flat = p_.mask.strides[3] == 0;
  }
  if (!p_.has_limits || (!reaches_.empty() && !reaches_[batch * p_.queries + row].has_holes))
    return made;
  for (std::int64_t i = keys.begin; i < keys.end; ++i) {
    memory[i] = (made.mask ? made.mask[made.is_flat ? 0 : i] : 0) +
                (is_visible(query, first + i) ? 0 : p_.mask_value);
  }
  made.mask = memory;
  made.is_flat = false;
  return made;
}

std::int64_t Masking::seat_of(const Query& query, std::int64_t key) const {
  const std::int64_t own = position_of(p_.positions, query.batch, query.row);
  return key + distance(position_of(p_.key_positions, query.batch, key), own);
}

bool Masking::is_visible(const Query& query, std::int64_t key) const {
  const std::int64_t ahead = key - seat_of(query, key);
  return ahead <= p_.window_right && -ahead <= p_.window_left &&
         (p_.key_mask.data == nullptr || p_.key_mask(query.batch, key) != 0) &&
         (p_.key_segments.data == nullptr ||
          p_.key_segments(query.batch, key) == p_.query_segments(query.batch, query.row));
}

std::int64_t Masking::place_of(const Query& query) const {
  return (query.batch % distinct_[0] * distinct_[1] + query.head % distinct_[1]) * distinct_[2] +
         query.row % distinct_[2];
}

float Masking::find_reaches() {
  struct Segment {
    Span keys;
    std::int64_t count = 0;
    /// Whether its keys' positions go up as their numbers do.
    bool is_in_step = true;
  };
  const bool has_segments = p_.key_segments.data != nullptr;
  reaches_.reserve(p_.batches * p_.queries);
  for (std::int64_t batch = 0; batch < p_.batches; ++batch) {
    std::unordered_map<std::int64_t, Segment> segments;
    for (std::int64_t key = 0; key < p_.keys; ++key) {
      if (p_.key_mask.data != nullptr && p_.key_mask(batch, key) == 0) continue;
      Segment& segment = segments[has_segments ? p_.key_segments(batch, key) : 0];
      segment.keys = {segment.count++ == 0 ? key : segment.keys.begin, key + 1};
      segment.is_in_step &= key - segment.keys.begin ==
                            distance(position_of(p_.key_positions, batch, segment.keys.begin),
                                     position_of(p_.key_positions, batch, key));
    }
    for (Query query{.batch = batch}; query.row < p_.queries; ++query.row) {
      const Segment& own = segments[has_segments ? p_.query_segments(batch, query.row) : 0];
      Span keys = own.keys;
      if (own.is_in_step) {
        const std::int64_t seat = seat_of(query, keys.begin);
        keys = keys.within({seat - p_.window_left, seat + p_.window_right + 1});
      }
      if (p_.is_causal) keys = keys.within({0, query.row + 1});
      while (keys.size() > 0 && !is_visible(query, keys.end - 1)) --keys.end;
      // Under a finite mask, a query that sees no key attends to them all.
      const bool takes_all = keys.size() == 0 && p_.mask_value != -kInfinity;
      reaches_.push_back(takes_all ? Reach{{0, p_.keys}}
                                   : Reach{keys, own.count < own.keys.size() || !own.is_in_step});
    }
  }
  return std::isless(p_.mask_value, 0) ? -p_.mask_value : kNothing;
}

float Masking::find_tiles(const Call& call) {
  const std::array sizes{p_.batches, p_.heads, p_.queries};
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const bool varies = (p_.mask.data && p_.mask.strides[dim] != 0) ||
                        (p_.hidden.data != nullptr && p_.hidden.strides[dim] != 0) ||
                        (dim != 1 && p_.has_limits) || (dim == 2 && p_.is_causal);
    distinct_[dim] = varies ? sizes[dim] : 1;
  }
  std::vector<float> depths(distinct_[0] * distinct_[1] * distinct_[2]);
  tiles_.resize(depths.size() * divide_up(p_.keys, kKeyBlock));
  call.parallel_for(std::ssize(depths), grain_for(p_.keys), [&](auto begin, auto end) {
    std::vector<float> peaks;
    for (auto place = begin; place < end; ++place) {
      const std::int64_t matrix = place / distinct_[2];
      depths[place] =
          find_tiles({matrix / distinct_[1], matrix % distinct_[1], place % distinct_[2]}, peaks);
    }
  });
  std::erase(depths, kNothing);
  return depths.empty() ? kNothing : std::ranges::min(depths);
}

[[gnu::flatten]] float Masking::find_tiles(const Query& query, std::vector<float>& peaks) {
  static constexpr std::array<float, kKeyBlock> kZeros{};
  std::array<float, kKeyBlock> memory;
  const std::int64_t keys = p_.is_causal ? std::min(p_.keys, query.row + 1) : p_.keys;
  peaks.clear();
  for (std::int64_t first = 0; first < keys; first += kKeyBlock) {
    const std::int64_t count = std::min(kKeyBlock, keys - first);
    const Scoring masks = scoring(query, first, {0, count}, memory.data());
    for (std::int64_t begin = 0; begin < count; begin += kKeyTile) {
      peaks.push_back(
          simd::reduce<MaximumOrNan>(begin, std::min(count, begin + kKeyTile),
                                     [&](auto at) { return masks(at, kZeros.data()); }));
    }
  }
  // Rounding to bfloat16 can bring deep scores closer together.
  const float highest = std::ranges::max(peaks);
  const float level = highest - std::abs(highest) / 64;
  std::uint8_t* const bits = &tiles_[place_of(query) * divide_up(p_.keys, kKeyBlock)];
  float least = kNothing;
  for (std::int64_t tile = 0; tile < std::ssize(peaks); ++tile) {
    const float depth = level - peaks[tile];
    if (depth > kHidingDepth) {
      least = least == kNothing ? depth : std::min(least, depth);
    } else {
      bits[tile / kTilesInBlock] |= 1U << static_cast<unsigned>(tile % kTilesInBlock);
    }
  }
  return least;
}

void Meeting::take_queries(const Query& top) {
  top_ = top;
  height = p_.height_from(top.row);
  ahead = {};
}

bool Meeting::find_keys(const Span& chosen) {
  keys = {kKeyBlock, 0};
  for (std::int64_t line = 0; line < height; ++line) {
    const Span own = seen[line] = masking_.seen(query(line), first);
    if (own.size() > 0)
      keys = {std::min(keys.begin, own.begin / kKeyTile * kKeyTile), std::max(keys.end, own.end)};
  }
  keys = keys.within(chosen);
  for (std::int64_t line = 0; line < height; ++line) {
    seen[line] = seen[line].within(keys);
    if (seen[line].size() == 0) seen[line] = {keys.begin, keys.begin};
  }
  return keys.size() > 0;
}

void Meeting::multiply(const matrix::Left& left, Blocks& right, float* products) {
  matrix::multiply(left, right[first].from(keys.begin), keys.size(),
                   {products + keys.begin, kScoreStride, false, true}, ahead);
}

void Meeting::multiply_keys(const matrix::Left& left, Blocks& right, float* products) {
  multiply(left, right, products);
  if (p_.softcap == 0) return;
  const float scale = p_.scale / p_.softcap;
  for (std::int64_t line = 0; line < height; ++line, products += kScoreStride) {
    simd::for_each(seen[line].begin, seen[line].end,
                   [=](auto at) { at.store(products, simd::tanh(at.load(products) * scale)); });
  }
}

void Meeting::combine(const float* weights, Blocks& right, std::int64_t width, float* sums,
                      float* memory) {
  matrix::multiply(
      as_left(p_.unit, {weights + keys.begin, kScoreStride, 1}, height, keys.size(), memory),
      right[first].below(p_.unit, keys.begin), width, {sums, width, is_later, true}, ahead);
}

}  // namespace wholeop::kernels::attention
