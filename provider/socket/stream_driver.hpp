#pragma once

#include <atomic>

#include "provider/runtime/progress.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/stream/stream.hpp"

namespace ibwsd {

// Runs a socket's Stream, which does nothing by itself.
class StreamDriver {
 public:
  enum class Mode : uint8_t {
    kKernel,       // The program's calls go to the anchor, and the library counts their bytes.
    kIntercepted,  // They go through the stream.
    kPassthrough,  // They go straight to the kernel, for good.
  };

  explicit StreamDriver(Socket& socket) : socket_(socket) {}

  // ---- These need no lock. The last two are hints.
  Mode mode() const { return mode_.load(std::memory_order_acquire); }
  size_t unread_in_ring() const { return unread_in_ring_.load(std::memory_order_relaxed); }
  // A blocking read would have to wait for the link, and for nothing else.
  bool reader_waits(std::memory_order order = std::memory_order_relaxed) const {
    return reader_waits_.load(order);
  }

  // ---- For the descriptor table.
  void use_descriptor(int fd);
  // The program's last descriptor is about to go while another thread is still in a call.
  void outlive_descriptor();

  // ---- For Services.
  void tick();
  void rest();

  // ---- For the socket's other parts.
  Stream* stream() const SOCKET_LOCKED { return stream_.get(); }
  // False if another process has taken the socket, or if a descriptor or the thread is lacking.
  bool start() SOCKET_LOCKED;
  // The same for a stream that will be given the last owner's state, and has no checkpoints yet.
  bool start_blank() SOCKET_LOCKED;
  void stop() SOCKET_LOCKED;
  // The same for a stream that its caller runs to the end, without dropping the lock.
  Stream& start_unwatched() SOCKET_LOCKED;
  void stop_unwatched() SOCKET_LOCKED;
  // Puts a new stream in the place of one that may_be_renewed().
  void renew() SOCKET_LOCKED;
  void set_passthrough(bool passthrough) SOCKET_LOCKED;
  // Passes the stream's changes on. Unless `all`, a steady stream is spared most of the checks.
  [[gnu::always_inline]] inline void follow(bool all = false) SOCKET_LOCKED;

  // The stream is offloaded, and nothing but the program's I/O is going on.
  bool steady() const SOCKET_LOCKED { return steady_; }
  // Following it would set no timer.
  bool timers_are_set() const SOCKET_LOCKED { return ticking_ && resting_; }
  // After a read that has changed nothing but the stream's offset.
  void on_quiet_read() SOCKET_LOCKED {
    const size_t unread = stream_->receiver().unread_in_ring();
    unread_in_ring_.store(unread, std::memory_order_relaxed);
    reader_waits_.store(unread == 0 && expects_more(), std::memory_order_relaxed);
  }

  // False once the anchor is closed, or is another process's.
  bool watches_anchor() const SOCKET_LOCKED { return anchor_watch_ != nullptr; }
  void unwatch_anchor() SOCKET_LOCKED { anchor_watch_.reset(); }
  // Keeps it open past the program's close. False if no descriptor is left for that.
  bool keep_anchor_open() SOCKET_LOCKED;
  // Closes it, for a closed socket that has delivered what it could.
  void release_anchor() SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED;

 private:
  bool expects_more() const SOCKET_LOCKED {
    return !stream_->receiver().has_end() && !stream_->shut() && !stream_->holds_rts();
  }
  [[gnu::noinline]] void follow_closely() SOCKET_LOCKED;
  std::unique_ptr<Stream> make_stream() SOCKET_LOCKED;
  void read_options() SOCKET_LOCKED;
  void count_carried_bytes() SOCKET_LOCKED;
  bool is_back() const SOCKET_LOCKED;
  void follow_ending() SOCKET_LOCKED;
  void set_timers() SOCKET_LOCKED;
  bool watch_anchor() SOCKET_LOCKED;
  void on_anchor_ready();
  void set_mode(Mode from, Mode to) { mode_.compare_exchange_strong(from, to); }

  Socket& socket_;
  std::atomic<Mode> mode_ = Mode::kKernel;
  std::atomic<bool> reader_waits_ = false;
  bool steady_ SOCKET_GUARDED = false;
  bool ticking_ SOCKET_GUARDED = false;  // A call of tick() is on its way.
  bool resting_ SOCKET_GUARDED = false;  // The same for rest().
  std::atomic<size_t> unread_in_ring_ = 0;
  std::unique_ptr<Stream> stream_ SOCKET_GUARDED;
  std::unique_ptr<EventLoop::Watch> anchor_watch_ SOCKET_GUARDED;
  // Held while the stream waits for a completion, which would otherwise wake nobody.
  std::unique_ptr<Progress::Interest> interest_ SOCKET_GUARDED;
};

}  // namespace ibwsd
