#pragma once

#include "ibwsd/ibwsd.h"
#include "provider/runtime/event_source.hpp"
#include "provider/runtime/shm_futex.hpp"
#include "provider/runtime/wake_socket.hpp"
#include "provider/stream/stream.hpp"
#include "provider/support/mutex.hpp"
#include "provider/support/ring_budget.hpp"

namespace ibwsd {

// The connection whose stream a link carries. Its lock guards the link's data path too.
class LinkUser {
 public:
  virtual Mutex& mutex() = 0;
  // Called with the lock held, after the stream has been given events.
  virtual void after_link_events() = 0;
  // In the place of Stream::on_data() and the above, if this thread spins in a read that takes the
  // whole message. False if nothing was done.
  virtual bool serve_spinning_read(size_t size, ImmData imm) = 0;

 protected:
  ~LinkUser() = default;
};

// A link as its user sees it. Call with the user's lock.
class PeerLink : public Link {
 public:
  bool under_memory_pressure() const final { return RingBudget::under_pressure(); }

  virtual ibwsd_link kind() const = 0;
  virtual void deliver_to(Stream* stream) = 0;
  // Both ends are proven, and it has the stream's two directions.
  virtual void on_carrying() {}
  virtual void add_counters(ibwsd_counters& /*counters*/) const {}
  // About how many it has carried, in both directions.
  virtual uint64_t messages() const = 0;
  // Whether its peer wakes the very thread that waits, by futex() or by route_wakes().
  virtual bool wakes_directly() const { return false; }
  // If not, the queue that a waiter has to look after.
  virtual SourceMask queue() const { return 0; }
  // It may be kept past the link's end.
  virtual std::shared_ptr<ShmFutex> futex() const { return nullptr; }
  // Whom else its data is to wake from now on.
  virtual void route_wakes(WakeMask /*whom*/) {}
};

}  // namespace ibwsd
