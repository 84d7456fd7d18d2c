// The library's own heap. A signal handler may call close, send or _exit while its thread is inside
// malloc, and an allocator's start-up may call the hooks. The export list keeps these operators
// from the program. A sanitizer must see every block, so there its allocator stays.
#include "preload/allocator.hpp"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)

bool ibwsd::memory_is_scarce() {
  return false;
}

void ibwsd::free_unused_heap() {}

#else

#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstddef>
#include <new>
#include <utility>

#include "preload/entry.hpp"
#include "preload/sanitizers.hpp"
#include "provider/support/mappings.hpp"
#include "provider/support/mutex.hpp"
#include "provider/support/page_size.hpp"

namespace ibwsd {
namespace {

// Blocks up to this size are kept for reuse. Larger ones are mappings.
constexpr size_t kLargestKept = 128 << 10;
constexpr size_t kSlab = 64 << 10;
static_assert(kSlab % kLargestPage == 0);
constexpr size_t kSmallestStep = alignof(std::max_align_t);
constexpr size_t kSizesPerDoubling = 16;

// Starts each mapping. That is aligned to kSlab, and its blocks all begin in its first kSlab bytes,
// so a block needs no header of its own.
struct alignas(64) Header {
  size_t block_size;
};

struct FreeBlock {
  FreeBlock* next;
};

struct alignas(64) SizeClass {
  Mutex mutex{LockRank::kUnranked};
  FreeBlock* free;
  std::byte* unused;
  std::byte* unused_end;
};

struct Heap {
  Mutex reserve_mutex{LockRank::kUnranked};
  std::array<SizeClass, std::bit_width(kLargestKept) * kSizesPerDoubling> classes;
};

size_t step_at(size_t size) {
  return std::max(std::bit_floor(size) / kSizesPerDoubling, kSmallestStep);
}

size_t rounded_up(size_t size, size_t step) {
  return (size + step - 1) & -step;
}

size_t mapping_for(size_t block_size) {
  return rounded_up(sizeof(Header) + block_size, kSlab);
}

size_t offset_in_slab(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kSlab;
}

std::byte* try_map(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages != MAP_FAILED ? static_cast<std::byte*>(pages) : nullptr;
}

void* map(size_t size) {
  void* pages = try_map(size);
  return pages != nullptr ? pages : throw std::bad_alloc();
}

// Without mlockall, a page that has never been used takes no memory.
constinit std::atomic<bool> memory_is_locked = false;

// The child of any kind of fork finds it zeroed: empty and unlocked, whatever other threads did.
[[gnu::always_inline]] inline Heap& the_heap() {
  static constinit std::atomic<Heap*> shared = nullptr;
  Heap* heap = shared.load(std::memory_order_acquire);
  if (heap == nullptr) [[unlikely]] {
    // A new mapping is in that state too, and constructing it would touch every page.
    auto* made = static_cast<Heap*>(map(sizeof(Heap)));
    madvise(made, sizeof(Heap), MADV_WIPEONFORK);
    if (shared.compare_exchange_strong(heap, made)) {
      heap = made;
    } else {
      munmap(made, sizeof(Heap));
    }
  }
  return *heap;
}

// Slabs for when mmap fails, so that no step of the library's has to stop half-way. It is address
// space only until then.
class Reserve {
 public:
  bool in_use() const { return used_.load(std::memory_order_relaxed) > 0; }

  bool set_aside() {
    if (start_.load(std::memory_order_relaxed) != nullptr) {
      return true;
    }
    std::byte* const made = try_map(kSize + kSlab);
    if (made != nullptr && memory_is_locked) {
      free_until_used({made, kSize + kSlab});
    }
    if (std::byte* none = nullptr; made != nullptr && !start_.compare_exchange_strong(none, made)) {
      munmap(made, kSize + kSlab);
    }
    return made != nullptr;
  }

  void free_unused() {
    const Guard guard(the_heap().reserve_mutex);
    if (std::byte* const start = start_; start != nullptr && used_ < kSize) {
      free_until_used({start + kSlab - offset_in_slab(start) + used_, start + kSize + kSlab});
    }
  }

  std::byte* take(size_t size) {
    const Guard guard(the_heap().reserve_mutex);
    std::byte* const start = start_;
    const size_t offset = start != nullptr ? used_.fetch_add(size) : kSize;
    if (offset + size > kSize) {
      throw std::bad_alloc();
    }
    return start + kSlab - offset_in_slab(start) + offset;
  }

 private:
  static constexpr size_t kSize = 64 * kSlab;

