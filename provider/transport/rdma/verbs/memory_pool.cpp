#include "provider/transport/rdma/verbs/memory_pool.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>

#include "provider/support/log.hpp"
#include "provider/support/ring_budget.hpp"
#include "provider/support/threads.hpp"
#include "provider/transport/rdma/verbs/fork_safety.hpp"

namespace ibwsd {
namespace {

constexpr size_t kSlabSize = 256 << 10;
static_assert(kSlabSize / kSmallestRing <= 64, "a slab's free slices are the bits of one word");

}  // namespace

struct MemoryPool::Registration : Block {
  Registration(MemoryPool& owner, std::span<std::byte> memory) : pool(owner.shared_from_this()) {
    bytes = memory;
    pool->pinned_ += bytes.size();
  }
  ~Registration() override { pool->pinned_ -= bytes.size(); }

  bool open(int access) {
    registration.reset(
        rdma.ibv_reg_mr(pool->device_->protection_domain(), bytes.data(), bytes.size(), access));
    return registration != nullptr;
  }

  std::shared_ptr<MemoryPool> pool;
  RdmaHandle<ibv_mr, &RdmaApi::ibv_dereg_mr> registration;
};

// A mapping of the library's own.
struct MemoryPool::Region : Registration {
  using Registration::Registration;
  ~Region() override {
    if (!in_signal_handler()) {
      registration.reset();
      munmap(bytes.data(), bytes.size());
      return;
    }
    auto heir = std::make_shared<Region>(*pool, bytes);
    heir->registration = std::move(registration);
    pool->loop_.post([heir = std::move(heir)] {});
  }

  RingBudget::Charge charge{bytes.size()};
};

// Lives as long as any slice of it.
struct MemoryPool::Slab : std::enable_shared_from_this<Slab> {
  std::unique_ptr<Region> region;
  uint64_t all = 0;
  uint64_t free = 0;
};

struct MemoryPool::Slice : Block {
  ~Slice() override {
    MemoryPool& pool = *slab->region->pool;
    const Guard guard(pool.mutex_);
    slab->free |= bit;
    if (slab->free == slab->all) {
      pool.with_room_.erase({bytes.size(), slab.get()});
    } else {
      pool.with_room_.emplace(bytes.size(), slab.get());
    }
  }

  std::shared_ptr<Slab> slab;
  uint64_t bit = 0;
};

Result<std::unique_ptr<MemoryPool::Region>> MemoryPool::pin(size_t size, int access) {
  if (in_signal_handler()) {
    return make_error(EAGAIN, "a signal handler cannot pin memory");
  }
  if (!RingBudget::has_address_space_for(size)) {
    return make_error(ENOMEM, "the rings have their share of the address space (see ulimit -v)");
  }
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (address == MAP_FAILED) {
    return system_error("mapping a ring", errno);
  }
  auto region = std::make_unique<Region>(*this, std::span(static_cast<std::byte*>(address), size));
  // After fork, copy-on-write could leave the pages that the adapter uses to the child.
  madvise(address, size, MADV_DONTFORK);
  if (!region->open(access)) {
    return system_error(concat("pinning ", size / 1024, " KiB (see ulimit -l)").c_str(), errno);
  }
  return region;
}

Result<std::unique_ptr<Block>> MemoryPool::allocate_for_peer(size_t size) {
  auto region = IBWSD_TRY(pin(size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
  region->key = region->registration->rkey;
  return std::unique_ptr<Block>(std::move(region));
}

std::unique_ptr<Block> MemoryPool::pin_for_call(std::span<std::byte> bytes, bool for_peer) {
  if (in_signal_handler()) {
    return nullptr;
  }
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  // Without copy-on-fork, the child of another thread's fork would lack the registered pages.
  if (!kernel_copies_on_fork() ||
      (pinned() + bytes.size() > limit.rlim_cur / 8 * 7 && geteuid() != 0)) {
    return nullptr;
  }
  auto block = std::make_unique<Registration>(*this, bytes);
  if (!block->open(for_peer ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE)) {
    return nullptr;
  }
  block->key = for_peer ? block->registration->rkey : block->registration->lkey;
  return block;
}

Result<std::unique_ptr<Block>> MemoryPool::allocate_local(size_t size) {
  const Guard guard(mutex_);
  std::shared_ptr<Slab> slab;
  const auto found = with_room_.lower_bound({size, nullptr});
  if (found != with_room_.end() && found->first == size) {
    slab = found->second->shared_from_this();
  } else {
    auto region = IBWSD_TRY(pin(std::max(size, kSlabSize), IBV_ACCESS_LOCAL_WRITE));
    slab = std::make_shared<Slab>();
    slab->region = std::move(region);
    slab->all = slab->free = ~uint64_t{0} >> (64 - slab->region->bytes.size() / size);
    with_room_.emplace(size, slab.get());
  }

  const int index = std::countr_zero(slab->free);
  auto slice = std::make_unique<Slice>();
  slice->bit = uint64_t{1} << index;
  slice->bytes = slab->region->bytes.subspan(index * size, size);
  slice->key = slab->region->registration->lkey;
  slab->free &= ~slice->bit;
  if (slab->free == 0) {
    with_room_.erase({size, slab.get()});
  }
  slice->slab = std::move(slab);
  return std::unique_ptr<Block>(std::move(slice));
}

}  // namespace ibwsd
