#include <netinet/in.h>
#include <netinet/tcp.h>

#include "provider/socket/socket.hpp"

namespace ibwsd {
namespace {

// Linux makes the receive buffer large enough for the low-water mark.
bool sizes_a_buffer(int level, int name) {
  return level == SOL_SOCKET &&
         (name == SO_SNDBUF || name == SO_SNDBUFFORCE || name == SO_RCVBUF ||
          name == SO_RCVBUFFORCE || name == SO_RCVLOWAT || name == SO_BUF_LOCK);
}

}  // namespace

const SocketOptions::ForWaits& SocketOptions::for_waits() {
  if (!for_waits_) [[unlikely]] {
    KernelAnchor& anchor = socket_.anchor;
    const NegativeTimeouts& negative = inherited_.negative_timeouts;
    for_waits_ = {negative.receive ? Duration::zero() : anchor.timeout(SO_RCVTIMEO),
                  negative.send ? Duration::zero() : anchor.timeout(SO_SNDTIMEO),
                  anchor.low_water()};
    reads_are_simple_ = !for_waits_->receive_timeout && for_waits_->low_water == 1;
  }
  return *for_waits_;
}

void SocketOptions::forget() {
  for_waits_.reset();
  reports_unread_.reset();
  reads_are_simple_ = false;
}

std::optional<int> SocketOptions::get(int level, int name) {
  if (level == SOL_SOCKET && name == SO_ERROR) {
    return take_error();
  }
  const auto hidden = AnchorOptions::name_of(level, name);
  if (!hidden) {
    return std::nullopt;
  }
  const SocketLock lock(socket_);
  socket_.ownership.acquire();
  const int* value = socket_.anchor.options().hidden(*hidden);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

std::optional<int> SocketOptions::take_error() {
  // The error of a stream that another process has is not the anchor's.
  if (socket_.intercepted() || socket_.ownership.owned_elsewhere()) {
    Progress::poll();
    socket_.io.events();
  }
  const SocketUpdate update(socket_);
  if (socket_.stream() == nullptr) {
    return std::nullopt;
  }
  return socket_.as_owner([this]() SOCKET_LOCKED { return take_error_of_stream(); });
}

std::optional<int> SocketOptions::take_error_of_stream() {
  Stream* stream = socket_.stream();
  if (stream == nullptr) {
    return std::nullopt;
  }
  // Asking for the events may bring an error to light.
  if ((stream->events(1) & POLLERR) == 0 || stream->has_error()) {
    return stream->take_error();
  }
  const int error = socket_.anchor.take_error();
  stream->on_anchor_error(error);
  return error;
}

std::optional<int> SocketOptions::unread_to_report() {
  const SocketLock lock(socket_);
  KernelAnchor& anchor = socket_.anchor;
  if (!reports_unread_) {
    reports_unread_ = anchor.option(IPPROTO_TCP, TCP_INQ) != 0;
  }
  if (!*reports_unread_) {
    return std::nullopt;
  }
  // The end of the stream counts as a byte, so that the program reads again and finds it.
  Stream* stream = socket_.stream();
  if (stream == nullptr) {
    const size_t unread = anchor.unread();
    return unread + ((anchor.events() & POLLRDHUP) != 0 ? 1 : 0);
  }
  size_t unread = stream->available(kMostStaged);
  unread += stream->input_ended() ? 1 : 0;
  socket_.driver.follow();
  return unread;
}

linger SocketOptions::lingering() {
  const SocketLock lock(socket_);
  socket_.ownership.acquire();
  KernelAnchor& anchor = socket_.anchor;
  return socket_.stream() != nullptr ? anchor.lingering() : KernelAnchor(anchor.fd()).lingering();
}

bool SocketOptions::set_lingering(const linger& value) {
  const SocketUpdate update(socket_);
  return socket_.as_owner([&]() SOCKET_LOCKED {
    socket_.anchor.set_lingering(value);
    socket_.checkpointer.commit();
    return socket_.anchor.fd() >= 0;
  });
}

void SocketOptions::before_set(int level, int name) {
  if (AnchorOptions::name_of(level, name) || sizes_a_buffer(level, name)) {
    socket_.ownership.take();
  }
}

bool SocketOptions::on_set(int level, int name) {
  const SocketUpdate update(socket_);
  follow(level, name);
  return !AnchorOptions::name_of(level, name) || socket_.passthrough() ||
         (!socket_.ownership.foreign() && socket_.checkpointer.commit());
}

void SocketOptions::follow(int level, int name) {
  level == SOL_SOCKET ? forget() : reports_unread_.reset();
  const auto hidden = AnchorOptions::name_of(level, name);
  if (socket_.stream() == nullptr) {
    return;
  }
  if (sizes_a_buffer(level, name)) {
    socket_.stream()->set_buffers(socket_.anchor.buffers());
  }
  if ((level == IPPROTO_IP && name == IP_TOS) || (level == IPPROTO_IPV6 && name == IPV6_TCLASS)) {
    socket_.link.on_tos_set();
  }
  if (hidden) {
    socket_.anchor.options().on_set(*hidden);
  }
  if (hidden == AnchorOptions::Name::kLowWater) {
    socket_.watchers.notify(kReadable);
  } else if (hidden || (level == IPPROTO_TCP && name == TCP_KEEPCNT)) {
    socket_.liveness.on_options_changed();
  }
}

void SocketOptions::on_cork_set(int name, bool on) {
  const DeferredWake wake;
  const SocketLock lock(socket_);
  if (Stream* stream = socket_.stream()) {
    if (name == TCP_CORK) {
      stream->set_cork(on);
    }
    // Clearing TCP_CORK sends what it held, and so does setting TCP_NODELAY.
    if (on == (name == TCP_NODELAY)) {
      stream->push();
      socket_.driver.follow();
    }
  }
}

std::optional<size_t> SocketOptions::get_tcp_info(std::span<std::byte> into) {
  if (socket_.intercepted()) {
    Progress::poll();
  }
  const SocketUpdate update(socket_);
  socket_.ownership.acquire();
  const auto correction = socket_.tcp_info.correction(socket_.stream(), Clock::now(),
                                                      socket_.ownership.common().surplus);
  return correction ? std::optional(socket_.anchor.read_info(into, *correction)) : std::nullopt;
}

SocketOptions::Inherited SocketOptions::inherited() {
  const SocketLock lock(socket_);
  return inherited_;
}

void SocketOptions::note_kernel_option(const char* name) {
  const SocketLock lock(socket_);
  inherited_.kernel_option = name;
}

bool SocketOptions::set_negative_timeouts(NegativeTimeouts negative) {
  const SocketUpdate update(socket_);
  inherited_.negative_timeouts = negative;
  forget();
  return !socket_.ownership.shared();
}

}  // namespace ibwsd
