// A sequence tells its supervisor what it does by lines on standard output.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <sstream>
#include <string>

namespace differential {

// Only a fault reaches this limit, so it is generous enough for sanitizers on a crowded machine.
inline int patience_ms = 30'000;

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// Unbuffered, since the process forks and may crash.
template <typename... Parts>
void note(const Parts&... parts) {
  const std::string line = text(parts..., '\n');
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) {
    _exit(1);
  }
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  note("FAILED: ", parts...);
  _exit(1);
}

// For a call that has no reason to fail.
template <typename Result>
Result must(Result result, const char* call) {
  if (result < 0) {
    fail(call, ": ", std::strerror(errno));
  }
  return result;
}

// Polls for a state that announces no event. False if it does not come.
template <typename Reached>
[[nodiscard]] bool eventually(Reached reached) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(patience_ms);
  while (!reached()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    sched_yield();
  }
  return true;
}

}  // namespace differential
