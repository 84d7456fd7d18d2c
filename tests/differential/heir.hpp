// A new program that inherits one end. It is this executable again, started with kHeirFlag.
#pragma once

#include <string_view>

#include "tests/differential/calls.hpp"

namespace differential {

inline constexpr std::string_view kHeirFlag = "--heir";

struct Errand {
  enum class Start { kFork, kVfork, kSpawn };
  enum class Task { kExit, kSend, kReceive };

  Start start = Start::kFork;
  Task task = Task::kExit;
  bool as_standard_input = false;
  bool closes = false;
  Transfer transfer;
};

std::ostream& operator<<(std::ostream& stream, const Errand& errand);

// Waits for the program's end. The reference's heir must not be `preloaded`: it might offload.
Outcome in_new_program(End& end, const Errand& errand, bool preloaded);
// The new program's side. `orders` is the argument after kHeirFlag.
void run_errand(const std::string& orders);

}  // namespace differential
