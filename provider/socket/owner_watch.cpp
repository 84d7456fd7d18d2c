#include "provider/socket/socket.hpp"

namespace ibwsd {

void OwnerWatch::on_stream_lost() {
  if (socket_.stream()->needs_link() && socket_.services != nullptr && !is_due_) {
    look_later();
  }
}

bool OwnerWatch::is_needed() const {
  return socket_.teardown.open() && !socket_.passthrough() && socket_.watchers.any_listens();
}

void OwnerWatch::look_later() {
  constexpr Duration kPause = std::chrono::milliseconds(250);
  is_due_ = is_needed();
  if (!is_due_) {
    return;
  }
  socket_.post_after(kPause, [this]() SOCKET_LOCKED {
    if (is_needed()) {
      socket_.ownership.reclaim_if_unattended();
    }
    is_due_ = false;
    if (socket_.ownership.foreign()) {
      look_later();
    }
  });
}

}  // namespace ibwsd
