#pragma once

#include <atomic>
#include <set>

#include "provider/stream/ring.hpp"
#include "provider/support/mutex.hpp"
#include "provider/transport/rdma/verbs/device.hpp"

namespace ibwsd {

// The registered memory of one device. A block keeps it, and the device, open. For any thread.
// rdma-core allocates as it registers, so in a signal handler there is no new memory.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  MemoryPool(EventLoop& loop, std::shared_ptr<const Device> device)
      : loop_(loop), device_(std::move(device)) {}

  // Cut from regions that all connections share; the key is the local one.
  Result<std::unique_ptr<Block>> allocate_local(size_t size);
  // A region of its own, so that the remote key opens nothing but this block.
  Result<std::unique_ptr<Block>> allocate_for_peer(size_t size);
  // The program's own memory, for the peer to read or for this end to read into. The key is the one
  // that serves that. Null if it cannot be pinned, or if rings might then lack memory.
  std::unique_ptr<Block> pin_for_call(std::span<std::byte> bytes, bool for_peer);
  size_t pinned() const { return pinned_.load(std::memory_order_relaxed); }

 private:
  struct Registration;
  struct Region;
  struct Slab;
  struct Slice;

  Result<std::unique_ptr<Region>> pin(size_t size, int access);

  EventLoop& loop_;
  std::shared_ptr<const Device> device_;
  std::atomic<size_t> pinned_ = 0;
  Mutex mutex_{LockRank::kTransport};
  std::set<std::pair<size_t, Slab*>> with_room_ GUARDED_BY(mutex_);  // By the size of their slices.
};

}  // namespace ibwsd
