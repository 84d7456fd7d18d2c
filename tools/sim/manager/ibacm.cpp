#include "tools/sim/manager/ibacm.hpp"

#include <sys/un.h>

#include <array>

namespace ibwsd::sim {

Ibacm::~Ibacm() {
  if (!bound_path_.empty()) unlink(bound_path_.c_str());
}

int Ibacm::listen(const std::string& path) {
  sockaddr_un name{.sun_family = AF_UNIX};
  if (path.size() >= sizeof name.sun_path) return ENAMETOOLONG;
  path.copy(name.sun_path, path.size());
  listener_.reset(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener_ || bind(listener_.get(), reinterpret_cast<sockaddr*>(&name), sizeof name) != 0) {
    return errno;
  }
  bound_path_ = path;
  if (chmod(path.c_str(), 0666) != 0 || ::listen(listener_.get(), SOMAXCONN) != 0) return errno;
  listener_watch_.emplace(loop_, listener_.get(), [this] { accept_client(); });
  return 0;
}

void Ibacm::accept_client() {
  const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC);
  if (fd < 0) return;
  ++connections_;
  Client& client = clients_[fd];
  client.socket.reset(fd);
  client.watch.emplace(loop_, fd, [this, fd] { discard_input(fd); });
}

void Ibacm::discard_input(int fd) {
  std::array<std::byte, 1024> ignored{};
  const ssize_t size = read(fd, ignored.data(), ignored.size());
  if (size == 0 || (size < 0 && errno != EAGAIN)) clients_.erase(fd);
}

}  // namespace ibwsd::sim
