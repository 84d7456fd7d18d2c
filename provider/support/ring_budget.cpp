#include "provider/support/ring_budget.hpp"

#include <sys/resource.h>
#include <unistd.h>

namespace ibwsd {

bool RingBudget::under_pressure() {
  constexpr ptrdiff_t kShareOfMemory = 32;
  static constinit std::atomic<ptrdiff_t> memory = 0;
  if (memory == 0) {
    memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  }
  return memory > 0 && used_ > memory / kShareOfMemory;
}

bool RingBudget::has_address_space_for(size_t size) {
  constexpr rlim_t kShareOfLimit = 16;
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) != 0 || used_ + size <= limit.rlim_cur / kShareOfLimit;
}

}  // namespace ibwsd
