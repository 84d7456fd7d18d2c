#include "tools/sim/common/protocol.hpp"

namespace ibwsd::sim {
namespace {

struct Envelope {
  Envelope(void* data, size_t size) : part{data, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

int send_packet(int socket, std::span<const std::byte> packet, int attachment) {
  Envelope envelope(const_cast<std::byte*>(packet.data()), packet.size());
  if (attachment >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof attachment);
    std::memcpy(CMSG_DATA(rights), &attachment, sizeof attachment);
  } else {
    envelope.header.msg_controllen = 0;
  }
  while (libc::sendmsg(socket, &envelope.header, MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return errno == EPIPE ? ENODEV : errno;
  }
  return 0;
}

int receive_packet(int socket, std::span<std::byte> packet, Descriptor& attachment) {
  Envelope envelope(packet.data(), packet.size());
  ssize_t received = 0;
  while ((received = libc::recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno != EINTR) return errno == ECONNRESET ? ENODEV : errno;
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    attachment.reset(fd);
  }
  return static_cast<size_t>(received) == packet.size() ? 0 : ENODEV;
}

}  // namespace ibwsd::sim
