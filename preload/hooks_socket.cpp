// Making, connecting and accepting sockets, and the public query.
#include <netinet/in.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/listeners.hpp"
#include "preload/provisional_sockets.hpp"
#include "preload/ring_requests.hpp"
#include "preload/stdio_redirects.hpp"
#include "provider/engine.hpp"
#include "provider/listener.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/support/settings.hpp"
#include "provider/transport/syn_mark.hpp"

IBWSD_NEXT(accept)
IBWSD_NEXT(accept4)
IBWSD_NEXT(connect)
IBWSD_NEXT(listen)
IBWSD_NEXT(shutdown)
IBWSD_NEXT(socket)

namespace ibwsd {
namespace {

bool is_tcp(int domain, int type, int protocol) {
  return (domain == AF_INET || domain == AF_INET6) &&
         (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
         (protocol == 0 || protocol == IPPROTO_TCP);
}

Pin track_socket(int fd, bool nonblocking) {
  load_settings();
  return Descriptors::add(
      fd, {.socket = std::make_shared<Socket>(Engine::socket_host(), fd, nonblocking)});
}

void return_if_unseen(int fd) {
  if (!stdio_sees_hooks(fd) || rings_are_out_of_sight()) {
    return_to_kernel(Descriptors::pin(fd), rings_are_out_of_sight() ? kRingOutOfSight : "stdio");
  }
}

void track_new(int fd, bool nonblocking) {
  if (ProvisionalSockets::add(fd, nonblocking) || track_socket(fd, nonblocking)) {
    return_if_unseen(fd);
  }
}

void track_accepted(int listening, int fd, const Endpoint& peer, bool nonblocking) {
  const Pin parent = Descriptors::pin(listening);
  const std::shared_ptr<Listener> listener = parent ? parent->listener : listener_at(listening);
  if (!listener) {
    return;
  }
  const auto [negative, kernel_option] =
      parent && parent->socket ? parent->socket->options.inherited() : SocketOptions::Inherited{};
  if (!negative.receive && !negative.send && kernel_option == nullptr &&
      ProvisionalSockets::add_accepted(fd, nonblocking, peer, listener)) {
    return_if_unseen(fd);
  } else if (const Pin file = track_socket(fd, nonblocking)) {
    file->socket->options.set_negative_timeouts(negative);
    file->socket->offload.on_accept(peer, listener);
    file.update_hint();
    kernel_option != nullptr ? return_to_kernel(file, kernel_option) : return_if_unseen(fd);
  }
}

// shutdown makes a listener give up a port that the kernel chose, and listen gives it another.
// Other threads may be using the old file, so its descriptors get a new one.
void follow_new_port(int fd, const OpenFile& old, int backlog) {
  if (Endpoint::local_of(fd).value_or(Endpoint{}).port == old.listener->address().endpoint.port) {
    return;
  }
  const std::vector<int> descriptors = Descriptors::descriptors_of(old);
  const Pin file = Descriptors::add(fd, {.listener = Listener::create(fd, backlog)});
  for (const int other : descriptors) {
    if (file && other != fd) {
      Descriptors::add_copy(other, *file);
    }
  }
}

std::optional<SynMarker> mark_syn(int fd, const sockaddr* address, socklen_t size) {
  if (runtime_directory::is_absent() || !Descriptors::may_change(fd)) {
    return std::nullopt;
  }
  return enter(std::optional<SynMarker>(), [&]() -> std::optional<SynMarker> {
    sockaddr_storage copy{};
    const bool readable = guarded_copy(&copy, address, std::min<size_t>(size, sizeof copy));
    const auto peer = readable ? Endpoint::from(copy) : std::nullopt;
    if (!peer || !ShmTransport::may_be_in_container(*peer)) {
      return std::nullopt;
    }
    const Pin file = Descriptors::pin(fd);
    Socket* socket = file.tracked_socket();
    return socket != nullptr && socket->offload.is_unconnected() ? SynMarker::start(fd, *peer)
                                                                 : std::nullopt;
  });
}

// The kernel has the answer for a bad size.
bool follows_accept(const sockaddr* address, socklen_t* size) {
  return !this_thread.inside && Descriptors::belong_to_this_process() &&
         (address == nullptr || (is_writable(size, sizeof *size) && static_cast<int>(*size) >= 0));
}

}  // namespace

IBWSD_HOOK int socket(int domain, int type, int protocol) noexcept {
  const int fd = real::socket(domain, type, protocol);
  if (fd >= 0 && !this_thread.inside && is_tcp(domain, type, protocol) &&
      Descriptors::belong_to_this_process()) {
    enter([&] { track_new(fd, (type & SOCK_NONBLOCK) != 0); });
  } else {
    forget_stale(fd);
  }
  return fd;
}

IBWSD_HOOK int connect(int fd, const sockaddr* address, socklen_t size) {
  const std::optional<SynMarker> marker = mark_syn(fd, address, size);
  const int result = real::connect(fd, address, size);
  const SynMark syn = marker ? enter(SynMark{}, [&] { return marker->finish(); }) : SynMark{};
  if (!Descriptors::concerns_us(fd) || (result != 0 && errno != EINPROGRESS && errno != EINTR)) {
    return result;
  }
  const auto peer = Endpoint::from(address, size);
  if (peer && ProvisionalSockets::serve(fd, [&](ProvisionalFile& file) {
        return on_own_stack([&] { return file.provisional.on_connect(*peer, result != 0); });
      })) {
    return result;
  }
  const int error = enter(0, [&] {
    const Pin file = Descriptors::pin(fd);
    Socket* socket = file.tracked_socket();
    if (socket != nullptr && address->sa_family == AF_UNSPEC) {
      socket->teardown.on_disconnect();
      return 0;
    }
    if (!peer || !file || !file->socket) {
      return 0;
    }
    const int failure = file->socket->offload.on_connect(*peer, result != 0, syn);
    file.update_hint();
    return failure;
  });
  return error != 0 ? with_errno(-error) : result;
}

IBWSD_HOOK int listen(int fd, int backlog) noexcept {
  if (!Descriptors::concerns_us(fd)) {
    const int result = real::listen(fd, backlog);
    attend_listener(fd);
    return result;
  }
  return with_errno(enter(-ENOMEM, [&] {
    const Pin file = Descriptors::pin(fd);
    const bool is_new = file && file->socket && !file->listener;
    // If the port is known, the CM listener opens first: a request may follow the first connection
    // at once.
    const bool bound = is_new && Endpoint::local_of(fd).value_or(Endpoint{}).port != 0;
    std::shared_ptr<Listener> listener = bound ? Listener::create(fd, backlog) : nullptr;
    if (real::listen(fd, backlog) != 0) {
      return -errno;
    }
    if (is_new) {
      file->listener = bound ? std::move(listener) : Listener::create(fd, backlog);
      file->socket->offload.on_listen();
    } else if (file && file->listener) {
      follow_new_port(fd, *file, backlog);
    }
    return 0;
  }));
}

IBWSD_HOOK int accept4(int listening, sockaddr* address, socklen_t* size, int flags) {
  if (!follows_accept(address, size)) {
    return forget_stale(real::accept4(listening, address, size, flags));
  }
  attend_listener(listening);
  sockaddr_storage from{};
  socklen_t from_size = sizeof from;
  const int fd = real::accept4(listening, as_sockaddr(from), &from_size, flags);
  if (fd < 0) {
    return fd;
  }
  forget_stale(fd);
  if (address != nullptr) {
    if (!guarded_copy(address, &from, std::min(*size, from_size))) {
      real::close(fd);
      return with_errno(-EFAULT);
    }
    *size = from_size;
  }
  if (const auto peer = Endpoint::from(from)) {
    enter([&] { track_accepted(listening, fd, *peer, (flags & SOCK_NONBLOCK) != 0); });
  }
  return fd;
}

IBWSD_HOOK int accept(int listening, sockaddr* address, socklen_t* size) {
  return follows_accept(address, size) ? accept4(listening, address, size, 0)
                                       : forget_stale(real::accept(listening, address, size));
}

IBWSD_HOOK int shutdown(int fd, int how) noexcept {
  if (!Descriptors::concerns_us(fd) || how < SHUT_RD || how > SHUT_RDWR) {
    return real::shutdown(fd, how);
  }
  if (ProvisionalSockets::serve(
          fd, [](ProvisionalFile& file) { return file.provisional.on_shutdown(); })) {
    return real::shutdown(fd, how);
  }
  const auto error = enter(std::optional(ENOMEM), [&] {
    const Pin file = Descriptors::pin(fd);
    return file.tracked_socket() != nullptr ? file->socket->io.shut_down(how) : std::nullopt;
  });
  return error ? with_errno(-*error) : real::shutdown(fd, how);
}

IBWSD_HOOK int ibwsd_query(int fd, ibwsd_info* info, size_t size) {
  if (info == nullptr) {
    return with_errno(-EINVAL);
  }
  ibwsd_info found{};
  const bool known =
      Descriptors::concerns_us(fd) && enter(false, [&] {
        const Pin file = Descriptors::pin(fd);
        return file && file->socket && !file->listener && Engine::describe(*file->socket, found);
      });
  if (!known) {
    return with_errno(-ENOTCONN);
  }
  std::memset(info, 0, size);
  std::memcpy(info, &found, std::min(size, sizeof found));
  return 0;
}

}  // namespace ibwsd
