#include "provider/socket/splice_io.hpp"

#include "provider/socket/socket.hpp"

namespace ibwsd {
namespace {

// Bytes that have left or entered a pipe cannot be put back, so no other holder may preempt this.
OwnerRecord::Call prepare_for_pipe(Socket& socket) SOCKET_LOCKED {
  socket.checkpointer.make_exclusive();
  return socket.io.prepare_for_transfer();
}

// How much the next send will take, or a negated errno value.
IoResult room_to_fill(Socket& socket) SOCKET_LOCKED {
  const auto on_link = [&]() SOCKET_LOCKED {
    const Stream* stream = socket.stream();
    return stream != nullptr && stream->sender().on_link() && !stream->sender().finished();
  };
  if (!on_link() || socket.stream()->sender().room() == 0) {
    // An empty send reports the socket's error, and lets a full ring grow.
    IoCursor nothing = IoCursor::discarding(0);
    if (const IoResult error = socket.io.try_send(nothing, 0); error < 0) {
      return error;
    }
  }
  Stream* stream = socket.stream();
  size_t room = 0;
  if (stream != nullptr && socket.held.takes_sends(*stream)) {
    room = socket.held.room();
  } else if (on_link()) {
    room = stream->sender().room();
  } else if (stream != nullptr ? !stream->briefly_held() && (stream->events(1) & POLLOUT) != 0
                               : (socket.anchor.events() & POLLOUT) != 0) {
    room = socket.anchor.room_when_writable();
  }
  return room > 0 ? static_cast<IoResult>(room) : -EAGAIN;
}

// The kernel may take less than it seemed to have room for. Neither a signal nor a time-out ends
// the wait for the rest, which would be lost.
IoResult send_all(Socket& socket, OwnerRecord::Call& call, std::span<const std::byte> bytes,
                  int flags) SOCKET_LOCKED {
  IoCursor from(bytes);
  SocketIo::Blocking blocking{.events = kWritable, .for_hold = true};
  for (;; call = prepare_for_pipe(socket)) {
    Stream* stream = socket.stream();
    const bool queues =
        stream != nullptr && !stream->sender().on_link() && !socket.held.takes_sends(*stream);
    const IoResult sent =
        queues ? stream->write_or_queue(from, flags) : socket.io.try_send(from, flags);
    if (queues) {
      socket.sync();
    }
    call.reset();
    if (sent < 0 && sent != -EAGAIN) {
      return sent;
    }
    if (from.remaining() == 0) {
      break;
    }
    socket.io.block(blocking);
  }
  if (socket.io.polls_after_send()) {
    socket.unlocked([&] { socket.link.poll(); });
  }
  return std::ssize(bytes);
}

}  // namespace

std::optional<IoResult> send_by_kernel(Socket& socket, const std::function<ssize_t()>& call) {
  const SocketLock lock(socket);
  const OwnerRecord::Call held = prepare_for_pipe(socket);
  if (socket.stream() != nullptr || !socket.io.nonblocking()) {
    return std::nullopt;
  }
  const ssize_t sent = call();
  const IoResult result = sent >= 0 ? sent : -errno;
  socket.traffic.count(Direction::kSend, sent);
  socket.stats.count_on_anchor();
  return result;
}

IoResult send_filled(Socket& socket, std::span<std::byte> buffer,
                     const std::function<IoResult(size_t)>& fill, int flags) {
  const SocketLock lock(socket);
  SocketIo::Blocking blocking{.events = kWritable};
  for (bool polled = false;; polled = !polled) {
    OwnerRecord::Call call = prepare_for_pipe(socket);
    const IoResult room = socket.passthrough() ? kAskKernel : room_to_fill(socket);
    if (room > 0) {
      const IoResult size = fill(std::min<size_t>(buffer.size(), room));
      return size > 0 ? send_all(socket, call, buffer.first(size), flags) : size;
    }
    call.reset();
    if (room != -EAGAIN) {
      return room;
    }
    if (socket.stream() != nullptr && !polled) {
      socket.unlocked([&] { socket.link.poll(); });
    } else if (const IoResult stop = socket.io.wait_for_room(blocking, 0)) {
      return stop;
    }
  }
}

IoResult receive_offered(Socket& socket, std::span<std::byte> buffer,
                         const std::function<IoResult(size_t)>& take) {
  const SocketLock lock(socket);
  const OwnerRecord::Call call = prepare_for_pipe(socket);
  // Other readers no longer take the lock, so the bytes could go between the two steps.
  if (socket.passthrough()) {
    return kAskKernel;
  }
  IoCursor into(buffer);
  const IoResult shown = socket.io.try_receive(into, true);
  const IoResult taken = shown > 0 ? take(shown) : shown;
  IoCursor nowhere = IoCursor::discarding(std::max<IoResult>(taken, 0));
  while (nowhere.remaining() > 0 && socket.io.try_receive(nowhere, false) > 0) {
  }
  return taken;
}

}  // namespace ibwsd
