#include "preload/inherited_sockets.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <netinet/in.h>
#include <climits>
#include <map>

#include "preload/dormant_sockets.hpp"

namespace ibwsd {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local int highest_copy_in_child = -1;
[[gnu::tls_model("initial-exec")]] constinit thread_local uint64_t changes_before_child = 0;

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

// The same for a descriptor that was as the table has it when its count of changes was `changes`.
// A standard descriptor's socket leaves its link for the new program, so there a guess will not do.
bool is_inheritable(int fd, uint64_t changes) {
  if (Descriptors::is_known_inheritable(fd)) {
    return true;
  }
  const bool is_so = is_inheritable(fd);
  if (is_so && fd > STDERR_FILENO) {
    Descriptors::note_inheritable(fd, changes);
  }
  return is_so;
}

void add_pinned(Inheritance& inheritance, Pin file, int own_fd, int fd_in_program) {
  if (file.tracked_socket() == nullptr) {
    return;
  }
  const auto [place, is_new] = inheritance.places.try_emplace(&*file, inheritance.sockets.size());
  if (is_new) {
    inheritance.sockets.push_back(
        {std::move(file), std::pmr::vector<int>(inheritance.memory.get())});
  }
  InheritedSocket& socket = inheritance.sockets[place->second];
  socket.descriptors.push_back(fd_in_program);
  socket.renumbered = socket.renumbered || fd_in_program != own_fd || own_fd <= STDERR_FILENO;
}

// These two give 0 if the descriptor names no such socket.
uint64_t inode_if_dormant(int fd) {
  uint64_t inode = 0;
  DormantSockets::with_record(fd, [&](const OwnerRecord& record) {
    inode = record.identity().inode;
    return true;
  });
  return inode;
}

uint64_t inode_in_table(int fd) {
  if (const uint64_t inode = inode_if_dormant(fd); inode != 0) {
    return inode;
  }
  const Pin file = Descriptors::pin(fd);
  if (file && file->socket && file->inode == 0) {
    const SocketLock lock(*file->socket);
    file->inode = file->socket->anchor.inode();
  }
  return file ? file->inode.load() : 0;
}

uint64_t inode_if_inheritable(int fd) {
  return is_inheritable(fd) ? inode_in_kernel(fd) : 0;
}

// The parent's other threads may have given the number to a new socket since the vfork. A dormant
// socket has had its number since the program began.
uint64_t inode_if_inheritable_in_child(int fd) {
  const uint64_t inode = Descriptors::has_child_changed(fd) ? 0
                         : Descriptors::is_dormant(fd)
                             ? inode_if_dormant(fd)
                             : Descriptors::inode_since(fd, changes_before_child);
  if (inode == 0) {
    return inode_if_inheritable(fd);
  }
  return is_inheritable(fd, changes_before_child) ? inode : 0;
}

}  // namespace

uint64_t inode_in_kernel(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

bool is_tracked(uint64_t inode) {
  return std::ranges::any_of(Descriptors::of_tracked_sockets(),
                             [&](int fd) { return inode_in_table(fd) == inode; });
}

void Inheritance::add(int own_fd, int fd_in_program) {
  if (own_fd == fd_in_program && Descriptors::is_dormant(own_fd)) {
    dormant.push_back(own_fd);
  } else {
    add_pinned(*this, Descriptors::pin(own_fd), own_fd, fd_in_program);
  }
}

void Inheritance::adopt_dormant() {
  for (const int fd : std::exchange(dormant, {})) {
    add_pinned(*this, Descriptors::pin(fd), fd, fd);
  }
}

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
  for (const auto& [fd, source] : changed) {
    inheritance.add(source, fd);
  }
  const uint64_t changes = Descriptors::changes();
  for (const int fd : Descriptors::of_tracked_sockets()) {
    if (fd < closed_from && !changed.contains(fd) && is_inheritable(fd, changes)) {
      inheritance.add(fd, fd);
    }
  }
  return inheritance;
}

void forget_copies_in_child() {
  highest_copy_in_child = -1;
  changes_before_child = Descriptors::changes();
  this_thread.changed_by_child = 0;
}

void note_copy_in_child(int fd) {
  highest_copy_in_child = std::max(highest_copy_in_child, fd);
}

std::vector<DescriptorInChild> find_sockets_in_child() {
  const std::vector<int> tracked = Descriptors::of_tracked_sockets();
  std::vector<DescriptorInChild> found;
  found.reserve(tracked.size());
  const auto look_at = [&](int fd, auto inode_of) {
    if (const uint64_t inode = inode_of(fd); inode != 0) {
      found.push_back({fd, inode});
    }
  };
  for (int fd = 0; fd <= highest_copy_in_child; ++fd) {
    if (socket_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP) {
      look_at(fd, inode_if_inheritable);
    }
  }
  for (const int fd : tracked) {
    if (fd > highest_copy_in_child) {
      look_at(fd, inode_if_inheritable_in_child);
    }
  }
  return found;
}

Inheritance find_inheritance(std::span<const DescriptorInChild> descriptors) {
  Inheritance inheritance;
  std::unordered_multimap<uint64_t, int> renumbered;
  for (const auto& [fd, inode] : descriptors) {
    if (inode_in_table(fd) == inode) {
      inheritance.add(fd, fd);
    } else {
      renumbered.emplace(inode, fd);
    }
  }
  for (const int own :
       renumbered.empty() ? std::vector<int>() : Descriptors::of_tracked_sockets()) {
    const uint64_t inode = inode_in_table(own);
    while (const auto copy = renumbered.extract(inode)) {
      inheritance.add(own, copy.mapped());
    }
  }
  return inheritance;
}

}  // namespace ibwsd
