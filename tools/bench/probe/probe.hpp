#pragma once

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <string>

#include "examples/support/errors.hpp"
#include "examples/support/histogram.hpp"
#include "examples/support/socket.hpp"
#include "provider/support/unique_fd.hpp"

namespace probe {

using example::Histogram;
using example::make_error;
using example::os_error;
using example::Result;
using example::Socket;
using example::Status;
using ibwsd::UniqueFd;
using Clock = std::chrono::steady_clock;

struct Options {
  example::Address address;
  std::string path;
  int connections = 1;
  size_t size = 0;
  Clock::duration duration{};
};

Status serve_ring(const Options& options);
Status time_ring(const Options& options);
Status time_file(const Options& options);
Status time_pipe(const Options& options);
Status time_start(const Options& options);
Status receive_blocks(const Options& options);
Status send_blocks(const Options& options);
Status serve_crowd(const Options& options);
Status drive_crowd(const Options& options);

inline bool send_byte(int fd, char byte = 0) {
  return send(fd, &byte, 1, MSG_NOSIGNAL) == 1;
}

inline bool receive_byte(int fd, int flags = 0) {
  char byte = 0;
  const ssize_t count = recv(fd, &byte, 1, flags);
  if (count == 0) errno = ECONNRESET;
  return count == 1;
}

// Repeats `step` until `duration` is over, and times each. It gives false, with errno, to fail.
Result<Histogram> time_each(Clock::duration duration, const char* what, auto step) {
  Histogram times;
  Clock::time_point before = Clock::now();
  for (const Clock::time_point end = before + duration; before < end;) {
    if (!step()) return os_error(what);
    const Clock::time_point after = Clock::now();
    times.record(after - before);
    before = after;
  }
  return times;
}

// Prints a line of JSON, in nanoseconds for each of the `parts` that one timed step has.
inline Status report(Result<Histogram> timed, const char* name, int parts = 1) {
  const Histogram times = IBWSD_TRY(std::move(timed));
  const auto each = [&](double percent) {
    return static_cast<double>(times.percentile(percent).count()) / parts;
  };
  std::printf(R"({"name": "%s", "count": %s, "median_ns": %.2f, "p99_ns": %.2f})"
              "\n",
              name, std::to_string(times.count()).c_str(), each(50), each(99));
  std::fflush(stdout);
  return {};
}

}  // namespace probe
