// The program's reads, writes and waits on a connection.
#include <sys/socket.h>

#include "provider/runtime/deferred_wake.hpp"
#include "provider/socket/connection.hpp"
#include "provider/support/own_stack.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {

// A read that its thread serves while it delivers the bytes, under the same hold of the lock.
struct SpinningRead {
  SpinningRead(const Connection& on, std::span<std::byte> into) : connection(&on), bytes(into) {
    this_thread.spinning_read = this;
  }
  SpinningRead(const SpinningRead&) = delete;
  ~SpinningRead() { this_thread.spinning_read = nullptr; }

  const Connection* connection;
  std::span<std::byte> bytes;
  IoResult got = 0;
};

IoResult Connection::try_send(IoCursor& from, int flags) {
  if (!stream_) {
    const IoResult sent = anchor_.send(from, flags);
    count_on_kernel(anchor_sent_, sent);
    // With TCP_FASTOPEN_CONNECT the first send connects, and a blocking one waits for that.
    return sent == -EINPROGRESS && !nonblocking() ? -EAGAIN : sent;
  }
  const auto verdict =
      autocork_.on_send(from.remaining(), stream_->sender().unposted(), this_thread.turns);
  const IoResult sent = stream_->write(from, flags, verdict != Autocork::Verdict::kSend);
  if (verdict == Autocork::Verdict::kGatherAndSetTimer) [[unlikely]] {
    services_->flush_soon(*this, autocork_.last_look());
    make_recent();
  }
  follow_stream();
  return sent;
}

void Connection::make_recent() {
  // The one that is dropped may be the last reference, but its destructor takes no connection's
  // lock.
  if (Waiter& waiter = Waiter::current(); waiter.recent.get() != this) {
    waiter.recent = shared_from_this();
  }
}

// This and receive_at_once() begin on the caller's stack, and leave it for all but a plain copy.
IoResult Connection::send_at_once(std::span<const std::byte> bytes) {
  Lock lock(mutex_);
  if (!steady_ || stream_->sender().finished() || bytes.size() > stream_->sender().room() ||
      bytes.size() >= settings().smallest_read()) {
    return 0;
  }
  const Sender& sender = stream_->sender();
  if (sender.room() >= sender.capacity() / 2 + bytes.size() &&
      autocork_.joins_batch(bytes.size(), sender.unposted(), this_thread.turns)) {
    return stream_->gather(bytes) ? std::ssize(bytes) : 0;
  }
  lock.forget();
  return on_own_stack([this, bytes] { return post_at_once(bytes); });
}

// Takes over the caller's hold of the lock.
IoResult Connection::post_at_once(std::span<const std::byte> bytes) {
  DeferredWake wake;
  Lock lock(mutex_, std::adopt_lock);
  // The read or wait that ended the last turn has polled.
  if (autocork_.starts_turn(this_thread.turns) && stream_->write_inline(bytes)) [[likely]] {
    follow_stream();
    return std::ssize(bytes);
  }
  IoCursor from(bytes);
  try_send(from, 0);
  if (stream_ && polls_after_send()) {
    lock.unlock();
    wake.finish();
    Progress::poll();
  }
  return static_cast<IoResult>(bytes.size() - from.remaining());
}

IoResult Connection::receive_at_once(std::span<std::byte> bytes) {
  if (Services::must_flush() || unread_hint_.load(std::memory_order_relaxed) < bytes.size()) {
    return on_own_stack([this, bytes] { return poll_and_receive(bytes); });
  }
  ++this_thread.turns;
  return receive_from_ring(bytes);
}

IoResult Connection::poll_and_receive(std::span<std::byte> bytes) {
  Services::take_turn();
  const auto waits = [&] { return reader_waits_.load(std::memory_order_relaxed); };
  if (waits() && !nonblocking()) {
    SpinningRead read(*this, bytes);
    this_thread.waiter->spin_until(
        [&](int /*polls*/) { return read.got > 0 || !waits() || this_thread.interrupted; });
    if (read.got > 0) [[likely]] {
      return read.got;
    }
    if (waits() && this_thread.interrupted) {
      return kRestart;
    }
  } else if (unread_hint_.load(std::memory_order_relaxed) < bytes.size()) {
    Progress::poll();
  }
  return receive_from_ring(bytes);
}

