// What two processes can do with shared memory and no socket layer: they copy 64 bytes in and out,
// and never sleep.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <memory>

#include "tools/bench/probe/probe.hpp"

namespace probe {
namespace {

using Message = std::array<std::byte, 64>;

class Ring {
 public:
  void put(uint64_t number, const Message& message) {
    Slot& slot = slots_[number % slots_.size()];
    slot.message = message;
    slot.number.store(number, std::memory_order_release);
  }

  Message take(uint64_t number) const {
    const Slot& slot = slots_[number % slots_.size()];
    while (slot.number.load(std::memory_order_acquire) != number) {
    }
    return slot.message;
  }

 private:
  // CPUs fetch cache lines in pairs.
  struct alignas(128) Slot {
    Message message;
    std::atomic<uint64_t> number;
  };
  std::array<Slot, 256> slots_;
};

struct Rings {
  Ring requests;
  Ring replies;
};

struct Unmap {
  void operator()(Rings* rings) const { munmap(rings, sizeof *rings); }
};
using MappedRings = std::unique_ptr<Rings, Unmap>;

Result<MappedRings> map_rings(const UniqueFd& file) {
  void* memory = mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return os_error("mmap");
  return MappedRings(static_cast<Rings*>(memory));
}

}  // namespace

Status serve_ring(const Options& /*options*/) {
  const UniqueFd file(memfd_create("ring", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), sizeof(Rings)) != 0) return os_error("memfd");
  auto mapped = IBWSD_TRY(map_rings(file));
  std::printf("listening on /proc/%d/fd/%d\n", getpid(), file.get());
  std::fflush(stdout);
  Rings& rings = *mapped;
  for (uint64_t number = 1;; ++number) rings.replies.put(number, rings.requests.take(number));
}

Status time_ring(const Options& options) {
  const UniqueFd file(open(options.path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) return os_error("cannot open '" + options.path + "'");
  auto mapped = IBWSD_TRY(map_rings(file));
  Rings& rings = *mapped;
  Message message{};
  uint64_t number = 0;
  const auto round_trip = [&] {
    rings.requests.put(++number, message);
    message = rings.replies.take(number);
    return true;
  };
  return report(time_each(options.duration, "ring", round_trip), "half round trip", 2);
}

}  // namespace probe
