#include "provider/runtime/wake_socket.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>

#include "provider/support/cancellation.hpp"
#include "provider/support/exposed_socket.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {
namespace {

struct SocketPair {
  int own = -1;
  int for_peers = -1;
};

// A pair is written only by the first to acquire it.
constinit std::array<SocketPair, kWakeSockets> pairs{};
constinit std::atomic<WakeMask> in_use = 0;
constinit std::atomic<WakeMask> shut_down = 0;
constinit std::atomic<WakeMask> exposed = 0;  // Those that cannot refuse descriptors.

bool set_option(int socket, int name, int value) {
  return setsockopt(socket, SOL_SOCKET, name, &value, sizeof value) == 0;
}

bool open_pair(int index) {
  const NoCancellation no_cancellation;
  std::array<int, 2> ends{};
  if (descriptors_are_scarce() ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return false;
  }
  constexpr int kPassRights = 83;  // SO_PASSRIGHTS, from Linux 6.16.
  // A peek would skip an urgent byte, and so miss the descriptors that came with it.
  set_option(ends[0], SO_OOBINLINE, 1);
  const bool refuses_descriptors = set_option(ends[0], kPassRights, 0);
  pairs[index] = {make_private(ends[0]), make_private(ends[1])};
  exposed |= refuses_descriptors ? 0 : WakeMask{1} << index;
  return true;
}

// The socket stays open, so what is left in it would hold up the process's next exec.
void give_up(int index) {
  stop_receiving(pairs[index].own);
  shut_down |= WakeMask{1} << index;
}

}  // namespace

WakeSocket WakeSocket::acquire() {
  WakeMask taken = in_use;
  int index = 0;
  do {
    index = std::countr_one(taken | shut_down);
    if (index >= kWakeSockets) {
      return {};
    }
  } while (!in_use.compare_exchange_weak(taken, taken | WakeMask{1} << index));
  WakeSocket acquired;
  acquired.index_ = index;
  return pairs[index].own >= 0 || open_pair(index) ? std::move(acquired) : WakeSocket();
}

WakeSocket::~WakeSocket() {
  if (index_ != kNone) {
    in_use &= ~mask();
  }
}

int WakeSocket::fd() const {
  return index_ != kNone && (broken() & mask()) == 0 ? pairs[index_].own : -1;
}

bool WakeSocket::drain() const {
  const NoCancellation no_cancellation;
  std::array<std::byte, 512> bytes;
  const int own = pairs[index_].own;
  const ssize_t got = (exposed & mask()) != 0 ? receive_without_fds(own, bytes)
                                              : recv(own, bytes.data(), bytes.size(), MSG_DONTWAIT);
  // Honest peers write one byte each for a sleep, and so never fill the buffer.
  if (got == 0 || got == std::ssize(bytes)) {
    give_up(index_);
  }
  return got >= 0;
}

void WakeSocket::shut_down_exposed() {
  for (WakeMask left = exposed & ~shut_down; left != 0; left &= left - 1) {
    give_up(std::countr_zero(left));
  }
}

int WakeSocket::end_for_peers(int index) {
  return pairs[index].for_peers;
}

WakeMask WakeSocket::broken() {
  return shut_down.load(std::memory_order_relaxed);
}

void WakeSocket::forget_after_fork() {
  pairs = {};
  in_use = shut_down = exposed = 0;
}

}  // namespace ibwsd
