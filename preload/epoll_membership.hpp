#pragma once

#include <memory>
#include <vector>

#include "provider/support/private_fd.hpp"

namespace ibwsd {

class Socket;
class EpollSet;

// A descriptor number that the library is told to forget.
enum class Number {
  kClosing,  // It still names the file.
  kClosed,   // It was closed past the hooks, and may name anything.
};

// The epoll sets that one socket has been added to. Under the descriptor table's lock.
//
// An epoll entry outlasts the descriptor that it was added by, if the socket does. But the kernel
// can be told of an entry only through a descriptor, and each move needs that. So a private
// duplicate takes the place of the closed one.
class EpollMembership {
 public:
  void add(std::weak_ptr<EpollSet> set);
  // The program's descriptor `fd` goes, and the socket stays. `source` is an open descriptor of
  // the socket, or -1. False if the socket must return to the kernel for its entries to be right.
  [[nodiscard]] bool outlive(int fd, Number number, int source, const Socket& socket);
  // The program's descriptors, of which `source` is one, now name a relay's socket.
  void follow_substitute(int source, const Socket& socket);
  void clear();

 private:
  struct Duplicate {
    int replaces;
    PrivateFd fd;
  };

  int duplicate_for(int fd, int source);

  std::vector<std::weak_ptr<EpollSet>> sets_;
  std::vector<Duplicate> duplicates_;
};

}  // namespace ibwsd
