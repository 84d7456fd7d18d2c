// Sending bytes that cannot be put back, of which no more are taken than there is room for.
#include "provider/socket/connection.hpp"

namespace ibwsd {

// How much the next send will take, or a negated errno value.
IoResult Connection::room_to_fill() {
  const auto on_link = [&] {
    return stream_ && stream_->sender().on_link() && !stream_->sender().finished();
  };
  if (!on_link() || stream_->sender().room() == 0) {
    // An empty send reports the socket's error, and lets a full ring grow.
    IoCursor nothing = IoCursor::discarding(0);
    if (const IoResult error = try_send(nothing, 0); error < 0) {
      return error;
    }
  }
  size_t room = 0;
  if (on_link()) {
    room = stream_->sender().room();
  } else if (stream_ ? !stream_->briefly_held() && (stream_->events(1) & POLLOUT) != 0
                     : (anchor_.events() & POLLOUT) != 0) {
    room = anchor_.room_when_writable();
  }
  return room > 0 ? static_cast<IoResult>(room) : -EAGAIN;
}

IoResult Connection::send_filled(std::span<std::byte> buffer,
                                 const std::function<IoResult(size_t)>& fill, int flags) {
  Lock lock(mutex_);
  Blocking blocking{.events = kWritable};
  for (bool polled = false;; polled = !polled) {
    OwnerRecord::Call call = prepare_for_transfer(lock);
    const IoResult room = settled() ? kAskKernel : room_to_fill();
    if (room > 0) {
      const IoResult size = fill(std::min<size_t>(buffer.size(), room));
      return size > 0 ? send_all(lock, call, buffer.first(size), flags) : size;
    }
    call.reset();
    if (room != -EAGAIN) {
      return room;
    }
    if (stream_ && !polled) {
      lock.unlock();
      Progress::poll();
      lock.lock();
      continue;
    }
    blocking.for_hold = stream_ && stream_->briefly_held();
    if (nonblocking() && !blocking.for_hold) {
      send_refused_ = true;
      return -EAGAIN;
    }
    if (const IoResult stop = block(lock, blocking)) {
      return stop;
    }
  }
}

// The kernel may take less than it seemed to have room for. Neither a signal nor a time-out ends
// the wait for the rest, which would be lost.
IoResult Connection::send_all(Lock& lock, OwnerRecord::Call& call, std::span<const std::byte> bytes,
                              int flags) {
  IoCursor from(bytes);
  Blocking blocking{.events = kWritable, .for_hold = true};
  for (;; call = prepare_for_transfer(lock)) {
    const bool queues = stream_ && !stream_->sender().on_link();
    const IoResult sent = queues ? stream_->write_or_queue(from, flags) : try_send(from, flags);
    if (queues) {
      follow_stream();
    }
    call.reset();
    if (sent < 0 && sent != -EAGAIN) {
      return sent;
    }
    if (from.remaining() == 0) {
      break;
    }
    block(lock, blocking);
  }
  if (stream_ && polls_after_send()) {
    lock.unlock();
    Progress::poll();
  }
  return std::ssize(bytes);
}

}  // namespace ibwsd
