#include <sys/socket.h>

#include "tests/differential/accounts.hpp"
#include "tests/differential/report.hpp"
#include "tests/differential/sequence.hpp"

namespace differential {
namespace {

// With less, Linux does not fix whether the other steps' sends fit, or leave an end writable.
constexpr size_t kRoomyBuffer = 64 << 10;
constexpr size_t kLargestBuffer = 4 << 20;

}  // namespace

void Sequence::set_buffer(Side side, int option, size_t bytes) {
  note(side, option == SO_SNDBUF ? ": SO_SNDBUF " : ": SO_RCVBUF ", bytes);
  twins_.on_both([&](Pair& pair) {
    int value = static_cast<int>(bytes);
    socklen_t size = sizeof value;
    must(setsockopt(pair[side].fd(), SOL_SOCKET, option, &value, size), "setting a buffer's size");
    must(getsockopt(pair[side].fd(), SOL_SOCKET, option, &value, &size), "getting a buffer's size");
    return Outcome{value};
  });
}

void Sequence::resize_buffer(Side side) {
  const int option = one_in(2) ? SO_SNDBUF : SO_RCVBUF;
  set_buffer(side, option, kRoomyBuffer + size_up_to(kLargestBuffer));
}

// A receive buffer cannot be squeezed so: Linux would drop what it had offered room for, and the
// reference would crawl from one time-out to the next.
void Sequence::squeeze(Side side) {
  if (!flows_from(side)) {
    return;
  }
  set_buffer(side, SO_SNDBUF, size_up_to(kRoomyBuffer));
  flood(side);
  if (is_open(side)) {
    set_buffer(side, SO_SNDBUF, kRoomyBuffer + size_up_to(kLargestBuffer));
  }
}

void Sequence::compare_state(Side side) {
  note(side, ": TCP_INFO's state");
  twins_.await_same(side, tcp_state);
}

// A relay may stand in for a socket that has been passed on, and has counts of its own.
void Sequence::compare_received(Side side) {
  if (models_[side].passed_on) {
    return;
  }
  note(side, ": TCP_INFO's bytes received, less those read or readable");
  twins_.await_same(side, surplus_received);
}

void Sequence::compare_output_queue(Side side) {
  note(side, ": SIOCOUTQ");
  // Between steps all is delivered. But a reset leaves the count at whatever was unacknowledged.
  twins_.await_same(side, [](const End& end) {
    const int64_t queued = output_queue(end);
    return tcp_state(end) == kClosedState ? 0 : queued;
  });
}

}  // namespace differential
