#pragma once

#include <optional>
#include <set>

#include "provider/runtime/event_loop.hpp"
#include "provider/support/endpoint.hpp"

namespace ibwsd {

// The IP addresses of the host's interfaces, with port 0.
Result<std::set<Endpoint>> host_addresses();

// Reports that the host's RDMA devices or IP addresses may have changed. Service thread only.
class HostMonitor {
 public:
  enum class Topic { kDevices, kAddresses };
  // The handler runs only while this is held.
  using Subscription = std::shared_ptr<EventLoop::Task>;

  explicit HostMonitor(EventLoop& loop) : loop_(loop) {}

  // Where the process may not open a netlink socket, the handler never runs.
  [[nodiscard]] Subscription subscribe(Topic topic, EventLoop::Task handler);

 private:
  struct Source {
    std::optional<EventLoop::Watched> socket;
    std::vector<std::weak_ptr<EventLoop::Task>> handlers;
  };

  Source& source_of(Topic topic) { return topic == Topic::kDevices ? devices_ : addresses_; }
  Status open(Topic topic);
  void read_messages(Topic topic);

  EventLoop& loop_;
  Source devices_;
  Source addresses_;
};

}  // namespace ibwsd
