// The recurrence of ops/formulas/linear_attention.h for one head, token by token. A head's state
// fits the first cache, and on a CPU this takes no more arithmetic than chunks of products would.
//
// The columns of a state are independent, so each function works on those of one cursor.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "targets/cpu/kernels/entries/scans/sequences.h"
#include "targets/cpu/kernels/simd/lane_sums.h"

namespace wholeop::kernels::scans {

/// One row for each token.
template <typename Data>
struct ByToken {
  Data operator[](std::int64_t token) const { return data + token * stride; }

  Data data{};
  std::int64_t stride = 0;
};

struct Head {
  std::int64_t length = 0;
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
  ByToken<const float*> query;
  ByToken<const float*> key;
  ByToken<Input> value;
  /// For each token, one number, or one for each row of the state.
  std::vector<float> decay;
  std::vector<float> strength;
  /// This much of the value is added to the output, if it has a skip.
  bool has_skip = false;
  float skip = 0;
  /// Null for zeros.
  Input state;
};

struct HeadGradients {
  ByToken<Input> upstream;
  /// Either may be null.
  Input last_state;
  Output first_state;
  ByToken<Output> value;
  // These are added to.
  ByToken<float*> query;
  ByToken<float*> key;
  std::vector<float> log_decay;
  std::vector<float> strength;
  double skip = 0;
};

template <bool kCorrects, bool kDecaysByRow, typename Cursor>
class Recurrence {
 public:
  Recurrence(const Head& head, const Cursor& at) : h_(head), at_(at) {}

  void forward(ByToken<Output> output, Output last_state) const {
    const Buffer memory(floats_for(1));
    Row* const state = load(h_.state, memory);
    Row read = read_by(0, state);
    for (std::int64_t token = 0; token < h_.length; ++token) {
      const Row found = advance<true>(token, state, state, residual(token, read), read);
      at_.store(output[token], h_.has_skip ? found + at_.load(h_.value[token]) * h_.skip : found);
    }
    store(state, last_state);
  }

  void backward(HeadGradients& g) const {
    const std::int64_t size = h_.key_width;
    const std::int64_t stretches = divide_up(h_.length, kStretch);
    const Buffer of_starts(floats_for(stretches));
    Row* const starts = load(h_.state, of_starts);
    Row read = read_by(0, starts);
    for (std::int64_t token = 0; token < (stretches - 1) * kStretch; ++token) {
      advance<false>(token, starts + divide_up(token, kStretch) * size,
                     starts + (token / kStretch + 1) * size, residual(token, read), read);
    }

    const Buffer of_states(floats_for(kStretch + 1));
    const Buffer of_gradient(floats_for(1));
    auto* const states = reinterpret_cast<Row*>(of_states.data());
    Row* const gradient = load(g.last_state, of_gradient);
    const std::array sums{simd::LaneSums(size), simd::LaneSums(kDecaysByRow ? size : 0)};
    std::array<Row, kStretch> residuals;
    for (std::int64_t first = (stretches - 1) * kStretch; first >= 0; first -= kStretch) {
      const std::int64_t count = std::min(kStretch, h_.length - first);
      std::copy_n(starts + first / kStretch * size, size, states);
      read = read_by(first, states);
      for (std::int64_t i = 0; i < count; ++i) {
        residuals[i] = residual(first + i, read);
        advance<false>(first + i, states + i * size, states + (i + 1) * size, residuals[i], read);
      }
      for (std::int64_t i = count - 1; i >= 0; --i)
        retreat(first + i, states + i * size, residuals[i], gradient, sums[0], sums[1], g);
    }
    store(gradient, g.first_state);
  }

 private:
  using Row = Cursor::Value;

  [[nodiscard]] std::int64_t floats_for(std::int64_t states) const {
    return states * h_.key_width * static_cast<std::int64_t>(sizeof(Row) / sizeof(float));
  }
  [[nodiscard]] Row* load(Input state, const Buffer& memory) const {
    auto* const rows = reinterpret_cast<Row*>(memory.data());
    for (std::int64_t i = 0; i < h_.key_width; ++i)
      rows[i] = state ? at_.load(state + i * h_.value_width) : Row(0.0F);
    return rows;
  }
  void store(const Row* rows, Output state) const {
    for (std::int64_t i = 0; state && i < h_.key_width; ++i)
      at_.store(state + i * h_.value_width, rows[i]);
  }
  static float total(const Row& x) {
    return fold_lanes(fold_registers(x, simd::Sum{}), simd::Sum{});
  }

