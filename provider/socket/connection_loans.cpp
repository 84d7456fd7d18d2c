// Large blocking calls, whose bytes go by RDMA READ from one program's buffer into the other's.
#include <sys/socket.h>

#include "provider/socket/connection.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {

bool Connection::is_large(size_t size, int flags) const {
  return size >= settings().smallest_read() && !nonblocking() &&
         (flags & (MSG_DONTWAIT | MSG_PEEK)) == 0;
}

IoResult Connection::send_large(Lock& lock, IoCursor& from, int flags) {
  if (!stream_ || stream_->sender().rndv_hint() == 0 || options().send_timeout) {
    return send_in_pieces(lock, from, flags, 0);
  }
  const size_t wanted = from.remaining();
  const Deadline start = Clock::now();
  const bool uses_rndv = settings().read_from > 0 || lending_.try_other();
  while (uses_rndv && rndv_send(lock, from)) {
  }
  const size_t lent = wanted - from.remaining();
  const IoResult sent =
      lent < wanted ? send_in_pieces(lock, from, flags, lent) : static_cast<IoResult>(lent);
  if (from.remaining() == 0 && uses_rndv == (lent > 0)) {
    lending_.note(uses_rndv, wanted, Clock::now() - start);
  }
  return sent;
}

// `begin` gives the stream the transfer, or false. `cut_short` takes it back, which breaks the
// queue pair if the bytes are on their way. So that is left for a stopped peer, or a lost path.
size_t Connection::transfer(Lock& lock, const std::function<bool(Transfer&)>& begin,
                            void (Stream::*cut_short)()) {
  constexpr Duration kPatience = std::chrono::seconds(1);
  constexpr Duration kPatienceWithASignal = std::chrono::milliseconds(100);
  Transfer moved;
  try {
    if (!begin(moved)) {
      return 0;
    }
    follow_stream();
    const Deadline start = Clock::now();
    await(lock, start + kPatienceWithASignal, [&] { return moved.over; });
    await(lock, start + kPatience, [&] { return moved.over || this_thread.interrupted; });
    if (!moved.over) {
      (*stream_.*cut_short)();
    }
  } catch (const std::bad_alloc&) {
    // The stream must not keep the program's buffer, nor the address of `moved`.
    if (!lock.owns_lock()) {
      lock.lock();
    }
    if (stream_ && !moved.over) {
      stream_->stop_rndv_receive();
      stream_->abort_for_lack_of_memory();
    }
  }
  if (stream_) {
    follow_stream();
  }
  return moved.count;
}

bool Connection::rndv_send(Lock& lock, IoCursor& from) {
  if (from.piece().size() < std::max<size_t>(settings().smallest_read() / 4, 1) || !stream_ ||
      parting_ || this_thread.interrupted) {
    return false;
  }
  const size_t taken = transfer(
      lock, [&](Transfer& moved) { return stream_->rndv_send(from.piece(), moved); },
      &Stream::cancel_rndv);
  from.skip(taken);
  return taken > 0;
}

void Connection::send_rndv_hint(size_t size) {
  if (stream_ && stream_->receiver().received() >= settings().smallest_read() &&
      !options().receive_timeout) {
    stream_->send_rndv_hint(size);
  }
}

IoResult Connection::rndv_receive(Lock& lock, IoCursor& into) {
  const size_t got = transfer(
      lock, [&](Transfer& moved) { return stream_->rndv_receive(into.piece(), moved); },
      &Stream::stop_rndv_receive);
  stats_.count_read_by_rdma(got);
  into.skip(got);
  return got > 0 ? static_cast<IoResult>(got) : -EAGAIN;
}

}  // namespace ibwsd
