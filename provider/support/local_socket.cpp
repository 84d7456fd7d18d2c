#include "provider/support/local_socket.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "provider/support/linger_limit.hpp"

namespace ibwsd {
namespace {

// The receiver has room for one too many, and so learns of an excess.
constexpr size_t kMostReceived = kMostPassed + 1;

struct Envelope {
  Envelope(void* bytes, size_t size, size_t descriptors)
      : part{bytes, size},
        message{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(descriptors * sizeof(int))} {}

  iovec part;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(kMostReceived * sizeof(int))> control{};
  msghdr message;
};

std::optional<ucred> credentials_of_peer(int line) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? std::optional(peer)
                                                                      : std::nullopt;
}

PrivateFd own_received(int fd) {
  const bool closes_at_once = fcntl(fd, F_GET_SEALS) >= 0 || (fcntl(fd, F_GETFL) & O_PATH) != 0;
  return closes_at_once ? PrivateFd(fd) : PrivateFd::exposed(fd);
}

}  // namespace

LocalName::LocalName(size_t start, std::string_view text)
    : size_(static_cast<socklen_t>(
          offsetof(sockaddr_un, sun_path) + start +
          text.copy(address_.sun_path + start, sizeof address_.sun_path - 1))) {}

PrivateFd LocalName::open(decltype(::connect)* step) const {
  auto line = PrivateFd::exposed(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  return line && step(line.get(), reinterpret_cast<const sockaddr*>(&address_), size_) == 0
             ? std::move(line)
             : PrivateFd();
}

PrivateFd LocalName::bind() const {
  return open(::bind);
}

PrivateFd LocalName::connect() const {
  return open(::connect);
}

PrivateFd accept_local(int listener) {
  return PrivateFd::exposed(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

std::optional<uid_t> user_of_peer(int line) {
  const std::optional<ucred> peer = credentials_of_peer(line);
  return peer ? std::optional(peer->uid) : std::nullopt;
}

std::optional<pid_t> process_of_peer(int line) {
  const std::optional<ucred> peer = credentials_of_peer(line);
  return peer ? std::optional(peer->pid) : std::nullopt;
}

bool send_with_fds(int line, std::span<const std::byte> bytes,
                   std::initializer_list<int> descriptors) {
  Envelope envelope(const_cast<std::byte*>(bytes.data()), bytes.size(), descriptors.size());
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  *header = {envelope.message.msg_controllen, SOL_SOCKET, SCM_RIGHTS};
  std::ranges::copy(descriptors, reinterpret_cast<int*>(CMSG_DATA(header)));
  return sendmsg(line, &envelope.message, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

FdMessage receive_with_fds(int line, std::span<std::byte> into) {
  Envelope envelope(into.data(), into.size(), kMostReceived);
  FdMessage received;
  // A peek opens copies of the descriptors. The read then closes the message's own, and so makes a
  // last close only of those for which the envelope or the process has had no room.
  received.size = recvmsg(line, &envelope.message, MSG_PEEK | MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (received.size < 0) {
    return received;
  }
  std::optional<LingerLimit> limit;
  if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    limit.emplace();
  }
  // A reset that has come since is reported once, ahead of the message.
  if (recv(line, nullptr, 0, MSG_DONTWAIT) < 0 && errno == ECONNRESET) {
    recv(line, nullptr, 0, MSG_DONTWAIT);
  }
  limit.reset();
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    return received;
  }
  for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
    received.descriptors.push_back(own_received(fd));
  }
  return received;
}

PeekedMessage peek_message(int line, std::span<std::byte> into) {
  iovec part{into.data(), into.size()};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  const ssize_t size = recvmsg(line, &message, MSG_PEEK | MSG_DONTWAIT);
  return {size, size >= 0 && (message.msg_flags & MSG_CTRUNC) != 0};
}

ssize_t receive_without_fds(int line, std::span<std::byte> into) {
  const PeekedMessage next = peek_message(line, into);
  return next.size <= 0 || next.has_descriptors ? std::min<ssize_t>(next.size, 0)
                                                : recv(line, into.data(), next.size, MSG_DONTWAIT);
}

}  // namespace ibwsd
