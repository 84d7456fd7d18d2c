#pragma once

#include <functional>
#include <list>
#include <map>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/shm/shm_discovery.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// Lets the servers of this host reach this process's clients.
// For any thread, with a connection's lock held or not.
class ShmListener {
 public:
  // `on_caller` runs on the service thread.
  ShmListener(EventLoop& loop, std::function<void(PrivateFd line)> on_caller)
      : loop_(loop), on_caller_(std::move(on_caller)) {}

  static PrivateFd call(const FlowKey& flow, const ShmAddress& address);

  Status advertise(const FlowKey& flow, std::weak_ptr<TransportUser> user);
  void withdraw(const FlowKey& flow);
  std::shared_ptr<TransportUser> find(const FlowKey& flow);
  // For the service thread. The next advertisement opens new sockets.
  void close();

 private:
  struct Waiting {
    std::weak_ptr<TransportUser> user;
    std::optional<std::list<FlowKey>::iterator> advertisement;
  };

  Status open_by_name() REQUIRES(mutex_);
  Status open_by_handle() REQUIRES(mutex_);
  Status admit_callers(PrivateFd socket) REQUIRES(mutex_);
  ShmAddress address_for(const FlowKey& flow) const REQUIRES(mutex_);
  void take_down(Waiting& waiting) REQUIRES(mutex_);
  void join_wildcard(const FlowKey& flow) REQUIRES(mutex_);
  void end_wildcard_later(const FlowKey& wildcard);

  EventLoop& loop_;
  std::function<void(PrivateFd)> on_caller_;

  Mutex mutex_{LockRank::kTransport};
  std::optional<uint32_t> id_ GUARDED_BY(mutex_);
  PrivateFd handle_ GUARDED_BY(mutex_);
  std::vector<EventLoop::Watched> sockets_ GUARDED_BY(mutex_);
  std::list<FlowKey> advertisements_ GUARDED_BY(mutex_);  // Oldest first.
  std::map<FlowKey, Waiting> waiting_ GUARDED_BY(mutex_);
  std::map<FlowKey, bool> wildcards_ GUARDED_BY(mutex_);  // True: it has grown lately.
};

}  // namespace ibwsd
