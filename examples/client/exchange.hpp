#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "examples/client/meter.hpp"
#include "examples/client/options.hpp"

namespace example {

// Sends messages and checks their echo. One thread does both and blocks only in poll(), so a
// message larger than the socket buffers cannot deadlock.
class Exchange {
 public:
  Exchange(const ClientOptions& options, Socket socket);

  // Runs until a limit is reached or `stop` is set, then checks the tail and prints the summary.
  Status run(const std::atomic<bool>& stop);

 private:
  struct Message {
    uint64_t end_offset;
    Clock::time_point began;
  };

  bool reached_limit(Clock::time_point now) const;
  void begin_message(Clock::time_point now);
  Status send_some();
  Status receive_some();
  // Gives the poll events that are ready, or none if a timer or a signal came first.
  Result<short> wait(Clock::time_point now);
  Clock::time_point stall_deadline() const;

  const ClientOptions& options_;
  Socket socket_;
  Clock::time_point start_ = Clock::now();
  Meter meter_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  std::span<std::byte> unsent_;
  std::deque<Message> in_flight_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  bool shut_down_ = false;
  bool saw_end_ = false;
};

}  // namespace example
