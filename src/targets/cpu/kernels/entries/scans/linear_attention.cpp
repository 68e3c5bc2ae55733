// The gated delta rule and Mamba-2's scan. Both name their operands as the first does.

#include <cmath>
#include <vector>

#include "targets/cpu/kernels/entries/scans/head_recurrence.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::scans {
namespace {

struct Shapes {
  Shapes(const ir::Shape& of_key, ir::Shape of_value) : value(std::move(of_value)) {
    require(of_key.size() == 4 && value.size() == 4 && value[2] % of_key[2] == 0,
            "the shapes are not those of linear attention");
    key = {value[0], value[1], of_key[2], of_key[3]};
  }

  [[nodiscard]] ir::Shape gate() const { return {value[0], value[1], value[2]}; }
  [[nodiscard]] ir::Shape heads() const { return {value[2]}; }
  [[nodiscard]] ir::Shape state() const { return {value[0], value[2], key[3], value[3]}; }

  ir::Shape key;
  ir::Shape value;
};

template <bool kIsDeltaRule, bool kIsBackward>
void plan_scan(Plan& plan) {
  const std::size_t ahead = !kIsBackward ? 0 : plan.has("grad_final_state") ? 2 : 1;
  const Shapes s(plan.next_operand(ahead + (kIsDeltaRule ? 1 : 3)).shape,
                 plan.next_operand(ahead + (kIsDeltaRule ? 2 : 0)).shape);
  ir::Shape decays = s.gate();
  if (kIsDeltaRule && plan.next_operand(ahead + 3).shape.size() == 4) decays.push_back(s.key[3]);
  if (kIsBackward) {
    plan_sequence(plan, "grad_output", s.value);
    plan.optional_floats("grad_final_state", s.state());
  }
  // As the composite calls each, and as this file does.
  struct Role {
    std::string given;
    std::string name;
    ir::Shape shape;
  };
  using Roles = std::vector<Role>;
  Roles roles = kIsDeltaRule ? Roles{{"query", "query", s.key},
                                     {"key", "key", s.key},
                                     {"value", "value", s.value},
                                     {"g", "g", decays},
                                     {"beta", "beta", s.gate()}}
                             : Roles{{"input", "value", s.value},
                                     {"dt", "beta", s.gate()},
                                     {"a", "a", s.heads()},
                                     {"b", "key", s.key},
                                     {"c", "query", s.key}};
  for (const auto& [given, name, shape] : roles)
    shape.size() == 4 && name != "g" ? plan_sequence(plan, name.c_str(), shape)
                                     : plan.floats(name, shape);
  if (!kIsDeltaRule) {
    plan.optional_floats("d", s.heads());
    roles.push_back({"d", "d", s.heads()});
  }
  plan.optional_floats("initial_state", s.state());
  roles.push_back({"initial_state", "initial_state", s.state()});

  for (const auto& [given, name, shape] : kIsBackward ? roles : Roles()) {
    if (plan.gives("grad_" + given)) plan.float_result("grad_" + name, shape);
  }
  if (!kIsBackward) {
    plan.float_result("output", s.value);
    plan.optional_float_result("final_state", s.state());
  }
  plan.set("sizes", ir::dense_array({s.value[0], s.value[1], s.value[2], s.key[2], s.key[3],
                                     s.value[3], decays.size() == 4 ? decays[3] : 1}));
  plan.set("scale", kIsDeltaRule ? plan.attribute("scale").number() : 1.0);
  if (const ir::Attribute* eps = ir::find(plan.signature().attributes, "norm_eps"))
    plan.set("norm_eps", eps->number());
  // The queries and the keys as the recurrence takes them, and then each head's gradients of those.
  plan.reserve_scratch(2 * ir::element_count(s.key) +
                       (kIsBackward ? 2 * ir::element_count(s.gate()) * s.key[3] : 0));
}

template <bool kIsDeltaRule>
class Scan {
 public:
  explicit Scan(const Call& call)
      : call_(call),
        batches_(call.integers("sizes")[0]),
        length_(call.integers("sizes")[1]),
        heads_(call.integers("sizes")[2]),
        key_heads_(call.integers("sizes")[3]),
        key_width_(call.integers("sizes")[4]),
        value_width_(call.integers("sizes")[5]),
        decays_(call.integers("sizes")[6]),
        normalizes_(call.has("norm_eps")),
        epsilon_(normalizes_ ? static_cast<float>(call.real("norm_eps")) : 0),
        sides_{side(0, "query", call.real("scale")), side(1, "key", 1)},
        value_(call, "value"),
        g_(call.input("g")),
        beta_(call.input("beta")),
        a_(call.input("a")),
        d_(call.input("d")),
        state_(call.input("initial_state")) {
    for_each_key([&](const Side& side, Input given, std::int64_t place, std::int64_t /*row*/) {
      const float factor = side.scale * inverse_length(given);
      simd::for_each(0, key_width_, [&](auto at) {
        at.store(side.prepared + place * key_width_, at.load(given) * factor);
      });
    });
  }

