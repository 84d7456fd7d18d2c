#include "provider/socket/socket.hpp"

#include "provider/support/cancellation.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

void Socket::sync() {
  mutex.assert_held();
  IBWSD_ASSERT(link.get() == nullptr || stream() != nullptr);
  IBWSD_ASSERT(offload.fsm().state() != OffloadFsm::State::kActive || link.get() != nullptr);
  checkpointer.on_change();
  if (stream() != nullptr) {
    driver.follow(true);
  } else {
    stats.publish();
  }
}

// What a lack of memory leaves undone, the next call does.
SocketUpdate::~SocketUpdate() NO_THREAD_SAFETY_ANALYSIS {
  const NoCancellation no_cancellation;
  try {
    socket_.sync();
  } catch (const std::bad_alloc&) {
    return;
  }
}

void Socket::reread_anchor() {
  const KernelAnchor::Counts counts = anchor.counts();
  traffic.sent = counts.sent;
  traffic.read = counts.read;
  options.forget();
  io.set_nonblocking(anchor.nonblocking());
}

bool Socket::find_ends() {
  if (!ends) {
    const auto peer = Endpoint::peer_of(anchor.fd());
    if (const auto local = peer ? Endpoint::local_of(anchor.fd()) : std::nullopt) {
      ends = {*local, *peer};
    }
  }
  return ends.has_value();
}

std::string Socket::label() {
  return find_ends() ? ends->text() : concat("descriptor ", anchor.fd());
}

void Socket::post_after(Duration delay, std::function<void()> task) {
  services->loop().post_after(delay, [weak = weak_from_this(), task = std::move(task)] {
    if (const auto self = weak.lock()) {
      const SocketUpdate update(*self);
      task();
    }
  });
}

// What refers to the parent's service thread, links or rings is dropped without a word to anybody.
void Socket::after_fork_in_child() NO_THREAD_SAFETY_ANALYSIS {
  // There was no memory for an OwnerRecord. The bytes are in the parent, so any use here must fail.
  const bool unreachable = stream() != nullptr && !ownership.shared();
  if (unreachable) {
    anchor.release();
  }
  anchor.forget_options();
  services = nullptr;
  held.forget();
  driver.after_fork_in_child();
  checkpointer.forget();
  watchers.after_fork_in_child();
  teardown.after_fork_in_child();
  ownership.after_fork_in_child();
  owner_watch.after_fork_in_child();
  link.after_fork_in_child();
  liveness.after_fork_in_child();
  offload.after_fork_in_child(unreachable);
  mutex.reset();
}

}  // namespace ibwsd
