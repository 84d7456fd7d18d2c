#include "tools/sim/manager/server.hpp"

#include <poll.h>
#include <sys/random.h>
#include <sys/un.h>

#include <algorithm>

namespace ibwsd::sim {
namespace {

// Empty on failure.
std::string random_word() {
  std::array<uint8_t, 20> bytes{};
  if (getrandom(bytes.data(), bytes.size(), 0) != std::ssize(bytes)) return {};
  std::string word;
  for (const uint8_t byte : bytes) word += static_cast<char>('a' + byte % 26);
  return word;
}

}  // namespace

Server::~Server() {
  if (bound_) unlink(path_.c_str());
}

int Server::listen() {
  key_ = random_word();
  if (key_.empty()) return errno;
  sockaddr_un name{.sun_family = AF_UNIX};
  const std::string file = "/ibwsd-sim-" + random_word();
  const char* directory = std::getenv("TMPDIR");
  path_ = (directory != nullptr && *directory == '/' ? directory : "/tmp") + file;
  if (path_.size() + kIbacmSuffix.size() >= sizeof name.sun_path) path_ = "/tmp" + file;
  path_.copy(name.sun_path, path_.size());

  listener_.reset(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  bound_ = listener_ && bind(listener_.get(), reinterpret_cast<sockaddr*>(&name), sizeof name) == 0;
  if (!bound_ || chmod(path_.c_str(), 0666) != 0 || ::listen(listener_.get(), SOMAXCONN) != 0) {
    return errno;
  }
  spare_.reset(fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0));
  listener_watch_.emplace(loop_, listener_.get(), [this] { accept_client(); });
  return 0;
}

void Server::accept_client() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (socket) {
    const int fd = socket.get();
    clients_.try_emplace(fd, loop_, std::move(socket), [this, fd] { serve(fd); });
  } else if (errno == EMFILE) {
    // Turn the client away, or it would wait while this loop spins.
    spare_.reset();
    Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)).reset();
    spare_.reset(fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0));
  }
}

void Server::serve(int fd) {
  Request request;
  Descriptor attachment;
  const int error = receive_packet(fd, std::as_writable_bytes(std::span(&request, 1)), attachment);
  if (error == EAGAIN) return;
  if (error != 0) return drop(fd);

  // A test that has waited for a process must not find its QPs in the status.
  if (request.operation == Operation::kStatus) drop_dead_clients();
  const auto found = clients_.find(fd);
  if (found == clients_.end()) return;
  Client& client = found->second;
  const Manager::Response response =
      client.process == 0 ? join(client, request)
                          : manager_.handle(client.process, request, std::move(attachment));
  const int failure =
      send_packet(fd, std::as_bytes(std::span(&response.reply, 1)), response.attachment);
  if (failure != 0 || client.process == 0) drop(fd);
}

Manager::Response Server::join(Client& client, const Request& request) {
  if (request.operation != Operation::kJoin ||
      !std::ranges::equal(request.payload.bytes(), std::as_bytes(std::span(key_)))) {
    return {{.error = EACCES}};
  }
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(client.socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  Manager::Response response = manager_.admit(peer.pid);
  client.process = response.reply.handle;
  return response;
}

void Server::drop(int fd) {
  if (const uint32_t process = clients_.at(fd).process; process != 0) manager_.dismiss(process);
  clients_.erase(fd);
}

void Server::drop_dead_clients() {
  for (auto next = clients_.begin(); next != clients_.end();) {
    pollfd state{.fd = next++->first};
    if (poll(&state, 1, 0) > 0) drop(state.fd);
  }
}

}  // namespace ibwsd::sim
