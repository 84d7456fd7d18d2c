#include "provider/socket/brief_waits.hpp"

#include <bit>

#include "provider/support/lease.hpp"

namespace ibwsd {
namespace {

using std::chrono::milliseconds;

constexpr int kProcessBits = std::bit_width(Lease::kProcess);

pid_t process_in(uint64_t wait) {
  return static_cast<pid_t>(wait & Lease::kProcess);
}

}  // namespace

void BriefWaits::begin(pid_t process) {
  if (const pid_t last = of_owner_.exchange(process); last != 0 && last != process) {
    renew(last);
  }
}

void BriefWaits::end(pid_t process) {
  if (uint64_t wait = of_another_; process_in(wait) == process) {
    of_another_.compare_exchange_strong(wait, 0);
  }
  of_owner_.compare_exchange_strong(process, 0);
}

void BriefWaits::renew(pid_t process) {
  const auto until = std::chrono::ceil<milliseconds>(Clock::now() + 2 * kRenewalPeriod);
  of_another_ = static_cast<uint64_t>(until.time_since_epoch().count()) << kProcessBits | process;
}

void BriefWaits::on_taken_over(pid_t by, bool last_may_wait) {
  pid_t last = of_owner_;
  if (last != 0 && last != by && of_owner_.compare_exchange_strong(last, 0) && last_may_wait) {
    renew(last);
  }
}

Deadline BriefWaits::others_until(pid_t process) const {
  const uint64_t wait = of_another_;
  return process_in(wait) == process ? Deadline() : Deadline(milliseconds(wait >> kProcessBits));
}

}  // namespace ibwsd
