#pragma once

#include <map>
#include <unordered_map>

#include "provider/cm/desk.hpp"
#include "provider/cm/gate.hpp"
#include "provider/fabric/path_resolver.hpp"
#include "provider/fabric/quarantine.hpp"
#include "provider/link/adapters.hpp"

namespace ibwsd {

class Connection;
class Session;

// What all of a process's navigators and sessions share, and whose each event is. Needs the control
// lock.
class Switchboard {
 public:
  Switchboard(EventLoop& loop, CmChannel& channel);

  EventLoop& loop() { return loop_; }
  CmChannel& channel() { return channel_; }
  HostMonitor& host() { return host_; }
  PathResolver& resolver() { return resolver_; }
  Adapters& adapters() { return adapters_; }
  Quarantine& quarantine() { return quarantine_; }
  Desk& desk() { return desk_; }
  Gate& gate() { return gate_; }

  // When a stream of this process last found a link in the place of a lost one, or resumed on it.
  Deadline last_rescue() const { return last_rescue_; }
  void note_rescue() { last_rescue_ = Clock::now(); }

  Navigator* navigator_of(const Connection& connection) const;
  // Makes one if there is none.
  Navigator& navigator_for(const std::shared_ptr<Connection>& connection);
  // It is destroyed once the event at hand has been dealt with.
  void remove(const Connection& connection);
  // Destroys the identifier once a port of the adapter has come up, or the device has gone.
  void keep_until_port_is_up(const Adapter& adapter, std::unique_ptr<CmId> id);
  // Routes the queue pair's events to the session, for as long as that lives.
  void route_events(const Adapter& adapter, uint32_t qp_number, Session* session);

 private:
  void release_stranded(const Adapter& adapter);
  void on_device_event(const Adapter& adapter, ibv_event_type type, uint32_t qp_number);

  EventLoop& loop_;
  CmChannel& channel_;
  HostMonitor host_{loop_};
  PathResolver resolver_;
  Adapters adapters_;
  Quarantine quarantine_;
  Desk desk_;
  Gate gate_{loop_};
  Deadline last_rescue_;
  std::map<std::pair<const Adapter*, uint32_t>, Session*> by_qp_;
  std::multimap<const Adapter*, std::unique_ptr<CmId>> stranded_;
  std::unordered_map<const Connection*, std::shared_ptr<Navigator>> navigators_;
};

}  // namespace ibwsd
