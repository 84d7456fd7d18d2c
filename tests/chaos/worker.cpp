#include "tests/chaos/worker.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

namespace chaos {
namespace {

using example::os_error;
using example::Status;

// How often the clock and the board are looked at.
constexpr int kTickMs = 5;

std::optional<uint16_t> port_of(int fd, decltype(getsockname)* query) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  if (query(fd, reinterpret_cast<sockaddr*>(&address), &size) != 0) return std::nullopt;
  return ntohs(address.sin_port);
}

}  // namespace

Status Worker::run() {
  while (is_first_ ? board_.phase != Phase::kExit
                   : !conversations_.empty() || !abandoned_.empty()) {
    if (board_.phase == Phase::kConfess) return confess();
    for (const auto step : {&Worker::open_connections, &Worker::wait_and_serve,
                            &Worker::fork_if_due, &Worker::reap_children}) {
      IBWSD_TRY((this->*step)());
    }
    if (is_first_ && board_.open == 0) {
      const struct mallinfo2 heap = mallinfo2();
      board_.heap_bytes = heap.uordblks + heap.hblkhd;
    }
  }
  return {};
}

Status Worker::open_connections() {
  while (is_first_ && board_.open < plan_.connections && board_.phase < Phase::kDrain) {
    auto socket = IBWSD_TRY(example::Socket::connect(plan_.server));
    IBWSD_TRY(adopt(std::move(socket)));
  }
  return {};
}

Status Worker::adopt(example::Socket socket) {
  const std::optional<uint16_t> own = port_of(socket.fd(), getsockname);
  const std::optional<uint16_t> peer = port_of(socket.fd(), getpeername);
  if (!own || !peer || fcntl(socket.fd(), F_SETFL, O_NONBLOCK) != 0) {
    return os_error("a new connection");
  }
  conversations_.emplace_back(std::move(socket), Conversation::Ports{*own, *peer}, board_,
                              dice_.next(), plan_.longest_life_ms);
  ++board_.open;
  ++board_.opened;
  return {};
}

Status Worker::wait_and_serve() {
  const Clock::time_point now = Clock::now();
  abandoned_.remove_if([&](const Abandoned& socket) { return now >= socket.close_at; });
  std::vector<pollfd> waits;
  waits.reserve(conversations_.size() + 1);
  for (Conversation& conversation : conversations_) waits.push_back(conversation.prepare(now));
  waits.push_back({.fd = listener_ ? listener_->fd() : -1, .events = POLLIN});
  if (poll(waits.data(), waits.size(), kTickMs) < 0) return os_error("poll");

  auto wait = waits.begin();
  for (Conversation& conversation : conversations_) {
    IBWSD_TRY(conversation.serve(wait++->revents));
  }
  board_.open -= conversations_.remove_if([](const Conversation& one) { return one.is_over(); });
  if (wait->revents == 0) return {};
  const int fd = accept(listener_->fd(), nullptr, nullptr);
  return fd >= 0 ? adopt(example::Socket(fd)) : os_error("accept");
}

Status Worker::fork_if_due() {
  const Clock::time_point now = Clock::now();
  auto chosen = conversations_.begin();
  while (chosen != conversations_.end() && !chosen->wants_to_fork(now)) ++chosen;
  if (chosen == conversations_.end()) return {};

  ++board_.forks;
  ++board_.children;
  const uint64_t childs_seed = dice_.next();
  const pid_t child = fork();
  if (child < 0) return os_error("fork");
  if (child == 0) {
    is_first_ = false;
    dice_ = Dice(childs_seed);
    listener_.reset();
    abandoned_.clear();
    conversations_.remove_if([&](const Conversation& other) { return &other != &*chosen; });
    // Otherwise the two race.
    if (dice_.one_in(2)) usleep(static_cast<useconds_t>(dice_.between(100, 50'000)));
    return {};
  }
  if (!is_first_ && dice_.one_in(2)) {
    // With the socket still open.
    ++board_.parent_exits;
    if (dice_.one_in(2)) _exit(0);
    std::exit(0);
  }
  if (dice_.one_in(3)) abandoned_.push_back({std::move(*chosen), dice_.after_ms(1, 200)});
  conversations_.erase(chosen);
  return {};
}

// The first process inherits every orphan, so it alone waits.
Status Worker::reap_children() {
  int status = 0;
  for (pid_t child = 0; is_first_ && (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    --board_.children;
    if (status != 0) {
      return example::make_error(ECHILD, "process " + std::to_string(child) +
                                             " ended with wait status " + std::to_string(status));
    }
  }
  return {};
}

// It stays until all have spoken: its exit would make its peers fail before their turn.
Status Worker::confess() const {
  std::string text = "process " + std::to_string(getpid()) + " is not stuck, and has:\n";
  for (const Conversation& conversation : conversations_) text += conversation.describe() + "\n";
  std::fputs(text.c_str(), stderr);
  while (board_.phase == Phase::kConfess) poll(nullptr, 0, kTickMs);
  return {};
}

}  // namespace chaos
