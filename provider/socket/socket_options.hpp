#pragma once

#include <sys/socket.h>

#include <optional>
#include <span>

#include "provider/socket/socket_lock.hpp"
#include "provider/support/clock.hpp"

namespace ibwsd {

// The socket options that the kernel cannot serve alone while a link carries the stream.
class SocketOptions {
 public:
  // A negative time-out means not to wait at all, but the kernel reports it as none.
  struct NegativeTimeouts {
    bool receive = false;
    bool send = false;
  };
  // What a listener passes on to the sockets that it accepts, beside the kernel's own options.
  struct Inherited {
    NegativeTimeouts negative_timeouts;
    const char* kernel_option = nullptr;  // The name of one that only the kernel can serve.
  };
  // Those that a blocking call obeys.
  struct ForWaits {
    std::optional<Duration> receive_timeout;
    std::optional<Duration> send_timeout;
    size_t low_water = 1;
  };

  explicit SocketOptions(Socket& socket) : socket_(socket) {}

  // Empty where the kernel has the answer.
  std::optional<int> get(int level, int name);
  // Call the second when the kernel has accepted the option. It gives false if another holder has
  // taken the socket in between, and may have put the former value back.
  void before_set(int level, int name);
  bool on_set(int level, int name);
  // The same for TCP_CORK or TCP_NODELAY, on a socket that is intercepted.
  void on_cork_set(int name, bool on);
  // Fills in TCP_INFO, and gives its size. Empty where the kernel has the answer.
  std::optional<size_t> get_tcp_info(std::span<std::byte> into);
  // SO_LINGER never passes through the kernel, which may have the library's. The second gives false
  // if this process has no hold on the socket.
  linger lingering();
  bool set_lingering(const linger& value);
  Inherited inherited();
  void note_kernel_option(const char* name);
  // False if other processes hold the socket, which cannot find out.
  bool set_negative_timeouts(NegativeTimeouts negative);
  // What TCP_INQ adds to the result of a read. Empty if that option is off.
  std::optional<int> unread_to_report();

  const ForWaits& for_waits() SOCKET_LOCKED;
  // They are known to have no time-out and no low-water mark.
  bool reads_are_simple() const SOCKET_LOCKED { return reads_are_simple_; }
  // Each is read from the kernel again when it is next needed.
  void forget() SOCKET_LOCKED;

 private:
  std::optional<int> take_error();
  std::optional<int> take_error_of_stream() SOCKET_LOCKED;
  void follow(int level, int name) SOCKET_LOCKED;

  Socket& socket_;
  bool reads_are_simple_ SOCKET_GUARDED = false;
  Inherited inherited_ SOCKET_GUARDED;
  std::optional<bool> reports_unread_ SOCKET_GUARDED;  // TCP_INQ.
  std::optional<ForWaits> for_waits_ SOCKET_GUARDED;
};

}  // namespace ibwsd
