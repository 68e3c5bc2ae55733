// Keeps the small blocks that this module frees, for its next requests. A step makes several for
// each op and frees them all at once, and malloc's own cache holds only seven of each size.
//
// recycling.map hides these operators from other libraries. Objects still pass both ways, since
// each block comes from malloc.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <utility>

#include "runtime/per_thread.h"

namespace {

/// Any malloc rounds sizes up to this.
constexpr std::size_t kGrain = 8;
constexpr std::size_t kLargest = 1024;
constexpr std::size_t kLine = 64;
/// For each thread. It is enough for a step of about 10,000 ops.
constexpr std::size_t kMostBytes = 8U << 20U;

struct Block {
  Block* next;
};

/// For the blocks of one size.
struct List {
  Block* first;
  /// How many are out. Taking back more would hoard what other libraries allocate.
  std::size_t lent;
};

/// It has no destructor, so that it is there for those of other thread-local objects.
struct Spares {
  std::array<List, kLargest / kGrain> lists;
  /// In bytes. There is none before a Keeper lives, or after.
  std::size_t room;
};

Spares& spares() { return wholeop::runtime::per_thread<Spares>(); }

struct Keeper {
  Keeper() { spares().room = kMostBytes; }
  ~Keeper() {
    for (auto [block, lent] : std::exchange(spares(), {}).lists) {
      while (block != nullptr) std::free(std::exchange(block, block->next));
    }
  }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
};

[[gnu::noinline]] void* new_block(std::size_t bytes) {
  // Static initialisers allocate before it is known which thread is the first.
  if (wholeop::runtime::first_thread != nullptr) thread_local const Keeper keeper;
  void* const block = std::malloc(std::max(bytes, kGrain));
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

}  // namespace

void* operator new(std::size_t bytes) {
  if (bytes == 0 || bytes > kLargest) return new_block(bytes);
  const std::size_t index = (bytes - 1) / kGrain;
  Spares& own = spares();
  auto& [first, lent] = own.lists[index];
  ++lent;
  if (first == nullptr) return new_block((index + 1) * kGrain);
  own.room += (index + 1) * kGrain;
  Block* const block = std::exchange(first, first->next);
  // The next one has long left the cache.
  for (std::size_t offset = 0; first != nullptr && offset < bytes + kLine; offset += kLine)
    __builtin_prefetch(reinterpret_cast<char*>(first) + offset, 1);
  return block;
}

void operator delete(void* block) noexcept { std::free(block); }

void operator delete(void* block, std::size_t bytes) noexcept {
  if (block == nullptr || bytes == 0 || bytes > kLargest) return std::free(block);
  const std::size_t index = (bytes - 1) / kGrain;
  Spares& own = spares();
  auto& [first, lent] = own.lists[index];
  if (lent == 0) return std::free(block);
  --lent;
  if (own.room < kLargest) return std::free(block);
  own.room -= (index + 1) * kGrain;
  first = new (block) Block{first};
}
