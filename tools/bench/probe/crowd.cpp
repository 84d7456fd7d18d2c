// Many connections, with one thread and one epoll set at each end. The server echoes. The client
// connects, and then waits: SIGUSR1 has it exchange a byte on every connection, and SIGUSR2 has it
// keep ten of them busy and time epoll_wait.
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <vector>

#include "examples/support/listener.hpp"
#include "tools/bench/probe/probe.hpp"

namespace probe {
namespace {

constexpr size_t kBusyConnections = 10;
constexpr Clock::duration kTimeForFirstLink = std::chrono::milliseconds(100);

class Crowd {
 public:
  Status add(Socket socket) {
    epoll_event event{.events = EPOLLIN, .data = {.fd = socket.fd()}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket.fd(), &event) != 0) return os_error("epoll");
    sockets_.push_back(std::move(socket));
    return sockets_.back().disable_nagle();
  }

  // Empty after a failure.
  std::span<const epoll_event> await_ready() {
    const int count =
        epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), -1);
    return std::span(events_).first(std::max(count, 0));
  }

  std::span<const Socket> sockets() const { return sockets_; }

 private:
  UniqueFd epoll_{epoll_create1(EPOLL_CLOEXEC)};
  std::vector<Socket> sockets_;
  std::array<epoll_event, 64> events_{};
};

Status exchange_bytes(std::span<const Socket> sockets) {
  for (const Socket& socket : sockets) {
    if (!send_byte(socket.fd())) return os_error("send");
  }
  for (const Socket& socket : sockets) {
    if (!receive_byte(socket.fd())) return os_error("recv");
  }
  return {};
}

// Without the exchange, the client would overflow the server's backlog, and lose a second.
Status connect_one(Crowd& crowd, const Options& options) {
  auto socket = IBWSD_TRY(Socket::connect(options.address));
  IBWSD_TRY(crowd.add(std::move(socket)));
  return exchange_bytes(crowd.sockets().last(1));
}

Status time_epoll(Crowd& crowd, Clock::duration duration) {
  std::array<int, kBusyConnections> busy{};
  for (size_t i = 0; i < busy.size(); ++i) {
    busy[i] = crowd.sockets()[i * crowd.sockets().size() / busy.size()].fd();
  }
  Histogram waits;
  const auto round = [&] {
    for (const int fd : busy) {
      if (!send_byte(fd)) return false;
    }
    // With every echo here already, the call's time is its cost, and not the server's.
    for (const int fd : busy) {
      if (!receive_byte(fd, MSG_PEEK)) return false;
    }
    for (size_t owed = busy.size(); owed > 0;) {
      const Clock::time_point before = Clock::now();
      const std::span<const epoll_event> ready = crowd.await_ready();
      waits.record(Clock::now() - before);
      if (ready.empty()) return false;
      for (const epoll_event& event : ready) {
        if (!receive_byte(event.data.fd)) return false;
      }
      owed -= ready.size();
    }
    return true;
  };
  IBWSD_TRY(report(time_each(duration, "echo", round), "round"));
  return report(std::move(waits), "epoll_wait");
}

}  // namespace

Status serve_crowd(const Options& options) {
  std::printf("process %d\n", getpid());
  auto listener = IBWSD_TRY(example::listen_and_announce(options.address));
  const int listening = listener.fd();
  Crowd crowd;
  IBWSD_TRY(crowd.add(std::move(listener)));
  while (true) {
    const std::span<const epoll_event> ready = crowd.await_ready();
    if (ready.empty()) return os_error("epoll_wait");
    for (const epoll_event& event : ready) {
      if (event.data.fd == listening) {
        Socket socket(accept(listening, nullptr, nullptr));
        if (socket.fd() < 0) return os_error("accept");
        IBWSD_TRY(crowd.add(std::move(socket)));
      } else if (receive_byte(event.data.fd, MSG_DONTWAIT) ? !send_byte(event.data.fd)
                                                           : errno != EAGAIN) {
        return os_error("echo");
      }
    }
  }
}

Status drive_crowd(const Options& options) {
  if (options.connections < static_cast<int>(kBusyConnections)) {
    return make_error(EINVAL,
                      "--connections has to be at least " + std::to_string(kBusyConnections));
  }
  sigset_t orders;
  sigemptyset(&orders);
  sigaddset(&orders, SIGUSR1);
  sigaddset(&orders, SIGUSR2);
  sigprocmask(SIG_BLOCK, &orders, nullptr);
  std::printf("process %d\n", getpid());

  Crowd crowd;
  IBWSD_TRY(connect_one(crowd, options));
  // The first connection gets its link, so that the others go to a known peer.
  for (const Clock::time_point until = Clock::now() + kTimeForFirstLink; Clock::now() < until;) {
    IBWSD_TRY(exchange_bytes(crowd.sockets()));
  }
  const Clock::time_point start = Clock::now();
  for (int made = 1; made < options.connections; ++made) {
    IBWSD_TRY(connect_one(crowd, options));
  }
  for (int sweep = 0;; ++sweep) {
    std::printf("sweep %d ended at %.3f ms\n", sweep,
                std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    std::fflush(stdout);
    int order = 0;
    sigwait(&orders, &order);
    IBWSD_TRY(order == SIGUSR1 ? exchange_bytes(crowd.sockets())
                               : time_epoll(crowd, options.duration));
  }
}

}  // namespace probe