inline IoResult Connection::receive_from_ring(std::span<std::byte> bytes) {
  const Guard guard(mutex_);
  if (!reads_from_ring()) {
    return 0;
  }
  const size_t got = stream_->read_quietly(bytes);
  if (got == 0) [[unlikely]] {
    return on_own_stack([this, bytes] {
      if (is_large(bytes.size(), 0)) {
        send_rndv_hint(bytes.size());
      }
      IoCursor into(bytes);
      return std::max<IoResult>(try_receive(into, false), 0);
    });
  }
  const size_t unread = stream_->receiver().unread_in_ring();
  unread_hint_.store(unread, std::memory_order_relaxed);
  reader_waits_.store(unread == 0 && expects_more(), std::memory_order_relaxed);
  return static_cast<IoResult>(got);
}

void Connection::after_link_events() {
  SpinningRead* read = this_thread.spinning_read;
  if (read != nullptr && read->connection == this && read->got == 0 && reads_from_ring()) {
    read->got = static_cast<IoResult>(stream_->read_quietly(read->bytes));
  }
  follow_stream();
}

// With both timers set and nobody to tell, following the stream would change only the counts.
bool Connection::serve_spinning_read(size_t size, ImmData imm) {
  SpinningRead* read = this_thread.spinning_read;
  if (read == nullptr || read->connection != this || read->got != 0 || !steady_ || !ticking_ ||
      !resting_ || !reader_waits_.load(std::memory_order_relaxed) || !watchers_.empty() ||
      size > read->bytes.size() || !stream_->pass_through(imm, read->bytes.first(size)))
      [[unlikely]] {
    return false;
  }
  read->got = static_cast<IoResult>(size);
  stats_.count_received(stream_->receiver().received());
  return true;
}

// A poll takes completions and credit, and right after a write it costs the message no time.
bool Connection::polls_after_send() const {
  return stream_->sender().unposted() == 0 || stream_->waits_for_link();
}

IoResult Connection::send(IoCursor& from, int flags) {
  Lock lock(mutex_);
  if (is_large(from.remaining(), flags)) [[unlikely]] {
    return send_large(lock, from, flags);
  }
  return send_in_pieces(lock, from, flags, 0);
}

IoResult Connection::send_in_pieces(Lock& lock, IoCursor& from, int flags, size_t lent) {
  const size_t wanted = from.remaining() + lent;
  const auto so_far = [&](IoResult otherwise) {
    return from.remaining() < wanted ? static_cast<IoResult>(wanted - from.remaining()) : otherwise;
  };
  Blocking blocking{.events = kWritable};
  for (bool polled = false;; polled = !polled) {
    if (parting_) [[unlikely]] {
      leave_link_for_late_send(lock);
    }
    OwnerRecord::Call call = prepare_for_transfer(lock);
    if (settled() && from.remaining() == wanted) [[unlikely]] {
      return kAskKernel;
    }
    // As on Linux, an error that follows some bytes is left for the next call.
    if (from.remaining() < wanted && (stream_ ? stream_->has_error() : blocking.anchor_failed)) {
      return so_far(0);
    }
    // The peer is to copy the first piece of a long send out while the next is copied in.
    DeferredWake wake(from.remaining() <= Sender::kPiece);
    const IoResult sent = try_send(from, flags);
    call.reset();
    if (sent < 0 && sent != -EAGAIN) {
      return so_far(sent);
    }
    const bool done = sent >= 0 && from.remaining() == 0;
    if (stream_ && (done ? polls_after_send() : !polled)) {
      lock.unlock();
      wake.finish();
      Progress::poll();
      if (done) {
        return so_far(0);
      }
      lock.lock();
      continue;
    }
    if (done) {
      return so_far(0);
    }

    wake.finish();
    watch_window();
    // A program may count on a small write to an empty socket, so a hold is no reason for EAGAIN.
    blocking.for_hold = stream_ && stream_->briefly_held();
    if ((nonblocking() || (flags & MSG_DONTWAIT) != 0) && !blocking.for_hold) {
      send_refused_ = true;
      return so_far(-EAGAIN);
    }
    if (const IoResult stop = block(lock, blocking)) {
      return so_far(stop);
    }
  }
}

