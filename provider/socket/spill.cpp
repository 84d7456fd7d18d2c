#include "provider/socket/spill.hpp"

#include <poll.h>

#include "provider/socket/socket.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/kernel/relay.hpp"

namespace ibwsd {

using Found = OwnerRecord::Found;

void Spill::leave_for_next_owner() {
  OwnerRecord& record = socket_.ownership.record();
  socket_.offload.dispatch(&OffloadFsm::on_yielded);
  const bool leaves_backlog = !socket_.stream()->sender().drained() && !record.wanted();
  socket_.owner_watch.on_stream_lost();
  store();
  socket_.driver.stop();
  if (leaves_backlog) {
    std::ignore = start_detached(socket_.anchor.fd(), record.arena().fd(),
                                 [&]() SOCKET_LOCKED { deliver_backlog(); });
  }
  socket_.teardown.on_stream_passed_on();
}

void Spill::store() {
  OwnerRecord& record = socket_.ownership.record();
  Stream& stream = *socket_.stream();
  socket_.tcp_info.on_stream_stopped(stream, Clock::now(), record.common().surplus);
  if (stream.on_kernel() && !stream.shut() && !stream.peer_needs_link() && !socket_.held.any()) {
    socket_.anchor.reset_on_close(false);
    socket_.checkpointer.stop();
    return record.release();
  }
  if (!socket_.checkpointer.save() && record.mine()) {
    log(Level::kError, Part::kSocket, socket_.label(),
        ": reset, as there is no memory to hand it over");
    socket_.anchor.reset();
  }
  socket_.checkpointer.stop();
  socket_.anchor.forget_options();
  socket_.held.forget();
  record.release_spilled();
}

bool Spill::load(Found found) {
  OwnerRecord& record = socket_.ownership.record();
  Stream& stream = *socket_.stream();
  const std::optional<uint64_t> sent_on_link = socket_.checkpointer.recover(record);
  if (!sent_on_link) {
    record.checkpoints().discard(CheckpointStore::Current::kLost);
    return false;
  }
  if (found == Found::kSpilled) {
    socket_.tcp_info.on_stream_resumed(stream, record.common().surplus);
  } else {
    record.common().surplus.sent += static_cast<int64_t>(*sent_on_link);
  }
  socket_.checkpointer.start(record);
  stream.leave(IBWSD_REASON_SHARED, true);
  stream.on_anchor_ready();
  return true;
}

void Spill::resume(Found found, bool has_services) {
  const OwnerRecord& record = socket_.ownership.record();
  if (!has_services || !socket_.driver.start_blank()) {
    return record.mine() ? return_without_service_thread(found) : void();
  }
  if (found == Found::kRelayed) {
    // The socket now belongs to another holder's relay, and this one must not even touch it.
    socket_.driver.unwatch_anchor();
    socket_.anchor.release();
    socket_.offload.dispatch(&OffloadFsm::on_aborted);
  } else if (load(found)) {
    return;
  } else if (record.mine()) {
    log(Level::kWarning, Part::kSocket, socket_.label(),
        ": reset, as its stream was lost with the process that had it");
  }
  socket_.stream()->abort(ECONNRESET, IBWSD_REASON_SHARED);
  socket_.ownership.on_stream_started();
}

// A sandbox may have no thread and no descriptor to spare. The kernel can still take the stream
// over, unless the peer is stopped or gone.
void Spill::return_without_service_thread(Found found) {
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  Stream& stream = socket_.driver.start_unwatched();
  bool returned = found != Found::kRelayed && load(found);
  while (returned && !stream.on_kernel() && !stream.ended_as_anchor_did()) {
    returned =
        !socket_.ownership.foreign() && stream.may_return_to_kernel() && Clock::now() < deadline;
    const NoCancellation no_cancellation;
    poll(nullptr, 0, 1);
    stream.on_anchor_ready();
  }
  if (socket_.ownership.foreign()) {
    return socket_.driver.stop_unwatched();
  }
  if (returned) {
    stream.hand_to_kernel();
  } else {
    log(Level::kError, Part::kSocket, socket_.label(),
        ": reset, as this process cannot take it over");
    socket_.anchor.reset();
  }
  socket_.driver.stop_unwatched();
  socket_.offload.dispatch(&OffloadFsm::on_handed_over, IBWSD_REASON_NO_RESOURCES);
}

// Runs in a process of its own, since no other holder may ever use the socket.
void Spill::deliver_backlog() {
  OwnerRecord& record = socket_.ownership.record();
  const auto claim = [&]() SOCKET_LOCKED {
    return record.claim_spilled() && (socket_.driver.start_unwatched(), load(Found::kSpilled));
  };
  if (!claim()) {
    return;
  }
  const bool peer_reads = deliver_until(*socket_.stream(), socket_.anchor, [&]() SOCKET_LOCKED {
    return socket_.stream()->delivered() || record.wanted() || !record.mine();
  });
  store();
  // The last holder may have let go while the stream was here, and so could not end it.
  if (peer_reads && record.abandoned() && claim()) {
    // This process can set up no link for sends that are held.
    socket_.held.size() > 0 ? socket_.anchor.reset()
                            : deliver_and_close(*socket_.stream(), socket_.anchor);
  }
}

}  // namespace ibwsd
