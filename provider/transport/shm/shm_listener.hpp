#pragma once

#include <functional>
#include <list>
#include <map>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/shm/shm_discovery.hpp"

namespace ibwsd {

class Connection;

// Where the servers of this host call on this process, and the connections that await their call.
// For any thread, with a connection's lock held or not.
class ShmListener {
 public:
  // `on_caller` runs on the service thread.
  ShmListener(EventLoop& loop, std::function<void(PrivateFd line)> on_caller)
      : loop_(loop), on_caller_(std::move(on_caller)) {}

  static PrivateFd call(const FlowKey& flow, const ShmAddress& address);

  Status show(const FlowKey& flow, std::weak_ptr<Connection> connection);
  void withdraw(const FlowKey& flow);
  std::shared_ptr<Connection> find(const FlowKey& flow);

 private:
  struct Waiting {
    std::weak_ptr<Connection> connection;
    std::optional<std::list<FlowKey>::iterator> advertisement;
  };

  Status open_by_name();
  Status open_by_handle();
  Status admit_callers(PrivateFd socket);
  ShmAddress address_for(const FlowKey& flow) const;
  void take_down(Waiting& waiting);
  void join_wildcard(const FlowKey& flow);
  void end_wildcard_later(const FlowKey& wildcard);

  EventLoop& loop_;
  std::function<void(PrivateFd)> on_caller_;

  Mutex mutex_;  // Guards the rest.
  std::optional<uint32_t> id_;
  PrivateFd handle_;
  std::vector<EventLoop::Watched> sockets_;
  std::list<FlowKey> advertisements_;  // Oldest first.
  std::map<FlowKey, Waiting> waiting_;
  std::map<FlowKey, bool> wildcards_;  // True: it has grown lately.
};

}  // namespace ibwsd
