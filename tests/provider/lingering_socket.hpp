#pragma once

#include <gtest/gtest.h>
#include <netinet/in.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "provider/support/unique_fd.hpp"

namespace ibwsd {

// A socket whose last close would wait for longer than a test may take: its peer reads nothing.
class LingeringSocket {
 public:
  LingeringSocket() {
    // The library's process always has a second thread, for which glibc installs its handler.
    std::thread([] {}).join();
    const UniqueFd acceptor(socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in own{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* address = reinterpret_cast<sockaddr*>(&own);
    socklen_t size = sizeof own;
    EXPECT_TRUE(bind(acceptor.get(), address, size) == 0 && listen(acceptor.get(), 1) == 0 &&
                getsockname(acceptor.get(), address, &size) == 0 &&
                connect(sender_.get(), address, size) == 0);
    reader_.reset(accept(acceptor.get(), nullptr, nullptr));
    while (send(sender_.get(), bytes_.data(), bytes_.size(), MSG_DONTWAIT) > 0) {
    }
    const linger hour{.l_onoff = 1, .l_linger = 3600};
    EXPECT_EQ(setsockopt(sender_.get(), SOL_SOCKET, SO_LINGER, &hour, sizeof hour), 0);
  }

  // Sends it with one byte, after so many harmless descriptors. The message then has the last copy.
  bool pass(int line, char byte = 1, size_t after = 0, int flags = 0) {
    std::vector<int> descriptors(after, STDERR_FILENO);
    descriptors.push_back(sender_.get());
    const size_t size = descriptors.size() * sizeof(int);
    std::vector<std::byte> control(CMSG_SPACE(size));
    iovec part{&byte, 1};
    const msghdr message{.msg_iov = &part,
                         .msg_iovlen = 1,
                         .msg_control = control.data(),
                         .msg_controllen = control.size()};
    auto* header = reinterpret_cast<cmsghdr*>(control.data());
    *header = {CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
    std::ranges::copy(descriptors, reinterpret_cast<int*>(CMSG_DATA(header)));
    const bool sent = sendmsg(line, &message, flags) == 1;
    if (!sent) {
      reader_.reset();
    }
    sender_.reset();
    return sent;
  }

  // The stream ends only once the socket has been closed.
  void expect_closed() {
    ssize_t size = 0;
    do {
      size = recv(reader_.get(), bytes_.data(), bytes_.size(), 0);
    } while (size > 0);
    EXPECT_EQ(size, 0);
  }

 private:
  std::vector<char> bytes_ = std::vector<char>(1 << 20);
  UniqueFd sender_{socket(AF_INET, SOCK_STREAM, 0)};
  UniqueFd
      reader_;  // It is closed first, which ends the lingering of a socket that was not passed.
};

}  // namespace ibwsd
