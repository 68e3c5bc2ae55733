// Mamba's scan, token by token, with channels in the lanes.

#include <vector>

#include "targets/cpu/kernels/entries/scans/sequences.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/lane_sums.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::scans {
namespace {

/// The channels of one task. The plan is the same for every instruction set, so this is too.
constexpr std::int64_t kTile = 64;

template <bool kIsBackward>
void plan_scan(Plan& plan) {
  const std::size_t ahead = !kIsBackward ? 0 : plan.has("grad_final_state") ? 2 : 1;
  const ir::Shape input = plan.next_operand(ahead).shape;
  const ir::Shape given = plan.next_operand(ahead + 2).shape;
  require(input.size() == 3 && given.size() == 2, "the shapes are not those of a selective scan");
  const std::int64_t size = given[1];
  const ir::Shape a{input[2], size};
  const ir::Shape b{input[0], input[1], size};
  const ir::Shape state{input[0], input[2], size};
  if (kIsBackward) {
    plan_sequence(plan, "grad_output", input);
    plan.optional_floats("grad_final_state", state);
  }
  for (const char* name : {"input", "dt"}) plan_sequence(plan, name, input);
  plan.floats("a", a);
  for (const char* name : {"b", "c"}) plan_sequence(plan, name, b);
  plan.optional_floats("d", {input[2]});
  plan.set("sizes", ir::dense_array({input[0], input[1], input[2], size}));
  if (!kIsBackward) {
    plan.float_result("output", input);
    plan.optional_float_result("final_state", state);
    return;
  }
  for (const char* name : {"grad_input", "grad_dt"}) plan.optional_float_result(name, input);
  plan.optional_float_result("grad_a", a);
  for (const char* name : {"grad_b", "grad_c"}) plan.optional_float_result(name, b);
  plan.optional_float_result("grad_d", {input[2]});
  // Each tile has sums of its own for `b` and `c`, and each sample for `a` and `d`.
  plan.reserve_scratch(2 * divide_up(input[2], kTile) * ir::element_count(b) +
                       input[0] * input[2] * (size + 1));
}

struct Problem {
  explicit Problem(const Call& call)
      : batches(call.integers("sizes")[0]),
        length(call.integers("sizes")[1]),
        channels(call.integers("sizes")[2]),
        size(call.integers("sizes")[3]),
        tiles(divide_up(channels, kTile)),
        input(call, "input"),
        dt(call, "dt"),
        b(call, "b"),
        c(call, "c"),
        a(call.input("a")),
        d(call.input("d")) {}

  /// Calls `body(batch, tile, cursor)`.
  void for_each_cursor(const Call& call, const auto& body) const {
    call.parallel_for(batches * tiles, grain_for(length * size * 16), [&](auto begin, auto end) {
      for (auto task = begin; task < end; ++task) {
        const std::int64_t tile = task % tiles;
        simd::for_each(tile * kTile, std::min(channels, (tile + 1) * kTile),
                       [&](auto at) { body(task / tiles, tile, at); });
      }
    });
  }

  std::int64_t batches;
  std::int64_t length;
  std::int64_t channels;
  std::int64_t size;
  std::int64_t tiles;
  Sequence input;
  Sequence dt;
  Sequence b;
  Sequence c;
  Input a;
  Input d;
};

/// Where one task's gradients go. Those of `b` and `c` are added to.
struct Gradients {
  const Sequence& upstream;
  Input last_state;
  Output input;
  Output dt;
  float* a;
  float* b;
  float* c;
  float* d;
};

/// The channels of one cursor in one sample. A state is a Row for each of its elements.
template <typename Cursor>
class Channels {
 public:
  Channels(const Problem& problem, std::int64_t batch, const Cursor& at)
      : p_(problem), batch_(batch), at_(at), rates_(transposed(problem.a)) {}

