#pragma once

#include <functional>

#include "tests/differential/calls.hpp"

namespace differential {

// What a program can see of an end without changing it.
struct Look {
  bool operator==(const Look&) const = default;

  uint32_t events = 0;
  int unread = 0;
};

// A connection on the kernel and one on ibwsd, to which the same things are done.
class Twins {
 public:
  // Fails unless the two outcomes are the same.
  Outcome on_both(const std::function<Outcome(Pair&)>& action);
  // Waits until both pairs look the same. TCP may take its time, so only this state is compared.
  void settle();
  // Likewise for a figure of one end, which may have to wait for an acknowledgement.
  void await_same(Side side, const std::function<int64_t(const End&)>& figure);

  const Look& look(Side side) const { return looks_.at(side); }
  bool is_open(Side side) const { return !kernel_.ends.at(side).descriptors.empty(); }
  size_t descriptor_count(Side side) const { return kernel_.ends.at(side).descriptors.size(); }

  void control_epoll(Side side, int operation, uint32_t events);
  void compare_epoll(Side side);

  Pair& ibwsd() { return ibwsd_; }

 private:
  struct Registration {
    uint32_t events = 0;
    bool edge_due = false;
  };

  Pair kernel_ = Pair::on_kernel();
  Pair ibwsd_ = Pair::on_ibwsd();
  std::array<Look, 2> looks_;
  std::array<Registration, 2> registrations_;
};

}  // namespace differential
