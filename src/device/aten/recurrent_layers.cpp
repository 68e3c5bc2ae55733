// Keeps each layer of nn.LSTM, nn.GRU and nn.RNN whole. PyTorch would unroll it above autograd, so
// it is taken over there, with a gradient of our own.
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_cell.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_cell.h>
#include <ATen/ops/rnn_relu_cell.h>
#include <ATen/ops/rnn_tanh_cell.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <utility>

#include "device/autograd/make_node.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/autograd/saving.h"
#include "device/autograd/transforms.h"
#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

struct Cell {
  const char* entry;
  const char* backward_entry;
  std::int64_t gates;
  /// The blocks of its workspace.
  std::int64_t saved;
  const char* nonlinearity = nullptr;
  /// One step of a cell that has a single state.
  decltype(&at::gru_cell) step = nullptr;

  [[nodiscard]] bool has_cx() const { return step == nullptr; }
};

constexpr Cell kLstm{"lstm", "lstm_backward", 4, 6};
constexpr Cell kGru{"gru", "gru_backward", 3, 5, nullptr, &at::gru_cell};
constexpr Cell kTanh{"rnn", "rnn_backward", 1, 2, "tanh", &at::rnn_tanh_cell};
constexpr Cell kRelu{"rnn", "rnn_backward", 1, 2, "relu", &at::rnn_relu_cell};

/// The places of a layer's operands. Those that it lacks are undefined.
enum Operand : std::uint8_t {
  kInput,
  kHx,
  kCx,
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kWeightHr,
  kLengths
};

/// One layer in one direction. Its results are the output, hy and an LSTM's cy.
struct Layer {
  [[nodiscard]] ir::Attributes attributes() const {
    ir::Attributes all{{"reverse", is_reversed}};
    if (cell->nonlinearity != nullptr)
      all.push_back({"nonlinearity", std::string(cell->nonlinearity)});
    return all;
  }

  /// Under autocast the states may have other types than the rest. Each result then has the type
  /// of eager's last op for it.
  [[nodiscard]] at::ScalarType type_of_cy(const Tensors& x) const {
    return promoteTypes(x[kInput].scalar_type(), x[cell->has_cx() ? kCx : kHx].scalar_type());
  }
  [[nodiscard]] at::ScalarType type_of_hy(const Tensors& x) const {
    return cell->nonlinearity != nullptr || x[kWeightHr].defined() ? x[kInput].scalar_type()
                                                                   : type_of_cy(x);
  }

  /// From ops that autograd can differentiate again, in the widest type.
  [[nodiscard]] Tensors unrolled(Tensors x) const {
    const at::ScalarType widest = promoteTypes(type_of_cy(x), x[kHx].scalar_type());
    for (Tensor& operand : std::span(x).first(kLengths)) {
      if (operand.defined()) operand = operand.to(widest);
    }
    Tensors outputs = x[kInput].unbind(0);
    Tensors state{x[kHx]};
    if (cell->has_cx()) state.push_back(x[kCx]);
    for (std::int64_t turn = 0; turn < std::ssize(outputs); ++turn) {
      const std::int64_t time = is_reversed ? std::ssize(outputs) - 1 - turn : turn;
      Tensors next(state.size());
      if (x[kWeightHr].defined()) {
        const Tensors gates = (at::linear(outputs[time], x[kWeightIh], x[kBiasIh]) +
                               at::linear(state[0], x[kWeightHh], x[kBiasHh]))
                                  .chunk(4, 1);
        next[1] = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh();
        next[0] = at::linear(gates[3].sigmoid() * next[1].tanh(), x[kWeightHr]);
      } else if (cell->has_cx()) {
        std::tie(next[0], next[1]) =
            at::lstm_cell(outputs[time], state, x[kWeightIh], x[kWeightHh], x[kBiasIh], x[kBiasHh]);
      } else {
        next[0] =
            cell->step(outputs[time], state[0], x[kWeightIh], x[kWeightHh], x[kBiasIh], x[kBiasHh]);
      }
      outputs[time] = next[0];
      if (x[kLengths].defined()) {
        const Tensor is_active = x[kLengths].gt(time).unsqueeze(1);
        outputs[time] = at::where(is_active, next[0], 0);
        for (size_t i = 0; i < state.size(); ++i) next[i] = at::where(is_active, next[i], state[i]);
      }
      state = std::move(next);
    }
    state.insert(state.begin(), at::stack(outputs));
    return state;
  }

  const Cell* cell;
  bool is_reversed;
};

