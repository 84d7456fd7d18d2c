#pragma once

#include <map>
#include <optional>
#include <string>

#include "tools/sim/common/descriptor.hpp"
#include "tools/sim/common/event_loop.hpp"

namespace ibwsd::sim {

// An ibacm that accepts and never answers, so that whoever depends on it is seen to hang.
class Ibacm {
 public:
  explicit Ibacm(EventLoop& loop) : loop_(loop) {}
  Ibacm(const Ibacm&) = delete;
  ~Ibacm();

  // Returns an errno value, or zero.
  int listen(const std::string& path);
  uint64_t connections() const { return connections_; }

 private:
  struct Client {
    Descriptor socket;
    std::optional<ReadWatch> watch;
  };

  void accept_client();
  void discard_input(int fd);

  EventLoop& loop_;
  std::string bound_path_;
  Descriptor listener_;
  std::optional<ReadWatch> listener_watch_;
  std::map<int, Client> clients_;
  uint64_t connections_ = 0;
};

}  // namespace ibwsd::sim
