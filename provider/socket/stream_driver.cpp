#include <netinet/tcp.h>

#include "provider/socket/socket.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

bool StreamDriver::start() {
  const bool started = start_blank();
  if (started) {
    socket_.ownership.on_stream_started();
  }
  return started;
}

bool StreamDriver::start_blank() {
  IBWSD_ASSERT(!stream_);
  if (socket_.services == nullptr || !watch_anchor() || !socket_.ownership.begin_interception()) {
    anchor_watch_.reset();
    return false;
  }
  start_unwatched();
  set_mode(Mode::kKernel, Mode::kIntercepted);
  // From here on the hook passes changes on, so none is missed.
  read_options();
  socket_.services->enlist(socket_.shared_from_this());
  socket_.watchers.on_interception(true);
  return true;
}

std::unique_ptr<Stream> StreamDriver::make_stream() {
  return std::make_unique<Stream>(socket_.anchor, socket_.traffic.sent, socket_.traffic.read,
                                  socket_.offload.fsm().may_use_kernel()
                                      ? Stream::Carriers::kAny
                                      : Stream::Carriers::kLinksOnly);
}

void StreamDriver::read_options() {
  stream_->set_cork(socket_.anchor.option(IPPROTO_TCP, TCP_CORK) != 0);
  stream_->set_buffers(socket_.anchor.buffers());
}

Stream& StreamDriver::start_unwatched() {
  stream_ = make_stream();
  return *stream_;
}

void StreamDriver::count_carried_bytes() {
  socket_.traffic.sent = stream_->sender().anchor_length();
  socket_.traffic.read = stream_->receiver().anchor_position();
  // A holder that has let go has counted the stream's bytes already.
  if (!socket_.ownership.foreign()) {
    socket_.tcp_info.on_stream_stopped(*stream_, Clock::now(), socket_.ownership.common().surplus);
  }
}

void StreamDriver::stop_unwatched() {
  count_carried_bytes();
  stream_.reset();
  socket_.anchor.reset_on_close(false);
  socket_.anchor.forget_options();
  socket_.checkpointer.stop();
  socket_.ownership.end_interception();
}

void StreamDriver::stop() {
  stop_unwatched();
  socket_.liveness.reset();
  anchor_watch_.reset();
  interest_.reset();
  set_mode(Mode::kIntercepted, Mode::kKernel);
  steady_ = reader_waits_ = false;
  unread_in_ring_ = 0;
  socket_.services->delist(socket_.shared_from_this());
  socket_.watchers.on_interception(false);
}

// The socket stays intercepted, so another holder would go on from the last stream's checkpoint.
void StreamDriver::renew() {
  count_carried_bytes();
  const std::unique_ptr<Stream> last = std::exchange(stream_, make_stream());
  stream_->renew_from(*last);
  read_options();
  socket_.anchor.reset_on_close(false);
  socket_.liveness.reset();
  socket_.checkpointer.stop();
  socket_.ownership.on_stream_started();
  socket_.watchers.notify(kAnyEvent);
}

void StreamDriver::set_passthrough(bool passthrough) {
  mode_ = passthrough ? Mode::kPassthrough : Mode::kKernel;
}

void StreamDriver::follow_closely() {
  if (socket_.checkpointer.superseded()) {
    return;
  }
  if (const char* violation = stream_->take_violation()) {
    log(Level::kError, Part::kLink, socket_.label(), ": the RDMA peer sent ", violation);
  }
  if (stream_->take_lack_of_memory()) {
    log(Level::kError, Part::kSocket, socket_.label(), ": reset, as this process is out of memory");
  }
  socket_.held.follow(*stream_);
  const bool on_link = stream_->offloaded() && !stream_->moving();
  if (on_link) {
    socket_.link.on_carrying();
  }
  socket_.stats.publish();
  if (!stream_->waits_for_link()) {
    interest_.reset();
  }
  socket_.watchers.on_step();
  steady_ = on_link && stream_->sender().confirmed() && socket_.teardown.open() &&
            !socket_.ownership.yielding() && !interest_ && !socket_.watchers.any_awaits_step() &&
            !socket_.held.any() && !stream_->refuses_writes();
  follow_ending();
  if (stream_) {
    set_timers();
  }
}