class LayerBackward final : public torch::autograd::Node {
 public:
  LayerBackward(const Layer& layer, const Tensors& operands, const Tensor& workspace)
      : Node(torch::autograd::collect_next_edges(operands)), layer_(layer) {
    saved_.reserve(operands.size() + 1);
    for (size_t i = 0; i < operands.size(); ++i) saved_.emplace_back(as_saved(operands, i), false);
    saved_.emplace_back(workspace, false);
  }

  [[nodiscard]] std::string name() const override {
    return std::string("Layer[") + layer_.cell->entry + "]Backward";
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  /// An operand that eager's gradient does not read may change meanwhile.
  [[nodiscard]] Tensor as_saved(const Tensors& x, size_t i) const {
    if (i == kBiasIh || i == kBiasHh) return unshared(x[i]);
    // For these eager has one op too, from oneDNN.
    if (layer_.cell->has_cx() && !x[kLengths].defined() && !x[kWeightHr].defined() &&
        x[kInput].scalar_type() == at::kFloat)
      return x[i];
    const bool is_unread = (i == kInput && !x[kWeightIh].requires_grad()) ||
                           (i == kWeightIh && !x[kInput].requires_grad()) ||
                           (i == kHx && !x[kWeightHh].requires_grad());
    return is_unread ? unshared(x[i]) : as_viewed(x[i]);
  }

  Tensors apply(Tensors&& grads) override {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(grads, &Tensor::defined)) return Tensors(num_outputs());
    Tensors saved;
    for (const auto& variable : saved_) saved.push_back(variable.unpack());
    const auto is_usual = [](const Tensor& grad) { return !grad.defined() || is_plain(grad); };
    if (at::GradMode::is_enabled() || !std::ranges::all_of(grads, is_usual))
      return through_steps(grads, std::move(saved));

    Tensors found(num_outputs());
    Tensors results;
    for (size_t i = 0; i < kLengths; ++i) {
      if (task_should_compute_output(i)) found[i] = empty(saved[i].sizes(), saved[i].scalar_type());
      if ((i != kCx && i != kWeightHr) || layer_.cell->has_cx()) results.push_back(found[i]);
    }
    grads.resize(3);
    record_own({layer_.cell->backward_entry,
                {{"grad_output", grads[0]},
                 {"grad_hy", grads[1]},
                 {"grad_cy", grads[2]},
                 {"input", saved[kInput]},
                 {"weight_ih", saved[kWeightIh]},
                 {"weight_hh", saved[kWeightHh]},
                 {"workspace", saved.back()},
                 {"lengths", saved[kLengths]},
                 {"weight_hr", saved[kWeightHr]}},
                layer_.attributes(),
                std::move(results)});
    return found;
  }

  [[nodiscard]] Tensors through_steps(const Tensors& grads, Tensors operands) const {
    const bool keeps_graph = at::GradMode::is_enabled();
    const at::AutoGradMode tracks(true);
    // The gradients stop at these, and so count no path from one operand to another.
    Tensors ends;
    for (size_t i = 0; i < kLengths; ++i) {
      operands[i] = with_history(operands[i], next_edge(i));
      if (task_should_compute_output(i)) ends.push_back(operands[i] = operands[i].alias());
    }
    const Tensors all = layer_.unrolled(operands);
    Tensors outputs;
    Tensors given;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) continue;
      outputs.push_back(all[i]);
      given.push_back(grads[i]);
    }
    const Tensors wanted = torch::autograd::grad(outputs, ends, given, keeps_graph, keeps_graph,
                                                 /*allow_unused=*/true);
    Tensors found(num_outputs());
    for (size_t i = 0, next = 0; i < kLengths; ++i) {
      if (task_should_compute_output(i)) found[i] = wanted[next++];
    }
    return found;
  }

  Layer layer_;
  /// The operands, and then the workspace.
  std::vector<torch::autograd::SavedVariable> saved_;
};

