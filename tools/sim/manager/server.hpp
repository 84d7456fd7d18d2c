#pragma once

#include <string>

#include "tools/sim/manager/manager.hpp"

namespace ibwsd::sim {

// The manager's socket. It has a name in the file system, rather than an abstract one, so that
// processes in any network namespace reach it.
class Server {
 public:
  Server(EventLoop& loop, Manager& manager) : loop_(loop), manager_(manager) {}
  Server(const Server&) = delete;
  ~Server();

  // Returns an errno value, or zero.
  int listen();
  const std::string& path() const { return path_; }
  // The value for kFabricVariable.
  std::string address() const { return key_ + ':' + path_; }

 private:
  struct Client {
    Client(EventLoop& loop, Descriptor accepted, std::function<void()> on_readable)
        : socket(std::move(accepted)), watch(loop, socket.get(), std::move(on_readable)) {}

    Descriptor socket;
    ReadWatch watch;
    uint32_t process = 0;
  };

  void accept_client();
  void serve(int fd);
  Manager::Response join(Client& client, const Request& request);
  void drop(int fd);
  void drop_dead_clients();

  EventLoop& loop_;
  Manager& manager_;
  std::string key_;
  std::string path_;
  bool bound_ = false;
  Descriptor listener_;
  std::optional<ReadWatch> listener_watch_;
  Descriptor spare_;
  std::map<int, Client> clients_;
};

}  // namespace ibwsd::sim
