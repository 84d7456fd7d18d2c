#pragma once

#include <random>
#include <set>
#include <string>

#include "tests/differential/twins.hpp"

namespace differential {

// Random steps on a pair of twins. A step avoids only the calls whose result TCP does not fix.
// The seed and `left_out` decide every call; when the streams move is up to the machine.
class Sequence {
 public:
  static std::set<std::string> step_names();

  Sequence(uint64_t seed, const std::set<std::string>& left_out)
      : random_(seed), left_out_(left_out) {}

  // Returns only if ibwsd did as the kernel did, and perhaps in a descendant of this process.
  void run();

 private:
  struct Step {
    const char* name;
    size_t weight;
    void (Sequence::*take)(Side);
    bool hinders_offload = false;
  };
  static const std::vector<Step> kSteps;

  struct Model {
    bool nonblocking = false;
    bool lingers = false;
    bool read_shut = false;
    bool write_shut = false;
    bool first_descriptor_closed = false;
    bool passed_on = false;
    size_t low_water = 1;
  };
  using Move = std::function<void(Pair&)>;

  size_t below(size_t limit) { return random_() % limit; }
  bool one_in(size_t count) { return below(count) == 0; }
  uint32_t maybe(uint32_t bits, size_t count = 2) { return one_in(count) ? bits : 0; }
  bool is_open(Side side) const { return twins_.is_open(side); }
  size_t unread_at(Side side) const { return twins_.look(side).unread; }
  // Each order of magnitude is as likely as any other.
  size_t size_up_to(size_t most);
  bool flows_from(Side side) const;
  void take_step(bool before_offload);
  Transfer transfer_of(size_t size, uint32_t flags);
  void set_low_water(Side side, size_t bytes);
  // Afterwards, any byte that arrives is the next one and makes the end readable.
  void empty(Side side);

  // ---- Single calls (steps_calls.cpp).
  Transfer choose_send(Side side);
  Transfer choose_receive(Side side);
  void send(Side side);
  void receive(Side side);
  void select(Side side);
  void control_epoll(Side side);
  void wait_in_epoll(Side side);
  void take_error(Side side);
  void low_water(Side side);
  void linger(Side side);
  void toggle_blocking(Side side);
  void duplicate(Side side);
  // An epoll entry outlives its descriptor for as long as there is a copy.
  void close_copy(Side side);
  void shut_down(Side side);
  void close_end(Side side);

  // ---- Calls that wait for the other end (steps_waiting.cpp).
  void stream(Side side);
  void flood(Side side);
  // The other steps look at a socket until it is ready, which would hide a lost wake-up.
  void wake(Side side);

  // ---- Buffers, and what Linux tells of them (steps_buffers.cpp).
  void set_buffer(Side side, int option, size_t bytes);
  void resize_buffer(Side side);
  // A flood through a small send buffer, which is then made roomy again.
  void squeeze(Side side);
  void compare_state(Side side);
  void compare_received(Side side);
  void compare_output_queue(Side side);

  // ---- What makes a stream move (steps_moves.cpp).
  // One that can be made while other threads are in calls.
  Move choose_move();
  void offload(Side side);
  void idle_child(Side side);
  void busy_child(Side side);
  void new_program(Side side);
  void go_on_in_child(Side side);
  void use_stdio(Side side);
  void pass_on(Side side);
  void toggle_cable(Side side);

  std::mt19937_64 random_;
  const std::set<std::string>& left_out_;
  Twins twins_;
  std::array<Model, 2> models_;
  bool before_offload_ = false;
  bool may_offload_ = true;
  std::array<bool, 2> plugged_{true, true};
  int handovers_ = 0;
};

}  // namespace differential
