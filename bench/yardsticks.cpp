// What the product kernels are held against: the processor's peak, and PyTorch's brgemm in tiles.
#include <ATen/native/CPUBlas.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats [[gnu::vector_size(4 * kLanes)]] = float;

}  // namespace

/// Runs independent multiply-adds on every thread, and gives how many operations that was.
extern "C" double multiply_and_add(std::int64_t steps, int threads, float factor) {
  // Enough to fill the pipelines, and few enough to stay in registers.
  constexpr int kChains = kLanes == 8 ? 12 : 24;
#pragma omp parallel num_threads(threads)
  {
    std::array<Floats, kChains> chains{};
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += static_cast<float>(chain);
    for (std::int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
      for (Floats& chain : chains) chain = chain * factor + factor;
    }
    asm volatile("" ::"r"(chains.data()) : "memory");
  }
  return 2.0 * kLanes * kChains * threads * static_cast<double>(steps);
}

/// All three are row-major. Each tile of `b` is copied together first, as brgemm does best with
/// that.
extern "C" void multiply_in_tiles(const float* a, const float* b, float* c, std::int64_t rows,
                                  std::int64_t depth, std::int64_t columns) {
  constexpr std::int64_t kRows = 128;
  constexpr std::int64_t kSide = 256;
#pragma omp parallel for schedule(dynamic)
  for (std::int64_t column = 0; column < columns; column += kSide) {
    alignas(64) std::array<float, kSide * kSide> tile;
    const std::int64_t width = std::min(kSide, columns - column);
    for (std::int64_t done = 0; done < depth; done += kSide) {
      const std::int64_t count = std::min(kSide, depth - done);
      for (std::int64_t k = 0; k < count; ++k)
        std::copy_n(b + (done + k) * columns + column, width, tile.data() + k * kSide);
      for (std::int64_t row = 0; row < rows; row += kRows) {
        at::native::cpublas::brgemm(std::min(kRows, rows - row), width, count, depth, kSide,
                                    columns, done > 0, a + row * depth + done, tile.data(),
                                    c + row * columns + column, false);
      }
    }
  }
}
