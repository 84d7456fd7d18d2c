#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <fstream>
#include <future>

#include "provider/support/unique_fd.hpp"
#include "tests/differential/report.hpp"
#include "tests/differential/sequence.hpp"

namespace differential {
namespace {

bool is_asleep(pid_t thread) {
  std::string status;
  std::getline(std::ifstream(text("/proc/self/task/", thread, "/stat")), status);
  return status.empty() || status.find(") S ") != std::string::npos;
}

// Gives a set of its own that has `fd` in it.
ibwsd::UniqueFd watch(int fd, uint32_t events) {
  ibwsd::UniqueFd epoll(must(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"));
  must(control_epoll(epoll.get(), EPOLL_CTL_ADD, fd, events).result, "epoll_ctl");
  return epoll;
}

}  // namespace

void Sequence::stream(Side side) {
  if (!flows_from(side)) {
    return;
  }
  empty(other(side));
  const size_t size = 1 + (one_in(3) ? below(kLargestCall) : size_up_to(kLargestCall - 1));
  const Transfer sending = transfer_of(size, maybe(MSG_DONTWAIT, 4));
  const Transfer receiving = transfer_of(size, maybe(MSG_WAITALL));
  note(side, ": in two threads, send ", sending, " and receive ", receiving);
  const Move move = choose_move();
  twins_.on_both([&](Pair& pair) {
    auto sent = std::async(std::launch::async, send_all, std::ref(pair[side]), sending);
    auto got = std::async(std::launch::async, receive_all, std::ref(pair[other(side)]), receiving);
    move(pair);
    const Outcome outcome = sent.get();
    return outcome.result == static_cast<int64_t>(size) ? got.get() : outcome;
  });
}

void Sequence::flood(Side side) {
  if (!flows_from(side)) {
    return;
  }
  empty(other(side));
  // A close that resets would drop an amount that depends on the buffers' sizes.
  const bool closes = one_in(4) && !before_offload_ && !left_out_.contains("close") &&
                      unread_at(side) == 0 && !models_[side].lingers;
  note(side, ": send until EAGAIN, ", closes ? "close" : "await the edge", ", and receive all");
  const Move move = choose_move();
  twins_.on_both([&](Pair& pair) {
    End& from = pair[side];
    End& to = pair[other(side)];
    const ibwsd::UniqueFd epoll = watch(from.fd(), EPOLLOUT | EPOLLET);
    Outcome refusal;
    while (refusal.result >= 0) {
      by_epoll(epoll.get(), 0);
      refusal = send_once(from, {.size = 300'000, .flags = MSG_DONTWAIT});
    }
    move(pair);
    if (closes) {
      close_all(from);
    }
    while (const size_t size = std::min<size_t>(from.sent - to.received, 1 << 20)) {
      if (const Outcome got = receive_all(to, {.size = size}); got.result <= 0) {
        fail(pair.name, ": ", got, " with ", from.sent - to.received, " bytes to come");
      }
    }
    if (!closes && by_epoll(epoll.get(), patience_ms) != EPOLLOUT) {
      fail(pair.name, ": no edge followed EAGAIN");
    }
    return refusal;
  });
}

void Sequence::wake(Side side) {
  if (!flows_from(other(side))) {
    return;
  }
  empty(side);
  constexpr std::array kWays{"poll", "select", "epoll", "edge-triggered epoll", "recv"};
  const size_t way = below(kWays.size());
  const bool by_end = one_in(8) && !before_offload_ && !left_out_.contains("shutdown");
  const bool once_asleep = one_in(2);
  note(side, ": a thread waits in ", kWays[way], " for ", by_end ? "the end" : "a byte");
  const Move move = choose_move();
  models_[other(side)].write_shut = by_end;
  twins_.on_both([&](Pair& pair) {
    const int fd = pair[side].fd();
    const ibwsd::UniqueFd epoll = watch(fd, way == 3 ? EPOLLIN | EPOLLET : EPOLLIN);
    std::promise<pid_t> thread;
    auto woken = std::async(std::launch::async, [&]() -> Outcome {
      thread.set_value(gettid());
      if (way == 4) {
        return receive_all(pair[side], {.size = 1});
      }
      return {way < 2 ? (way == 0 ? by_poll : by_select)(fd, POLLIN, patience_ms)
                      : by_epoll(epoll.get(), patience_ms)};
    });
    const pid_t waiter = thread.get_future().get();
    if (once_asleep && !eventually([&] { return is_asleep(waiter); })) {
      fail(pair.name, ": the waiting thread never sleeps");
    }
    move(pair);
    End& peer = pair[other(side)];
    must(by_end ? shutdown(peer.fd(), SHUT_WR) : send_all(peer, {.size = 1}).result, "waking");
    return woken.get();
  });
}

}  // namespace differential