bool StreamDriver::is_back() const {
  const bool is_done = stream_->was_attached() || (stream_->has_past() && !stream_->needs_link()) ||
                       stream_->shut_for_links();
  return (stream_->on_kernel() && is_done) || stream_->may_be_renewed();
}

// Each of these steps may end the stream.
void StreamDriver::follow_ending() {
  socket_.teardown.follow_held_sends();
  const bool closed = socket_.teardown.closed();
  if (socket_.ownership.yielding()) {
    socket_.ownership.finish_yielding();
  }
  const bool stays_here = stream_ && !socket_.ownership.yielding();
  if (stays_here && closed && anchor_watch_ && stream_->may_release()) {
    release_anchor();
  } else if (stays_here && !closed && is_back()) {
    socket_.offload.dispatch(&OffloadFsm::on_stream_back);
  }
  if (stream_ && closed && !anchor_watch_ && socket_.link.get() == nullptr) {
    stop();
  }
}

void StreamDriver::set_timers() {
  if (!ticking_ && (stream_->needs_tick() || (stream_->waits_for_link() && !interest_) ||
                    socket_.ownership.yielding())) {
    socket_.services->tick_soon(socket_.shared_from_this());
    ticking_ = true;
  }
  if (!resting_ && (stream_->needs_rest() || socket_.ownership.hides_link_from_waiters())) {
    socket_.services->rest_later(socket_.weak_from_this());
    resting_ = true;
  }
}

void StreamDriver::tick() {
  const SocketUpdate update(socket_);
  ticking_ = false;
  if (stream_) {
    stream_->tick();
    if (stream_->waits_for_link() && !interest_) {
      interest_ = std::make_unique<Progress::Interest>();
    }
  }
}

void StreamDriver::rest() {
  const SocketUpdate update(socket_);
  resting_ = false;
  if (stream_) {
    socket_.tcp_info.look_at(*stream_, Clock::now());
    socket_.stats.report_to_family();
    const bool was_busy = stream_->rest();
    socket_.liveness.on_rest(was_busy);
    const bool listens = socket_.watchers.any_listens();
    if (socket_.ownership.hides_link_from_waiters()) {
      socket_.ownership.record().set_offered(
          !listens && (stream_->input_ignored() || (!was_busy && stream_->input_ended())));
    } else if (stream_->input_ignored() && !listens) {
      socket_.services->look_for_unhooked_waits(socket_.weak_from_this());
    }
  }
}

bool StreamDriver::watch_anchor() {
  anchor_watch_ = EventLoop::Watch::start(socket_.services->loop(), socket_.anchor.fd(),
                                          EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLRDHUP | EPOLLET,
                                          [this, weak = socket_.weak_from_this()] {
                                            if (const auto alive = weak.lock()) {
                                              on_anchor_ready();
                                            }
                                          })
                      .value_or(nullptr);
  return anchor_watch_ != nullptr;
}

void StreamDriver::on_anchor_ready() {
  const SocketLock lock(socket_);
  socket_.checkpointer.on_change();
  if (anchor_watch_) {
    stream_->on_anchor_ready();
    socket_.ownership.yield_if_wanted();
    follow();
    socket_.offload.on_anchor_ready();
  }
}

// A watch must go before the descriptor that it was set on.
void StreamDriver::use_descriptor(int fd) {
  const SocketUpdate update(socket_);
  const bool watched = std::exchange(anchor_watch_, nullptr) != nullptr;
  socket_.anchor.use_descriptor(fd);
  if (watched) {
    watch_anchor();
  }
}

bool StreamDriver::keep_anchor_open() {
  const bool watched = std::exchange(anchor_watch_, nullptr) != nullptr;
  const bool kept = socket_.anchor.keep_open();
  if (watched) {
    watch_anchor();
  }
  return kept;
}

void StreamDriver::outlive_descriptor() {
  const SocketUpdate update(socket_);
  keep_anchor_open();
}

void StreamDriver::release_anchor() {
  anchor_watch_.reset();
  socket_.anchor.resume_options();
  socket_.anchor.release();
  stream_->close_link();
  socket_.watchers.on_step();
}

void StreamDriver::after_fork_in_child() {
  std::ignore = stream_.release();
  std::ignore = anchor_watch_.release();
  std::ignore = interest_.release();
  set_mode(Mode::kIntercepted, Mode::kKernel);
  reader_waits_ = steady_ = ticking_ = resting_ = false;
}

}  // namespace ibwsd
