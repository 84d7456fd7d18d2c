#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "provider/runtime/wake_socket.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {

// The sockets by which the threads of one peer process are woken. For any thread.
class PeerWaker {
 public:
  // `service` leads to the peer's service thread.
  explicit PeerWaker(std::shared_ptr<const PrivateFd> service) : service_(std::move(service)) {}
  PeerWaker(const PeerWaker&) = delete;
  ~PeerWaker();

  int service() const { return service_->get(); }
  // Keeps one of the peer's WakeSockets, if descriptors allow. False if it is no such socket, or if
  // the number is wrong or has come before. For one thread at a time.
  bool adopt(int index, PrivateFd socket);
  WakeMask known() const { return known_.load(std::memory_order_acquire); }
  // `whom` has known() sockets, and perhaps kWakeService.
  void wake(WakeMask whom) const;

  static void forget_after_fork() { adopted_ = 0; }

 private:
  static inline constinit std::atomic<int> adopted_ = 0;  // By the whole process.

  std::shared_ptr<const PrivateFd> service_;
  std::array<PrivateFd, kWakeSockets> sockets_;
  WakeMask offered_ = 0;
  std::atomic<WakeMask> known_ = 0;
};

}  // namespace ibwsd
