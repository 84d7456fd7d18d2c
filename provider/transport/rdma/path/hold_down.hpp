#pragma once

#include <deque>
#include <map>
#include <random>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/rdma/path/rail.hpp"

namespace ibwsd {

// Decides when a path that has failed may be used again, once for all of a process's connections.
// After the hold-down one of them tries it. Only if that works do the others follow, a few at a
// time. Service thread only.
class HoldDown {
 public:
  // The task runs only while this is held, and never inside when_clear().
  using Ticket = std::shared_ptr<EventLoop::Task>;

  HoldDown(EventLoop& loop, Duration hold_down);

  [[nodiscard]] Ticket when_clear(const RailPair& path, EventLoop::Task task);
  // A link over the path broke, or had to leave it.
  void on_broken(const RailPair& path, Deadline when);
  // The outcome of an attempt to use it.
  void on_missed(const RailPair& path);
  void on_worked(const RailPair& path);
  // A port of it has gone down or come up. Every connection may report the same change.
  void on_port(const RailPair& path, bool up);
  // Something has changed for the better, so failed trials no longer count.
  void on_new_chance(const RailPair& path);

 private:
  enum class State { kClear, kHeld, kOnTrial };
  struct Record {
    explicit Record(EventLoop& loop) : timer(loop) {}

    State state = State::kClear;
    bool port_down = false;
    int flaps = 0;
    int misses = 0;
    Deadline cleared_at;
    Deadline last_flap;
    std::deque<std::weak_ptr<EventLoop::Task>> waiting;
    EventLoop::Timer timer;
  };

  Record& record_of(const RailPair& path);
  void count_flap(Record& record);
  void hold(Record& record, Deadline from);
  void start_trial(Record& record);
  void let_go(Record& record);
  static bool run_next(Record& record);

  EventLoop& loop_;
  Duration hold_down_;
  std::minstd_rand random_;
  std::map<RailPair, Record> records_;
};

}  // namespace ibwsd
