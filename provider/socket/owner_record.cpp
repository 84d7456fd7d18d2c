#include "provider/socket/owner_record.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "provider/support/cancellation.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/event_fd.hpp"
#include "provider/support/futex.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/proc_files.hpp"

namespace ibwsd {
namespace {

// A killed or stopped owner wakes nobody.
constexpr Duration kLookForOwner = std::chrono::milliseconds(50);

constexpr int kCostOfALink = 4;  // See count_return().

constinit int request_event_fd = -1;

// The arena that this process made last.
struct NewestArena {
  std::weak_ptr<OwnerArena> arena;
  size_t used = 0;
};
constinit NewestArena* newest_arena = nullptr;

// The children of a process that has ended have another parent.
bool has_ended(pid_t process) {
  if (process == getppid()) {
    return false;
  }
  const PrivateFd handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  if (!handle) {
    return kill(process, 0) != 0 && errno == ESRCH;
  }
  // Unlike kill, this sees a zombie as ended.
  pollfd entry{handle.get(), POLLIN, 0};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace

// A process with one socket gives each child an arena of its own. One with many would then keep too
// many open, so its arenas have room for later sockets.
std::vector<OwnerRecord> OwnerRecord::create(size_t count, size_t held) {
  const bool has_family = start_family();
  newest_arena = newest_arena != nullptr ? newest_arena : new NewestArena;
  std::shared_ptr<OwnerArena> arena = newest_arena->arena.lock();
  if (!arena || arena->slots() - newest_arena->used < count) {
    arena = has_family ? OwnerArena::create(std::max(count, held)) : nullptr;
    *newest_arena = {arena};
  }
  std::vector<OwnerRecord> records;
  while (arena && records.size() < count) {
    records.push_back(create_in(arena, newest_arena->used++));
  }
  return records;
}

std::vector<OwnerRecord> OwnerRecord::create_apart() {
  const std::shared_ptr<OwnerArena> arena = start_family() ? OwnerArena::create(1) : nullptr;
  return arena ? std::vector{create_in(arena, 0)} : std::vector<OwnerRecord>();
}

OwnerRecord OwnerRecord::create_in(std::shared_ptr<OwnerArena> arena, size_t slot) {
  OwnerRecord record(std::move(arena), slot);
  new (record.record_) Record{{self_}, 1};
  new (record.arena_->checkpoint(slot)) CheckpointStore::Shared{};
  record.has_owned_ = self_;
  return record;
}

bool OwnerRecord::start_family() {
  if (request_event_fd < 0) {
    join_family(make_event_fd());
  }
  return request_event_fd >= 0;
}

void OwnerRecord::join_family(PrivateFd event_fd) {
  request_event_fd = event_fd.release();
  bequeath(request_event_fd);
  self_ = getpid();
}

OwnerRecord OwnerRecord::inherit(std::shared_ptr<OwnerArena> arena, size_t slot) {
  OwnerRecord record(std::move(arena), slot);
  // What this process knew before its exec is gone, as if it had ended.
  for (uint32_t seen = record.word(); (seen & kOwner) == self_;) {
    record.word().compare_exchange_weak(seen, (seen & kIntercepted) != 0 ? seen | kOwner : 0);
  }
  return record;
}

int OwnerRecord::event_fd() {
  return request_event_fd;
}

void OwnerRecord::after_fork_in_child() {
  self_ = getpid();
  newest_arena = nullptr;
}

bool OwnerRecord::drop_holder_unless_last() {
  int holders = record_->holders;
  while (holders > 1 && !record_->holders.compare_exchange_weak(holders, holders - 1)) {
  }
  if (holders > 1) {
    lease().clear(kOwnerHolds);
  }
  return holders > 1;
}

bool OwnerRecord::take_vacancy() {
  common().spans_families = true;
  int left = common().vacancies;
  while (left > 0 && !common().vacancies.compare_exchange_weak(left, left - 1)) {
  }
  return left > 0;
}

// The new wait is there before the last one goes.
void OwnerRecord::change_wait(Wait wait) {
  const Wait last = std::exchange(wait_, wait);
  if (wait == Wait::kBrief) {
    record_->brief_waits.begin(self());
  }
  if (wait == Wait::kLasting || last == Wait::kLasting) {
    lease().clear(kOwnerWaits);
    count_waiter(wait == Wait::kLasting ? 1 : -1);
  }
  if (last == Wait::kBrief) {
    record_->brief_waits.end(self());
  }
}

OwnerRecord::Call OwnerRecord::begin_call(CallKind kind) {
  const uint32_t bits = kind == CallKind::kFenced ? kInCall : kInCall | kPinned;
  if (uint32_t expected = self_; !word().compare_exchange_strong(expected, self_ | bits)) {
    return nullptr;
  }
  is_in_fenced_call_ = kind == CallKind::kFenced;
  return Call(this);
}

bool OwnerRecord::intercept() {
  uint32_t expected = self_;
  return word().compare_exchange_strong(expected, self_ | kIntercepted) ||
         (lease().is_held_in(expected) && (expected & kIntercepted) != 0);
}

void OwnerRecord::stop_intercepting() {
  checkpoints().discard(CheckpointStore::Current::kOnKernel);
  publish(self_);
}

void OwnerRecord::release() {
  checkpoints().discard(CheckpointStore::Current::kOnKernel);
  publish(0);
}

void OwnerRecord::release_spilled() {
  publish(kSpilled);
}

bool OwnerRecord::claim_spilled() {
  self_ = getpid();
  uint32_t expected = kSpilled;
  return word().compare_exchange_strong(expected, self_ | kIntercepted);
}

// A child that closes a thousand sockets asks about one owner for each.
bool OwnerRecord::orphaned() const {
  static constinit std::atomic<pid_t> alive = 0;
  static constinit std::atomic<Deadline> alive_until{};
  const uint32_t seen = word();
  const auto owner = static_cast<pid_t>(seen & kOwner);
  if ((seen & kIntercepted) == 0 || mine() ||
      (owner == alive && Clock::now() < alive_until.load())) {
    return false;
  }
  if (has_ended(owner)) {
    return true;
  }
  alive = owner;
  alive_until = Clock::now() + std::chrono::milliseconds(5);
  return false;
}

bool OwnerRecord::unattended() const {
  const auto owner = static_cast<pid_t>(word() & kOwner);
  return owner == 0 || has_ended(owner) ||
         (!pinned() && (record_->offered || is_stopped(owner, owner)));
}

void OwnerRecord::publish(uint32_t next) {
  if ((lease().change(~0U, next).value_or(0) & kWanted) != 0) {
    futex_wake_all(&word());
  }
}

// Holders that keep alternating are better off on the kernel. A turn that ends no link is cheap.
void OwnerRecord::count_return() {
  constexpr int kBudget = 7 * kCostOfALink;
  const int cost = (word() & kIntercepted) != 0 ? kCostOfALink : 1;
  if (std::exchange(has_owned_, self_) == self_ && (record_->cost_of_returns += cost) > kBudget &&
      bar() == IBWSD_REASON_NONE) {
    set_bar(IBWSD_REASON_SHARED);
  }
}

// Gives the word to replace, if the socket may be taken from an owner that lives.
std::optional<uint32_t> OwnerRecord::supersede(uint32_t seen, Duration waited) const {
  const bool is_due = waited > 2 * kLookForOwner || (seen & Lease::kRevoked) != 0;
  return is_due && (seen & kPinned) == 0 ? lease().fence_off_holder(seen) : std::nullopt;
}

OwnerRecord::Found OwnerRecord::take_over(int socket, Deadline deadline) {
  count_return();
  return await_lease(socket, deadline);
}

OwnerRecord::Found OwnerRecord::reclaim(int socket, Deadline deadline) {
  record_->cost_of_returns = std::max(record_->cost_of_returns - kCostOfALink, 0);
  return await_lease(socket, deadline);
}

// An owner in another family has only the socket in common with this process. Setting this option
// wakes those who watch a socket for room, if it has some. Otherwise the checkpoint serves.
void OwnerRecord::wake_owner(int socket) const {
  signal_event_fd(request_event_fd);
  int value = 0;
  socklen_t size = sizeof value;
  if (common().spans_families &&
      getsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &value, &size) == 0) {
    setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &value, size);
  }
}

OwnerRecord::Found OwnerRecord::await_lease(int socket, Deadline deadline) {
  Deadline start = Clock::now();
  for (uint32_t asked = 0;;) {
    uint32_t seen = word();
    const uint32_t owner = seen & kOwner;
    // Another holder may have come first, and gets as long to answer.
    start = owner == asked ? start : Clock::now();
    const Duration waited = Clock::now() - start;
    const bool intercepted = (seen & kIntercepted) != 0;
    // Its owner cannot be fenced off, or ran exec meanwhile. On the kernel for good, no count
    // matters.
    if (!intercepted && (seen & kInCall) != 0 && waited > 5 * kLookForOwner &&
        bar() == IBWSD_REASON_NONE) {
      set_bar(IBWSD_REASON_SHARED);
    }
    const bool held = intercepted || ((seen & kInCall) != 0 && bar() == IBWSD_REASON_NONE);
    const bool owner_ended =
        held && (owner == asked ? has_ended(static_cast<pid_t>(owner)) : orphaned());
    if (std::optional<uint32_t> former = !held || owner_ended ? seen : supersede(seen, waited)) {
      const bool has_stream = intercepted || (seen & kSpilled) != 0;
      if (word().compare_exchange_strong(*former, self_ | (has_stream ? kIntercepted : 0))) {
        return found_after(*former, owner_ended);
      }
    } else if (Clock::now() >= deadline) {
      return Found::kBusy;
    } else if (word().compare_exchange_strong(seen, seen | kWanted)) {
      asked = owner;
      if (intercepted) {
        wake_owner(socket);
      }
      const NoCancellation no_cancellation;
      futex_wait(word(), seen | kWanted, kLookForOwner);
    }
  }
}

OwnerRecord::Found OwnerRecord::found_after(uint32_t former, bool owner_ended) {
  using Current = CheckpointStore::Current;
  record_->holders -= (former & kOwnerHolds) != 0 && owner_ended ? 1 : 0;
  count_waiter((former & kOwnerWaits) != 0 && owner_ended ? -1 : 0);
  record_->brief_waits.on_taken_over(self(), !owner_ended && (former & kIntercepted) == 0);
  set_offered(false);
  if ((former & kIntercepted) == 0 && record_->relayed) {
    return Found::kRelayed;
  }
  const Current current = checkpoints().claim();
  if (current != Current::kOnKernel) {
    return current == Current::kLost  ? Found::kLost
           : (former & kSpilled) != 0 ? Found::kSpilled
                                      : Found::kCheckpoint;
  }
  // The owner may have ended just as its stream began or went.
  if ((former & kIntercepted) != 0) {
    stop_intercepting();
  }
  return Found::kOnKernel;
}

}  // namespace ibwsd