Tensors record_layer(const Layer& layer, const Tensors& x) {
  const at::ScalarType dtype = x[kInput].scalar_type();
  std::array shape{x[kInput].size(0), x[kHx].size(0), x[kHx].size(1)};
  Tensors results{empty(shape, layer.type_of_hy(x)), empty(x[kHx].sizes(), layer.type_of_hy(x))};
  if (layer.cell->has_cx()) results.push_back(empty(x[kCx].sizes(), layer.type_of_cy(x)));
  shape[2] += (layer.cell->saved - 1) * results.back().size(1);
  const bool is_tracked = torch::autograd::compute_requires_grad(at::TensorList(x));
  const Tensor workspace =
      is_tracked ? empty(shape, scalar_type_of(widened(dtype_of(dtype)))) : Tensor();
  results.push_back(workspace);
  record_own({layer.cell->entry,
              {{"input", x[kInput]},
               {"hx", x[kHx]},
               {"cx", x[kCx]},
               {"weight_ih", x[kWeightIh]},
               {"weight_hh", x[kWeightHh]},
               {"bias_ih", x[kBiasIh]},
               {"bias_hh", x[kBiasHh]},
               {"lengths", x[kLengths]},
               {"weight_hr", x[kWeightHr]}},
              layer.attributes(),
              results});
  results.pop_back();
  if (is_tracked)
    torch::autograd::set_history(results, make_node<LayerBackward>(layer, x, workspace));
  return results;
}

/// Whether autocast would change the type in which a product takes it.
bool is_cast(const Tensor& tensor) {
  return at::autocast::is_autocast_enabled(kDeviceType) &&
         at::autocast::is_eligible(tensor, kDeviceType);
}

Tensor cast(const Tensor& tensor) {
  if (!is_cast(tensor)) return tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDeviceType), tensor,
                                   kDeviceType);
}

/// A call of all layers, on padded or on packed sequences.
class Network {
 public:
  Network(const Cell& cell, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> given)
      : cell_(cell), input_(given[0].toTensor()) {
    const auto named = [&](const char* name) {
      const auto index = schema.argumentIndexWithName(name);
      return index ? given[*index] : c10::IValue();
    };
    states_ = cell.has_cx() ? named("hx").toTensorVector() : Tensors{named("hx").toTensor()};
    weights_ = named("params").toTensorVector();
    batch_sizes_ = named("batch_sizes").toOptional<Tensor>().value_or(Tensor());
    is_batch_first_ = named("batch_first").toOptional<bool>().value_or(false);
    biases_ = named("has_biases").toBool() ? 2 : 0;
    const auto is_state = [](const Tensor& each) { return each.defined() && each.dim() == 3; };
    is_projected_ = states_.size() == 2 && std::ranges::all_of(states_, is_state) &&
                    states_[0].size(2) != states_[1].size(2);
    layers_ = named("num_layers").toInt();
    directions_ = named("bidirectional").toBool() ? 2 : 1;
    dropout_ = named("train").toBool() ? named("dropout").toDouble() : 0;
  }

  /// Anything else takes PyTorch's path, which also raises eager's errors.
  [[nodiscard]] bool is_whole() const {
    const auto is_fit = [&](const Tensor& each) {
      return is_plain(each) && each.is_floating_point() && each.numel() > 0 &&
             (each.dtype() == input_.dtype() || (is_cast(each) && is_cast(input_)));
    };
    if (!is_fit(input_) || !std::ranges::all_of(states_, is_fit) ||
        !std::ranges::all_of(weights_, is_fit))
      return false;
    // Hooks must see the tensors that eager saves.
    if (at::GradMode::is_enabled() && hooks_may_change_tensors()) return false;
    return input_.dim() == (batch_sizes_.defined() ? 2 : 3) && is_well_packed() &&
           has_fitting_shapes();
  }

  /// The output, and then each state.
  [[nodiscard]] Tensors run() const {
    Tensor lengths;
    Tensor places;
    Tensor x = is_batch_first_ ? input_.transpose(0, 1) : input_;
    if (batch_sizes_.defined()) {
      std::tie(lengths, places) = padding();
      x = x.new_zeros({batch_sizes_.numel() * batch(), x.size(1)})
              .index_copy(0, places, x)
              .view({-1, batch(), x.size(1)});
    }
    std::vector<Tensors> finals(states_.size());
    for (std::int64_t layer = 0; layer < layers_; ++layer) {
      if (layer > 0 && dropout_ != 0) x = at::dropout(x, dropout_, true);
      x = cast(x);
      Tensors outputs;
      for (std::int64_t index = layer * directions_; index < (layer + 1) * directions_; ++index) {
        Tensors operands{x, states_[0][index], cell_.has_cx() ? states_[1][index] : Tensor()};
        const at::TensorList own = weights_of(index);
        std::ranges::transform(own.slice(0, 2 + biases_), std::back_inserter(operands), cast);
        operands.resize(kWeightHr);
        operands.push_back(is_projected_ ? cast(own.back()) : Tensor());
        operands.push_back(lengths);
        const Tensors results = record_layer({&cell_, index % directions_ == 1}, operands);
        outputs.push_back(results[0]);
        for (size_t i = 0; i < finals.size(); ++i) finals[i].push_back(results[i + 1]);
      }
      x = directions_ == 1 ? outputs[0] : at::cat(outputs, 2);
    }
    if (places.defined()) x = x.flatten(0, 1).index_select(0, places);
    Tensors results{is_batch_first_ ? x.transpose(0, 1) : x};
    for (const Tensors& each : finals) results.push_back(at::stack(each));
    return results;
  }

