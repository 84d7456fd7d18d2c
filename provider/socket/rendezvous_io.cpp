#include "provider/socket/socket.hpp"

namespace ibwsd {

IoResult RendezvousIo::send(IoCursor& from, int flags) {
  const size_t wanted = from.remaining();
  SocketLock lock(socket_);
  // No other holder could go on while the owner was stopped in a rendezvous.
  if (socket_.stream() == nullptr || socket_.stream()->sender().rndv_hint() == 0 ||
      !socket_.checkpointer.alone() || socket_.options.for_waits().send_timeout) {
    lock.unlock();
    return socket_.io.send_by_copy(from, flags, 0);
  }
  const Deadline start = Clock::now();
  const bool uses_rndv = settings().read_from > 0 || choice_.try_other();
  while (uses_rndv && send_piece(from)) {
  }
  lock.unlock();
  const size_t read = wanted - from.remaining();
  const IoResult sent =
      read < wanted ? socket_.io.send_by_copy(from, flags, read) : static_cast<IoResult>(read);
  if (from.remaining() == 0 && uses_rndv == (read > 0)) {
    const SocketLock again(socket_);
    choice_.note(uses_rndv, wanted, Clock::now() - start);
  }
  return sent;
}

// `begin` gives the stream the transfer, or false. `cut_short` takes it back, which breaks the
// queue pair if the bytes are on their way. So that is left for a stopped peer, or a lost path.
size_t RendezvousIo::transfer(const std::function<bool(Stream&, Transfer&)>& begin,
                              void (RndvExchange::*cut_short)()) {
  constexpr Duration kPatience = std::chrono::seconds(1);
  constexpr Duration kPatienceWithASignal = std::chrono::milliseconds(100);
  Transfer moved;
  try {
    if (!begin(*socket_.stream(), moved)) {
      return 0;
    }
    const Deadline start = Clock::now();
    if (!socket_.watchers.await(start + kPatienceWithASignal, [&] { return moved.over; })) {
      socket_.watchers.await(start + kPatience,
                             [&] { return moved.over || this_thread.interrupted; });
    }
    if (!moved.over) {
      (socket_.stream()->rndv().*cut_short)();
    }
  } catch (const std::bad_alloc&) {
    // The stream must not keep the program's buffer, nor the address of `moved`.
    if (socket_.stream() != nullptr && !moved.over) {
      socket_.stream()->rndv().stop_receive();
      socket_.stream()->abort_for_lack_of_memory();
    }
  }
  socket_.sync();
  return moved.count;
}

bool RendezvousIo::send_piece(IoCursor& from) {
  if (from.piece().size() < std::max<size_t>(settings().smallest_read() / 4, 1) ||
      socket_.stream() == nullptr || !socket_.checkpointer.alone() || socket_.teardown.exiting() ||
      this_thread.interrupted) {
    return false;
  }
  const size_t read = transfer(
      [&](Stream& stream, Transfer& moved) { return stream.rndv().send(from.piece(), moved); },
      &RndvExchange::cancel_send);
  from.skip(read);
  return read > 0;
}

void RendezvousIo::send_hint(size_t size) {
  Stream* stream = socket_.stream();
  if (stream != nullptr && stream->receiver().received() >= settings().smallest_read() &&
      !socket_.options.for_waits().receive_timeout) {
    stream->rndv().send_hint(size);
  }
}

IoResult RendezvousIo::receive(IoCursor& into) {
  const size_t got = transfer(
      [&](Stream& stream, Transfer& moved) { return stream.rndv().receive(into.piece(), moved); },
      &RndvExchange::stop_receive);
  socket_.stats.count_read_by_rdma(got);
  into.skip(got);
  return got > 0 ? static_cast<IoResult>(got) : -EAGAIN;
}

}  // namespace ibwsd
