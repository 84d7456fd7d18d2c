#include "provider/runtime/wake_socket.hpp"

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>

#include "provider/support/cancellation.hpp"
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

bool open_pair(SocketPair& pair) {
  const NoCancellation no_cancellation;
  std::array<int, 2> ends{};
  if (descriptors_are_scarce() ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return false;
  }
  pair = {make_private(ends[0]), make_private(ends[1])};
  return true;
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
  return pairs[index].own >= 0 || open_pair(pairs[index]) ? std::move(acquired) : WakeSocket();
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
  const ssize_t got = recv(pairs[index_].own, bytes.data(), bytes.size(), MSG_DONTWAIT);
  // Honest peers write one byte each for a sleep, and so never fill the buffer.
  if (got == 0 || got == std::ssize(bytes)) {
    shutdown(pairs[index_].own, SHUT_RDWR);
    shut_down |= mask();
  }
  return got >= 0;
}

int WakeSocket::end_for_peers(int index) {
  return pairs[index].for_peers;
}

WakeMask WakeSocket::broken() {
  return shut_down.load(std::memory_order_relaxed);
}

void WakeSocket::forget_after_fork() {
  pairs = {};
  in_use = shut_down = 0;
}

}  // namespace ibwsd
