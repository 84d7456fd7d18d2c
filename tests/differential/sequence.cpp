#include "tests/differential/sequence.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>

#include "tests/differential/report.hpp"

namespace differential {

const std::vector<Sequence::Step> Sequence::kSteps = {
    {"send", 50, &Sequence::send},
    {"receive", 50, &Sequence::receive},
    {"stream", 6, &Sequence::stream},
    {"flood", 3, &Sequence::flood},
    {"wake", 10, &Sequence::wake},
    {"select", 8, &Sequence::select},
    {"epoll-ctl", 20, &Sequence::control_epoll},
    {"epoll-wait", 30, &Sequence::wait_in_epoll},
    {"error", 4, &Sequence::take_error},
    {"low-water", 5, &Sequence::low_water},
    {"linger", 2, &Sequence::linger},
    {"buffer", 5, &Sequence::resize_buffer},
    {"squeeze", 1, &Sequence::squeeze},
    {"state", 5, &Sequence::compare_state},
    {"received", 5, &Sequence::compare_received},
    {"output-queue", 5, &Sequence::compare_output_queue},
    {"nonblocking", 5, &Sequence::toggle_blocking},
    {"dup", 3, &Sequence::duplicate},
    {"close-copy", 4, &Sequence::close_copy},
    {"offload", 6, &Sequence::offload},
    {"fork", 3, &Sequence::idle_child},
    {"handover", 3, &Sequence::busy_child, true},
    {"exec", 4, &Sequence::new_program, true},
    {"daemonise", 1, &Sequence::go_on_in_child, true},
    {"shutdown", 5, &Sequence::shut_down, true},
    {"close", 3, &Sequence::close_end, true},
    {"stdio", 1, &Sequence::use_stdio, true},
    {"rights", 1, &Sequence::pass_on, true},
    {"cable", 5, &Sequence::toggle_cable, true},
};

std::set<std::string> Sequence::step_names() {
  std::set<std::string> names;
  for (const Step& step : kSteps) {
    names.insert(step.name);
  }
  return names;
}

void Sequence::run() {
  twins_.settle();
  // The others do their worst while the link is still being set up.
  if (!one_in(4)) {
    for (size_t count = below(8); count > 0; --count) {
      take_step(true);
    }
    offload(0);
    twins_.settle();
  }
  for (size_t count = 20 + below(60); count > 0 && (is_open(0) || is_open(1)); --count) {
    take_step(false);
  }
}

size_t Sequence::size_up_to(size_t most) {
  const size_t scale = size_t{1} << below(std::bit_width(most) + 1);
  return std::min(below(scale + 1), most);
}

bool Sequence::flows_from(Side side) const {
  const uint32_t events = twins_.look(0).events | twins_.look(1).events;
  return is_open(0) && is_open(1) && !models_[side].write_shut && !models_[other(side)].read_shut &&
         (events & (POLLERR | POLLHUP)) == 0;
}

void Sequence::take_step(bool before_offload) {
  std::vector<const Step*> choices;
  for (const Step& step : kSteps) {
    if (!left_out_.contains(step.name) && !(before_offload && step.hinders_offload)) {
      choices.insert(choices.end(), step.weight, &step);
    }
  }
  if (choices.empty()) {
    fail("no step is left");
  }
  const Step& step = *choices[below(choices.size())];
  const Side side = one_in(2) ? 0 : 1;
  before_offload_ = before_offload;
  (this->*step.take)(is_open(side) ? side : other(side));
  twins_.settle();
}

Transfer Sequence::transfer_of(size_t size, uint32_t flags) {
  Transfer transfer{static_cast<Transfer::Form>(below(Transfer::kForms)), size};
  transfer.flags = transfer.takes_flags() ? static_cast<int>(flags) : 0;
  transfer.cuts.resize(below(5));
  std::ranges::generate(transfer.cuts, [&] { return below(size + 1); });
  std::ranges::sort(transfer.cuts);
  return transfer;
}

void Sequence::set_low_water(Side side, size_t bytes) {
  note(side, ": SO_RCVLOWAT ", bytes);
  models_[side].low_water = bytes;
  const int value = static_cast<int>(bytes);
  twins_.on_both([&](Pair& pair) {
    return Outcome::of(setsockopt(pair[side].fd(), SOL_SOCKET, SO_RCVLOWAT, &value, sizeof value));
  });
}

void Sequence::empty(Side side) {
  if (models_[side].low_water > 1) {
    set_low_water(side, 1);
  }
  if (const size_t size = unread_at(side)) {
    note(side, ": receive the ", size, " unread bytes");
    twins_.on_both([&](Pair& pair) { return receive_once(pair[side], {.size = size}); });
  }
  twins_.settle();
}

}  // namespace differential
