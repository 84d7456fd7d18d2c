#pragma once

#include <poll.h>

#include <string>

#include "examples/support/socket.hpp"
#include "tests/chaos/board.hpp"
#include "tests/chaos/dice.hpp"
#include "tests/chaos/script.hpp"

namespace chaos {

// One end of a connection: bursts and pauses both ways, then an orderly end.
class Conversation {
 public:
  struct Ports {
    uint16_t own;
    uint16_t peer;
  };

  Conversation(example::Socket socket, Ports ports, Board& board, uint64_t seed,
               uint64_t longest_life_ms);

  // Acts on the clock and the board, and gives what to wait for.
  pollfd prepare(Clock::time_point now);
  example::Status serve(short events);

  // Everything has been sent and received, so the socket may be closed.
  bool is_over() const;
  // True once for each time that another process should take over.
  bool wants_to_fork(Clock::time_point now);
  std::string describe() const;

 private:
  void plan_traffic(Clock::time_point now);
  bool has_to_send() const { return !out_.is_complete() && (owed_ != 0 || out_.is_concluded()); }
  example::Status send_some();
  example::Status receive_some();
  example::Failure fault(const std::string& what) const;

  example::Socket socket_;
  Ports ports_;
  Board* board_;
  Dice dice_;
  Script out_;
  Script in_;
  bool half_closes_;
  bool saw_eof_ = false;
  uint64_t owed_ = 0;
  uint64_t round_;
  bool answering_ = false;
  Clock::time_point next_burst_{};
  Clock::time_point deaf_until_{};
  Clock::time_point end_;
  Clock::time_point fork_at_;
};

}  // namespace chaos
