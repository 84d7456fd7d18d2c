#pragma once

#include <atomic>
#include <functional>

#include "provider/runtime/holder_search.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/stream/records.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/trigger.hpp"

namespace ibwsd {

// Takes a socket out of the library's hands without losing a byte.
class Teardown {
 public:
  enum class Use {
    kMeant,
    kOffered,   // It is meant, and there is a RecordOffer.
    kPossible,  // Another program inherits the socket, perhaps by oversight.
    kBrief,     // Its caller keeps new links away meanwhile. A stream that cannot return stays.
  };
  // Puts a local connection in the place of each of the program's descriptors.
  using Replace = std::function<void(int substitute)>;

  explicit Teardown(Socket& socket) : socket_(socket) {}

  // Call before the kernel's close.
  void close();
  // The program has disconnected the socket, and may connect it anew.
  void on_disconnect();
  // For a socket that is about to be used past the hooks. Where the kernel's socket cannot take the
  // stream over, a relay does.
  // Call start_return() on all such sockets, and then finish_return() on all.
  // With `until_gone`, the use is by a process that began then or later, and the socket may be
  // offloaded again once no such process holds it.
  void start_return(Use use, const Trigger& trigger, std::optional<ProcessStart> until_gone);
  // Whether the kernel's socket lacks bytes that it can never be given.
  bool needs_relay();
  // The use is by this process, which can never offload the socket again. Its other holders may.
  void start_withdrawal(ProcessStart own);
  // The first that has to wait for its peer sets `deadline` for the rest.
  void finish_return(Use use, const Replace& replace, std::optional<Deadline>& deadline);
  // The program cleared close-on-exec, so inheriting the socket is no oversight.
  void mean_to_pass_on() { meant_to_pass_on_ = true; }
  // Before exit or exec: start_exit() on all sockets, then finish_exit() on all.
  void start_exit(ExitKind kind);
  void finish_exit(Deadline deadline);
  void cancel_exit();

  bool open() const SOCKET_LOCKED { return state_ == State::kOpen; }
  bool exiting() const SOCKET_LOCKED { return state_ == State::kExiting; }
  bool closed() const SOCKET_LOCKED { return state_ == State::kClosed; }
  // Finishes a close that has waited for a link.
  void follow_held_sends() SOCKET_LOCKED;
  // The stream has been left to another holder, with any sends that were held.
  void on_stream_passed_on() SOCKET_LOCKED;
  // Another thread, or a late exit handler, sends when the peer has been told the stream's end.
  void leave_link_for_late_send() SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED { state_ = exiting() ? State::kOpen : state_; }

 private:
  enum class State : uint8_t {
    kOpen,
    kExiting,
    kAwaitingLink,  // The program has closed it, but set-up goes on for the sends that are held.
    kClosed,
  };

  // A closed socket stays closed, though it takes part in an exit while it has bytes to deliver.
  void transition(State to) SOCKET_LOCKED {
    state_ = to == State::kClosed || state_ < State::kAwaitingLink ? to : state_;
  }
  // False, with nothing done, if the socket has no stream or may not use the kernel.
  bool acquire_for_brief_return() SOCKET_LOCKED;
  void start_brief_return() SOCKET_LOCKED;
  void finish_brief_return(std::optional<Deadline>& deadline) SOCKET_LOCKED;
  // Waits until the stream is back on the anchor, or cannot get there in time.
  void await_return(std::optional<Deadline>& deadline) SOCKET_LOCKED;
  bool may_offload_again() const SOCKET_LOCKED;
  bool await_held_sends(Duration longest) SOCKET_LOCKED;
  bool awaits_link_to_close(bool last) SOCKET_LOCKED;
  void close_or_yield_stream(bool last) SOCKET_LOCKED;
  void tell_end_before_leaving() SOCKET_LOCKED;
  void begin_close(bool last) SOCKET_LOCKED;
  void await_handover(bool last) SOCKET_LOCKED;
  bool await_link_end(Deadline deadline = kNever) SOCKET_LOCKED;
  bool left_to_other_holders(const Replace& replace, Deadline deadline) SOCKET_LOCKED;
  void hand_over(Use use, const Replace& replace, Deadline deadline) SOCKET_LOCKED;
  bool hand_to_relay(const Replace& replace) SOCKET_LOCKED;

  Socket& socket_;
  State state_ SOCKET_GUARDED = State::kOpen;
  std::atomic<bool> meant_to_pass_on_ = false;
};

}  // namespace ibwsd
