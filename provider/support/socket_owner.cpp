#include "provider/support/socket_owner.hpp"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "provider/support/log.hpp"

namespace ibwsd {

PrivateFd make_ownership_fd(int socket) {
  struct stat status {};
  return fstat(socket, &status) == 0 && status.st_uid != geteuid()
             ? PrivateFd(open(concat("/proc/self/fd/", socket).c_str(), O_PATH | O_CLOEXEC))
             : PrivateFd();
}

bool holds_socket(uid_t user, const PrivateFd& ownership_fd, const Ends& ends) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
            {.sdiag_family = static_cast<uint8_t>(ends.local.family),
             .sdiag_protocol = IPPROTO_TCP,
             .id = {.idiag_sport = htons(ends.local.port),
                    .idiag_dport = htons(ends.peer.port),
                    .idiag_if = ends.local.scope,
                    .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  std::memcpy(request.body.id.idiag_src, ends.local.address.data(), ends.local.address.size());
  std::memcpy(request.body.id.idiag_dst, ends.peer.address.data(), ends.peer.address.size());

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const PrivateFd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const bool answered = send(kernel.get(), &request, sizeof request, 0) > 0 &&
                        recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT) == sizeof answer &&
                        answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // For a connection that is not there, the kernel gives the listener.
  if (!answered || answer.body.id.idiag_dport != request.body.id.idiag_dport) {
    return false;
  }
  struct stat shown {};
  struct stat any_socket {};
  return answer.body.idiag_uid == user ||
         (fstat(ownership_fd.get(), &shown) == 0 && fstat(kernel.get(), &any_socket) == 0 &&
          shown.st_dev == any_socket.st_dev && shown.st_ino == answer.body.idiag_inode);
}

}  // namespace ibwsd
