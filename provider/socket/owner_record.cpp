#include "provider/socket/owner_record.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "provider/stream/ring.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/event_fd.hpp"
#include "provider/support/futex.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {
namespace {

// Staged bytes, the unread ring, the replay and a rendezvous. Address space only, until it is used.
constexpr size_t kSpillSize = 6 * kLargestRing;

constinit int request_event_fd = -1;

bool has_ended(pid_t process) {
  const PrivateFd handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  if (!handle) {
    return kill(process, 0) != 0 && errno == ESRCH;
  }
  // Unlike kill, this sees a zombie as ended.
  pollfd entry{handle.get(), POLLIN, 0};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace

std::vector<OwnerRecord> OwnerRecord::create(size_t count) {
  if (request_event_fd < 0) {
    request_event_fd = make_event_fd().release();
    bequeath(request_event_fd);
  }
  const size_t records_size = (count * sizeof(Record) / 4096 + 1) * 4096;
  const size_t size = records_size + count * kSpillSize;
  void* address = request_event_fd < 0 ? MAP_FAILED
                                       : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                              MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    return {};
  }
  madvise(address, size, MADV_DONTDUMP);
  const std::shared_ptr<void> mapping(address, [size](void* start) { munmap(start, size); });

  self_ = getpid();
  std::vector<OwnerRecord> shares(count);
  for (size_t i = 0; i < count; ++i) {
    shares[i].mapping_ = mapping;
    shares[i].has_owned_ = self_;
    shares[i].record_ = new (static_cast<Record*>(address) + i) Record{self_, 1, 0, {}};
    shares[i].spill_ = {static_cast<std::byte*>(address) + records_size + i * kSpillSize,
                        kSpillSize};
  }
  return shares;
}

int OwnerRecord::event_fd() {
  return request_event_fd;
}

void OwnerRecord::after_fork_in_child() {
  self_ = getpid();
}

OwnerRecord::Call OwnerRecord::begin_call() {
  uint32_t expected = self_;
  return Call(record_->word.compare_exchange_strong(expected, self_ | kInCall) ? this : nullptr);
}

void OwnerRecord::end_call() {
  for (uint32_t word = record_->word; (word & kOwner) == self_;) {
    if (record_->word.compare_exchange_weak(word, self_)) {
      return wake_if_wanted(word);
    }
  }
}

bool OwnerRecord::intercept() {
  uint32_t expected = self_;
  return record_->word.compare_exchange_strong(expected, self_ | kIntercepted) ||
         (expected & ~kWanted) == (self_ | kIntercepted);
}

void OwnerRecord::stop_intercepting() {
  publish(self_);
}

void OwnerRecord::release_spilled() {
  publish(kSpilled);
}

void OwnerRecord::clear_spill() {
  madvise(spill_.data(), spill_.size(), MADV_REMOVE);
}

void OwnerRecord::publish(uint32_t word) {
  wake_if_wanted(record_->word.exchange(word));
}

void OwnerRecord::wake_if_wanted(uint32_t former_word) {
  if ((former_word & kWanted) != 0) {
    futex_wake_all(&record_->word);
  }
}

OwnerRecord::Found OwnerRecord::take_over() {
  // Holders that keep alternating are better off on the kernel. A turn that ends no link is cheap.
  constexpr int kCostOfALink = 4;
  constexpr int kBudget = 7 * kCostOfALink;
  const int cost = (record_->word & kIntercepted) != 0 ? kCostOfALink : 1;
  if (std::exchange(has_owned_, self_) == self_ && (record_->cost_of_returns += cost) > kBudget &&
      bar() == IBWSD_REASON_NONE) {
    set_bar(IBWSD_REASON_SHARED);
  }
  const Deadline call_ends_by = Clock::now() + std::chrono::milliseconds(250);
  for (bool asked = false;;) {
    uint32_t word = record_->word;
    const bool spilled = (word & kSpilled) != 0;
    const bool intercepted = (word & kIntercepted) != 0;
    // Its owner was stopped in it, or ran exec meanwhile. On the kernel for good, no count matters.
    if ((word & kInCall) != 0 && Clock::now() > call_ends_by && bar() == IBWSD_REASON_NONE) {
      set_bar(IBWSD_REASON_SHARED);
    }
    const bool in_call = (word & kInCall) != 0 && bar() == IBWSD_REASON_NONE;
    if ((!intercepted && !in_call) || (asked && has_ended(static_cast<pid_t>(word & kOwner)))) {
      if (!record_->word.compare_exchange_strong(
              word, self_ | (spilled || intercepted ? kIntercepted : 0))) {
        continue;
      }
      if (intercepted) {
        return Found::kLost;
      }
      if (record_->relayed) {
        return Found::kRelayed;
      }
      return spilled ? Found::kSpilled : Found::kOnKernel;
    }
    if (record_->word.compare_exchange_strong(word, word | kWanted)) {
      asked = true;
      if (intercepted) {
        signal_event_fd(request_event_fd);
      }
      // A killed owner wakes nobody.
      constexpr Duration kLookForOwner = std::chrono::milliseconds(50);
      const NoCancellation no_cancellation;
      futex_wait(record_->word, word | kWanted, kLookForOwner);
    }
  }
}

}  // namespace ibwsd