  void forward() const {
    const Output output = call_.output("output");
    const Output last = call_.output("final_state");
    const std::int64_t tiles = divide_up(value_width_, kWidestCursor);
    call_.parallel_for(batches_ * heads_ * tiles, grain(), [&](auto begin, auto end) {
      for (auto task = begin; task < end; ++task) {
        const std::int64_t number = task / tiles;
        const std::int64_t column = task % tiles * kWidestCursor;
        const Head head = head_of(number);
        simd::for_each(column, std::min(value_width_, column + kWidestCursor), [&](auto at) {
          with_recurrence(head, at, [&](const auto& recurrence) {
            recurrence.forward(rows_of(output, number), last + number * state_size());
          });
        });
      }
    });
  }

  void backward() const {
    const Sequence upstream(call_, "grad_output");
    const Input last = call_.input("grad_final_state");
    const Output first = call_.output("grad_initial_state");
    const Output values = call_.output("grad_value");
    const Output decays = call_.output("grad_g");
    const Output strengths = call_.output("grad_beta");
    std::vector<std::array<double, 2>> of_a_and_d(batches_ * heads_);
    call_.parallel_for(batches_ * heads_, grain(), [&](auto begin, auto end) {
      const Buffer unwanted(value_width_);
      for (auto number = begin; number < end; ++number) {
        const Head head = head_of(number);
        HeadGradients g{{upstream.at(number / heads_, 0, number % heads_), upstream.strides[1]},
                        last + number * state_size(),
                        first + number * state_size(),
                        values ? rows_of(values, number) : ByToken<Output>{unwanted.data()},
                        cleared_sums(sides_[0], number),
                        cleared_sums(sides_[1], number),
                        std::vector<float>(length_ * decays_),
                        std::vector<float>(length_)};
        simd::for_each(0, value_width_, [&](auto at) {
          with_recurrence(head, at, [&](const auto& recurrence) { recurrence.backward(g); });
        });
        of_a_and_d[number][1] = g.skip;
        for (std::int64_t token = 0; token < length_; ++token) {
          const float through_decay = a_ ? g.log_decay[token] * a_[number % heads_] : 0;
          if (decays)
            simd::copy(&g.log_decay[token * decays_], decays_,
                       decays + gate_of(number, token) * decays_);
          if (strengths) strengths.set(gate_of(number, token), g.strength[token] + through_decay);
          of_a_and_d[number][0] += g.log_decay[token] * head.strength[token];
        }
      }
    });
    for (const std::size_t which : {0, 1}) {
      const Output result = call_.output(which == 0 ? "grad_a" : "grad_d");
      for (std::int64_t head = 0; result && head < heads_; ++head) {
        double total = 0;
        for (std::int64_t batch = 0; batch < batches_; ++batch)
          total += of_a_and_d[batch * heads_ + head][which];
        result.set(head, static_cast<float>(total));
      }
    }
    for_each_key([&](const Side& side, Input given, std::int64_t place, std::int64_t row) {
      if (side.gradient) finish_key(side, given, place, side.gradient + row * key_width_);
    });
  }

 private:
  /// The queries or the keys. `prepared` and `sums` have heads before tokens.
  struct Side {
    Sequence given;
    float scale;
    float* prepared;
    float* sums;
    Output gradient;
  };

  [[nodiscard]] Side side(std::int64_t place, const std::string& name, double scale) const {
    const std::int64_t size = batches_ * length_ * key_width_;
    const bool is_backward = static_cast<bool>(call_.input("grad_output"));
    return {{call_, name},
            static_cast<float>(scale),
            call_.scratch() + place * key_heads_ * size,
            is_backward ? call_.scratch() + (2 * key_heads_ + place * heads_) * size : nullptr,
            call_.output("grad_" + name)};
  }

  template <typename Cursor>
  void with_recurrence(const Head& head, const Cursor& at, const auto& body) const {
    if constexpr (kIsDeltaRule) {
      if (decays_ > 1) return body(Recurrence<true, true, Cursor>(head, at));
    }
    body(Recurrence<kIsDeltaRule, false, Cursor>(head, at));
  }

  /// The body gets a row's place with heads before tokens, and with tokens before heads.
  void for_each_key(const auto& body) const {
    const std::int64_t rows = batches_ * length_ * key_heads_;
    call_.parallel_for(rows, grain_for(2 * key_width_), [&](auto begin, auto end) {
      for (auto row = begin; row < end; ++row) {
        const std::int64_t head = row % key_heads_;
        const std::int64_t token = row / key_heads_ % length_;
        const std::int64_t batch = row / key_heads_ / length_;
        for (const Side& each : sides_) {
          body(each, each.given.at(batch, token, head),
               (batch * key_heads_ + head) * length_ + token, row);
        }
      }
    });
  }

