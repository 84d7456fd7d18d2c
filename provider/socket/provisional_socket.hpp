#pragma once

#include <memory>

#include "provider/socket/kernel_traffic.hpp"
#include "provider/stats/entry.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

class Socket;
class SocketHost;

// Stands in for the Socket of a connection that has yet to earn a link; see ShortFlowFilter. Most
// such connections end first, and to make and end their Sockets would slow a busy server down. It
// keeps only what a Socket could not learn from the kernel. For one thread at a time.
class ProvisionalSocket {
 public:
  // Whether a connection that began now would have to earn its link.
  static bool is_wanted();

  void open(int fd, bool nonblocking);
  // These three give false, and change nothing, if the connection needs a Socket.
  bool on_connect(const Endpoint& peer, bool in_progress);
  bool on_accept(const Endpoint& peer, const std::shared_ptr<RequestSource>& listener);
  bool on_shutdown() { return is_shut_ = is_connected(); }
  void set_nonblocking(bool nonblocking) { nonblocking_ = nonblocking; }

  // Whether the next call that moves bytes may go straight to the kernel.
  [[gnu::always_inline]] bool allows_transfer() {
    return nonblocking_ && is_connected() && (!traffic_.look_is_due() || is_still_earning());
  }
  void count(Direction direction, IoResult moved) { traffic_.count(direction, moved); }

  // One of these two ends its use. The Socket has not taken any step of set-up.
  void close();
  std::shared_ptr<Socket> promote(SocketHost& host);

 private:
  using Origin = stats::Entry::Origin;

  bool is_connected() const { return threshold_ > 0; }
  // `listening` is null for a client.
  bool begin(const Endpoint& peer, const Endpoint* listening, Origin origin);
  bool is_still_earning();
  void publish_counts();

  // Those that every message touches come first.
  bool nonblocking_ = false;
  bool is_shut_ = false;
  int fd_ = -1;
  int64_t threshold_ = 0;
  KernelTraffic traffic_;

  KernelTraffic published_;
  Deadline connected_at_;
  std::shared_ptr<RequestSource> listener_;  // Null for a client.
  stats::Entry row_;
};

}  // namespace ibwsd
