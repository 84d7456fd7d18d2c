#include "tests/differential/moves.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstdio>

#include "tests/differential/report.hpp"

namespace differential {
namespace {

bool byte_skips_kernel(End& from, End& to) {
  const uint64_t before = bytes_through_kernel(to.fd());
  if (send_all(from, {.size = 1}).result != 1 || receive_all(to, {.size = 1}).result != 1) {
    fail("a byte was lost during set-up");
  }
  return bytes_through_kernel(to.fd()) == before;
}

}  // namespace

void await_success(pid_t child, const char* name) {
  int status = 0;
  must(waitpid(child, &status, 0), "waitpid");
  if (status != 0) {
    fail(name, " ended with wait status ", status);
  }
}

Outcome in_child(End& end, bool closes, const std::function<Outcome(End&)>& call) {
  static void* const page =
      mmap(nullptr, sizeof(ChildReport), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  must(page != MAP_FAILED ? 0 : -1, "mmap");
  auto& report = *static_cast<ChildReport*>(page);

  const pid_t child = must(fork(), "fork");
  if (child == 0) {
    report = {call(end), end.sent, end.received};
    for (const int fd : closes ? end.descriptors : std::vector<int>()) {
      must(close(fd), "close");
    }
    _exit(0);
  }
  await_success(child, "the child");
  return report.apply_to(end);
}

void daemonise() {
  const pid_t parent = getpid();
  if (must(fork(), "fork") != 0) {
    _exit(0);
  }
  // Until then the parent holds the sockets too, and closing one would have no effect.
  if (!eventually([&] { return getppid() != parent; })) {
    fail("the parent did not exit");
  }
}

void open_with_stdio(const End& end) {
  FILE* stream = fdopen(must(fcntl(end.fd(), F_DUPFD_CLOEXEC, 0), "F_DUPFD"), "r+");
  must(stream != nullptr ? fclose(stream) : -1, "fdopen and fclose");
}

int pass_over_unix_socket(const End& end) {
  std::array<int, 2> channel{};
  must(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, channel.data()), "socketpair");
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_control = control.data(), .msg_controllen = control.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  int fd = end.fd();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  must(sendmsg(channel[0], &message, 0), "sending a descriptor");
  must(recvmsg(channel[1], &message, MSG_CMSG_CLOEXEC), "receiving a descriptor");
  std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  close(channel[0]);
  close(channel[1]);
  return fd;
}

void set_cable(int port, bool plugged) {
  const std::array<const char*, 6> words{IBWSD_SIM_PROGRAM, "port", "a", port == 1 ? "1" : "2",
                                         plugged ? "up" : "down"};
  pid_t child = 0;
  errno =
      posix_spawn(&child, words[0], nullptr, nullptr, const_cast<char**>(words.data()), environ);
  must(-errno, "starting ibwsd-sim");
  await_success(child, "ibwsd-sim port");
}

void await_offload(Pair& pair) {
  const auto offloaded = [&] {
    const bool forth = byte_skips_kernel(pair[0], pair[1]);
    return byte_skips_kernel(pair[1], pair[0]) && forth;
  };
  if (!eventually(offloaded)) {
    fail("the connection did not leave the kernel");
  }
}

}  // namespace differential
