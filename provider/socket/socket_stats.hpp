#pragma once

#include <atomic>

#include "provider/socket/socket_lock.hpp"
#include "provider/stats/entry.hpp"
#include "provider/stream/records.hpp"
#include "provider/transport/peer_link.hpp"

namespace ibwsd {

// What a socket shows to `ibwsd stat` or ibwsd_query().
class SocketStats {
 public:
  explicit SocketStats(Socket& socket) : socket_(socket) {}

  // False if the socket is not connected.
  bool describe(ibwsd_info& info);
  // In the child of fork, once it may open descriptors.
  void reopen_after_fork();
  // For a call on a socket that the kernel has for good, whose result the library does not see. It
  // gives true now and then, and the caller then calls read_kernels_counts().
  bool count_passed_call() {
    constexpr uint32_t kCallsPerReading = 256;
    const uint32_t calls = passed_calls_.load(std::memory_order_relaxed) + 1;
    passed_calls_.store(calls, std::memory_order_relaxed);
    return calls % kCallsPerReading == 0;
  }
  void read_kernels_counts();

  bool is_open() const SOCKET_LOCKED { return entry_.is_open(); }
  void open(const Endpoint& peer, stats::Entry::Origin origin) SOCKET_LOCKED {
    entry_.open(peer, origin);
  }
  // Goes on with a row that has counted all the socket's traffic so far.
  void take_over(stats::Entry& row) SOCKET_LOCKED;
  void close(bool last_holder) SOCKET_LOCKED;
  void on_exit(ExitKind kind, bool last_holder) SOCKET_LOCKED;
  // For a socket that may be connected anew.
  void reset() SOCKET_LOCKED;
  // Says what is about to send the socket to the kernel, unless something else has done so for
  // good.
  void note_trigger(const Trigger& trigger) SOCKET_LOCKED;
  // Empty unless the reason has one.
  Trigger trigger_of(ibwsd_reason reason) const SOCKET_LOCKED;
  // Writes the row, if anything in it has changed.
  void publish() SOCKET_LOCKED;
  void publish_paths(ibwsd_info info) SOCKET_LOCKED;

  void count(const Stream& stream) SOCKET_LOCKED {
    entry_.count(stream.sender().written(), stream.receiver().received());
  }
  // Catches up with the bytes that the anchor has carried.
  void count_on_anchor() SOCKET_LOCKED;
  void report_to_family() SOCKET_LOCKED { entry_.report_to_family(); }
  void count_read_by_rdma(uint64_t bytes) SOCKET_LOCKED { entry_.count_read_by_rdma(bytes); }
  void count_move() SOCKET_LOCKED { ++past_.counters.moves; }
  void on_acquired() SOCKET_LOCKED;
  void on_link_up(const PeerLink& link) SOCKET_LOCKED { entry_.start_counting(link.kind()); }
  // With `last`, the stream goes on to no other link.
  void on_link_gone(const PeerLink& link, uint32_t migrations, bool last) SOCKET_LOCKED;
  int64_t worth_on_links() const SOCKET_LOCKED;
  struct Carried {
    uint64_t bytes;     // By links and by the kernel.
    uint64_t messages;  // By links.
  };
  Carried carried() const SOCKET_LOCKED;

 private:
  struct Totals {
    void add(const PeerLink& link, const Stream* stream);
    uint64_t bytes() const {
      return shm_bytes_sent + shm_bytes_received + counters.rdma_bytes_sent +
             counters.rdma_bytes_received;
    }
    ibwsd_counters counters{};
    uint64_t shm_bytes_sent = 0;
    uint64_t shm_bytes_received = 0;
    uint64_t messages = 0;
  };

  Totals totals() const SOCKET_LOCKED;
  stats::Entry::State state() const SOCKET_LOCKED;
  bool was_used() const SOCKET_LOCKED;
  void count_anchor_up_to(uint64_t sent, uint64_t received) SOCKET_LOCKED;
  void count_unseen_bytes(bool last_holder) SOCKET_LOCKED;

  Socket& socket_;
  stats::Entry entry_ SOCKET_GUARDED;
  bool inherited_ SOCKET_GUARDED = false;            // By fork, and not used since.
  bool came_from_elsewhere_ SOCKET_GUARDED = false;  // Another process has held the socket.
  std::atomic<uint32_t> passed_calls_ = 0;
  Totals past_ SOCKET_GUARDED;  // Of the links that are gone.
};

}  // namespace ibwsd
