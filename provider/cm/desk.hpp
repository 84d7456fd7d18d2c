#pragma once

#include <map>

#include "provider/cm/request_listener.hpp"
#include "provider/cm/wire.hpp"

namespace ibwsd {

class Navigator;

// Where the proven peers of this process's connections ask for further links. Unlike a door it
// listens on every rail, belongs to one process, and knows a connection by a secret: its pass.
// Service thread only.
class Desk {
 public:
  Desk(CmChannel& channel, HostMonitor& host) : channel_(channel), host_(host) {}

  // Starts to listen if need be. 0 if it cannot.
  uint16_t port(bool infiniband);
  void add(const Token& pass, Navigator& navigator) { navigators_[pass] = &navigator; }
  void remove(const Token& pass) { navigators_.erase(pass); }

 private:
  void on_request(CmEvent& event, bool infiniband);
  void answer(CmEvent& event, bool infiniband);

  CmChannel& channel_;
  HostMonitor& host_;
  std::map<bool, std::unique_ptr<RequestListener>> listeners_;
  std::map<Token, Navigator*> navigators_;
};

}  // namespace ibwsd
