// setsockopt and getsockopt.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/provisional_sockets.hpp"
#include "provider/transport/syn_mark.hpp"

IBWSD_NEXT(getsockopt)
IBWSD_NEXT(setsockopt)

namespace ibwsd {
namespace {

bool names_tls(const void* value, socklen_t size) {
  std::array<char, 4> name{};
  return guarded_copy(name.data(), value, std::min<size_t>(size, name.size())) &&
         name == std::to_array("tls");
}

// The option's name if the kernel's socket will do something to the bytes that a link would not.
// Otherwise null.
const char* needs_the_kernel(int level, int name, const void* value, socklen_t size) {
  const auto number = [&] {
    return size >= sizeof(int) ? guarded_load(static_cast<const int*>(value)) : std::nullopt;
  };
  if (level == SOL_SOCKET) {
    const bool stamps = name == SO_TIMESTAMPING_OLD || name == SO_TIMESTAMPING_NEW;
    return stamps && number().value_or(0) != 0                 ? "SO_TIMESTAMPING"
           : name == SO_PEEK_OFF && number().value_or(-1) >= 0 ? "SO_PEEK_OFF"
                                                               : nullptr;
  }
  if (level != IPPROTO_TCP) {
    return nullptr;
  }
  if (name == TCP_REPAIR && number().value_or(0) != 0) {
    return "TCP_REPAIR";
  }
  return name == TCP_ULP && !names_tls(value, size) ? "TCP_ULP" : nullptr;
}

// These two only make a connection start sooner, so a program does not miss them.
bool stays_off(int level, int name) {
  const FallbackPolicy policy = FallbackPolicy::from(settings());
  return level == IPPROTO_TCP && ((name == TCP_DEFER_ACCEPT && !policy.allows_deferred_accept()) ||
                                  (name == TCP_FASTOPEN_CONNECT && !policy.allows_fast_open()));
}

// Gives `otherwise` if the kernel has the socket for good.
template <typename Result, typename Action>
Result ask_socket(int fd, Result otherwise, Action action) {
  return enter(otherwise, [&]() -> Result {
    const Pin file = Descriptors::pin(fd);
    return file.tracked_socket() != nullptr ? action(*file->socket) : otherwise;
  });
}

bool is_receive_timeout(int name) {
  return name == SO_RCVTIMEO_OLD || name == SO_RCVTIMEO_NEW;
}

bool is_timeout(int name) {
  return is_receive_timeout(name) || name == SO_SNDTIMEO_OLD || name == SO_SNDTIMEO_NEW;
}

// A listener's are noted too, since the sockets that it accepts inherit them.
void note_timeout(const Pin& file, int name, const void* value) {
  const bool receives = is_receive_timeout(name);
  timeval span{};
  std::memcpy(&span, value, sizeof span);
  SocketOptions::NegativeTimeouts negative = file->socket->options.inherited().negative_timeouts;
  const bool is_negative = span.tv_sec < 0;
  if (std::exchange(receives ? negative.receive : negative.send, is_negative) != is_negative &&
      !file->socket->options.set_negative_timeouts(negative)) {
    return_to_kernel(file, "a negative SO_RCVTIMEO or SO_SNDTIMEO");
  }
}

// Web servers set these two for each response, so a socket with no stream gets the shortest way.
int set_cork(int fd, int name, const void* value, socklen_t size) {
  if (real::setsockopt(fd, IPPROTO_TCP, name, value, size) != 0) {
    return -1;
  }
  if (Descriptors::provisional_file(fd) != nullptr) {
    return 0;
  }
  return enter_on_this_stack(0, [&] {
    if (const Pin file = Descriptors::pin(fd);
        file && file->socket && file->socket->intercepted()) {
      const bool on = guarded_load(static_cast<const int*>(value)).value_or(0) != 0;
      on_own_stack([&] { file->socket->options.on_cork_set(name, on); });
    }
    return 0;
  });
}

// A socket that has returned to the kernel for good still has its links' bytes to report. Empty
// where the kernel has the answer.
std::optional<int> get_tcp_info(int fd, void* value, socklen_t* size) {
  return enter(std::optional<int>(), [&]() -> std::optional<int> {
    std::array<std::byte, 512> info{};
    const Pin file = Descriptors::pin(fd);
    const auto room = std::span(info).first(std::min<size_t>(*size, info.size()));
    const auto filled =
        file && file->socket ? file->socket->options.get_tcp_info(room) : std::nullopt;
    if (!filled) {
      return std::nullopt;
    }
    *size = static_cast<socklen_t>(*filled);
    return guarded_copy(value, info.data(), *filled) ? 0 : -EFAULT;
  });
}

}  // namespace

IBWSD_HOOK int setsockopt(int fd, int level, int name, const void* value, socklen_t size) noexcept {
  if (!Descriptors::concerns_us(fd)) {
    return real::setsockopt(fd, level, name, value, size);
  }
  if (level == IPPROTO_TCP && (name == TCP_CORK || name == TCP_NODELAY)) {
    return set_cork(fd, name, value, size);
  }
  if (constexpr int kOff = 0;
      stays_off(level, name) && size >= sizeof kOff && is_readable(value, sizeof kOff)) {
    return real::setsockopt(fd, level, name, &kOff, socklen_t{sizeof kOff});
  }
  if (level == IPPROTO_TCP && name == TCP_SAVE_SYN) {
    saved_syn::leave_to_program();
  }
  const char* const kernel_option = needs_the_kernel(level, name, value, size);
  if (kernel_option != nullptr) {
    lose_sight_of(fd, kernel_option);
  }
  // A Socket reads the other options from the kernel when it needs them.
  if (level == SOL_SOCKET ? !is_timeout(name) : level != IPPROTO_TCP || name != TCP_ULP) {
    const auto kernel = [&] { return real::setsockopt.get()(fd, level, name, value, size); };
    if (const std::optional<int> result = ProvisionalSockets::pass_on(fd, kernel)) {
      return with_errno(*result);
    }
  }
  const bool is_linger =
      level == SOL_SOCKET && name == SO_LINGER && int(size) >= int(sizeof(linger));
  const bool done = ask_socket(fd, false, [&](Socket& socket) {
    socket.options.before_set(level, name);
    const auto wanted = is_linger ? guarded_load(static_cast<const linger*>(value)) : std::nullopt;
    return wanted && socket.options.set_lingering(*wanted);
  });
  if (done || real::setsockopt(fd, level, name, value, size) != 0) {
    return done ? 0 : -1;
  }
  // TLS leaves the bytes alone until it has keys, and programs try it on kernels that have none.
  if (level == IPPROTO_TCP && name == TCP_ULP) {
    lose_sight_of(fd, "TCP_ULP, for kernel TLS");
  }
  enter([&] {
    const Pin file = Descriptors::pin(fd);
    if (file && file->socket && level == SOL_SOCKET && is_timeout(name)) {
      note_timeout(file, name, value);
    }
    if (file && file->socket && kernel_option != nullptr) {
      file->socket->options.note_kernel_option(kernel_option);
    }
    while (file.tracked_socket() != nullptr && !file->socket->options.on_set(level, name)) {
      file->socket->options.before_set(level, name);
      real::setsockopt(fd, level, name, value, size);
    }
  });
  return 0;
}

IBWSD_HOOK int getsockopt(int fd, int level, int name, void* value, socklen_t* size) noexcept {
  const auto kernel = [&] { return real::getsockopt(fd, level, name, value, size); };
  if (!Descriptors::concerns_us(fd) || is_null(value) || !is_writable(size, sizeof *size) ||
      int(*size) < 0) {
    return kernel();
  }
  if (level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE) {
    lose_sight_of(fd, "TCP_ZEROCOPY_RECEIVE");
  }
  if (const std::optional<int> result = ProvisionalSockets::pass_on(fd, kernel)) {
    return with_errno(*result);
  }
  if (level == IPPROTO_TCP && name == TCP_INFO) {
    const std::optional<int> result = get_tcp_info(fd, value, size);
    return result ? with_errno(*result) : kernel();
  }
  const auto answer = [&](auto ask) {
    using Answer = std::optional<std::remove_cvref_t<decltype(*ask(std::declval<Socket&>()))>>;
    const Answer ours = ask_socket(fd, Answer(), ask);
    if (!ours) {
      return kernel();
    }
    *size = std::min<socklen_t>(*size, sizeof *ours);
    return guarded_copy(value, &*ours, *size) ? 0 : with_errno(-EFAULT);
  };
  if (level == SOL_SOCKET && name == SO_LINGER) {
    return answer([](Socket& socket) { return std::optional(socket.options.lingering()); });
  }
  return answer([&](Socket& socket) { return socket.options.get(level, name); });
}

}  // namespace ibwsd
