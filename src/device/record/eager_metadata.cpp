#include "device/record/eager_metadata.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "device/device.h"
#include "device/record/arguments.h"
#include "device/record/miniature.h"

namespace wholeop::device {
namespace {

using Results = std::vector<std::optional<Plan::Result>>;
using torch::jit::Stack;

std::atomic<std::int64_t> limit{1024L * 1024};

std::int64_t span_of(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
}

/// Whether the arguments are small, and a generous estimate of the work and the results too.
bool is_small(const c10::OperatorHandle& op, Arguments arguments, std::int64_t most_elements) {
  std::vector<double> broadcast;
  double total = 0;
  double largest = 0;
  double widest = 1;
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      const auto elements = static_cast<double>(std::max(tensor.numel(), span_of(tensor)));
      broadcast.resize(std::max<size_t>(broadcast.size(), tensor.dim()), 1);
      for (std::int64_t i = 0; i < tensor.dim(); ++i) {
        const auto size = static_cast<double>(tensor.size(tensor.dim() - 1 - i));
        broadcast[i] = std::max(broadcast[i], size);
        if (total > 0) widest = std::max(widest, size);
      }
      total += elements;
      largest = std::max(largest, elements);
      return tensor;
    });
  }
  const auto most = static_cast<double>(most_elements);
  const double result =
      std::accumulate(broadcast.begin(), broadcast.end(), 1.0, std::multiplies<>());
  if (op.hasTag(at::Tag::pointwise)) return std::max(total, result) <= most;
  double work = std::max(largest, 1.0) * widest;
  for (const c10::IValue& argument : arguments) {
    if (argument.isInt()) work *= std::max(1.0, std::abs(static_cast<double>(argument.toInt())));
    for (const std::int64_t each : argument.isIntList() ? argument.toIntVector() : ir::Dims())
      work *= std::max(1.0, static_cast<double>(each));
  }
  return total <= most && std::max(work, result) <= 16 * most;
}

at::Tensor filled_with(int value, at::IntArrayRef sizes, at::IntArrayRef strides,
                       at::ScalarType dtype) {
  const auto span = static_cast<std::int64_t>(at::detail::computeStorageNbytes(sizes, strides, 1));
  return at::full({span}, value, dtype).as_strided(sizes, strides);
}

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

class Trial {
 public:
  Trial(const Binding& binding, Arguments arguments) : binding_(binding), arguments_(arguments) {}

  [[nodiscard]] Stack on_meta() const {
    return run(twins(c10::kMeta, [](const at::Tensor& tensor) -> at::Tensor {
      return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    }));
  }

  /// Floats hold 1, which any op takes.
  [[nodiscard]] Stack on_cpu() const {
    // The user's CPU random numbers must not depend on what has been planned before.
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor state = binding_.entry.traits.random ? generator.get_state() : at::Tensor();
    const auto restore = c10::make_scope_exit([&] {
      if (state.defined()) generator.set_state(state);
    });
    // Pivots count from 1, and LAPACK writes out of bounds for a 0.
    const auto holds_pivots = [](const c10::Argument& each) {
      return each.name().ends_with("pivots");
    };
    if (std::ranges::any_of(binding_.op.schema().arguments(), holds_pivots)) return run(filled(1));
    try {
      return run(filled(0));  // An index.
    } catch (const c10::Error&) {
      return run(filled(1));  // A divisor or a length.
    }
  }

 private:
  [[nodiscard]] Stack filled(int integer) const {
    return twins(c10::kCPU, [&](const at::Tensor& tensor) {
      const int value = isIntegralType(tensor.scalar_type(), /*includeBool=*/true) ? integer : 1;
      return filled_with(value, tensor.sizes(), tensor.strides(), tensor.scalar_type());
    });
  }

