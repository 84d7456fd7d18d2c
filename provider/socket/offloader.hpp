#pragma once

#include <memory>

#include "provider/socket/discovery_backoff.hpp"
#include "provider/socket/services.hpp"
#include "provider/stream/proof.hpp"

namespace ibwsd {

class Listener;

// Who finds a connection its link. For any thread.
class Offloader {
 public:
  // Starts the service thread if need be. Takes no connection's lock. `for_link`: fail if there is
  // no device, with EAGAIN if one may be back soon.
  virtual Result<Services*> services(bool for_link) = 0;
  // Sets up a queue pair from the connecting side.
  virtual void connect(std::shared_ptr<Connection> connection) = 0;
  // Whether this process holds the listener's door. Not with a connection's lock held.
  virtual bool hold_cm_listener(Listener& listener) = 0;
  // From expect() to forget(), a request for `ends` that reaches this process finds the connection.
  virtual void expect(const Ends& ends, std::weak_ptr<Connection> connection) = 0;
  virtual void forget(const Ends& ends, const Connection& connection) = 0;
  // Has the process that holds the door send that request here.
  virtual void claim(const Listener& listener, const Ends& ends) = 0;
  // The connection is closed or barred, or its keep-alive changed.
  virtual void review(std::shared_ptr<Connection> connection) = 0;

  // The same-host link. A client looks for a listener that runs ibwsd, and a server for its client.
  virtual bool finds_listener(const FlowKey& flow) = 0;
  virtual std::optional<ShmAddress> find_client(const FlowKey& flow) = 0;
  // Then the client shows itself, until withdraw(), and the server calls on it. Need services().
  virtual void show(std::shared_ptr<Connection> connection, const FlowKey& flow) = 0;
  virtual void call_on_client(std::shared_ptr<Connection> connection, const FlowKey& flow,
                              const ShmAddress& client) = 0;
  virtual void withdraw(const FlowKey& flow) = 0;

 protected:
  ~Offloader() = default;
};

}  // namespace ibwsd
