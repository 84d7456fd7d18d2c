// The socket calls under test, each with its result in a form that can be compared.
#pragma once

#include <ostream>

#include "tests/differential/pair.hpp"

namespace differential {

struct Outcome {
  // Takes errno if `result` is negative.
  static Outcome of(int64_t result);
  bool operator==(const Outcome&) const = default;

  int64_t result = 0;
  int error = 0;
  int broken_pipe_signals = 0;
};

struct Transfer {
  enum class Form { kPlain, kVector, kWithFlags, kMessage, kMessages };
  static constexpr int kForms = 5;
  bool takes_flags() const { return form >= Form::kWithFlags; }

  Form form = Form::kWithFlags;
  size_t size = 0;
  int flags = 0;
  std::vector<size_t> cuts;  // Where the vector forms divide the buffer, in rising order.
};

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);
std::ostream& operator<<(std::ostream& stream, const Transfer& transfer);
std::string event_names(uint32_t events);

void count_broken_pipe_signals();

// These send the stream's next bytes, or check that they came, and advance the end's offsets.
Outcome send_once(End& end, const Transfer& transfer);
Outcome receive_once(End& end, const Transfer& transfer);
// How much a call moves without blocking is TCP's choice, so these go on to the end or an error.
Outcome send_all(End& end, Transfer transfer);
Outcome receive_all(End& end, Transfer transfer);
Outcome close_all(End& end);

// Readiness as poll's bits. From select, POLLIN, POLLOUT and POLLPRI stand for its three sets.
uint32_t by_poll(int fd, uint32_t events, int timeout_ms);
uint32_t by_select(int fd, uint32_t events, int timeout_ms);
uint32_t by_epoll(int epoll, int timeout_ms);
Outcome control_epoll(int epoll, int operation, int fd, uint32_t events);
int unread(int fd);

}  // namespace differential
