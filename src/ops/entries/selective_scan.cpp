// Mamba's scan. Each channel has a vector of state, which starts as zeros. For each token:
//
//   state = exp(dt * a) * state + dt * input * b
//   output = sum(state * c) + d * input
//
// `input` and `dt` are [batch, length, channels], `a` is [channels, size], `b` and `c` are
// [batch, length, size], `d` is [channels], and the state is [batch, channels, size].
#include "ops/catalogue.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/scan.h"

namespace wholeop::ops {
namespace {

/// Only a chunk of tokens has its states at one time.
constexpr std::int64_t kChunk = 32;

/// Along the tokens, with `filler` in the places that become free.
Value delayed(Value x, std::int64_t steps, double filler) {
  return pad(x, filler, {0, steps, 0, 0}, {0, -steps, 0, 0}, {0, 0, 0, 0});
}

/// `state = factor * state + term` for each token, in rounds that double the reach.
Value running(Value factors, Value terms, Value state) {
  for (std::int64_t reach = 1; reach < terms.size(1); reach *= 2) {
    terms = terms + factors * delayed(terms, reach, 0);
    factors = factors * delayed(factors, reach, 1);
  }
  return terms + factors * unsqueezed(state, 1);
}

Value at_token(Value x, std::int64_t token) {
  return reshape(narrow(x, 1, token, 1), {x.size(0), x.size(2), x.size(3)});
}

/// All are [batch, tokens, channels, size], or broadcast to that.
struct Chunk {
  Chunk(const Values& slices, Value a, Value state)
      : input(unsqueezed(slices[0], 3)),
        dt(unsqueezed(slices[1], 3)),
        b(unsqueezed(slices[2], 2)),
        c(unsqueezed(slices[3], 2)),
        decays(exp(dt * a)),
        states(running(decays, dt * input * b, state)) {}

  [[nodiscard]] Value last_state() const { return at_token(states, states.size(1) - 1); }

  Value input;
  Value dt;
  Value b;
  Value c;
  Value decays;
  Value states;
};

Value chunked(Value x) { return in_chunks(x, kChunk); }

Turn start_of(Context& op) {
  const Value a = op.tensor("a");
  return {
      {op.constant(0.0, {op.raw("input").size(0), a.size(0), a.size(1)})},
      each_given({op.tensor("input"), op.tensor("dt"), op.tensor("b"), op.tensor("c")}, chunked)};
}

Value with_skip(Context& op, Value chunks, Value input) {
  const Value scanned = unchunked(chunks, input.size(1));
  return op.has("d") ? scanned + input * op.tensor("d") : scanned;
}

/// The slices are the operands, the state before them and the output's gradient. The state is the
/// gradient of the state after them, and that of `a` so far.
Turn chunk_backward(const Turn& turn, const Values& shared) {
  const Value a = shared[0];
  const Value before = turn.slices[4];
  const Chunk chunk(turn.slices, a, before);
  const Value grad = unsqueezed(turn.slices[5], 3);
  const Value grad_states = reverse(running(delayed(reverse(chunk.decays, {1}), 1, 1),
                                            reverse(grad * chunk.c, {1}), turn.state[0]),
                                    {1});
  const Value earlier =
      narrow(ir::concatenate({unsqueezed(before, 1), chunk.states}, 1), 1, 0, grad.size(1));
  const Value carried = grad_states * chunk.decays;
  const Value of_exponent = carried * earlier;
  const Value of_term = sum(grad_states * chunk.b, {3});
  return {{at_token(carried, 0), turn.state[1] + sum(of_exponent * chunk.dt, {0, 1})},
          {of_term * turn.slices[1], sum(of_exponent * a, {3}) + of_term * turn.slices[0],
           sum(grad_states * (chunk.dt * chunk.input), {2}), sum(grad * chunk.states, {2})}};
}

template <bool kIsBackward>
Splits by_sample_and_channel(const Call& call) {
  using Letters = std::vector<std::string_view>;
  return split_by_letters(
      call,
      {{"input", "b.c"},
       {"dt", "b.c"},
       {"a", "c"},
       {"b", "b"},
       {"c", "b"},
       {"d", "c"},
       {"grad_output", "b.c"},
       {"grad_final_state", "bc"}},
      kIsBackward ? Letters{"b.c", "b.c", "c", "b", "b", "c"} : Letters{"b.c", "bc"});
}

}  // namespace

WHOLEOP_COMPOSITE(selective_scan, 1,
                  .signature = "(input, dt, a, b, c, d?){} -> (output, final_state)",
                  .result_names = {"output", "final_state"},
                  .splits = by_sample_and_channel<false>) {
  const Turn last =
      scan(start_of(op), {op.tensor("a")}, false, [](const Turn& turn, const Values& shared) {
        const Chunk chunk(turn.slices, shared[0], turn.state[0]);
        return Turn{{chunk.last_state()}, {sum(chunk.states * chunk.c, {3})}};
      });
  return {with_skip(op, last.slices[0], op.tensor("input")), last.state[0]};
}

WHOLEOP_COMPOSITE(selective_scan_backward, 1,
                  .signature =
                      "(grad_output, grad_final_state?, input, dt, a, b, c, d?){} -> (grad_input, "
                      "grad_dt, grad_a, grad_b, grad_c, grad_d)",
                  .result_names = {"grad_input", "grad_dt", "grad_a", "grad_b", "grad_c", "grad_d"},
                  .splits = by_sample_and_channel<true>) {
  const Value a = op.tensor("a");
  const Value grad = op.tensor("grad_output");
  Turn whole = start_of(op);
  const Turn states = scan(whole, {a}, false, [](const Turn& turn, const Values& shared) {
    return Turn{{Chunk(turn.slices, shared[0], turn.state[0]).last_state()}, turn.state};
  });
  whole.slices.insert(whole.slices.end(), {states.slices[0], chunked(grad)});
  if (op.has("grad_final_state")) whole.state[0] = op.tensor("grad_final_state");
  whole.state.push_back(op.constant(0.0, a.shape()));
  const Turn first = scan(whole, {a}, true, chunk_backward);
  const auto joined = [&](size_t i) { return unchunked(first.slices[i], grad.size(1)); };
  return {with_skip(op, first.slices[0], grad),  joined(1), first.state[1], joined(2), joined(3),
          sum(grad * op.tensor("input"), {0, 1})};
}

}  // namespace wholeop::ops
