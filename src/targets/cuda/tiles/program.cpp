#include "targets/cuda/tiles/program.h"

#include <algorithm>
#include <numbers>

#include "targets/cuda/custom_call.h"
#include "targets/cuda/tiles/triton.h"

namespace wholeop::cuda {
namespace {

using ir::DType;
using ir::Value;
using ir::Values;

/// The operands of a load or a store: the tile's first element, the distances from that, and which
/// of those exist if some may not.
Values address(const Array& array, const std::vector<Span>& spans, bool is_vector) {
  Value first = constant(*array.builder, {DType::I64, {}}, false);
  Value distances = constant(*array.builder, {DType::I32, {}}, false);
  Values exists;
  std::int64_t stride = 1;
  for (std::int64_t dim = array.type.rank() - 1; dim >= 0; stride *= array.type.shape[dim--]) {
    const Span& span = spans.at(dim);
    first = first + convert(span.start, DType::I64) * scalar_like(first, stride);
    if (span.size == 0) continue;
    const auto shaped = [&](Value vector) { return is_vector ? vector : span.shaped(vector); };
    distances = distances + shaped(span.steps() * scalar_like(span.start, stride));
    const bool has_end = span.end.builder != nullptr;
    if (!has_end && array.type.shape[dim] % span.size == 0) continue;
    const Value end = has_end ? span.end : scalar_like(span.start, array.type.shape[dim]);
    const Value inside = shaped(span.start + span.steps() < end);
    exists = {exists.empty() ? inside : exists[0] & inside};
  }
  Values all{first, distances};
  if (!exists.empty()) all.push_back(broadcast_to(exists[0], distances.shape()));
  return all;
}

/// The span of a tile that is a vector, a row or a column. Triton loads those best as vectors.
const Span* only_span(const std::vector<Span>& spans) {
  const auto is_long = [](const Span& span) { return span.size > 0; };
  return std::ranges::count_if(spans, is_long) == 1 ? &*std::ranges::find_if(spans, is_long)
                                                    : nullptr;
}

}  // namespace

Value Span::shaped(Value vector) const {
  return axis < 0 ? vector : reshape(vector, axis == 0 ? ir::Shape{size, 1} : ir::Shape{1, size});
}

Value Span::steps() const { return iota(*start.builder, {DType::I32, {size}}, 0); }

Value Array::load(const std::vector<Span>& spans) const {
  const Span* const only = only_span(spans);
  const Values operands = address(*this, spans, only != nullptr);
  const Value tile =
      builder->emit("tt.load", operands, {type.dtype, operands[1].shape()}, {{"array", number}});
  return only != nullptr ? only->shaped(tile) : tile;
}

void Array::store(const std::vector<Span>& spans, Value tile) const {
  Values operands = address(*this, spans, only_span(spans) != nullptr);
  operands.insert(operands.begin(), convert(tile, type.dtype));
  builder->emit_many("tt.store", operands, {}, {{"array", number}});
}

// Results count down from -1, since XLA passes them after all operands.
Array TileProgram::reads(Value operand) {
  operands_.push_back(operand);
  return {&builder_, std::ssize(operands_) - 1, operand.type()};
}

Array TileProgram::writes(const ir::Type& result) {
  results_.push_back(result);
  return {&builder_, -std::ssize(results_), result};
}

Value TileProgram::place(std::int64_t dim) {
  return builder_.emit("tt.get_program_id", {}, {DType::I32, {}}, {{"axis", dim}});
}

Value TileProgram::integer(std::int64_t number) {
  return constant(builder_, {DType::I32, {}}, number);
}

Value TileProgram::zeros(const ir::Shape& shape) {
  return constant(builder_, {DType::F32, shape}, 0.0);
}

// A region could use no value from outside, so the turn's ops lie between two that mark it.
Values TileProgram::repeat(Value first, Value end, const Values& state, const Turn& turn) {
  Values operands{end, first};
  operands.insert(operands.end(), state.begin(), state.end());
  const Values now =
      builder_.emit_many("scf.for", operands, ir::types_of({operands.begin() + 1, operands.end()}));
  return builder_.emit_many("scf.yield", turn(now[0], {now.begin() + 1, now.end()}),
                            types_of(state));
}

Values TileProgram::launch(const Launch& launch) const {
  const auto i32 = [](std::int64_t n) { return ir::Verbatim{std::to_string(n) + " : i32"}; };
  const ir::Attributes config{
      {"name", name_},
      {"ir", triton_text(name_, module_.main, types_of(operands_), results_)},
      {"grid_x", i32(launch.grid[0])},
      {"grid_y", i32(launch.grid[1])},
      {"grid_z", i32(launch.grid[2])},
      {"num_warps", i32(launch.warps)},
      {"num_stages", i32(launch.stages)},
      {"debug", false}};
  return custom_call("__gpu$xla.gpu.triton", operands_, results_, config);
}

Value quick_exp(Value x) { return x.builder->emit("tt.exp2", {x * std::numbers::log2e}, x.type()); }

Value quick_tanh(Value x) { return 1 - 2 / (quick_exp(x * 2) + 1); }

Value add_product(Value sums, Value a, Value b, ir::Precision precision) {
  // Three products of TF32 parts come as near to float32 as PyTorch's own attention does.
  const bool is_split = a.dtype() == DType::F32 && precision == ir::Precision::Highest;
  return sums.builder->emit("tt.dot", {a, b, sums}, sums.type(),
                            {{"precision", std::string(is_split ? "tf32x3" : "tf32")}});
}

}  // namespace wholeop::cuda