  [[nodiscard]] Stack twins(c10::Device device,
                            const std::function<at::Tensor(const at::Tensor&)>& twin) const {
    Stack stack;
    for (const c10::IValue& argument : arguments_) {
      if (argument.isDevice()) {
        stack.emplace_back(device);
      } else if (argument.isGenerator()) {
        stack.emplace_back();
      } else {
        stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
          if (!is_host_scalar(tensor)) return twin(tensor);
          // The op may write to it.
          return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
        }));
      }
    }
    return stack;
  }

  [[nodiscard]] Stack run(Stack stack) const {
    binding_.op.callBoxed(&stack);
    return stack;
  }

  const Binding& binding_;
  Arguments arguments_;
};

/// Meta kernels that are written in Python do not order strides as the CPU does.
std::vector<std::int64_t> dense_strides(const at::Tensor& shaped, const at::Tensor& model) {
  if (shaped.sizes() == model.sizes() && model.is_non_overlapping_and_dense()) {
    return model.strides().vec();
  }
  const auto shows_order = [](std::int64_t size, std::int64_t small) {
    return size < 2 || small > 1;
  };
  const bool is_model = std::ranges::equal(shaped.sizes(), model.sizes(), shows_order);
  if (is_model && model.numel() > 0 && model.is_non_overlapping_and_dense()) {
    // The stride of a dimension of size 1 counts too, since it can tell channels last.
    ir::Dims strides(model.dim(), 1);
    for (std::int64_t dim = 0; dim < model.dim(); ++dim) {
      for (std::int64_t inner = 0; inner < model.dim(); ++inner) {
        if (model.size(inner) > 1 && model.stride(inner) < model.stride(dim))
          strides[dim] *= std::max<std::int64_t>(shaped.size(inner), 1);
      }
    }
    return strides;
  }
  const at::Tensor& ordered = is_model ? model : shaped;
  if (ordered.is_contiguous() && shaped.is_contiguous()) return shaped.strides().vec();
  return at::infer_dense_strides(shaped.sizes(), ordered.strides());
}

/// `models` give the dtypes, and the order of the strides.
Results combined(const Stack& shapes, const Stack& models) {
  Results results(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!holds_tensor(shapes[i]) || !holds_tensor(models[i])) continue;
    // Some results, such as batch norm's statistics in evaluation, are empty on the CPU alone.
    const at::Tensor& model = models[i].toTensor();
    const at::Tensor& given = shapes[i].toTensor();
    const at::Tensor& shaped = model.numel() == 0 && given.numel() > 0 ? model : given;
    results[i] = {shaped.sizes().vec(), dense_strides(shaped, model), model.scalar_type()};
  }
  return results;
}

/// The layout of a convolution's results depends on its backend, and so on its real sizes. Choosing
/// that also checks them. It reads no element, but the tensors must be on the CPU.
void lay_out_convolution(const Binding& binding, Arguments arguments, Results& results) {
  const auto argument = [&](const char* name) -> const c10::IValue& {
    return arguments.at(binding.op.schema().argumentIndexWithName(name).value_or(-1));
  };
  const auto hollow = [&](const char* name) {
    static std::byte nothing{};
    const at::Tensor& tensor = argument(name).toTensor();
    // Eager would copy the input of one dimension into this order.
    const bool is_copied = tensor.dim() == 3 && std::string_view(name) == "input";
    const ir::Dims strides =
        is_copied ? ir::row_major_strides(tensor.sizes().vec()) : tensor.strides().vec();
    return at::from_blob(&nothing, tensor.sizes(), strides, tensor.scalar_type());
  };
  const auto list = [&](const char* name) { return argument(name).toSymIntVector(); };
  const at::Tensor input = hollow("input");
  const at::Tensor weight = hollow("weight");
  const bool has_bias = results.size() == 1 && holds_tensor(argument("bias"));
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, weight, has_bias ? std::optional(hollow("bias")) : std::nullopt, list("stride"),
      list("padding"), list("dilation"), argument("transposed").toBool(), list("output_padding"),
      argument("groups").toInt(), std::nullopt);
  const auto planar = [](const at::Tensor& x) { return x.dim() == 3 ? x.unsqueeze(2) : x; };
  const bool is_channels_last =
      at::native::_determine_backend_memory_format(planar(input), planar(weight), backend) !=
      at::MemoryFormat::Contiguous;
  for (std::optional<Plan::Result>& result : results) {
    if (!result || result->sizes.size() < 3) continue;
    Plan::Result& shaped = *result;
    ir::Dims order = ir::row_major_strides(ir::Shape(shaped.sizes.size(), 3));
    for (std::int64_t& stride : order) stride *= 2;
    if (is_channels_last) order[1] = 1;
    shaped.strides = at::infer_dense_strides(shaped.sizes, order);
  }
}

