#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/support/clock.hpp"

namespace ibwsd {

// Decides which of the processes that hold a socket after fork or exec may use it: the last one
// that tried.
class Ownership {
 public:
  enum class State : uint8_t {
    kOwner,
    kAcquiring,  // The stream, or the kernel's counts, are not here yet.
    kYielding,   // The link is being ended, for another holder to go on.
    kForeign,    // Another process owns the socket. That may begin at any time.
  };

  explicit Ownership(Socket& socket) : socket_(socket) {}

  // Makes this process the owner, as any use of the socket does.
  void take();
  bool owned_elsewhere();
  bool is_shared();

  // For a socket that this program has inherited through exec.
  void inherit(OwnerRecord record);

  // ---- For fork and exec.
  bool needs_record() const SOCKET_LOCKED;
  // Counts one more holder, and takes one of `records` if it needs one. Null if it has none.
  OwnerRecord* add_holder(std::vector<OwnerRecord>& records) SOCKET_LOCKED;

  // The lock is held from before to after.
  void before_fork(std::vector<OwnerRecord>& records) SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED;

  // ---- For the socket's other parts.
  State state() const SOCKET_LOCKED {
    return state_ == State::kOwner && record_ && !record_->mine() ? State::kForeign : state_;
  }
  bool shared() const SOCKET_LOCKED { return record_.has_value(); }
  bool foreign() const SOCKET_LOCKED {
    return record_ && (state_ == State::kAcquiring || !record_->mine());
  }
  bool yielding() const SOCKET_LOCKED { return state_ == State::kYielding; }
  // Another process would not see the bytes of a link.
  bool others_wait() const SOCKET_LOCKED;
  Deadline others_wait_until() const SOCKET_LOCKED;
  // One waits all the same, since the connection cannot do without its link.
  bool hides_link_from_waiters() const SOCKET_LOCKED;
  bool stream_is_elsewhere() const SOCKET_LOCKED { return foreign() && record_->has_stream(); }

  bool holding() const SOCKET_LOCKED { return holding_; }
  bool has_any_holder() const SOCKET_LOCKED { return record_ && !record_->abandoned(); }
  bool has_other_holders() const SOCKET_LOCKED {
    return record_ && record_->holders() > (holding_ ? 1 : 0);
  }
  // Why no holder may offload the socket any more.
  ibwsd_reason bar() const SOCKET_LOCKED { return record_ ? record_->bar() : IBWSD_REASON_NONE; }
  void set_bar(ibwsd_reason reason) SOCKET_LOCKED;
  void set_wait(OwnerRecord::Wait wait) SOCKET_LOCKED;
  // For a socket that is shared().
  OwnerRecord& record() SOCKET_LOCKED { return *record_; }
  OwnerRecord::Common& common() SOCKET_LOCKED { return record_ ? record_->common() : own_common_; }

  // This process is a stranger to the others from now on, so its own bar is none of theirs.
  void become_stranger() SOCKET_LOCKED { is_stranger_ = true; }

  // These two may drop the lock. The second keeps a socket that has no stream here for one call to
  // the kernel, and its result must go before the lock does.
  void acquire() SOCKET_LOCKED {
    if (foreign()) [[unlikely]] {
      take_over();
    }
  }
  [[nodiscard]] OwnerRecord::Call begin_kernel_call(OwnerRecord::CallKind kind) SOCKET_LOCKED;
  bool is_in_fenced_call() const SOCKET_LOCKED { return record_ && record_->is_in_fenced_call(); }
  // As acquire(), for a call that must not block. False if the owner cannot be superseded in time.
  bool try_acquire() SOCKET_LOCKED {
    if (foreign()) [[unlikely]] {
      return take_over(Clock::now() + kLongestTry);
    }
    return true;
  }
  // False if another process has taken the socket meanwhile.
  bool begin_interception() SOCKET_LOCKED;
  void on_stream_started() SOCKET_LOCKED;
  void end_interception() SOCKET_LOCKED;
  // For the service thread. See OwnerRecord::unattended().
  void reclaim_if_unattended() SOCKET_LOCKED;
  // Another holder has taken the stream from its checkpoint.
  void on_superseded() SOCKET_LOCKED;

  // True if no other process holds the socket. The last one gets a stream that was left.
  bool stop_holding() SOCKET_LOCKED;
  void hold_again() SOCKET_LOCKED;
  // For a closed socket that has no stream.
  void drop_record() SOCKET_LOCKED;
  // Call when another holder may have asked for the socket.
  void yield_if_wanted() SOCKET_LOCKED;
  void start_yielding() SOCKET_LOCKED;
  void finish_yielding() SOCKET_LOCKED;
  void on_relayed() SOCKET_LOCKED;

 private:
  static constexpr Duration kLongestTry = std::chrono::milliseconds(500);

  void transition(State to) SOCKET_LOCKED;
  bool take_over(Deadline deadline = kNever) SOCKET_LOCKED;
  // The same without the start of a set-up.
  bool take_record(Deadline deadline = kNever) SOCKET_LOCKED;
  // Needs takeover_mutex_.
  bool go_on_from(const std::function<OwnerRecord::Found(OwnerRecord&)>& take) SOCKET_LOCKED;

  Socket& socket_;
  State state_ SOCKET_GUARDED = State::kOwner;  // Never kForeign, which only the record can tell.
  bool holding_ SOCKET_GUARDED = true;          // The record counts this process.
  std::optional<OwnerRecord> record_ SOCKET_GUARDED;
  bool is_stranger_ SOCKET_GUARDED = false;
  OwnerRecord::Common own_common_ SOCKET_GUARDED;  // Until there is a record.
  Deadline yield_by_ SOCKET_GUARDED;
  Mutex takeover_mutex_{LockRank::kTakeover};  // One thread at a time takes the socket over.
};

}  // namespace ibwsd
