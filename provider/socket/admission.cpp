#include "provider/socket/admission.hpp"

#include "provider/runtime/io_uring_watch.hpp"
#include "provider/socket/socket.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

// A socket that is read without blocking, and never polled, is likely waited for in another way.
bool has_unhooked_wait(Socket& socket) SOCKET_LOCKED {
  constexpr int kRarityIfLikely = 20;
  constexpr int kRarity = 2000;
  UnhookedWaits& waits = socket.services->unhooked_waits();
  const bool never_watched = !socket.watchers.ever_had_one();
  waits.refresh(never_watched && socket.io.nonblocking() ? kRarityIfLikely : kRarity);
  return waits.by_unknown_ring() ||
         (never_watched && waits.on(socket.anchor.fd()) != UnhookedWaits::Kind::kNone);
}

Trigger trigger_of(const UnhookedWaits& waits) {
  return waits.by_unknown_ring() ? "an io_uring made past libc" : "a wait past libc";
}

ibwsd_reason unseen_io_by(Socket& socket, const Trigger& trigger) SOCKET_LOCKED {
  socket.stats.note_trigger(trigger);
  return IBWSD_REASON_UNSEEN_IO;
}

}  // namespace

ibwsd_reason find_obstacle(Socket& socket) {
  const OffloadFsm& fsm = socket.offload.fsm();
  const Stream* stream = socket.stream();
  if (socket.teardown.closed() || (stream != nullptr && stream->shut_for_links()) ||
      fsm.state() == OffloadFsm::State::kIdle) {
    return IBWSD_REASON_CLOSING;
  }
  if (socket.ownership.bar() != IBWSD_REASON_NONE) {
    return socket.ownership.bar();
  }
  if (fsm.state() == OffloadFsm::State::kKernel) {
    return fsm.reason();
  }
  if (fsm.may_use_kernel() && socket.offload.reason_to_stay_off() != IBWSD_REASON_NONE &&
      !socket.ownership.foreign()) {
    return IBWSD_REASON_TURNED_OFF;
  }
  if (socket.ownership.foreign() || fsm.defers_to(socket.ownership.others_wait()) ||
      socket.teardown.exiting()) {
    return IBWSD_REASON_SHARED;
  }
  if (const IoUringWatch* rings = IoUringWatch::installed; rings != nullptr && rings->is_polled()) {
    // The first of these has the peer ask again.
    return Clock::now() < IoUringWatch::polled_until.load()
               ? IBWSD_REASON_SHARED
               : unseen_io_by(socket, "an io_uring with a polling thread");
  }
  if (!socket.anchor.tells_window()) {
    return unseen_io_by(socket, "a kernel before Linux 5.4");
  }
  if (stream != nullptr && (stream->was_attached() || !fsm.may_use_kernel())) {
    return stream->was_attached() ? IBWSD_REASON_SETTING_UP : IBWSD_REASON_NONE;
  }
  // Calls that the library did not see, through io_uring for one, would not see the link either.
  const KernelAnchor::Counts counts = socket.anchor.counts();
  if (!counts.established) {
    return IBWSD_REASON_CLOSING;
  }
  const uint64_t sent =
      stream != nullptr ? stream->sender().given_to_anchor() : socket.traffic.sent;
  const uint64_t read =
      stream != nullptr ? stream->receiver().anchor_position() : socket.traffic.read;
  const Trigger trigger = counts.sent != sent   ? "a write past libc"
                          : counts.read != read ? "a read past libc"
                          : has_unhooked_wait(socket)
                              ? trigger_of(socket.services->unhooked_waits())
                              : Trigger();
  if (trigger.empty()) {
    return IBWSD_REASON_NONE;
  }
  return socket.ownership.foreign() ? IBWSD_REASON_SHARED : unseen_io_by(socket, trigger);
}

bool end_unhooked_waits(Socket& socket, const UnhookedWaits& waits) {
  const SocketUpdate update(socket);
  if (socket.link.get() == nullptr || socket.teardown.closed() ||
      socket.stream()->receiver().unread_in_ring() == 0 || socket.watchers.any_listens()) {
    return false;
  }
  const UnhookedWaits::Kind kind = waits.on(socket.anchor.fd());
  if (kind == UnhookedWaits::Kind::kNone && !waits.by_unknown_ring()) {
    return true;
  }
  const Trigger trigger =
      kind == UnhookedWaits::Kind::kForBytes ? "a read past libc" : trigger_of(waits);
  socket.offload.dispatch(&OffloadFsm::on_barred, unseen_io_by(socket, trigger));
  if (kind == UnhookedWaits::Kind::kForBytes) {
    // The call would take the header of a replay for the program's bytes.
    log(Level::kError, Part::kSocket, socket.label(), ": reset, as an inline system call reads it");
    socket.stream()->abort(ECONNRESET, IBWSD_REASON_UNSEEN_IO);
  } else {
    socket.stream()->leave(IBWSD_REASON_UNSEEN_IO, true);
  }
  return false;
}

}  // namespace ibwsd