  std::atomic<std::byte*> start_ = nullptr;
  std::atomic<size_t> used_ = 0;
};

constinit Reserve reserve;

// A block that is a mapping of its own is never from the reserve, so its user must allow for a
// lack.
std::byte* map_slabs(size_t size, bool may_use_reserve) {
  std::byte* const roomy = try_map(size + kSlab);
  if (roomy == nullptr) {
    return may_use_reserve ? reserve.take(size) : throw std::bad_alloc();
  }
  // The upper end is kept, which then merges with the last mapping.
  const size_t above = offset_in_slab(roomy);
  std::byte* const start = roomy + kSlab - above;
  munmap(roomy, kSlab - above);
  if (above > 0) {
    munmap(start + size, above);
  }
  return start;
}

// Gives the first block.
std::byte* map_blocks(size_t block_size) {
  std::byte* const start = map_slabs(mapping_for(block_size), block_size <= kLargestKept);
  new (start) Header{block_size};
  show_to_leak_checker(start, mapping_for(block_size));
  return start + sizeof(Header);
}

[[gnu::always_inline]] inline SizeClass& class_of(size_t size) {
  const int step = std::countr_zero(step_at(size));
  return the_heap().classes[step * kSizesPerDoubling + (size >> step)];
}

void free_rest_of_slab(const SizeClass& sizes) {
  const size_t slack = (kSlab - offset_in_slab(sizes.unused_end)) % kSlab;
  free_until_used({sizes.unused, sizes.unused_end + slack});
}

// Handlers wait while the thread is inside the library, so none finds its own thread's lock.
template <typename Action>
[[gnu::always_inline]] inline auto locked(SizeClass& sizes, Action action) {
  const auto run = [&] {
    const Guard guard(sizes.mutex);
    return action();
  };
  if (this_thread.inside) [[likely]] {
    return run();
  }
  const Inside inside;
  return run();
}

void* take_block(size_t size) {
  SizeClass& sizes = class_of(size);
  return locked(sizes, [&]() -> void* {
    if (sizes.free != nullptr) {
      return std::exchange(sizes.free, sizes.free->next);
    }
    if (sizes.unused == sizes.unused_end) {
      sizes.unused = map_blocks(size);
      sizes.unused_end = sizes.unused + std::max<size_t>((kSlab - sizeof(Header)) / size, 1) * size;
      if (memory_is_locked) {
        free_rest_of_slab(sizes);
      }
    }
    return std::exchange(sizes.unused, sizes.unused + size);
  });
}

// A process's first small blocks, which are never used again. Most programs that inherit a socket
// need no others, and so map no slab for each size.
class StartUpBlocks {
 public:
  // Null if it has no room.
  void* take(size_t size) {
    if (size > kLargest || used_.load(std::memory_order_relaxed) >= bytes_.size()) [[likely]] {
      return nullptr;
    }
    const size_t offset = used_.fetch_add(size, std::memory_order_relaxed);
    return offset + size <= bytes_.size() ? &bytes_[offset] : nullptr;
  }
  bool has(const void* block) const {
    return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(bytes_.data()) <
           bytes_.size();
  }

 private:
  static constexpr size_t kLargest = 2048;

  std::atomic<size_t> used_ = 0;
  alignas(kSmallestStep) std::array<std::byte, 16 << 10> bytes_{};
};

constinit StartUpBlocks start_up_blocks;

void* allocate(size_t wanted, size_t alignment) {
  if (wanted > PTRDIFF_MAX || alignment > alignof(Header)) {
    throw std::bad_alloc();
  }
  const size_t size = rounded_up(std::max<size_t>(wanted, 1), std::max(step_at(wanted), alignment));
  if (void* block = alignment <= kSmallestStep ? start_up_blocks.take(size) : nullptr) {
    return block;
  }
  return size <= kLargestKept ? take_block(size) : map_blocks(size);
}

void release(void* block) {
  if (block == nullptr || start_up_blocks.has(block)) {
    return;
  }
  void* const start = static_cast<std::byte*>(block) - offset_in_slab(block);
  const size_t size = static_cast<const Header*>(start)->block_size;
  if (size > kLargestKept) {
    hide_from_leak_checker(start, mapping_for(size));
    munmap(start, mapping_for(size));
    return;
  }
  SizeClass& sizes = class_of(size);
  locked(sizes, [&] { sizes.free = new (block) FreeBlock{sizes.free}; });
}

}  // namespace

bool memory_is_scarce() {
  if (!reserve.in_use()) {
    return !reserve.set_aside();
  }
  constexpr size_t kTrial = 1 << 20;
  std::byte* const trial = try_map(kTrial);
  return trial == nullptr || munmap(trial, kTrial) != 0;
}

void free_unused_heap() {
  memory_is_locked = true;
  reserve.free_unused();
  for (SizeClass& sizes : the_heap().classes) {
    locked(sizes, [&] { free_rest_of_slab(sizes); });
  }
}

}  // namespace ibwsd

// libstdc++ builds the array and nothrow forms on these.
void* operator new(size_t size) {
  return ibwsd::allocate(size, 1);
}

void* operator new(size_t size, std::align_val_t alignment) {
  return ibwsd::allocate(size, static_cast<size_t>(alignment));
}

void operator delete(void* bytes) noexcept {
  ibwsd::release(bytes);
}

void operator delete(void* bytes, size_t /*size*/) noexcept {
  ibwsd::release(bytes);
}

void operator delete(void* bytes, std::align_val_t /*alignment*/) noexcept {
  ibwsd::release(bytes);
}

void operator delete(void* bytes, size_t /*size*/, std::align_val_t /*alignment*/) noexcept {
  ibwsd::release(bytes);
}

#endif
