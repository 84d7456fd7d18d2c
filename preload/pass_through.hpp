// The short way through a hook, for a socket whose bytes go to the kernel. A server's threads come
// to each call with cold caches, so there every function on the way costs a part of its speed.
#pragma once

#include <optional>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/kernel_pace.hpp"

namespace ibwsd {

// Makes the call by `kernel` if the kernel has the socket for good, or by `at_once`, which must not
// block, while the connection has yet to earn a link. Empty if the full call is needed.
template <typename AtOnce, typename Kernel>
[[gnu::always_inline]] inline std::optional<ssize_t> pass_through(int fd, Direction direction,
                                                                  AtOnce at_once, Kernel kernel) {
  if (!Descriptors::may_pass_through(fd)) {
    return std::nullopt;
  }
  if (direction == Direction::kSend) {
    KernelPace::touch();
  }
  const auto result = enter_on_this_stack(std::optional<IoResult>(), [&] {
    const Pin file = Descriptors::pin(fd);
    Connection* connection = file.tracked_socket();
    return connection != nullptr ? connection->pass_through(direction, at_once)
                                 : std::optional(kAskKernel);
  });
  if (!result) {
    return std::nullopt;
  }
  return *result == kAskKernel || *result == -ENOTSOCK ? kernel() : with_errno(*result);
}

}  // namespace ibwsd
