#include "targets/cpu/kernels/entries/attention/problem.h"

#include <limits>

namespace wholeop::kernels::attention {
namespace {

void plan_hidden(Plan& plan, const ir::Shape& scores) {
  ir::Shape shape = plan.next_operand().shape;
  plan.operand("hidden", {ir::DType::Bool, shape});
  require(!shape.empty() && shape.size() <= 4 && shape.back() == scores[3],
          "hidden must have an element for each key");
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  ir::Dims strides = ir::row_major_strides(shape);
  for (std::size_t dim = 0; dim < 3; ++dim) {
    require(shape[dim] == 1 || shape[dim] == scores[dim], "the operands do not broadcast");
    if (shape[dim] == 1) strides[dim] = 0;
  }
  plan.set("hidden_strides", ir::dense_array(strides));
}

/// What version 3 has added.
void plan_extensions(Plan& plan, const ir::Shape& scores) {
  if (plan.has("sinks")) {
    plan.strided_floats("sinks", {scores[0], scores[1], scores[2]},
                        [](const ir::Dims& /*strides*/) { return true; });
  }
  const auto tokens = [&](const std::string& name, ir::DType dtype, std::int64_t count) {
    if (!plan.has(name)) return;
    const bool is_shared = plan.next_operand().elements() == count;
    plan.operand(name, {dtype, {is_shared ? 1 : scores[0], count}});
    plan.set(name + "_stride", is_shared ? 0 : count);
  };
  require(plan.has("query_segments") == plan.has("key_segments"), "segments come in pairs");
  tokens("query_segments", ir::DType::I64, scores[2]);
  tokens("key_segments", ir::DType::I64, scores[3]);
  tokens("key_mask", ir::DType::Bool, scores[3]);
  tokens("query_positions", ir::DType::I64, scores[2]);
  tokens("key_positions", ir::DType::I64, scores[3]);

  const auto given = [&](const char* name) { return ir::find(plan.signature().attributes, name); };
  const auto side = [&](const char* name) {
    if (given(name) == nullptr) return 2 * kFarthest;
    return std::clamp(given(name)->as<std::int64_t>(), -kFarthest, kFarthest);
  };
  const bool has_limits = plan.has("key_segments") || plan.has("key_mask") ||
                          given("window_left") != nullptr || given("window_right") != nullptr;
  if (!has_limits && given("softcap") == nullptr) return;
  const double softcap = given("softcap") != nullptr ? given("softcap")->number() : 0;
  require(given("softcap") == nullptr || (softcap > 1e-30 && softcap < 1e30),
          "softcap is not a positive number that float32 holds");
  plan.set("limits",
           ir::dense_array({has_limits ? 1 : 0, side("window_left"), side("window_right")}));
  plan.set("softcap", softcap);
  plan.set("mask_value", given("mask_value") != nullptr ? given("mask_value")->number()
                                                        : -std::numeric_limits<double>::infinity());
}

template <typename T>
Tokens<T> tokens_of(const Call& call, const std::string& name) {
  const T* const data = call.operand<T>(name);
  return {data, data != nullptr ? call.integer(name + "_stride") : 0};
}

}  // namespace

bool has_contiguous_rows(const ir::Dims& strides) { return strides[3] == 1; }

bool is_spelled_out(const Plan& plan) {
  const ir::Attribute* flag = ir::find(plan.signature().attributes, "spelled_out");
  return flag != nullptr && flag->as<bool>();
}

Shapes plan_inputs(Plan& plan) {
  const ir::Shape query = plan.next_operand().shape;
  const ir::Shape given = plan.next_operand(2).shape;
  require(query.size() == 4 && given.size() == 4, "the inputs must have four dimensions");
  require(query[1] % given[1] == 0, "the key heads do not divide the query heads");
  Shapes shapes{.query = query,
                .key = {query[0], given[1], given[2], query[3]},
                .value = {query[0], given[1], given[2], given[3]},
                .output = {query[0], query[1], query[2], given[3]},
                .logsumexp = {query[0], query[1], query[2]}};
  plan.strided_floats("query", shapes.query, has_contiguous_rows);
  plan.strided_floats("key", shapes.key, has_contiguous_rows);
  plan.strided_floats("value", shapes.value, has_contiguous_rows);
  const ir::Shape scores{query[0], query[1], query[2], given[2]};
  if (plan.has("attn_mask")) {
    shapes.mask = plan.next_operand().shape;
    plan.strided_floats("attn_mask", scores,
                        [](const ir::Dims& strides) { return strides[3] <= 1; });
    shapes.mask.insert(shapes.mask.begin(), 4 - shapes.mask.size(), 1);
  }
  if (plan.has("hidden")) plan_hidden(plan, scores);
  plan_extensions(plan, scores);
  plan.set("fill", plan.has("hidden") ? plan.attribute("fill").number() : 0.0);
  plan.set("spelled_out", is_spelled_out(plan));
  plan.set("sizes",
           ir::dense_array({query[0], query[1], given[1], query[2], given[2], query[3], given[3]}));
  for (const char* name : {"dropout_p", "is_causal", "scale"}) plan.pass(name);
  return shapes;
}

void plan_dropout(Plan& plan) {
  const double p = plan.attribute("dropout_p").number();
  require(p >= 0 && p <= 1, "dropout_p is not a probability");
  if (p == 0) return;
  for (const char* name : {"seed", "offset"}) plan.operand(name, {ir::DType::I64, {}});
}

Heads<Input> input_heads(const Call& call, const std::string& name) {
  const Input data = call.input(name);
  return data ? Heads<Input>{data, call.integers(name + "_strides")} : Heads<Input>{};
}

Heads<Output> output_heads(const Call& call, const std::string& name) {
  const Output data = call.output(name);
  return data ? Heads<Output>{data, call.integers(name + "_strides")} : Heads<Output>{};
}

[[gnu::flatten]] float size_of(const matrix::Matrix& matrix, std::int64_t rows,
                               std::int64_t width) {
  simd::Accumulator<simd::Sum> total;
  for (std::int64_t row = 0; row < rows; ++row) {
    const Input values = matrix.from(row, 0).data;
    simd::for_each(0, width, [&](auto at) { total.add(at, abs(at.load(values))); });
  }
  return total.result();
}

Problem::Problem(const Call& call)
    : scale(static_cast<float>(call.real("scale"))),
      fill(static_cast<float>(call.real("fill"))),
      is_causal(call.flag("is_causal")),
      is_spelled_out(call.flag("spelled_out")),
      query(input_heads(call, "query")),
      key(input_heads(call, "key")),
      value(input_heads(call, "value")),
      mask(input_heads(call, "attn_mask")),
      sinks(input_heads(call, "sinks")),
      query_segments(tokens_of<std::int64_t>(call, "query_segments")),
      key_segments(tokens_of<std::int64_t>(call, "key_segments")),
      positions(tokens_of<std::int64_t>(call, "query_positions")),
      key_positions(tokens_of<std::int64_t>(call, "key_positions")),
      key_mask(tokens_of<std::uint8_t>(call, "key_mask")),
      unit(matrix::unit_for(call.may_round() ||
                            (query.data.is_half && key.data.is_half && value.data.is_half))) {
  const auto sizes = call.integers("sizes");
  batches = sizes[0];
  heads = sizes[1];
  group = heads / sizes[2];
  queries = sizes[3];
  keys = sizes[4];
  key_width = sizes[5];
  value_width = sizes[6];
  // A mask along the diagonal wastes half a block for each query.
  const std::int64_t most = is_causal ? matrix::kStripHeight : kQueryBlock;
  const std::int64_t even = divide_up(queries, divide_up(queries, most));
  block = std::min(most, round_up(even, unit == matrix::Unit::Amx ? 32 : 6));
  if (const auto* flags = call.operand<std::uint8_t>("hidden"))
    hidden = {flags, call.integers("hidden_strides")};
  if (call.has("limits")) {
    const auto limits = call.integers("limits");
    has_limits = limits[0] != 0;
    window_left = limits[1];
    window_right = limits[2];
    softcap = static_cast<float>(call.real("softcap"));
    mask_value = static_cast<float>(call.real("mask_value"));
  }
  if (const double p = call.real("dropout_p"); p > 0) {
    dropout.emplace(*call.operand<std::int64_t>("seed"), *call.operand<std::int64_t>("offset"), p);
  }
}

void Problem::announce_keys(matrix::Ahead& ahead, const Query& query) const {
  const Query first{query.batch, query.head / group, 0};
  key.announce(ahead, first, std::min(keys, kKeyBlock), key_width);
  value.announce(ahead, first, std::min(keys, kKeyBlock), value_width);
}

Blocks::Blocks(const Problem& problem, std::int64_t width, bool is_transposed)
    : problem_(problem),
      width_(width),
      is_transposed_(is_transposed),
      block_size_(is_transposed ? right_size(problem.unit, width, kKeyBlock)
                                : right_size(problem.unit, kKeyBlock, width)),
      blocks_(divide_up(problem.keys_in_use(), kKeyBlock)),
      memory_(std::ssize(blocks_) * block_size_) {}

void Blocks::take(const matrix::Matrix& rows) {
  if (rows.data.data != source_.data.data) std::ranges::fill(blocks_, matrix::Right{});
  source_ = rows;
}

const matrix::Right& Blocks::operator[](std::int64_t first) {
  matrix::Right& block = blocks_[first / kKeyBlock];
  if (block.words != nullptr) return block;
  const matrix::Matrix source = source_.from(first, 0);
  const std::int64_t count = std::min(kKeyBlock, problem_.keys_in_use() - first);
  float* memory = memory_.data() + first / kKeyBlock * block_size_;
  block = is_transposed_ ? as_right(problem_.unit, source.transposed(), width_, count, memory)
                         : as_right(problem_.unit, source, count, width_, memory);
  return block;
}

}  // namespace wholeop::kernels::attention
