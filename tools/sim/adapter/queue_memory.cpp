#include "tools/sim/adapter/queue_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <utility>

namespace ibwsd::sim {
namespace {

constexpr size_t kSmallestBlock = 16;
constexpr size_t kSmallestMapping = 4096;

struct FreeBlock {
  FreeBlock* next;
};

// One list for each power of two.
struct FreeLists {
  std::mutex mutex;
  std::array<FreeBlock*, 64> first{};
};

constinit FreeLists free_lists;

size_t block_size_for(size_t size) {
  return std::bit_ceil(std::max(size, kSmallestBlock));
}

}  // namespace

void* take_queue_memory(size_t size) {
  size = block_size_for(size);
  const std::lock_guard lock(free_lists.mutex);
  FreeBlock*& first = free_lists.first[std::countr_zero(size)];
  if (first == nullptr) {
    const size_t mapped = std::max(size, kSmallestMapping);
    void* pages = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    for (size_t offset = 0; offset < mapped; offset += size) {
      first = new (static_cast<std::byte*>(pages) + offset) FreeBlock{first};
    }
  }
  return std::exchange(first, first->next);
}

void give_back_queue_memory(void* block, size_t size) {
  const std::lock_guard lock(free_lists.mutex);
  FreeBlock*& first = free_lists.first[std::countr_zero(block_size_for(size))];
  first = new (block) FreeBlock{first};
}

// Another thread may have been changing the lists.
void reset_queue_memory_after_fork() {
  new (&free_lists) FreeLists;
}

}  // namespace ibwsd::sim
