#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "examples/support/errors.hpp"
#include "examples/support/socket.hpp"

namespace example {

using Clock = std::chrono::steady_clock;

struct ClientOptions {
  Address server;
  bool ping_pong = false;
  bool json = false;
  uint64_t message_size = 0;
  std::optional<uint64_t> total_bytes;
  std::optional<Clock::duration> duration;
  std::optional<Clock::duration> report_interval;
  std::optional<Clock::duration> stall_limit;
};

Result<ClientOptions> parse_client_options(int argc, char** argv);

}  // namespace example
