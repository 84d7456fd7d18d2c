#include "preload/inherited_sockets.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <netinet/in.h>
#include <climits>
#include <map>
#include <unordered_map>

namespace ibwsd {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local int highest_copy_in_child = -1;

// glibc's record of a file action, which has had this layout since its first release. A kind that
// is not listed here is taken to do anything.
struct FileAction {
  enum Kind : int { kClose, kDup2, kOpen, kChdir, kFchdir, kCloseFrom, kSetForeground };
  struct Arguments {
    int fd;
    int copy;
    std::array<uint64_t, 2> rest;
  };
  Kind kind;
  Arguments arguments;
};

std::span<const FileAction> listed_in(const posix_spawn_file_actions_t* actions) {
  return actions != nullptr
             ? std::span(reinterpret_cast<const FileAction*>(actions->__actions), actions->__used)
             : std::span<const FileAction>();
}

bool is_inheritable(int fd) {
  return fcntl(fd, F_GETFD) == 0;
}

// Gives each socket one entry, however many descriptors it has.
class Collector {
 public:
  explicit Collector(Inheritance& inheritance) : sockets_(inheritance.sockets) {}

  void add(int own_fd, int fd_in_program) {
    if (Pin file = Descriptors::pin(own_fd); file.tracked_socket() != nullptr) {
      const auto [place, is_new] = places_.try_emplace(&*file, sockets_.size());
      if (is_new) {
        sockets_.push_back({std::move(file)});
      }
      InheritedSocket& socket = sockets_[place->second];
      socket.descriptors.push_back(fd_in_program);
      socket.renumbered = socket.renumbered || fd_in_program != own_fd || own_fd <= STDERR_FILENO;
    }
  }

 private:
  std::vector<InheritedSocket>& sockets_;
  std::unordered_map<const OpenFile*, size_t> places_;
};

}  // namespace

Inheritance find_inheritance(const posix_spawn_file_actions_t* actions) {
  constexpr int kNoSocket = -1;
  Inheritance inheritance;
  std::map<int, int> changed;  // A number in the child, and the descriptor here that it copies.
  int closed_from = INT_MAX;
  for (const auto& [kind, arguments] : listed_in(actions)) {
    int touched = arguments.fd;
    if (kind == FileAction::kDup2) {
      const auto source = changed.find(arguments.fd);
      changed[touched = arguments.copy] = source != changed.end() ? source->second : arguments.fd;
    } else if (kind == FileAction::kClose || kind == FileAction::kOpen) {
      changed[arguments.fd] = kNoSocket;
    } else if (kind == FileAction::kCloseFrom) {
      changed.erase(changed.lower_bound(arguments.fd), changed.end());
      closed_from = std::min(closed_from, arguments.fd);
      touched = INT_MAX;
    } else {
      inheritance.changes_directory = true;
      touched = kind <= FileAction::kSetForeground ? 0 : INT_MAX;
    }
    inheritance.highest_touched = std::max(inheritance.highest_touched, touched);
  }
  Collector collector(inheritance);
  for (const auto& [fd, source] : changed) {
    collector.add(source, fd);
  }
  for (const int fd : Descriptors::of_tracked_sockets()) {
    if (fd < closed_from && !changed.contains(fd) && is_inheritable(fd)) {
      collector.add(fd, fd);
    }
  }
  return inheritance;
}

void forget_copies_in_child() {
  highest_copy_in_child = -1;
  this_thread.changed_by_child = 0;
}

void note_copy_in_child(int fd) {
  highest_copy_in_child = std::max(highest_copy_in_child, fd);
}

std::vector<DescriptorInChild> find_sockets_in_child() {
  std::vector<DescriptorInChild> found;
  const auto look_at = [&](int fd) {
    if (struct stat status{}; is_inheritable(fd) &&
                              socket_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP &&
                              fstat(fd, &status) == 0) {
      found.push_back({fd, status.st_ino});
    }
  };
  for (int fd = 0; fd <= highest_copy_in_child; ++fd) {
    look_at(fd);
  }
  for (const int fd : Descriptors::of_tracked_sockets()) {
    if (fd > highest_copy_in_child) {
      look_at(fd);
    }
  }
  return found;
}

Inheritance find_inheritance(std::span<const DescriptorInChild> descriptors) {
  std::unordered_map<uint64_t, int> by_inode;
  for (const int fd : Descriptors::of_tracked_sockets()) {
    if (const Pin file = Descriptors::pin(fd); file && file->socket) {
      const SocketLock lock(*file->socket);
      by_inode.emplace(file->socket->anchor.inode(), fd);
    }
  }
  Inheritance inheritance;
  Collector collector(inheritance);
  for (const auto& [fd, inode] : descriptors) {
    if (const auto own = by_inode.find(inode); own != by_inode.end()) {
      collector.add(own->second, fd);
    }
  }
  return inheritance;
}

}  // namespace ibwsd
