// The short way through a hook, for a socket whose bytes go to the kernel. A server's threads come
// to each call with cold caches, so there every function on the way costs a part of its speed.
#pragma once

#include <optional>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/kernel_pace.hpp"
#include "preload/provisional_sockets.hpp"

namespace ibwsd {

inline IoResult result_of(ssize_t moved) {
  return moved >= 0 ? moved : -this_thread.error_number();
}

// These two run a system call that does not block, and count its bytes. Empty if the full call is
// needed, as it is now and then to see whether a link has been earned.
template <typename Call>
[[gnu::always_inline]] inline std::optional<IoResult> call_and_count(Socket& socket,
                                                                     Direction direction,
                                                                     Call call) {
  const SocketLock lock(socket);
  KernelTraffic& traffic = socket.traffic;
  if (!socket.offload.is_earning() || !socket.io.nonblocking() || socket.stream() != nullptr ||
      socket.ownership.shared() || socket.teardown.exiting() || traffic.look_is_due()) {
    return std::nullopt;
  }
  const IoResult moved = result_of(call());
  traffic.count(direction, moved);
  return moved;
}

template <typename Call>
[[gnu::always_inline]] inline std::optional<IoResult> call_and_count(ProvisionalSocket& socket,
                                                                     Direction direction,
                                                                     Call call) {
  if (!socket.allows_transfer()) {
    return std::nullopt;
  }
  const IoResult moved = result_of(call());
  socket.count(direction, moved);
  return moved;
}

// Makes the call by `kernel` if the kernel has the socket for good, or by `at_once`, which must not
// block, while the connection has yet to earn a link. Empty if the full call is needed.
template <typename AtOnce, typename Kernel>
[[gnu::always_inline]] inline std::optional<ssize_t> try_direct_call(int fd, Direction direction,
                                                                     AtOnce at_once,
                                                                     Kernel kernel) {
  if (!Descriptors::may_call_directly(fd)) {
    return std::nullopt;
  }
  if (direction == Direction::kSend) {
    KernelPace::touch();
  }
  const auto provisionally = [&](ProvisionalFile& file) {
    return call_and_count(file.provisional, direction, at_once);
  };
  const auto by_socket = [&] {
    const Pin file = Descriptors::pin(fd);
    Socket* socket = file.tracked_socket();
    if (socket == nullptr && file && file->socket && file->socket->stats.count_passed_call())
        [[unlikely]] {
      on_own_stack([&] { file->socket->stats.read_kernels_counts(); });
    }
    return socket != nullptr ? call_and_count(*socket, direction, at_once)
                             : std::optional(kAskKernel);
  };
  const auto result = Descriptors::provisional_file(fd) != nullptr
                          ? ProvisionalSockets::serve(fd, provisionally)
                          : enter_on_this_stack(std::optional<IoResult>(), by_socket);
  if (!result) {
    return std::nullopt;
  }
  return *result == kAskKernel || *result == -ENOTSOCK ? kernel() : with_errno(*result);
}

}  // namespace ibwsd
