#include "provider/socket/held_sends.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "provider/socket/socket.hpp"

namespace ibwsd {

// Until its connect has finished, a socket takes nothing. Nor does it between two links, where it
// is the program's next call that starts the set-up.
size_t HeldSends::room() const {
  const Stream& stream = *socket_.stream();
  const bool is_between_links = stream.was_attached() && socket_.link.get() == nullptr;
  const size_t limit =
      socket_.offload.fsm().awaits_path() || is_between_links ? 0 : stream.sender().limit();
  return limit - std::min(limit, size());
}

IoResult HeldSends::send(IoCursor& from) {
  if (output_shut_) {
    return -EPIPE;
  }
  const size_t wanted = from.remaining();
  while (from.remaining() > 0 && room() > 0) {
    const std::span<std::byte> piece = from.piece().first(std::min(from.piece().size(), room()));
    if (piece.empty() || !bytes_.try_push(piece) || !socket_.checkpointer.commit()) {
      return -EFAULT;
    }
    from.skip(piece.size());
  }
  socket_.sync();
  return from.remaining() < wanted || wanted == 0 ? static_cast<IoResult>(wanted - from.remaining())
                                                  : -EAGAIN;
}

int HeldSends::shut_down(int how) {
  input_shut_ = input_shut_ || how != SHUT_WR;
  output_shut_ = output_shut_ || how != SHUT_RD;
  socket_.watchers.notify(kAnyEvent);
  return 0;
}

void HeldSends::stop_holding_shutdown() {
  if (bytes_.empty() && std::exchange(output_shut_, false)) {
    socket_.stream()->shut_down(SHUT_WR);
  }
}

uint32_t HeldSends::amend(uint32_t events) const {
  events &= ~kWritable;
  events |= output_shut_ || room() > size() / 3 ? kWritable : 0;
  events |= input_shut_ ? kReadable | POLLRDHUP : 0;
  return events | (output_shut_ && (events & POLLRDHUP) != 0 ? POLLHUP : 0);
}

IoResult HeldSends::pass_on(Stream& stream) {
  written_before_ = stream.sender().written();
  const Finally passed_on([this]() SOCKET_LOCKED { written_before_.reset(); });
  IoCursor from(bytes_.front());
  return stream.write(from, MSG_DONTWAIT, false);
}

void HeldSends::follow(Stream& stream) {
  // A peer that runs ibwsd holds its shutdown back as this end does, so a FIN is its close.
  if (stream.awaits_link() && socket_.link.get() == nullptr && socket_.ends &&
      stream.input_ended() && stream.anchor_has_ended()) {
    stream.on_closed_before_link();
    socket_.offload.dispatch(&OffloadFsm::on_aborted);
  }
  if (any() && !stream.awaits_link()) {
    const IoResult sent = stream.was_reset() ? 0 : pass_on(stream);
    bytes_.drop(stream.over() ? size() : std::max<IoResult>(sent, 0));
    if (bytes_.empty() && std::exchange(input_shut_, false)) {
      stream.shut_down(SHUT_RD);
    }
    if (bytes_.empty() && std::exchange(output_shut_, false)) {
      stream.shut_down(SHUT_WR);
    }
    socket_.watchers.notify(stream.take_changes() | (sent > 0 ? kWritable : 0));
  }
  stream.set_bytes_elsewhere(!bytes_.empty());
}

// The stream saves a checkpoint as it takes each piece, and no byte may be in it twice.
ByteWindow HeldSends::window() const {
  return bytes_.window(written_before_ ? socket_.stream()->sender().written() - *written_before_
                                       : 0);
}

void HeldSends::forget() {
  bytes_.clear();
  input_shut_ = output_shut_ = false;
}

}  // namespace ibwsd
