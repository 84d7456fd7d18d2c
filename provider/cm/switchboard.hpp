#pragma once

#include <map>
#include <unordered_map>

#include "provider/fabric/path_resolver.hpp"
#include "provider/link/rdma_link.hpp"

namespace ibwsd {

class Connection;
class Session;

// What all of a process's sessions share, and which session each connection has. Needs the control
// lock.
class Switchboard {
 public:
  Switchboard(EventLoop& loop, CmChannel& channel)
      : loop_(loop), channel_(channel), resolver_(loop, channel) {}

  EventLoop& loop() { return loop_; }
  CmChannel& channel() { return channel_; }
  PathResolver& resolver() { return resolver_; }
  // The device to which the identifier is bound, opened on first use.
  Result<Adapter*> adapter_of(const CmId& id);
  Result<Adapter*> adapter_named(const std::string& name);

  void add(const Connection& connection, std::shared_ptr<Session> session);
  void remove(const Connection& connection);
  Session* session_of(const Connection& connection) const;
  // Routes the queue pair's events to the session, for as long as that lives.
  void route_events(const Adapter& adapter, uint32_t qp_number, Session* session);

 private:
  void on_device_event(Adapter& adapter, ibv_event_type type, uint32_t qp_number);

  EventLoop& loop_;
  CmChannel& channel_;
  PathResolver resolver_;
  std::map<std::string, Adapter> adapters_;
  std::unordered_map<const Connection*, std::shared_ptr<Session>> sessions_;
  std::map<std::pair<const Adapter*, uint32_t>, Session*> by_qp_;
};

}  // namespace ibwsd
