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

}  // namespace

ibwsd_reason find_obstacle(Socket& socket) {
  const OffloadFsm& fsm = socket.offload.fsm();
  const Stream* stream = socket.stream();
  if (socket.teardown.closed() || (stream != nullptr && stream->shut()) ||
      fsm.state() == OffloadFsm::State::kIdle) {
    return IBWSD_REASON_CLOSING;
  }
  if (socket.ownership.bar() != IBWSD_REASON_NONE) {
    return socket.ownership.bar();
  }
  if (fsm.state() == OffloadFsm::State::kKernel) {
    return fsm.reason();
  }
  if (socket.ownership.foreign() || fsm.defers_to(socket.ownership.others_wait()) ||
      socket.teardown.exiting()) {
    return IBWSD_REASON_SHARED;
  }
  if (const IoUringWatch* rings = IoUringWatch::installed; rings != nullptr && rings->is_polled()) {
    // The first of these has the peer ask again.
    return Clock::now() < IoUringWatch::polled_until.load() ? IBWSD_REASON_SHARED
                                                            : IBWSD_REASON_UNSEEN_IO;
  }
  if (stream != nullptr) {
    return stream->was_attached() ? IBWSD_REASON_SETTING_UP : IBWSD_REASON_NONE;
  }
  // Calls that the library did not see, through io_uring for one, would not see the link either.
  const KernelAnchor::Counts counts = socket.anchor.counts();
  if (!counts.established) {
    return IBWSD_REASON_CLOSING;
  }
  if (counts.sent == socket.traffic.sent && counts.read == socket.traffic.read &&
      !has_unhooked_wait(socket)) {
    return IBWSD_REASON_NONE;
  }
  return socket.ownership.foreign() ? IBWSD_REASON_SHARED : IBWSD_REASON_UNSEEN_IO;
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
  socket.offload.dispatch(&OffloadFsm::on_barred, IBWSD_REASON_UNSEEN_IO);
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