 private:
  [[nodiscard]] std::span<const std::int64_t> packed_sizes() const {
    return {batch_sizes_.const_data_ptr<std::int64_t>(), static_cast<size_t>(batch_sizes_.numel())};
  }
  [[nodiscard]] std::int64_t batch() const {
    return batch_sizes_.defined() ? packed_sizes()[0] : input_.size(is_batch_first_ ? 0 : 1);
  }
  [[nodiscard]] at::TensorList weights_of(std::int64_t index) const {
    return at::TensorList(weights_).slice(index * per_layer(), per_layer());
  }
  [[nodiscard]] std::int64_t per_layer() const { return 2 + biases_ + (is_projected_ ? 1 : 0); }

  [[nodiscard]] bool is_well_packed() const {
    if (!batch_sizes_.defined()) return true;
    if (!batch_sizes_.is_cpu() || batch_sizes_.scalar_type() != at::kLong ||
        batch_sizes_.dim() != 1 || batch_sizes_.numel() == 0 || !batch_sizes_.is_contiguous())
      return false;
    const auto sizes = packed_sizes();
    return std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 &&
           sizes.front() <= input_.size(0) &&
           std::reduce(sizes.begin(), sizes.end()) == input_.size(0);
  }

  [[nodiscard]] bool has_fitting_shapes() const {
    const std::int64_t count = layers_ * directions_;
    if (states_.size() != (cell_.has_cx() ? 2U : 1U) || states_[0].dim() != 3 ||
        std::ssize(weights_) != count * per_layer())
      return false;
    const std::int64_t state = states_[0].size(2);
    const std::int64_t hidden = is_projected_ ? states_[1].size(2) : state;
    const std::int64_t gates = cell_.gates * hidden;
    const auto has = [](const Tensor& tensor, at::IntArrayRef sizes) {
      return tensor.sizes() == sizes;
    };
    for (std::int64_t index = 0; index < count; ++index) {
      const at::TensorList own = weights_of(index);
      if (!has(own[0], {gates, index < directions_ ? input_.size(-1) : directions_ * state}) ||
          !has(own[1], {gates, state}) || (is_projected_ && !has(own.back(), {state, hidden})) ||
          !std::ranges::all_of(own.slice(2, biases_),
                               [&](const Tensor& bias) { return has(bias, {gates}); }))
        return false;
    }
    return has(states_[0], {count, batch(), state}) &&
           has(states_.back(), {count, batch(), hidden});
  }

  /// The length of each sequence, and where each packed row lies among the padded ones.
  [[nodiscard]] std::pair<Tensor, Tensor> padding() const {
    ir::Dims lengths(batch());
    ir::Dims places;
    for (const std::int64_t size : packed_sizes()) {
      for (std::int64_t row = 0; row < size; ++row)
        places.push_back(lengths[row]++ * batch() + row);
    }
    return {at::tensor(lengths, at::kLong).to(kDevice), at::tensor(places, at::kLong).to(kDevice)};
  }

  const Cell& cell_;
  Tensor input_;
  Tensors states_;
  Tensors weights_;
  Tensor batch_sizes_;
  bool is_batch_first_;
  bool is_projected_;
  std::int64_t biases_;
  std::int64_t layers_;
  std::int64_t directions_;
  double dropout_;
};

template <const Cell* kCell>
void network(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Network called(*kCell, op.schema(), arguments_of(op, *stack));
  if (!called.is_whole())
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  torch::jit::drop(*stack, op.schema().arguments().size());
  std::ranges::move(called.run(), std::back_inserter(*stack));
}

template <const Cell* kCell>
void add(torch::Library& library, const std::string& name) {
  for (const char* overload : {".input", ".data"})
    library.impl((name + overload).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&network<kCell>>());
}

void add_all(torch::Library& library) {
  add<&kLstm>(library, "lstm");
  add<&kGru>(library, "gru");
  add<&kTanh>(library, "rnn_tanh");
  add<&kRelu>(library, "rnn_relu");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { add_all(library); }
// Inference mode skips the key above.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { add_all(library); }

}  // namespace wholeop::device
