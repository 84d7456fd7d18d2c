#include "provider/support/lease.hpp"

#include <unistd.h>

#include <cerrno>

#include "provider/support/checked_system_call.hpp"
#include "provider/support/proc_files.hpp"

namespace ibwsd {

std::optional<uint32_t> Lease::change(uint32_t cleared, uint32_t set) const {
  for (uint32_t word = shared_->word; is_held_in(word);) {
    if (shared_->word.compare_exchange_weak(word, (word & ~cleared) | set)) {
      return word;
    }
  }
  return std::nullopt;
}

void Lease::clear(uint32_t bits) const {
  uint32_t word = shared_->word;
  while ((word & kProcess) == process_ && (word & bits) != 0 &&
         !shared_->word.compare_exchange_weak(word, word & ~bits)) {
  }
}

// A debugger's single steps abort every restartable sequence, so the last try has none.
long Lease::system_call(long number, const std::array<long, 6>& arguments) const {
  constexpr int kMostAborts = 4;
  const WordCheck check{&shared_->word, kProcess | kRevoked, process_};
  for (int aborts = 0;; ++aborts) {
    void* const area = aborts < kMostAborts ? rseq_area() : nullptr;
    const pid_t caller = area != nullptr ? gettid() : 0;
    if (!update(shared_->caller, [caller](pid_t /*last*/) { return caller; }) ||
        !change(0, kInSystemCall)) {
      return -EAGAIN;
    }
    const std::optional<long> result = checked_system_call(area, check, number, arguments);
    clear(kInSystemCall);
    if (result) {
      return *result;
    }
  }
}

// The thread may be continued at any moment, so only a look that follows the revocation counts. The
// one before it spares a holder that runs.
std::optional<uint32_t> Lease::fence_off_holder(uint32_t word) const {
  if ((word & kInSystemCall) == 0) {
    return word;
  }
  const auto caller_is_stopped = [&] {
    return is_stopped(static_cast<pid_t>(word & kProcess), shared_->caller);
  };
  const bool is_fenced = caller_is_stopped() &&
                         shared_->word.compare_exchange_strong(word, word | kRevoked) &&
                         caller_is_stopped();
  return is_fenced ? std::optional(word | kRevoked) : std::nullopt;
}

}  // namespace ibwsd