std::optional<IoResult> Connection::send_by_kernel(const std::function<ssize_t()>& call) {
  Lock lock(mutex_);
  const OwnerRecord::Call held = prepare_for_transfer(lock);
  if (stream_ || !nonblocking()) {
    return std::nullopt;
  }
  const ssize_t sent = call();
  count_on_kernel(anchor_sent_, sent);
  return sent >= 0 ? sent : -errno;
}

IoResult Connection::try_receive(IoCursor& into, bool peek) {
  if (!stream_) {
    const IoResult got = anchor_.receive(into, into.remaining(), peek);
    count_on_kernel(anchor_read_, peek ? 0 : got);
    return got;
  }
  const bool moving = !stream_->receiver().on_ring();
  const IoResult got = stream_->read(into, peek);
  // The anchor's last bytes have uncovered the ring's, and their own event may now come too late.
  if (moving && stream_->receiver().on_ring()) [[unlikely]] {
    notify(kReadable);
  }
  follow_stream();
  return got;
}

IoResult Connection::offer(std::span<std::byte> buffer,
                           const std::function<IoResult(size_t)>& take) {
  Lock lock(mutex_);
  const OwnerRecord::Call call = prepare_for_transfer(lock);
  // Other readers no longer take the lock, so the bytes could go between the two steps.
  if (settled()) {
    return kAskKernel;
  }
  IoCursor into(buffer);
  const IoResult shown = try_receive(into, true);
  const IoResult taken = shown > 0 ? take(shown) : shown;
  IoCursor nowhere = IoCursor::discarding(std::max<IoResult>(taken, 0));
  while (nowhere.remaining() > 0 && try_receive(nowhere, false) > 0) {
  }
  return taken;
}

IoResult Connection::receive(IoCursor& into, int flags) {
  const size_t wanted = into.remaining();
  const bool peek = (flags & MSG_PEEK) != 0;
  Services::take_turn();
  if (intercepted() && unread_hint_.load(std::memory_order_relaxed) < wanted) {
    Progress::poll();
    if (reader_waits_.load(std::memory_order_relaxed) &&
        (nonblocking() || (flags & MSG_DONTWAIT) != 0)) {
      return -EAGAIN;
    }
  }

  Blocking blocking{.events = kReadable | POLLRDHUP};
  size_t total = 0;
  const auto so_far = [&](IoResult otherwise) {
    return total > 0 ? static_cast<IoResult>(total) : otherwise;
  };
  const bool large = is_large(wanted, flags);
  Lock lock(mutex_);
  if (large) [[unlikely]] {
    send_rndv_hint(wanted);
  }
  for (;;) {
    OwnerRecord::Call call = prepare_for_transfer(lock);
    if (settled() && total == 0) [[unlikely]] {
      return kAskKernel;
    }
    // As on Linux, an error that follows some bytes is left for the next call.
    if (total > 0 && (stream_ ? stream_->has_error() && stream_->available(1) == 0
                              : blocking.anchor_failed && anchor_.unread() == 0)) {
      return so_far(0);
    }
    IoCursor peeking = into;
    IoResult got = try_receive(peek ? peeking : into, peek);
    call.reset();
    const bool met_rts = stream_ && stream_->holds_rts();
    if (met_rts && !large) [[unlikely]] {
      stream_->decline_rts();
    } else if (met_rts && got == -EAGAIN) [[unlikely]] {
      got = rndv_receive(lock, into);
    }
    if (got <= 0 && got != -EAGAIN) {
      return so_far(got);
    }
    total = (peek ? 0 : total) + std::max<IoResult>(got, 0);
    if ((total == wanted && total > 0) || nonblocking() || (flags & MSG_DONTWAIT) != 0) {
      return so_far(-EAGAIN);
    }
    const size_t enough = std::max<size_t>(
        (flags & MSG_WAITALL) != 0 ? wanted : std::min(wanted, options().low_water), 1);
    if (total >= enough) {
      return so_far(0);
    }
    // A read stops short of bytes that are there if the rest of its buffer is bad.
    if (met_rts || (got > 0 && !peek && stream_ && stream_->available(1) > 0)) [[unlikely]] {
      continue;
    }
    // A short read shows no end, and a stream may hold an error or more bytes behind what it gave.
    if (got > 0 && ((stream_ ? stream_->events(1) : anchor_.events()) & POLLRDHUP) != 0) {
      if (peek) {
        peeking = into;
        return try_receive(peeking, true);
      }
      blocking.anchor_failed = !stream_ && (anchor_.events() & POLLERR) != 0;
      continue;
    }
    blocking.low_water = peek ? enough : std::min(enough - total, options().low_water);
    if (const IoResult stop = block(lock, blocking)) {
      return so_far(stop);
    }
  }
}

