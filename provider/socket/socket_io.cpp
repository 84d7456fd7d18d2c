#include "provider/runtime/deferred_wake.hpp"
#include "provider/socket/socket.hpp"
#include "provider/support/own_stack.hpp"

namespace ibwsd {

// A read that its thread serves while it delivers the bytes, under the same hold of the lock.
struct SpinningRead {
  SpinningRead(const SocketIo& on, std::span<std::byte> into) : io(&on), bytes(into) {
    this_thread.spinning_read = this;
  }
  SpinningRead(const SpinningRead&) = delete;
  ~SpinningRead() { this_thread.spinning_read = nullptr; }

  const SocketIo* io;
  std::span<std::byte> bytes;
  IoResult got = 0;
};

bool SocketIo::is_large(size_t size, int flags) const {
  return size >= settings().smallest_read() && !never_waits(flags) && (flags & MSG_PEEK) == 0;
}

// The one that is dropped may be the last reference, but its destructor takes no socket's lock.
void SocketIo::make_recent() {
  if (Waiter& waiter = Waiter::current(); waiter.recent.get() != &socket_) {
    waiter.recent = socket_.shared_from_this();
  }
}

IoResult SocketIo::call_anchor(const auto& call) {
  if (!socket_.ownership.is_in_fenced_call()) [[likely]] {
    return call();
  }
  socket_.anchor.set_lease(socket_.ownership.record().lease());
  const Finally end_lease([this]() SOCKET_LOCKED { socket_.anchor.set_lease(std::nullopt); });
  return call();
}

bool SocketIo::was_overtaken(IoResult result) const {
  return socket_.checkpointer.superseded() ||
         (result == -EAGAIN && socket_.ownership.is_in_fenced_call() &&
          socket_.ownership.foreign());
}

IoResult SocketIo::try_send(IoCursor& from, int flags) {
  Stream* stream = socket_.stream();
  if (stream == nullptr) {
    const IoResult sent =
        call_anchor([&]() SOCKET_LOCKED { return socket_.anchor.send(from, flags); });
    socket_.traffic.count(Direction::kSend, sent);
    socket_.stats.count_on_anchor();
    // With TCP_FASTOPEN_CONNECT the first send connects, and a blocking one waits for that.
    return sent == -EINPROGRESS && !nonblocking() ? -EAGAIN : sent;
  }
  if (socket_.held.takes_sends(*stream)) [[unlikely]] {
    return socket_.held.send(from);
  }
  const auto verdict =
      autocork_.on_send(from.remaining(), stream->sender().unposted(), this_thread.turns);
  const IoResult sent = stream->write(from, flags | (nonblocking() ? MSG_DONTWAIT : 0),
                                      verdict != Autocork::Verdict::kSend);
  if (verdict == Autocork::Verdict::kGatherAndSetTimer) [[unlikely]] {
    socket_.services->flush_soon(socket_, autocork_.last_look());
    make_recent();
  }
  if (stream->waits_for_link()) [[unlikely]] {
    Waiter::current().keep_polling(socket_.link.queue());
  }
  socket_.driver.follow();
  return sent;
}

// This and receive_at_once() begin on the caller's stack, and leave it for all but a plain copy.
// The lock passes to the other stack, which the compiler cannot follow.
IoResult SocketIo::send_at_once(std::span<const std::byte> bytes) NO_THREAD_SAFETY_ANALYSIS {
  socket_.mutex.lock();
  Stream* stream = socket_.stream();
  IoResult sent = 0;
  if (socket_.driver.steady() && socket_.checkpointer.alone() && !stream->sender().finished() &&
      !stream->cork_matters() && bytes.size() <= stream->sender().room() &&
      bytes.size() < settings().smallest_read()) {
    const Sender& sender = stream->sender();
    if (sender.room() < sender.depth() / 2 + bytes.size() ||
        !autocork_.joins_batch(bytes.size(), sender.unposted(), this_thread.turns)) {
      return on_own_stack([this, bytes]()
                              NO_THREAD_SAFETY_ANALYSIS { return post_at_once(bytes); });
    }
    sent = stream->gather(bytes) ? std::ssize(bytes) : 0;
  }
  socket_.mutex.unlock();
  return sent;
}

IoResult SocketIo::post_at_once(std::span<const std::byte> bytes) {
  DeferredWake wake;
  SocketLock lock(socket_, std::adopt_lock);
  // The read or wait that ended the last turn has polled.
  if (autocork_.starts_turn(this_thread.turns) && socket_.stream()->write_inline(bytes))
      [[likely]] {
    socket_.driver.follow();
    return std::ssize(bytes);
  }
  IoCursor from(bytes);
  try_send(from, 0);
  const bool polls = polls_after_send();
  lock.unlock();
  wake.finish();
  if (polls) {
    socket_.link.poll();
  }
  return static_cast<IoResult>(bytes.size() - from.remaining());
}

// A poll takes completions and credit, and right after a write it costs the message no time.
bool SocketIo::polls_after_send() const {
  const Stream* stream = socket_.stream();
  return stream != nullptr && (stream->sender().unposted() == 0 || stream->waits_for_link());
}

IoResult SocketIo::send(IoCursor& from, int flags) {
  return is_large(from.remaining(), flags) ? socket_.rendezvous.send(from, flags)
                                           : send_by_copy(from, flags, 0);
}

IoResult SocketIo::send_by_copy(IoCursor& from, int flags, size_t sent_before) {
  const size_t wanted = from.remaining() + sent_before;
  const auto so_far = [&](IoResult otherwise) {
    return from.remaining() < wanted ? static_cast<IoResult>(wanted - from.remaining()) : otherwise;
  };
  BlockingCall blocking(socket_, kWritable);
  SocketLock lock(socket_);
  if (never_waits(flags) && !socket_.ownership.try_acquire()) [[unlikely]] {
    return -EAGAIN;
  }
  for (bool polled = false;; polled = !polled) {
    if (socket_.teardown.exiting()) [[unlikely]] {
      socket_.teardown.leave_link_for_late_send();
    }
    OwnerRecord::Call call = prepare_for_transfer(OwnerRecord::CallKind::kFenced);
    if (socket_.passthrough() && from.remaining() == wanted) [[unlikely]] {
      return kAskKernel;
    }
    // As on Linux, an error that follows some bytes is left for the next call.
    if (from.remaining() < wanted &&
        (socket_.stream() ? socket_.stream()->has_error() : blocking.anchor_failed())) {
      return so_far(0);
    }
    // The peer is to copy the first piece of a long send out while the next is copied in.
    DeferredWake wake(from.remaining() <= Sender::kPiece);
    const IoResult sent = try_send(from, flags);
    const bool repeats = (sent < 0 || from.remaining() > 0) && was_overtaken(sent);
    call.reset();
    if (repeats) [[unlikely]] {
      wake.finish();
      if (never_waits(flags) && !socket_.ownership.try_acquire()) {
        return so_far(-EAGAIN);
      }
      continue;
    }
    if (sent < 0 && sent != -EAGAIN) {
      return so_far(sent);
    }
    if (sent >= 0 && from.remaining() == 0) {
      const bool polls = polls_after_send();
      lock.unlock();
      wake.finish();
      if (polls) {
        socket_.link.poll();
      }
      return so_far(0);
    }
    if (socket_.stream() != nullptr && !polled) {
      socket_.unlocked([&] {
        wake.finish();
        socket_.link.poll();
      });
      continue;
    }
    wake.finish();
    if (const IoResult stop = wait_for_room(blocking, flags)) {
      return so_far(stop);
    }
  }
}

IoResult SocketIo::wait_for_room(BlockingCall& blocking, int flags) {
  socket_.liveness.watch_window();
  // A program may count on a small write to an empty socket, so a hold is no reason for EAGAIN.
  const bool is_held = socket_.stream() != nullptr && socket_.stream()->briefly_held();
  if (never_waits(flags) && !is_held) {
    return -EAGAIN;
  }
  return is_held ? blocking.wait_out_hold() : blocking.wait();
}

void SocketIo::flush() {
  const SocketLock lock(socket_);
  autocork_.end();
  if (socket_.stream() != nullptr) {
    socket_.stream()->flush();
    socket_.driver.follow();
  }
}

IoResult SocketIo::receive_at_once(std::span<std::byte> bytes) {
  if (Services::must_flush() || socket_.driver.unread_in_ring() < bytes.size()) {
    return on_own_stack([this, bytes] { return poll_and_receive(bytes); });
  }
  ++this_thread.turns;
  return receive_from_ring(bytes);
}

IoResult SocketIo::poll_and_receive(std::span<std::byte> bytes) {
  const StreamDriver& driver = socket_.driver;
  Services::take_turn();
  if (driver.reader_waits() && !nonblocking()) {
    SpinningRead read(*this, bytes);
    this_thread.waiter->spin_until(socket_.link.queue(), [&](int /*polls*/) {
      return read.got > 0 || !driver.reader_waits() || this_thread.interrupted;
    });
    if (read.got > 0) [[likely]] {
      return read.got;
    }
    if (driver.reader_waits() && this_thread.interrupted) {
      return kRestart;
    }
  } else if (driver.unread_in_ring() < bytes.size()) {
    socket_.link.poll();
  }
  return receive_from_ring(bytes);
}

bool SocketIo::reads_from_ring() const {
  return socket_.driver.steady() && socket_.checkpointer.alone() &&
         socket_.options.reads_are_simple() && socket_.stream()->receiver().on_ring() &&
         socket_.stream()->receiver().unread_in_ring() > 0;
}

inline IoResult SocketIo::receive_from_ring(std::span<std::byte> bytes) {
  const SocketLock lock(socket_);
  if (!reads_from_ring()) {
    return 0;
  }
  const size_t got = socket_.stream()->read_quietly(bytes);
  if (got == 0) [[unlikely]] {
    return on_own_stack([this, bytes]() NO_THREAD_SAFETY_ANALYSIS {
      if (is_large(bytes.size(), 0)) {
        socket_.rendezvous.send_hint(bytes.size());
      }
      IoCursor into(bytes);
      return std::max<IoResult>(try_receive(into, false), 0);
    });
  }
  socket_.driver.on_quiet_read();
  return static_cast<IoResult>(got);
}

void SocketIo::after_link_events() {
  SpinningRead* read = this_thread.spinning_read;
  if (read != nullptr && read->io == this && read->got == 0 && reads_from_ring()) {
    read->got = static_cast<IoResult>(socket_.stream()->read_quietly(read->bytes));
  }
  socket_.driver.follow();
}

// With both timers set and nobody to tell, following the stream would change only the counts.
bool SocketIo::serve_spinning_read(size_t size, ImmData imm) {
  SpinningRead* read = this_thread.spinning_read;
  if (read == nullptr || read->io != this || read->got != 0 || !socket_.driver.steady() ||
      !socket_.checkpointer.alone() || !socket_.driver.timers_are_set() ||
      !socket_.driver.reader_waits() || !socket_.watchers.empty() || size > read->bytes.size() ||
      !socket_.stream()->read_on_arrival(imm, read->bytes.first(size))) [[unlikely]] {
    return false;
  }
  read->got = static_cast<IoResult>(size);
  socket_.stats.count(*socket_.stream());
  return true;
}

IoResult SocketIo::try_receive(IoCursor& into, bool peek) {
  Stream* stream = socket_.stream();
  if (stream == nullptr) {
    const IoResult got = call_anchor(
        [&]() SOCKET_LOCKED { return socket_.anchor.receive(into, into.remaining(), peek); });
    socket_.traffic.count(Direction::kReceive, peek ? 0 : got);
    socket_.traffic.thread = this_threads_number();
    socket_.stats.count_on_anchor();
    return got;
  }
  const bool moving = !stream->receiver().on_ring();
  const IoResult got = stream->read(into, peek);
  // The anchor's last bytes have uncovered the ring's, and their own event may now come too late.
  if (moving && stream->receiver().on_ring()) [[unlikely]] {
    socket_.watchers.notify(kReadable);
  }
  socket_.driver.follow();
  return got == -EAGAIN && socket_.held.input_shut() ? 0 : got;
}

IoResult SocketIo::receive(IoCursor& into, int flags) {
  const size_t wanted = into.remaining();
  const bool peek = (flags & MSG_PEEK) != 0;
  Services::take_turn();
  if (socket_.intercepted() && socket_.driver.unread_in_ring() < wanted) {
    socket_.link.poll();
    if (socket_.driver.reader_waits() && never_waits(flags)) {
      return -EAGAIN;
    }
  }
  BlockingCall blocking(socket_, kReadable | POLLRDHUP);
  size_t total = 0;
  const auto so_far = [&](IoResult otherwise) {
    return total > 0 ? static_cast<IoResult>(total) : otherwise;
  };
  const bool large = is_large(wanted, flags);
  const SocketLock lock(socket_);
  KernelAnchor& anchor = socket_.anchor;
  if (never_waits(flags) && !socket_.ownership.try_acquire()) [[unlikely]] {
    return -EAGAIN;
  }
  if (large) [[unlikely]] {
    socket_.rendezvous.send_hint(wanted);
  }
  for (;;) {
    OwnerRecord::Call call = prepare_for_transfer(OwnerRecord::CallKind::kFenced);
    if (socket_.passthrough() && total == 0) [[unlikely]] {
      return kAskKernel;
    }
    // As on Linux, an error that follows some bytes is left for the next call.
    if (Stream* stream = socket_.stream();
        total > 0 && (stream ? stream->has_error() && stream->available(1) == 0
                             : blocking.anchor_failed() && anchor.unread() == 0)) {
      return so_far(0);
    }
    IoCursor peeking = into;
    IoResult got = try_receive(peek ? peeking : into, peek);
    const bool repeats = got <= 0 && was_overtaken(got);
    call.reset();
    if (repeats) [[unlikely]] {
      if (never_waits(flags) && !socket_.ownership.try_acquire()) {
        return so_far(-EAGAIN);
      }
      continue;
    }
    const bool met_rts = socket_.stream() != nullptr && socket_.stream()->holds_rts();
    if (met_rts && !large) [[unlikely]] {
      socket_.stream()->rndv().decline_rts();
    } else if (met_rts && got == -EAGAIN) [[unlikely]] {
      got = socket_.rendezvous.receive(into);
    }
    if (got <= 0 && got != -EAGAIN) {
      return so_far(got);
    }
    total = (peek ? 0 : total) + std::max<IoResult>(got, 0);
    if ((total == wanted && total > 0) || never_waits(flags)) {
      return so_far(-EAGAIN);
    }
    const size_t low_water = socket_.options.for_waits().low_water;
    const size_t enough =
        std::max<size_t>((flags & MSG_WAITALL) != 0 ? wanted : std::min(wanted, low_water), 1);
    if (total >= enough) {
      return so_far(0);
    }
    // A read stops short of bytes that are there if the rest of its buffer is bad.
    Stream* stream = socket_.stream();
    if (met_rts || (got > 0 && !peek && stream && stream->available(1) > 0)) [[unlikely]] {
      continue;
    }
    // A short read shows no end, and a stream may hold an error or more bytes behind what it gave.
    if (got > 0 && ((stream ? stream->events(1) : anchor.events()) & POLLRDHUP) != 0) {
      if (peek) {
        peeking = into;
        got = try_receive(peeking, true);
      }
      if (peek && !socket_.checkpointer.superseded()) {
        return got;
      }
      blocking.set_anchor_failed(stream == nullptr && (anchor.events() & POLLERR) != 0);
      continue;
    }
    if (const IoResult stop = blocking.wait(peek ? enough : std::min(enough - total, low_water))) {
      return so_far(stop);
    }
  }
}

std::optional<uint32_t> SocketIo::events(uint32_t wanted) {
  return (wanted & kWritable) == 0 && socket_.driver.reader_waits(std::memory_order_seq_cst)
             ? 0
             : events();
}

std::optional<uint32_t> SocketIo::events() {
  const SocketLock lock(socket_);
  return socket_.as_owner([this]() SOCKET_LOCKED { return events_of_stream(); });
}

std::optional<uint32_t> SocketIo::events_of_stream() {
  Stream* stream = socket_.stream();
  if (stream == nullptr) {
    return std::nullopt;
  }
  stream->rndv().decline_rts();
  const uint32_t events = stream->events(socket_.options.for_waits().low_water);
  const uint32_t shown = socket_.held.takes_sends(*stream) ? socket_.held.amend(events) : events;
  socket_.driver.follow();
  return shown;
}

std::optional<int> SocketIo::shut_down(int how) {
  socket_.link.poll();
  const SocketUpdate update(socket_);
  // A repeat may find the connection ended by what the first try did.
  bool has_succeeded = false;
  return socket_.as_owner([&]() SOCKET_LOCKED {
    const std::optional<int> error = try_shut_down(how);
    has_succeeded = has_succeeded || error == 0;
    socket_.checkpointer.commit();
    return error && has_succeeded ? 0 : error;
  });
}

std::optional<int> SocketIo::try_shut_down(int how) {
  // No other holder may set a link up before the bar is there.
  const OwnerRecord::Call call =
      socket_.ownership.begin_kernel_call(OwnerRecord::CallKind::kPinned);
  if (Stream* stream = socket_.stream()) {
    return socket_.held.takes_sends(*stream) ? socket_.held.shut_down(how) : stream->shut_down(how);
  }
  if (socket_.offload.fsm().state() != OffloadFsm::State::kIdle) {
    socket_.offload.dispatch(&OffloadFsm::on_barred, IBWSD_REASON_CLOSING);
  }
  return std::nullopt;
}

std::optional<size_t> SocketIo::unread() {
  Services::take_turn();
  socket_.link.poll();
  const SocketUpdate update(socket_);
  prepare_for_use();
  const std::optional<size_t> count = socket_.as_owner([this]() SOCKET_LOCKED {
    Stream* stream = socket_.stream();
    return stream != nullptr ? std::optional(stream->available(kMostStaged)) : std::nullopt;
  });
  // More may lie behind, and a reader that trusts the count waits for an edge before it asks again.
  if (count >= kMostStaged) {
    socket_.watchers.notify(kReadable);
  }
  return count;
}

std::optional<size_t> SocketIo::unsent() {
  Services::take_turn();
  socket_.link.poll();
  const SocketLock lock(socket_);
  if (socket_.stream() == nullptr) {
    return std::nullopt;
  }
  return socket_.stream()->unsent() + socket_.held.size() + socket_.anchor.unacknowledged();
}

}  // namespace ibwsd
