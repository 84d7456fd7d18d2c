#include "tests/differential/twins.hpp"

#include <poll.h>
#include <sys/epoll.h>

#include <utility>

#include "tests/differential/accounts.hpp"
#include "tests/differential/report.hpp"

namespace differential {
namespace {

constexpr uint32_t kAlwaysReported = POLLERR | POLLHUP;

Look look_at(const End& end) {
  if (end.descriptors.empty()) {
    return {};
  }
  return {by_poll(end.fd(), POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0), unread(end.fd())};
}

std::string describe(const std::array<Look, 2>& looks) {
  return text("[0: ", event_names(looks[0].events), ", ", looks[0].unread,
              " unread; 1: ", event_names(looks[1].events), ", ", looks[1].unread, " unread]");
}

}  // namespace

Outcome Twins::on_both(const std::function<Outcome(Pair&)>& action) {
  const Outcome expected = action(kernel_);
  note("      kernel: ", expected);
  if (const Outcome found = action(ibwsd_); found != expected) {
    fail("ibwsd: ", found);
  }
  return expected;
}

void Twins::settle() {
  const std::array<Look, 2> before = looks_;
  std::array<Look, 2> found;
  const auto same = [&] {
    looks_ = {look_at(kernel_[0]), look_at(kernel_[1])};
    found = {look_at(ibwsd_[0]), look_at(ibwsd_[1])};
    return found == looks_;
  };
  if (!eventually(same)) {
    fail("the kernel shows ", describe(looks_), ", but ibwsd ", describe(found));
  }
  if (looks_ != before) {
    note("      now ", describe(looks_));
  }
  for (const Side side : {0, 1}) {
    const Look& now = looks_[side];
    const uint32_t risen = (now.events & ~before[side].events) |
                           (now.unread > before[side].unread ? now.events & POLLIN : 0);
    Registration& registration = registrations_[side];
    registration.edge_due |= (risen & (registration.events | kAlwaysReported)) != 0;
  }
}

void Twins::await_same(Side side, const std::function<int64_t(const End&)>& figure) {
  if (is_open(other(side))) {
    acknowledge_now(kernel_[other(side)]);
    acknowledge_now(ibwsd_[other(side)]);
  }
  int64_t expected = 0;
  int64_t found = 0;
  const bool same = eventually([&] {
    expected = figure(kernel_[side]);
    found = figure(ibwsd_[side]);
    return found == expected;
  });
  note("      kernel: ", expected);
  if (!same) {
    fail("ibwsd: ", found);
  }
}

void Twins::control_epoll(Side side, int operation, uint32_t events) {
  const Outcome outcome = on_both([&](Pair& pair) {
    return differential::control_epoll(pair[side].epoll, operation, pair[side].descriptors.front(),
                                       events);
  });
  if (outcome.result == 0) {
    registrations_.at(side) = {operation != EPOLL_CTL_DEL ? events : 0, true};
  }
}

void Twins::compare_epoll(Side side) {
  Registration& registration = registrations_.at(side);
  const bool on_edges = (registration.events & (EPOLLET | EPOLLONESHOT)) == EPOLLET;
  const bool edge_due = std::exchange(registration.edge_due, false);
  const uint32_t expected = by_epoll(kernel_[side].epoll, 0);
  note("      kernel: ", event_names(expected));

  // Either may report an edge that the program has no need of, but only with the true events.
  const bool required = expected != 0 && (edge_due || !on_edges);
  const uint32_t level = look(side).events & (registration.events | kAlwaysReported);
  const uint32_t found = by_epoll(ibwsd_[side].epoll, required ? patience_ms : 0);
  if (on_edges && !required ? found != 0 && found != level : found != expected) {
    fail("ibwsd: ", event_names(found));
  }
  if (on_edges && !eventually([&] { return by_epoll(ibwsd_[side].epoll, 0) == 0; })) {
    fail("ibwsd keeps reporting the same edge");
  }
}

}  // namespace differential