  [[nodiscard]] const float* decays(std::int64_t token) const {
    return h_.decay.data() + token * (kDecaysByRow ? h_.key_width : 1);
  }
  /// A decay that all rows share is left to `residual`.
  static float reader(const float* key, const float* decays, std::int64_t i) {
    return kDecaysByRow ? key[i] * decays[i] : key[i];
  }

  Row read_by(std::int64_t token, const Row* state) const {
    Row read = 0.0F;
    for (std::int64_t i = 0; kCorrects && i < h_.key_width; ++i)
      read = multiply_add(state[i], reader(h_.key[token], decays(token), i), read);
    return read;
  }
  [[nodiscard]] Row residual(std::int64_t token, const Row& read) const {
    const Row value = at_.load(h_.value[token]);
    return kCorrects ? value - (kDecaysByRow ? read : read * h_.decay[token]) : value;
  }

  /// Gives the output. `read` becomes what the next token's key reads of the new state.
  template <bool kOutputs>
  [[gnu::flatten]] Row advance(std::int64_t token, const Row* before, Row* after,
                               const Row& residual, Row& read) const {
    const Row written = residual * h_.strength[token];
    const float* const by_row = decays(token);
    const Row decay = *by_row;
    const float* const query = h_.query[token];
    const float* const key = h_.key[token];
    const std::int64_t following = std::min(token + 1, h_.length - 1);
    const float* const next_key = h_.key[following];
    const float* const next_decays = decays(following);
    Row output = 0.0F;
    Row next = 0.0F;
    for (std::int64_t i = 0, size = h_.key_width; i < size; ++i) {
      const Row row =
          multiply_add(written, key[i], before[i] * (kDecaysByRow ? Row(by_row[i]) : decay));
      after[i] = row;
      if (kOutputs) output = multiply_add(row, query[i], output);
      if (kCorrects) next = multiply_add(row, reader(next_key, next_decays, i), next);
    }
    read = next;
    return output;
  }

  /// Takes `gradient` from the state after the token to the one `before`, which that one follows.
  [[gnu::flatten]] void retreat(std::int64_t token, const Row* before, const Row& residual,
                                Row* gradient, const simd::LaneSums& sums,
                                const simd::LaneSums& of_decays, HeadGradients& g) const {
    const std::int64_t size = h_.key_width;
    const Row* const after = before + size;
    const float* const query = h_.query[token];
    const float* const key = h_.key[token];
    const Row upstream = at_.load(g.upstream[token]);
    Row of_written = 0.0F;
    for (std::int64_t i = 0; i < size; ++i) {
      const Row row = multiply_add(upstream, query[i], gradient[i]);
      gradient[i] = row;
      of_written = multiply_add(row, key[i], of_written);
      sums.set(i, after[i] * upstream);
    }
    sums.add_to(g.query[token]);
    g.strength[token] += total(of_written * residual);
    const Row of_value = of_written * h_.strength[token];
    at_.store(g.value[token], h_.has_skip ? of_value + upstream * h_.skip : of_value);
    if (h_.has_skip) g.skip += total(upstream * at_.load(h_.value[token]));

    const float* const by_row = decays(token);
    Row decay = *by_row;
    const Row written = residual * h_.strength[token];
    Row of_read = of_value * -*by_row;
    Row of_decay = 0.0F;
    for (std::int64_t i = 0; i < size; ++i) {
      if (kDecaysByRow) {
        decay = by_row[i];
        of_read = of_value * -by_row[i];
      }
      Row of_key = gradient[i] * written;
      Row row = gradient[i] * decay;
      if (kCorrects) {
        of_key = multiply_add(before[i], of_read, of_key);
        row = multiply_add(of_read, key[i], row);
      }
      if (kDecaysByRow)
        of_decays.set(i, row * before[i]);
      else
        of_decay = multiply_add(row, before[i], of_decay);
      gradient[i] = row;
      sums.set(i, of_key);
    }
    sums.add_to(g.key[token]);
    if (kDecaysByRow)
      of_decays.add_to(&g.log_decay[token * size]);
    else
      g.log_decay[token] += total(of_decay);
  }

  const Head& h_;
  Cursor at_;
};

}  // namespace wholeop::kernels::scans