// Returns 0 when it is time to look again.
IoResult Connection::block(Lock& lock, Blocking& blocking) {
  const auto timeout =
      blocking.events == kWritable ? options().send_timeout : options().receive_timeout;
  if (!blocking.deadline) {
    blocking.deadline = timeout ? Clock::now() + *timeout : kNever;
  }
  const std::shared_ptr<ShmFutex> futex =
      on_shared_memory_ && !blocking.slept_long ? link_->futex() : nullptr;
  Waiter::Options how{.deadline = blocking.for_hold ? kNever : *blocking.deadline,
                      .on_links = stream_ != nullptr,
                      .interruptible = !blocking.for_hold};
  // A thread that blocks in a call is using the socket when it comes of age. It does not wake
  // for ever to claim a request that may never come.
  const Deadline next_step =
      std::min(stage_ == Stage::kYoung && claims_ < 2 ? offload_at_ : kNever,
               seeks_neighbour() && meeting_.looks() < 3 ? meeting_.due() : kNever);
  const Deadline next_look = futex           ? Clock::now() + ShmFutex::kLongestSleep
                             : others_wait() ? kNever
                                             : next_step;
  const bool ages = next_look < how.deadline;
  how.deadline = ages ? next_look : how.deadline;

  pollfd anchor{anchor_.fd(), static_cast<short>(blocking.events), 0};
  const auto program_low_water = static_cast<int>(options().low_water);
  const bool moves_low_water =
      !stream_ && blocking.events != kWritable && blocking.low_water != options().low_water;
  if (moves_low_water) {
    anchor_.set_option(SOL_SOCKET, SO_RCVLOWAT,
                       static_cast<int>(std::min(blocking.low_water, kLargestRing)));
  }

  Waiter& waiter = Waiter::current();
  if (steady_) {
    make_recent();
  }
  waiter.be_woken_by(futex.get());
  waiter.reset();
  add_watcher(waiter, blocking.events | POLLERR | POLLHUP);
  if (is_anothers() && !settled()) [[unlikely]] {
    waiter.wake();
  }
  lock.unlock();
  Services::take_turn();
  const Waiter::Outcome outcome =
      waiter.wait_then(std::span(&anchor, how.on_links ? 0 : 1), how, [&] {
        lock.lock();
        remove_watcher(waiter);
      });
  // The stream may have been offloaded during the wait.
  int* suspended = anchor_.options().hidden(AnchorOptions::Name::kLowWater);
  if (moves_low_water && suspended != nullptr) {
    *suspended = program_low_water;
  } else if (moves_low_water) {
    anchor_.set_option(SOL_SOCKET, SO_RCVLOWAT, program_low_water);
  }

  blocking.anchor_failed = (anchor.revents & POLLERR) != 0;
  blocking.slept_long = futex && outcome == Waiter::Outcome::kTimedOut;
  if (outcome == Waiter::Outcome::kInterrupted && how.interruptible) {
    return timeout ? -EINTR : kRestart;
  }
  return outcome == Waiter::Outcome::kTimedOut && !ages ? -EAGAIN : 0;
}

