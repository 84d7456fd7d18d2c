#include "provider/transport/shm/directory_socket.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>

#include "provider/support/linger_limit.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/proc_files.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {
namespace {

constexpr std::string_view kFilePrefix = "shm-";
constexpr int kCallersBacklog = 128;

std::string path_of_descriptor(int fd) {
  return concat("/proc/self/fd/", fd);
}

// It is short enough for a socket's address, however long the directory's own path is.
std::string path_of_name(uint32_t name) {
  return concat(path_of_descriptor(runtime_directory::shared_fd()), "/", kFilePrefix, name);
}

struct SocketFile {
  std::string path() const { return path_of_descriptor(fd.get()); }

  PrivateFd fd;
  uint32_t inode = 0;
};

Result<SocketFile> open_socket_file(uint32_t name) {
  PrivateFd fd(open(path_of_name(name).c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  struct stat facts {};
  if (!fd || fstat(fd.get(), &facts) != 0) {
    return system_error("opening a socket in the runtime directory", errno);
  }
  if (!S_ISSOCK(facts.st_mode)) {
    return make_error(ENOTSOCK, "a socket in the runtime directory has been replaced");
  }
  return SocketFile{std::move(fd), static_cast<uint32_t>(facts.st_ino)};
}

// Without one, any container could stall the thread by passing it a socket that lingers.
Status require_linger_timer() {
  return LingerTimer::serves_this_thread()
             ? Status()
             : make_error(EAGAIN,
                          "the runtime directory needs a timer, which this process cannot make; "
                          "see ulimit -i");
}

}  // namespace

Result<std::unique_ptr<DirectorySocket>> DirectorySocket::open(EventLoop& loop,
                                                               const OnCaller& on_caller) {
  constexpr int kMostTries = 16;
  IBWSD_TRY(require_linger_timer());
  remove_leftovers();
  int error = EADDRINUSE;
  for (int tries = 0; tries < kMostTries && error == EADDRINUSE; ++tries) {
    const Token token = IBWSD_TRY(random_token());
    const uint32_t name =
        1 + std::bit_cast<std::array<uint32_t, 4>>(token)[0] % (DirectoryAddress::kNames - 1);
    auto made = std::make_unique<DirectorySocket>(name);
    if (PrivateFd socket = LocalName::path(path_of_name(name)).bind()) {
      IBWSD_TRY(made->listen(loop, std::move(socket), on_caller));
      return made;
    }
    error = errno;
  }
  return system_error("making a socket in the runtime directory", error);
}

// The name is held before the file is made, so that it is never taken for a leftover.
DirectorySocket::DirectorySocket(uint32_t name) : address_{.name = name} {
  directory_locks::hold_name(name);
}

DirectorySocket::~DirectorySocket() {
  close();
  directory_locks::release_name(address_.name);
}

void DirectorySocket::close() {
  if (socket_ && is_reachable()) {
    unlink(path_of_name(address_.name).c_str());
  }
  watch_.reset();
  socket_ = {};
}

Status DirectorySocket::listen(EventLoop& loop, PrivateFd socket, const OnCaller& on_caller) {
  const int listener = socket.get();
  const SocketFile file = IBWSD_TRY(open_socket_file(address_.name));
  // Only a call shows that the file is still this socket's.
  const PrivateFd own_call = ::listen(listener, kCallersBacklog) == 0
                                 ? LocalName::path(file.path()).connect()
                                 : PrivateFd();
  if (!own_call || process_of_peer(own_call.get()) != getpid() || !accept_local(listener)) {
    return make_error(ENOTSOCK, "this process cannot reach its socket in the runtime directory");
  }
  if (fchmodat(AT_FDCWD, file.path().c_str(), DEFFILEMODE, 0) != 0) {
    return system_error("opening a socket in the runtime directory to other users", errno);
  }
  address_.inode = file.inode;
  // A caller that comes meanwhile raises a new edge, so a flood of them cannot hold the thread.
  const auto admit = [listener, on_caller] {
    for (int count = 0; count <= kCallersBacklog; ++count) {
      PrivateFd line = accept_local(listener);
      if (!line) {
        return;
      }
      on_caller(std::move(line));
    }
  };
  auto watch = IBWSD_TRY(EventLoop::Watch::start(loop, listener, EPOLLIN | EPOLLET, admit));
  socket_ = std::move(socket);
  watch_ = std::move(watch);
  return {};
}

bool DirectorySocket::is_reachable() const {
  const auto file = open_socket_file(address_.name);
  return file && file->inode == address_.inode;
}

Result<PrivateFd> DirectorySocket::call(const DirectoryAddress& address) {
  IBWSD_TRY(require_linger_timer());
  const SocketFile file = IBWSD_TRY(open_socket_file(address.name));
  if (file.inode != address.inode) {
    return make_error(ENOTSOCK, "the client's socket in the runtime directory has been replaced");
  }
  PrivateFd line = LocalName::path(file.path()).connect();
  return line ? Result<PrivateFd>(std::move(line))
              : system_error("calling the client's socket in the runtime directory", errno);
}

void DirectorySocket::remove_leftovers() {
  const std::string directory = path_of_descriptor(runtime_directory::shared_fd());
  for (const int name : numbered_entries(directory.c_str(), kFilePrefix)) {
    if (name > 0 && !directory_locks::is_name_held(name)) {
      unlink(path_of_name(name).c_str());
    }
  }
}

}  // namespace ibwsd
