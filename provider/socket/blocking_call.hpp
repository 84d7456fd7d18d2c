#pragma once

#include <optional>
#include <span>

#include "provider/runtime/waiter.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/stream/io_cursor.hpp"

namespace ibwsd {

// The waits of one of the program's sends or reads, which share its time-out.
class BlockingCall {
 public:
  BlockingCall(Socket& socket, uint32_t events) : socket_(socket), events_(events) {}

  // These drop the lock, and give 0 when it is time to look again. A reader waits for `low_water`
  // bytes. The second is for a short wait, which neither a signal nor a time-out ends.
  IoResult wait(size_t low_water = 1) SOCKET_LOCKED { return block(low_water, false); }
  IoResult wait_out_hold() SOCKET_LOCKED { return block(1, true); }

  // The kernel's socket has an error for the program.
  bool anchor_failed() const { return anchor_failed_; }
  void set_anchor_failed(bool failed) { anchor_failed_ = failed; }

 private:
  IoResult block(size_t low_water, bool for_hold) SOCKET_LOCKED;
  Deadline next_step() const SOCKET_LOCKED;
  Waiter::Outcome sleep(std::span<pollfd> polled, const Waiter::Options& how) SOCKET_LOCKED;
  Waiter::Outcome sleep_and_renew(std::span<pollfd> polled, Waiter::Options how) SOCKET_LOCKED;

  Socket& socket_;
  uint32_t events_;
  std::optional<Deadline> deadline_;
  bool anchor_failed_ = false;
  bool slept_long_ = false;
};

}  // namespace ibwsd
