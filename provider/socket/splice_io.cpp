#include "provider/socket/splice_io.hpp"

#include "provider/socket/socket.hpp"

namespace ibwsd {
namespace {

using enum OwnerRecord::CallKind;

// How much the next send will take, or a negated errno value.
IoResult room_to_fill(Socket& socket) SOCKET_LOCKED {
  const auto on_link = [&]() SOCKET_LOCKED {
    const Stream* stream = socket.stream();
    return stream != nullptr && stream->writes_to_link();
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
  BlockingCall blocking(socket, kWritable);
  for (;; call = socket.io.prepare_for_transfer(kFenced)) {
    Stream* stream = socket.stream();
    const bool queues =
        stream != nullptr && !stream->sender().on_link() && !socket.held.takes_sends(*stream);
    const IoResult sent =
        queues ? stream->write_or_queue(from, flags) : socket.io.try_send(from, flags);
    if (queues) {
      socket.sync();
    }
    call.reset();
    if (from.remaining() > 0 && socket.checkpointer.superseded()) {
      continue;
    }
    if (sent < 0 && sent != -EAGAIN) {
      return sent;
    }
    if (from.remaining() == 0) {
      break;
    }
    blocking.wait_out_hold();
  }
  if (socket.io.polls_after_send()) {
    socket.unlocked([&] { socket.link.poll(); });
  }
  return std::ssize(bytes);
}

IoResult move_by_kernel(Socket& socket, Direction direction,
                        const std::function<ssize_t()>& call) SOCKET_LOCKED {
  const ssize_t moved = call();
  const IoResult result = moved >= 0 ? moved : -errno;
  socket.traffic.count(direction, moved);
  socket.stats.count_on_anchor();
  return result;
}

}  // namespace

std::optional<IoResult> send_by_kernel(Socket& socket, const std::function<ssize_t()>& call) {
  const SocketLock lock(socket);
  const bool nonblocking = socket.io.nonblocking();
  const OwnerRecord::Call held = socket.io.prepare_for_transfer(nonblocking ? kPinned : kFenced);
  if (socket.stream() != nullptr || !nonblocking) {
    return std::nullopt;
  }
  return move_by_kernel(socket, Direction::kSend, call);
}

IoResult send_filled(Socket& socket, std::span<std::byte> buffer,
                     const std::function<IoResult(size_t)>& fill, int flags) {
  const SocketLock lock(socket);
  BlockingCall blocking(socket, kWritable);
  for (bool polled = false;; polled = !polled) {
    OwnerRecord::Call call = socket.io.prepare_for_transfer(kFenced);
    const IoResult room = socket.passthrough() ? kAskKernel : room_to_fill(socket);
    if (room > 0) {
      const IoResult size = fill(std::min<size_t>(buffer.size(), room));
      return size > 0 ? send_all(socket, call, buffer.first(size), flags) : size;
    }
    const bool repeats = socket.io.was_overtaken(room);
    call.reset();
    if (repeats) {
      continue;
    }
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

Offered receive_offered(Socket& socket, std::span<std::byte> buffer, bool is_first,
                        const std::function<IoResult(size_t)>& take,
                        const std::function<ssize_t(size_t)>& by_kernel) {
  const SocketLock lock(socket);
  const bool nonblocking = socket.io.nonblocking();
  const OwnerRecord::Call call = socket.io.prepare_for_transfer(nonblocking ? kPinned : kFenced);
  // Other readers no longer take the lock, so the bytes could go between the two steps.
  if (socket.passthrough()) {
    return {kAskKernel};
  }
  if (Stream* stream = socket.stream();
      !is_first && (stream != nullptr ? stream->available(1) : socket.anchor.unread()) == 0) {
    return {-EAGAIN};
  }
  IoCursor into(buffer);
  const IoResult shown = socket.io.try_receive(into, true);
  if (shown <= 0) {
    return {socket.checkpointer.superseded() ? -EAGAIN : shown};
  }
  // Another holder may go on between the two steps, and must not get these bytes too.
  Stream* const stream = socket.stream();
  if (stream == nullptr &&
      (socket.ownership.has_other_holders() || socket.ownership.is_in_fenced_call())) {
    if (nonblocking) {
      return {move_by_kernel(socket, Direction::kReceive, [&] { return by_kernel(shown); })};
    }
    IoCursor again(buffer);
    const IoResult got = socket.io.try_receive(again, false);
    return got > 0 ? Offered{0, static_cast<size_t>(got)} : Offered{got};
  }
  if (stream != nullptr && !stream->commit_peeked(shown)) {
    return {-EAGAIN};
  }
  const IoResult result = take(shown);
  const IoResult taken = std::max<IoResult>(result, 0);
  if (stream != nullptr && taken < shown && !stream->commit_peeked(taken)) {
    return {taken, static_cast<size_t>(shown - taken)};
  }
  IoCursor nowhere = IoCursor::discarding(taken);
  while (nowhere.remaining() > 0 && socket.io.try_receive(nowhere, false) > 0) {
  }
  return {result};
}

}  // namespace ibwsd
