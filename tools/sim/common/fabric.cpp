#include "tools/sim/common/fabric.hpp"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "tools/sim/common/libc.hpp"

namespace ibwsd::sim {

static_assert(std::atomic<QpWord>::is_always_lock_free);

void ProcessSlot::wake(uint32_t reason) {
  if ((wake_reasons.load() & reason) != 0) return;
  const uint32_t before = wake_reasons.fetch_or(reason);
  if (reason == kWritesToPlace && (before & kPatrolling) != 0) return;
  libc::syscall(SYS_futex, &wake_reasons, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void free_inbox_pages(int fabric_file, uint64_t inbox) {
  fallocate(fabric_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(inbox_offset(inbox)), kInboxBytes);
}

void UnmapFabric::operator()(Fabric* fabric) const {
  munmap(fabric, sizeof(Fabric));
}

// After mlockall, an accessible mapping would be filled at once.
std::byte* map_unlocked(std::byte* place, size_t size, int fabric_file, uint64_t offset) {
  void* memory = mmap(place, size, PROT_NONE, MAP_SHARED | (place != nullptr ? MAP_FIXED : 0),
                      fabric_file, static_cast<off_t>(offset));
  if (memory == MAP_FAILED) return nullptr;
  munlock(memory, size);
  mprotect(memory, size, PROT_READ | PROT_WRITE);
  madvise(memory, size, MADV_DONTDUMP);
  return static_cast<std::byte*>(memory);
}

FabricMapping map_fabric(int fabric_file) {
  return FabricMapping(
      reinterpret_cast<Fabric*>(map_unlocked(nullptr, sizeof(Fabric), fabric_file, 0)));
}

}  // namespace ibwsd::sim
