// Moving bytes between a socket and a file or pipe, where they cannot be put back.
#pragma once

#include <functional>
#include <optional>

#include "provider/stream/io_cursor.hpp"

namespace ibwsd {

class Socket;

// Runs a write that only the kernel can do, such as sendfile, if the socket has no stream and the
// call would not block.
std::optional<IoResult> send_by_kernel(Socket& socket, const std::function<ssize_t()>& call);
// Waits for room as a send does, has `fill` put up to a given count into `buffer`, and sends them
// all. `fill` must not wait.
IoResult send_filled(Socket& socket, std::span<std::byte> buffer,
                     const std::function<IoResult(size_t)>& fill, int flags);

struct Offered {
  IoResult taken;
  // So many further bytes of the buffer have been read too, and cannot be put back.
  size_t left_over = 0;
};
// Shows `take` the next bytes in `buffer`, and reads as many as it says it took. `by_kernel` does
// both at once for bytes that the kernel has. Never waits. Only a call's first piece takes an
// error.
Offered receive_offered(Socket& socket, std::span<std::byte> buffer, bool is_first,
                        const std::function<IoResult(size_t)>& take,
                        const std::function<ssize_t(size_t)>& by_kernel);

}  // namespace ibwsd