std::optional<uint32_t> Connection::events() {
  Lock lock(mutex_);
  make_mine(lock);
  if (!stream_) {
    return std::nullopt;
  }
  stream_->decline_rts();
  uint32_t events = stream_->events(options().low_water);
  // With IBWSD_NO_IPOIB, this is how a non-blocking connect ends. Its first send finds it held.
  const bool asks = stage_ == Stage::kAsking || shown_at_;
  if (asks && settings().strict && !path_awaited_ && !send_refused_) {
    events |= kWritable;
  }
  follow_stream();
  return events;
}

std::optional<int> Connection::shut_down(int how) {
  Progress::poll();
  Lock lock(mutex_);
  make_mine(lock);
  if (!stream_) {
    if (stage_ != Stage::kUnconnected) {
      bar(IBWSD_REASON_CLOSING);
    }
    return std::nullopt;
  }
  const int error = stream_->shut_down(how);
  follow_stream();
  return error;
}

std::optional<size_t> Connection::unread() {
  Services::take_turn();
  Progress::poll();
  Lock lock(mutex_);
  prepare_for_use(lock);
  if (!stream_) {
    return std::nullopt;
  }
  const size_t count = stream_->available(2 * kLargestRing);
  // More may lie behind, and a reader that trusts the count waits for an edge before it asks again.
  if (count >= 2 * kLargestRing) {
    notify(kReadable);
  }
  follow_stream();
  return count;
}

std::optional<size_t> Connection::unsent() {
  Services::take_turn();
  Lock lock(mutex_);
  if (!stream_) {
    return std::nullopt;
  }
  return stream_->sender().unsent() + anchor_.unacknowledged();
}

void Connection::flush() {
  const Guard guard(mutex_);
  autocork_.end();
  if (stream_) {
    stream_->flush();
    follow_stream();
  }
}

void Connection::watch(Watcher& watcher, uint32_t events) {
  Lock lock(mutex_);
  make_mine(lock);
  add_watcher(watcher, events);
  // Another holder may have taken it before it could know of the watcher.
  make_mine(lock);
}

void Connection::unwatch(Watcher& watcher) {
  const Guard guard(mutex_);
  remove_watcher(watcher);
}

void Connection::add_watcher(Watcher& watcher, uint32_t events) {
  watchers_.emplace_back(&watcher, events);
  was_watched_ = true;
  say_if_waiting();
  route_wakes();
}

void Connection::remove_watcher(Watcher& watcher) {
  for (auto& entry : watchers_) {
    if (entry.first == &watcher) {
      entry = watchers_.back();
      watchers_.pop_back();
      say_if_waiting();
      route_wakes();
      return;
    }
  }
}

void Connection::route_wakes() {
  if (!on_shared_memory_) {
    return;
  }
  WakeMask whom = 0;
  for (const auto& entry : watchers_) {
    whom |= entry.first->listens() ? entry.first->wake_mask() : 0;
  }
  link_->route_wakes(whom);
}

std::shared_ptr<ShmFutex> Connection::futex() {
  const Guard guard(mutex_);
  return on_shared_memory_ ? link_->futex() : nullptr;
}

void Connection::notify(uint32_t events) {
  for (const auto& [watcher, wanted] : watchers_) {
    if ((events & wanted) != 0) {
      watcher->on_events(events);
    }
  }
}

}  // namespace ibwsd