  [[nodiscard]] float inverse_length(Input x) const {
    if (!normalizes_) return 1;
    const auto square = [=](auto at) { return at.load(x) * at.load(x); };
    return 1 / std::sqrt(simd::reduce<simd::Sum>(0, key_width_, square) + epsilon_);
  }

  /// Adds up the gradients from the heads that share the row, and takes them through its norm.
  void finish_key(const Side& side, Input given, std::int64_t place, Output result) const {
    const std::int64_t group = heads_ / key_heads_;
    float* const sums =
        side.sums + (place / length_ * group * length_ + place % length_) * key_width_;
    const float along = simd::reduce<simd::Sum>(0, key_width_, [&](auto at) {
      auto total = at.load(sums);
      for (std::int64_t member = 1; member < group; ++member)
        total = total + at.load(sums + member * length_ * key_width_);
      at.store(sums, total);
      return total * at.load(given);
    });
    const float factor = inverse_length(given);
    simd::for_each(0, key_width_, [&](auto at) {
      auto total = at.load(sums);
      if (normalizes_) total = total - at.load(given) * factor * (along * factor);
      at.store(result, total * (factor * side.scale));
    });
  }

  [[nodiscard]] std::int64_t state_size() const { return key_width_ * value_width_; }
  [[nodiscard]] std::int64_t grain() const { return grain_for(length_ * state_size() / 4 + 1); }

  // Heads are numbered through all samples.
  [[nodiscard]] std::int64_t gate_of(std::int64_t number, std::int64_t token) const {
    return (number / heads_ * length_ + token) * heads_ + number % heads_;
  }
  [[nodiscard]] ByToken<Output> rows_of(Output tensor, std::int64_t number) const {
    return {tensor + gate_of(number, 0) * value_width_, heads_ * value_width_};
  }
  [[nodiscard]] ByToken<float*> cleared_sums(const Side& side, std::int64_t number) const {
    float* const sums = side.sums + number * length_ * key_width_;
    simd::fill(sums, length_ * key_width_, 0);
    return {sums, key_width_};
  }
  [[nodiscard]] Head head_of(std::int64_t number) const {
    const std::int64_t keys = number / (heads_ / key_heads_) * length_ * key_width_;
    Head head{length_,
              key_width_,
              value_width_,
              {sides_[0].prepared + keys, key_width_},
              {sides_[1].prepared + keys, key_width_},
              {value_.at(number / heads_, 0, number % heads_), value_.strides[1]},
              std::vector<float>(length_ * decays_),
              std::vector<float>(length_),
              static_cast<bool>(d_),
              d_ ? d_[number % heads_] : 0,
              state_ + number * state_size()};
    for (std::int64_t token = 0; token < length_; ++token) {
      const float strength = head.strength[token] = beta_[gate_of(number, token)];
      float* const decays = &head.decay[token * decays_];
      const Input logarithms = g_ + gate_of(number, token) * decays_;
      if (decays_ > 1)
        simd::for_each(0, decays_,
                       [&](auto at) { at.store(decays, simd::exp(at.load(logarithms))); });
      else
        *decays = std::exp(kIsDeltaRule ? logarithms[0] : strength * a_[number % heads_]);
    }
    return head;
  }

  const Call& call_;
  FlushedDenormals flushed_;
  std::int64_t batches_;
  std::int64_t length_;
  std::int64_t heads_;
  std::int64_t key_heads_;
  std::int64_t key_width_;
  std::int64_t value_width_;
  /// For each token and head.
  std::int64_t decays_;
  bool normalizes_;
  float epsilon_;
  std::array<Side, 2> sides_;
  Sequence value_;
  Input g_;
  Input beta_;
  Input a_;
  Input d_;
  Input state_;
};

template <bool kIsDeltaRule, bool kIsBackward>
constexpr Definition kScan{
    .version = 1, .plan = plan_scan<kIsDeltaRule, kIsBackward>, .run = [](const Call& call) {
      const Scan<kIsDeltaRule> scan(call);
      kIsBackward ? scan.backward() : scan.forward();
    }};

const Registration kDeltaRule("gated_delta_rule", kScan<true, false>);
const Registration kDeltaRuleBackward("gated_delta_rule_backward", kScan<true, true>);
const Registration kMamba("mamba2_scan", kScan<false, false>);
const Registration kMambaBackward("mamba2_scan_backward", kScan<false, true>);

}  // namespace
}  // namespace wholeop::kernels::scans