Results large_results(const Binding& binding, Arguments arguments) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  const ops::Traits& traits = binding.entry.traits;
  const Miniature miniature(binding, arguments);
  const Stack models = Trial(binding, miniature.arguments()).on_cpu();
  const auto blank = [](const ir::Shape& shape) {
    return at::detail::empty_meta(shape, at::kByte);
  };
  if (traits.shape != nullptr)
    return combined({at::Tensor(blank(traits.shape(sizes_of(binding.op.schema(), arguments))))},
                    models);
  const auto enlarged = [&] {
    Stack shapes;
    for (const c10::IValue& model : models) {
      shapes.push_back(map_tensors(model, [&](const at::Tensor& x) -> at::Tensor {
        return blank(miniature.enlarged(x.sizes()));
      }));
    }
    return shapes;
  };
  // Most meta kernels are in Python, and take a millisecond or more.
  if (binding.keeps_sizes() && miniature.has_ranks()) return combined(enlarged(), models);
  Stack shapes;
  try {
    shapes = Trial(binding, arguments).on_meta();
  } catch (const std::exception& error) {
    if (is_interruption(error)) throw;
    shapes = enlarged();  // Some ops have no meta kernel, or one that takes less than the CPU does.
  }
  Results results = combined(shapes, models);
  if (binding.entry.name.starts_with("convolution"))
    lay_out_convolution(binding, arguments, results);
  return results;
}

}  // namespace

std::int64_t trial_limit() { return limit; }
std::int64_t set_trial_limit(std::int64_t elements) { return limit.exchange(elements); }

void require_eager_takes_overlap(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveBackend);
  std::map<const c10::StorageImpl*, at::Tensor> storages;
  std::map<const c10::TensorImpl*, at::Tensor> twins;
  const auto twin = [&](const at::Tensor& tensor) -> at::Tensor {
    if (tensor.is_cpu()) return tensor;
    at::Tensor& made = twins[tensor.unsafeGetTensorImpl()];
    if (made.defined()) return made;
    at::Tensor& bytes = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!bytes.defined()) {
      bytes = at::full({static_cast<std::int64_t>(tensor.storage().nbytes())}, 0, at::kByte);
    }
    made = at::full({0}, 0, tensor.scalar_type())
               .set_(bytes.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
    return made;
  };
  Stack stack;
  for (const c10::IValue& argument : arguments) stack.push_back(map_tensors(argument, twin));
  try {
    op.callBoxed(&stack);
  } catch (const c10::Error& error) {
    if (error.msg().find("single memory location") != std::string::npos) throw;
  }
}

Results eager_results(const Binding& binding, Arguments arguments, bool sizes_vary) {
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveBackend);
  const Trial trial(binding, arguments);
  const bool cpu_has_it = binding.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
  const bool is_tried =
      cpu_has_it && is_small(binding.op, arguments, sizes_vary ? limit / 16 : limit.load());
  if (!is_tried && cpu_has_it && !binding.entry.traits.any_dtype)
    return large_results(binding, arguments);
  const Stack results = is_tried ? trial.on_cpu() : trial.on_meta();
  return combined(results, results);
}

}  // namespace wholeop::device