  void forward(Output output, Output last_state) const {
    Rows state = transposed({});
    for (std::int64_t token = 0; token < p_.length; ++token) {
      const Row found = advance(token, state.data(), state.data(), nullptr);
      at_.store(output + token * p_.channels,
                p_.d ? multiply_add(load(p_.input, token), at_.load(p_.d), found) : found);
    }
    if (last_state) store_transposed(state, last_state);
  }

  void backward(const Gradients& g) const {
    const std::int64_t size = p_.size;
    const std::int64_t stretches = divide_up(p_.length, kStretch);
    Rows starts(stretches * size, 0.0F);
    for (std::int64_t token = 0; token < (stretches - 1) * kStretch; ++token) {
      advance(token, &starts[divide_up(token, kStretch) * size],
              &starts[(token / kStretch + 1) * size], nullptr);
    }
    Rows states((kStretch + 1) * size);
    Rows decays(kStretch * size);
    Carried carried{transposed(g.last_state), transposed({}), 0.0F, simd::LaneSums(size),
                    simd::LaneSums(size)};
    for (std::int64_t first = (stretches - 1) * kStretch; first >= 0; first -= kStretch) {
      const std::int64_t count = std::min(kStretch, p_.length - first);
      std::copy_n(&starts[first / kStretch * size], size, states.begin());
      for (std::int64_t i = 0; i < count; ++i)
        advance(first + i, &states[i * size], &states[(i + 1) * size], &decays[i * size]);
      for (std::int64_t i = count - 1; i >= 0; --i)
        retreat(first + i, &states[i * size], &decays[i * size], carried, g);
    }
    store_transposed(carried.of_rates, g.a);
    at_.store(g.d, carried.of_skip);
  }

 private:
  using Row = Cursor::Value;
  using Rows = std::vector<Row>;

  struct Carried {
    Rows of_state;
    Rows of_rates;
    Row of_skip;
    simd::LaneSums of_b;
    simd::LaneSums of_c;
  };

  [[nodiscard]] Row load(const Sequence& tensor, std::int64_t token) const {
    return at_.load(tensor.at(batch_, token));
  }

  /// Calls `body(part, lane, place)` for each channel, with where its row begins in a matrix.
  void for_each_channel(const auto& body) const {
    for (std::size_t part = 0; part < sizeof(Row) / sizeof(simd::native::Floats); ++part) {
      for (int lane = 0; lane < at_.count; ++lane)
        body(part, lane, (at_.place(static_cast<std::int64_t>(part)) + lane) * p_.size);
    }
  }
  /// From channels x size. Null gives zeros.
  [[nodiscard]] Rows transposed(Input matrix) const {
    Rows rows(p_.size, 0.0F);
    for_each_channel([&](std::size_t part, int lane, std::int64_t place) {
      for (std::int64_t i = 0; matrix && i < p_.size; ++i)
        rows[i].parts[part][lane] = matrix[place + i];
    });
    return rows;
  }
  void store_transposed(const Rows& rows, Output matrix) const {
    for_each_channel([&](std::size_t part, int lane, std::int64_t place) {
      for (std::int64_t i = 0; i < p_.size; ++i) matrix.set(place + i, rows[i].parts[part][lane]);
    });
  }

  /// Gives the output, without the skip.
  [[gnu::flatten]] Row advance(std::int64_t token, const Row* before, Row* after,
                               Row* decays) const {
    const Row dt = load(p_.dt, token);
    const Row written = dt * load(p_.input, token);
    const Input b = p_.b.at(batch_, token);
    const Input c = p_.c.at(batch_, token);
    Row output = 0.0F;
    for (std::int64_t i = 0; i < p_.size; ++i) {
      const Row decay = simd::exp(dt * rates_[i]);
      if (decays != nullptr) decays[i] = decay;
      after[i] = multiply_add(written, b[i], before[i] * decay);
      output = multiply_add(after[i], c[i], output);
    }
    return output;
  }

