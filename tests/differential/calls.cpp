#include "tests/differential/calls.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <csignal>
#include <memory>
#include <utility>

#include "tests/differential/report.hpp"

namespace differential {
namespace {

using Form = Transfer::Form;
using Names = std::initializer_list<std::pair<uint32_t, const char*>>;

constexpr uint64_t kEpollData = 0x1122334455667788;

std::atomic<int> broken_pipes = 0;

std::string names_of(uint32_t bits, Names names) {
  std::string joined;
  for (const auto& [bit, name] : names) {
    if ((bits & bit) != 0) {
      joined += text(joined.empty() ? "" : "|", name);
    }
  }
  return joined.empty() ? "0" : joined;
}

// One buffer, in the shape that each form of call wants.
struct Buffer {
  Buffer(const std::byte* bytes, const Transfer& transfer) : data(const_cast<std::byte*>(bytes)) {
    size_t start = 0;
    for (const size_t cut : transfer.cuts) {
      const size_t end = std::min(cut, transfer.size);
      parts.push_back({data + start, end - start});
      start = end;
    }
    parts.push_back({data + start, transfer.size - start});
    message.msg_hdr = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  }
  int count() const { return static_cast<int>(parts.size()); }

  std::byte* data;
  std::vector<iovec> parts;
  mmsghdr message{};
};

ssize_t call_send(int fd, Buffer& from, const Transfer& how) {
  switch (how.form) {
    case Form::kPlain:
      return write(fd, from.data, how.size);
    case Form::kVector:
      return writev(fd, from.parts.data(), from.count());
    case Form::kWithFlags:
      return send(fd, from.data, how.size, how.flags);
    case Form::kMessage:
      return sendmsg(fd, &from.message.msg_hdr, how.flags);
    case Form::kMessages:
      return sendmmsg(fd, &from.message, 1, how.flags) == 1 ? ssize_t{from.message.msg_len} : -1;
  }
  fail("an unknown form of call");
}

ssize_t call_receive(int fd, Buffer& into, const Transfer& how) {
  switch (how.form) {
    case Form::kPlain:
      return read(fd, into.data, how.size);
    case Form::kVector:
      return readv(fd, into.parts.data(), into.count());
    case Form::kWithFlags:
      return recv(fd, into.data, how.size, how.flags);
    case Form::kMessage:
      return recvmsg(fd, &into.message.msg_hdr, how.flags);
    case Form::kMessages:
      return recvmmsg(fd, &into.message, 1, how.flags, nullptr) == 1 ? ssize_t{into.message.msg_len}
                                                                     : -1;
  }
  fail("an unknown form of call");
}

Outcome repeat(End& end, Transfer& transfer, auto once, uint32_t ready) {
  for (int64_t total = 0;;) {
    Outcome outcome = once(end, transfer);
    if (outcome.error == EAGAIN) {
      if (by_poll(end.fd(), ready, patience_ms) == 0) {
        fail("no ", event_names(ready), " came, with ", transfer.size, " bytes to go");
      }
      continue;
    }
    if (outcome.result < 0) {
      return outcome;
    }
    total += outcome.result;
    transfer.size -= outcome.result;
    if (outcome.result == 0 || transfer.size == 0) {
      outcome.result = total;
      return outcome;
    }
  }
}

}  // namespace

Outcome Outcome::of(int64_t result) {
  return {result, result < 0 ? errno : 0};
}

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  stream << outcome.result;
  if (outcome.error != 0) {
    stream << ' ' << strerrorname_np(outcome.error);
  }
  return stream << (outcome.broken_pipe_signals > 0 ? " SIGPIPE" : "");
}

std::ostream& operator<<(std::ostream& stream, const Transfer& transfer) {
  constexpr std::array kNames{"read/write", "readv/writev", "recv/send", "msg", "mmsg"};
  return stream << transfer.size << " bytes by " << kNames.at(static_cast<size_t>(transfer.form))
                << ", flags "
                << names_of(transfer.flags, {{MSG_PEEK, "PEEK"},
                                             {MSG_WAITALL, "WAITALL"},
                                             {MSG_TRUNC, "TRUNC"},
                                             {MSG_DONTWAIT, "DONTWAIT"},
                                             {MSG_NOSIGNAL, "NOSIGNAL"}});
}

