#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "provider/support/private_fd.hpp"

// Unix packet sockets between the library's processes. No socket that a peer passes holds a call
// up.
namespace ibwsd {

// The address of such a socket.
class LocalName {
 public:
  // It belongs to the network namespace, and goes with its holder.
  static LocalName abstract(std::string_view name) { return {1, name}; }
  static LocalName path(std::string_view path) { return {0, path}; }

  // Both give a new socket, or none.
  PrivateFd bind() const;
  PrivateFd connect() const;

 private:
  LocalName(size_t start, std::string_view text);
  PrivateFd open(decltype(::connect)* step) const;

  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_;
};

PrivateFd accept_local(int listener);
// The peer's user when the connection was made.
std::optional<uid_t> user_of_peer(int line);
// It is 0 for a process outside this PID namespace.
std::optional<pid_t> process_of_peer(int line);

inline constexpr size_t kMostPassed = 2;

struct FdMessage {
  ssize_t size = 0;  // As recvmsg gives it.
  // Up to one more than kMostPassed. All are exposed but memory files and O_PATH descriptors.
  std::vector<PrivateFd> descriptors;
};

bool send_with_fds(int line, std::span<const std::byte> bytes,
                   std::initializer_list<int> descriptors);
FdMessage receive_with_fds(int line, std::span<std::byte> into);

struct PeekedMessage {
  ssize_t size = 0;  // As recvmsg gives it.
  bool has_descriptors = false;
};

// The message stays queued, and none of its descriptors is opened or closed.
PeekedMessage peek_message(int line, std::span<std::byte> into);
// As recv, but descriptors count as the end of the stream: to read them would close them.
ssize_t receive_without_fds(int line, std::span<std::byte> into);

}  // namespace ibwsd
