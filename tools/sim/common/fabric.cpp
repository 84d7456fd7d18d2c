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

FabricMapping map_fabric(int fabric_file) {
  void* memory = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fabric_file, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, sizeof(Fabric), MADV_DONTDUMP);
  return FabricMapping(static_cast<Fabric*>(memory));
}

}  // namespace ibwsd::sim
