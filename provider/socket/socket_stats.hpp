#pragma once

#include "provider/socket/socket_lock.hpp"
#include "provider/stats/entry.hpp"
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

  bool is_open() const SOCKET_LOCKED { return entry_.is_open(); }
  void open(const Endpoint& peer, stats::Entry::Origin origin) SOCKET_LOCKED {
    entry_.open(peer, origin);
  }
  void close(bool last_holder) SOCKET_LOCKED;
  void reset() SOCKET_LOCKED { past_ = {}; }
  // Writes the row, if anything in it has changed.
  void publish() SOCKET_LOCKED;
  void publish_paths(ibwsd_info info) SOCKET_LOCKED;

  void count(const Stream& stream) SOCKET_LOCKED {
    entry_.count(stream.sender().written(), stream.receiver().received());
  }
  void count_read_by_rdma(uint64_t bytes) SOCKET_LOCKED { entry_.count_read_by_rdma(bytes); }
  void count_move() SOCKET_LOCKED { ++past_.counters.moves; }
  void on_acquired() SOCKET_LOCKED;
  void on_link_up(const PeerLink& link) SOCKET_LOCKED { entry_.start_counting(link.kind()); }
  // With `last`, the stream goes on to no other link.
  void on_link_gone(const PeerLink& link, uint32_t migrations, bool last) SOCKET_LOCKED;
  int64_t worth_on_links() const SOCKET_LOCKED;

 private:
  struct Totals {
    void add(const PeerLink& link, const Stream* stream);
    ibwsd_counters counters{};
    uint64_t shm_bytes_sent = 0;
    uint64_t shm_bytes_received = 0;
    uint64_t messages = 0;
  };

  Totals totals() const SOCKET_LOCKED;
  stats::Entry::State state() const SOCKET_LOCKED;

  Socket& socket_;
  stats::Entry entry_ SOCKET_GUARDED;
  bool inherited_ SOCKET_GUARDED = false;  // By fork, and not used since.
  Totals past_ SOCKET_GUARDED;             // Of the links that are gone.
};

}  // namespace ibwsd
