#pragma once

#include "provider/socket/checkpointer.hpp"
#include "provider/socket/held_sends.hpp"
#include "provider/socket/kernel_traffic.hpp"
#include "provider/socket/link_binding.hpp"
#include "provider/socket/liveness_monitor.hpp"
#include "provider/socket/offload_driver.hpp"
#include "provider/socket/owner_watch.hpp"
#include "provider/socket/ownership.hpp"
#include "provider/socket/rendezvous_io.hpp"
#include "provider/socket/services.hpp"
#include "provider/socket/socket_io.hpp"
#include "provider/socket/socket_options.hpp"
#include "provider/socket/socket_stats.hpp"
#include "provider/socket/spill.hpp"
#include "provider/socket/strangers.hpp"
#include "provider/socket/stream_driver.hpp"
#include "provider/socket/tcp_info.hpp"
#include "provider/socket/teardown.hpp"
#include "provider/socket/watchers.hpp"
#include "provider/support/finally.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

// The parts of one of the program's TCP sockets, under one lock. A part's methods take that lock
// themselves unless they are marked SOCKET_LOCKED.
class Socket final : public std::enable_shared_from_this<Socket> {
 public:
  Socket(SocketHost& host, int fd, bool nonblocking)
      : anchor(fd), io(*this, nonblocking), offload(*this, host) {}

  bool intercepted() const { return driver.mode() == StreamDriver::Mode::kIntercepted; }
  bool passthrough() const { return driver.mode() == StreamDriver::Mode::kPassthrough; }
  // Null unless the socket is intercepted. Dropping the lock, or sync(), may end it.
  Stream* stream() const SOCKET_LOCKED { return driver.stream(); }
  // Brings the waiters, the timers and the row in the table up to date with the socket.
  void sync() SOCKET_LOCKED;

  // For a socket that another process has used.
  void reread_anchor() SOCKET_LOCKED;
  // False until the kernel has connected the socket.
  bool find_ends() SOCKET_LOCKED;
  std::string label() SOCKET_LOCKED;
  // Runs the task on the service thread under a SocketUpdate, unless the socket is gone by then.
  void post_after(Duration delay, std::function<void()> task) SOCKET_LOCKED;
  template <typename Task>
  auto unlocked(Task task) SOCKET_LOCKED {
    mutex.assert_held();
    const Unlocked unlocked(mutex);
    return task();
  }
  // Makes this process the owner and runs the step, again if another holder has taken the stream
  // meanwhile. It may drop the lock before each try.
  template <typename Step>
  auto as_owner(Step step) SOCKET_LOCKED {
    for (;;) {
      ownership.acquire();
      if (auto result = step(); !checkpointer.superseded()) [[likely]] {
        return result;
      }
    }
  }
  // The caller has held the lock since before the fork, and this releases it.
  void after_fork_in_child();

  // Those that every message touches come first.
  Mutex mutex{LockRank::kSocket};
  KernelTraffic traffic SOCKET_GUARDED;
  KernelAnchor anchor SOCKET_GUARDED;
  StreamDriver driver{*this};
  SocketIo io;
  Watchers watchers{*this};
  HeldSends held{*this};
  Teardown teardown{*this};
  Ownership ownership{*this};
  OwnerWatch owner_watch{*this};
  Checkpointer checkpointer{*this};
  Spill spill{*this};
  SocketOptions options{*this};
  SocketStats stats{*this};
  LinkBinding link{*this};
  OffloadDriver offload;
  RendezvousIo rendezvous{*this};
  LivenessMonitor liveness{*this};
  Strangers strangers{*this};
  TcpInfo tcp_info SOCKET_GUARDED;
  // Null until the socket has needed the service thread.
  Services* services SOCKET_GUARDED = nullptr;
  std::optional<Ends> ends SOCKET_GUARDED;
};

// Holds a socket's lock, for code that changes nothing which sync() follows, or that sits on the
// data path and calls StreamDriver::follow() itself.
class SCOPED_CAPABILITY SocketLock {
 public:
  [[gnu::always_inline]] explicit SocketLock(Socket& socket) ACQUIRE(socket_lock)
      : lock_(socket.mutex) {}
  SocketLock(Socket& socket, std::adopt_lock_t tag) REQUIRES(socket_lock) NO_THREAD_SAFETY_ANALYSIS
      : lock_(socket.mutex, tag) {}
  [[gnu::always_inline]] ~SocketLock() RELEASE() {}  // NOLINT(modernize-use-equals-default)
  [[gnu::always_inline]] void lock() ACQUIRE() NO_THREAD_SAFETY_ANALYSIS { lock_.lock(); }
  [[gnu::always_inline]] void unlock() RELEASE() NO_THREAD_SAFETY_ANALYSIS { lock_.unlock(); }

 private:
  Lock lock_;
};

// Holds a socket's lock for a change, and calls sync() before it lets go.
class SCOPED_CAPABILITY SocketUpdate {
 public:
  explicit SocketUpdate(Socket& socket) ACQUIRE(socket_lock)
      : socket_(socket), guard_(socket.mutex) {
    socket.checkpointer.on_change();
  }
  ~SocketUpdate() RELEASE();

 private:
  Socket& socket_;
  Guard guard_;
};

// Every message passes these, and they need the whole Socket to be inlined.

inline void StreamDriver::follow(bool all) {
  if (const uint32_t changes = stream_->take_changes()) {
    // Whoever is woken may read this without the lock.
    reader_waits_.store(false, std::memory_order_relaxed);
    socket_.watchers.notify(changes);
  }
  unread_in_ring_.store(stream_->receiver().unread_in_ring(), std::memory_order_relaxed);
  socket_.stats.count(*stream_);
  if (all || !steady_ || !stream_->offloaded() || stream_->refuses_writes() ||
      (!resting_ && stream_->needs_rest()) ||
      (!ticking_ && (stream_->needs_tick() || stream_->waits_for_link()))) [[unlikely]] {
    follow_closely();
  }
  reader_waits_.store(steady_ && stream_->receiver().unread_in_ring() == 0 &&
                          socket_.options.reads_are_simple() && stream_->receiver().on_ring() &&
                          expects_more(),
                      std::memory_order_relaxed);
}

inline void SocketIo::prepare_for_use() {
  if (socket_.ownership.foreign() || socket_.offload.fsm().follows_use()) [[unlikely]] {
    socket_.offload.on_use();
  }
}

inline OwnerRecord::Call SocketIo::prepare_for_transfer(OwnerRecord::CallKind kind) {
  prepare_for_use();
  return socket_.ownership.shared() ? socket_.ownership.begin_kernel_call(kind) : nullptr;
}

}  // namespace ibwsd
