// NVIDIA GPUs, through XLA's CUDA plugin. XLA fuses the composites that have no kernel here.

#include "targets/cuda/kernel.h"
#include "targets/cuda/narrow_products.h"
#include "targets/cuda/saved_tensors.h"
#include "targets/target.h"

namespace wholeop::cuda {
namespace {

std::vector<ir::Kernel> kernels() {
  std::vector<ir::Kernel> all{make_kernel("grouped_mm", 1, kGroupedProduct),
                              make_kernel("experts", 1, kExperts),
                              make_kernel("experts_backward", 1, kExpertsBackward)};
  const std::string attention = "scaled_dot_product_attention";
  for (const int version : {1, 2, 3}) {
    all.push_back(make_kernel(attention, version, kCudnnAttention));
    all.push_back(make_kernel(attention + "_backward", version, kCudnnAttentionBackward));
    for (const Definition& each : kTiledAttention)
      all.push_back(make_kernel(attention, version, each));
    for (const Definition& each : kTiledAttentionBackward)
      all.push_back(make_kernel(attention + "_backward", version, each));
  }
  return all;
}

const targets::Registration kTarget("cuda", [] {
  return targets::Target{
      .kernels = kernels(),
      // Processes would otherwise wait for each other in each compile, and ranks' programs differ.
      .compile_options = {{"xla_gpu_shard_autotuning", false}},
      .deterministic_options = {{"xla_gpu_deterministic_ops", true}},
      .relaxes_convolutions = true,
      .after_kernels = [](ir::Module& module, bool /*has_kernels*/) {
        narrow_products(module);
        separate_saved_tensors(module);
      }};
});

}  // namespace
}  // namespace wholeop::cuda
