#pragma once

#include <deque>
#include <map>
#include <memory>

#include "provider/runtime/event_loop.hpp"
#include "provider/support/endpoint.hpp"

namespace ibwsd {

// Lets few set-ups at a time go to each listener. The first is likely to make a link group that
// the others can join, and a thousand at once would all outlast their time-outs together. Service
// thread only.
class ConnectLimiter {
 public:
  // Each set-up has a queue pair, and a listener that never answers must not use them all up.
  static constexpr size_t kMostUnderWay = 512;

  // A place in the queue, and then among those that are under way, until it is destroyed.
  class Turn {
   public:
    Turn(ConnectLimiter& limiter, const Endpoint& peer) : limiter_(limiter), peer_(peer) {}
    Turn(const Turn&) = delete;
    ~Turn();
    // While set-ups advance they are only slow, and more of them would make them slower.
    void note_progress();
    // The listener sends each connection to another process, so they gain nothing by waiting.
    void note_redirect();

   private:
    friend class ConnectLimiter;
    ConnectLimiter& limiter_;
    Endpoint peer_;
    EventLoop::Task start_;  // Empty once it is under way.
  };

  explicit ConnectLimiter(EventLoop& loop) : loop_(loop) {}

  // `start` runs later on the service thread, unless the turn is gone by then.
  std::shared_ptr<Turn> queue(const Endpoint& peer, EventLoop::Task start);

 private:
  struct Lane {
    explicit Lane(EventLoop& loop) : admission(loop), stall(loop) {}
    std::deque<std::weak_ptr<Turn>> waiting;
    size_t under_way = 0;
    size_t width = 1;
    EventLoop::Timer admission;
    EventLoop::Timer stall;
  };

  void admit_soon(const Endpoint& peer, Lane& lane);
  void admit(const Endpoint& peer);

  EventLoop& loop_;
  std::map<Endpoint, Lane> lanes_;
};

}  // namespace ibwsd