  /// The state after the token follows the one `before`.
  [[gnu::flatten]] void retreat(std::int64_t token, const Row* before, const Row* decays,
                                Carried& carried, const Gradients& g) const {
    const Row dt = load(p_.dt, token);
    const Row input = load(p_.input, token);
    const Row upstream = load(g.upstream, token);
    const Row written = dt * input;
    const Input b = p_.b.at(batch_, token);
    const Input c = p_.c.at(batch_, token);
    Row of_written = 0.0F;
    Row of_dt = 0.0F;
    for (std::int64_t i = 0; i < p_.size; ++i) {
      const Row of_state = multiply_add(upstream, c[i], carried.of_state[i]);
      carried.of_b.set(i, of_state * written);
      carried.of_c.set(i, upstream * before[p_.size + i]);
      of_written = multiply_add(of_state, b[i], of_written);
      carried.of_state[i] = of_state * decays[i];
      const Row of_exponent = carried.of_state[i] * before[i];
      of_dt = multiply_add(of_exponent, rates_[i], of_dt);
      carried.of_rates[i] = multiply_add(of_exponent, dt, carried.of_rates[i]);
    }
    carried.of_b.add_to(g.b + token * p_.size);
    carried.of_c.add_to(g.c + token * p_.size);
    carried.of_skip = multiply_add(upstream, input, carried.of_skip);
    if (g.dt) at_.store(g.dt + token * p_.channels, multiply_add(of_written, input, of_dt));
    if (g.input) {
      at_.store(g.input + token * p_.channels,
                p_.d ? multiply_add(upstream, at_.load(p_.d), of_written * dt) : of_written * dt);
    }
  }

  const Problem& p_;
  std::int64_t batch_;
  Cursor at_;
  Rows rates_;
};

void forward(const Call& call) {
  const FlushedDenormals flushed;
  const Problem p(call);
  const Output output = call.output("output");
  const Output state = call.output("final_state");
  p.for_each_cursor(call, [&](std::int64_t batch, std::int64_t /*tile*/, auto at) {
    Channels(p, batch, at)
        .forward(output + batch * p.length * p.channels, state + batch * p.channels * p.size);
  });
}

void backward(const Call& call) {
  const FlushedDenormals flushed;
  const Problem p(call);
  const Sequence upstream(call, "grad_output");
  const Input state = call.input("grad_final_state");
  const Output input = call.output("grad_input");
  const Output dt = call.output("grad_dt");
  const std::int64_t of_tile = p.batches * p.length * p.size;
  const std::int64_t of_sample = p.channels * p.size;
  float* const b = call.scratch();
  float* const c = b + p.tiles * of_tile;
  float* const a = c + p.tiles * of_tile;
  float* const d = a + p.batches * of_sample;
  call.parallel_for(2 * p.tiles, grain_for(of_tile), [&](auto begin, auto end) {
    simd::fill(b + begin * of_tile, (end - begin) * of_tile, 0);
  });
  p.for_each_cursor(call, [&](std::int64_t batch, std::int64_t tile, auto at) {
    const std::int64_t rows = batch * p.length * p.channels;
    const std::int64_t sums = tile * of_tile + batch * p.length * p.size;
    Channels(p, batch, at)
        .backward({upstream, state + batch * of_sample, input + rows, dt + rows,
                   a + batch * of_sample, b + sums, c + sums, d + batch * p.channels});
  });
  const auto add_up = [&](const char* name, float* sums, std::int64_t rows, std::int64_t width) {
    if (const Output result = call.output(name)) add_rows(call, sums, rows, width, result);
  };
  add_up("grad_a", a, p.batches, of_sample);
  add_up("grad_b", b, p.tiles, of_tile);
  add_up("grad_c", c, p.tiles, of_tile);
  add_up("grad_d", d, p.batches, p.channels);
}

const Registration kForward("selective_scan",
                            {.version = 1, .plan = plan_scan<false>, .run = forward});
const Registration kBackward("selective_scan_backward",
                             {.version = 1, .plan = plan_scan<true>, .run = backward});

}  // namespace
}  // namespace wholeop::kernels::scans
