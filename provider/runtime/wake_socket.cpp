#include "provider/runtime/wake_socket.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>

#include "provider/support/cancellation.hpp"
#include "provider/support/linger_limit.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {
namespace {

struct SocketPair {
  int own = -1;
  int for_peers = -1;
  bool refuses_descriptors = false;
};

// A pair is written only by the first to acquire it.
constinit std::array<SocketPair, kWakeSockets> pairs{};
constinit std::atomic<WakeMask> in_use = 0;
constinit std::atomic<WakeMask> shut_down = 0;

bool set_option(int socket, int name, int value) {
  return setsockopt(socket, SOL_SOCKET, name, &value, sizeof value) == 0;
}

bool open_pair(SocketPair& pair) {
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
  pair = {make_private(ends[0]), make_private(ends[1]), refuses_descriptors};
  return true;
}

// As recv, but descriptors count as the end of the stream: to read them would close them.
ssize_t receive_plain_bytes(const SocketPair& pair, std::span<std::byte> into) {
  if (!pair.refuses_descriptors) {
    const PeekedMessage next = peek_message(pair.own, into);
    if (next.size <= 0 || next.has_descriptors) {
      return std::min<ssize_t>(next.size, 0);
    }
    into = into.first(next.size);
  }
  return recv(pair.own, into.data(), into.size(), MSG_DONTWAIT);
}

// The socket stays open, so what is left in it would hold up the process's next exec.
void shut_down_and_empty(int socket, std::span<std::byte> scratch) {
  shutdown(socket, SHUT_RDWR);
  for (bool more = true; more;) {
    const LingerLimit limit;
    more = recv(socket, scratch.data(), scratch.size(), MSG_DONTWAIT) > 0;
  }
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
  const ssize_t got = receive_plain_bytes(pairs[index_], bytes);
  // Honest peers write one byte each for a sleep, and so never fill the buffer.
  if (got == 0 || got == std::ssize(bytes)) {
    shut_down_and_empty(pairs[index_].own, bytes);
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