std::string event_names(uint32_t events) {
  return names_of(events, {{POLLIN, "IN"},
                           {POLLPRI, "PRI"},
                           {POLLOUT, "OUT"},
                           {POLLERR, "ERR"},
                           {POLLHUP, "HUP"},
                           {POLLNVAL, "NVAL"},
                           {POLLRDHUP, "RDHUP"},
                           {EPOLLET, "ET"},
                           {EPOLLONESHOT, "ONESHOT"}});
}

void count_broken_pipe_signals() {
  std::signal(SIGPIPE, [](int) { ++broken_pipes; });
}

Outcome send_once(End& end, const Transfer& transfer) {
  Buffer from(pattern(end.sent, transfer.size).data(), transfer);
  Outcome outcome = Outcome::of(call_send(end.fd(), from, transfer));
  outcome.broken_pipe_signals = broken_pipes.exchange(0);
  end.sent += std::max<int64_t>(outcome.result, 0);
  return outcome;
}

Outcome receive_once(End& end, const Transfer& transfer) {
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(transfer.size);
  Buffer into(bytes.get(), transfer);
  const Outcome outcome = Outcome::of(call_receive(end.fd(), into, transfer));
  const size_t size = std::max<int64_t>(outcome.result, 0);
  if ((transfer.flags & MSG_TRUNC) == 0 &&
      std::memcmp(bytes.get(), pattern(end.received, size).data(), size) != 0) {
    fail("wrong bytes among the ", size, " from offset ", end.received);
  }
  end.received += (transfer.flags & MSG_PEEK) != 0 ? 0 : size;
  return outcome;
}

Outcome send_all(End& end, Transfer transfer) {
  return repeat(end, transfer, send_once, POLLOUT);
}

Outcome receive_all(End& end, Transfer transfer) {
  return repeat(end, transfer, receive_once, POLLIN);
}

Outcome close_all(End& end) {
  for (const int fd : std::exchange(end.descriptors, {})) {
    must(close(fd), "close");
  }
  return {};
}

uint32_t by_poll(int fd, uint32_t events, int timeout_ms) {
  pollfd entry{fd, static_cast<short>(events), 0};
  if (must(poll(&entry, 1, timeout_ms), "poll") != (entry.revents != 0 ? 1 : 0)) {
    fail("poll's count contradicts its events");
  }
  return entry.revents;
}

uint32_t by_select(int fd, uint32_t events, int timeout_ms) {
  constexpr std::array<uint32_t, 3> kBits{POLLIN, POLLOUT, POLLPRI};
  std::array<fd_set, 3> sets{};
  for (size_t i = 0; i < sets.size(); ++i) {
    if ((events & kBits[i]) != 0) {
      FD_SET(fd, &sets[i]);
    }
  }
  timeval timeout{timeout_ms / 1000, timeout_ms % 1000 * 1000};
  const int count = must(select(fd + 1, &sets[0], &sets[1], &sets[2], &timeout), "select");
  uint32_t ready = 0;
  for (size_t i = 0; i < sets.size(); ++i) {
    ready |= FD_ISSET(fd, &sets[i]) ? kBits[i] : 0;
  }
  if (count != std::popcount(ready)) {
    fail("select's count contradicts its sets");
  }
  return ready;
}

uint32_t by_epoll(int epoll, int timeout_ms) {
  std::array<epoll_event, 4> events{};
  const int count = must(epoll_wait(epoll, events.data(), events.size(), timeout_ms), "epoll_wait");
  if (count > 1 || (count == 1 && events[0].data.u64 != kEpollData)) {
    fail("epoll reported ", count, " entries, the first with data ", uint64_t{events[0].data.u64});
  }
  return count == 1 ? events[0].events : 0;
}

Outcome control_epoll(int epoll, int operation, int fd, uint32_t events) {
  epoll_event event{events, {.u64 = kEpollData}};
  return Outcome::of(epoll_ctl(epoll, operation, fd, &event));
}

int unread(int fd) {
  int count = 0;
  must(ioctl(fd, FIONREAD, &count), "FIONREAD");
  return count;
}

}  // namespace differential
