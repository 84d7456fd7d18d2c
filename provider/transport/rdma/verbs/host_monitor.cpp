#include "provider/transport/rdma/verbs/host_monitor.hpp"

#include <ifaddrs.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <sys/stat.h>

#include <string_view>

#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

Result<PrivateFd> join_netlink_groups(int protocol, uint32_t groups) {
  PrivateFd member(socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol));
  struct stat file {};
  if (!member || fstat(member.get(), &file) != 0) {
    return system_error("opening a netlink socket", errno);
  }
  // The kernel would choose the process id as the address, which the program may want to bind.
  constexpr uint32_t kAboveProcessIds = 1U << 31;
  const sockaddr_nl address{.nl_family = AF_NETLINK,
                            .nl_pid = kAboveProcessIds | static_cast<uint32_t>(file.st_ino),
                            .nl_groups = groups};
  if (bind(member.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return system_error("binding a netlink socket", errno);
  }
  return member;
}

}  // namespace

Result<std::set<Endpoint>> host_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return system_error("listing the host's addresses", errno);
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  std::set<Endpoint> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr) {
      continue;
    }
    const bool ipv6 = entry->ifa_addr->sa_family == AF_INET6;
    if (const auto ip =
            Endpoint::from(entry->ifa_addr, ipv6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in))) {
      addresses.insert(*ip);
    }
  }
  return addresses;
}

HostMonitor::Subscription HostMonitor::subscribe(Topic topic, EventLoop::Task handler) {
  Source& source = source_of(topic);
  if (const Status opened = source.socket ? Status() : open(topic); !opened) {
    log(Level::kInfo, Part::kFabric,
        "changes of the host will go unnoticed: ", opened.error().message);
  }
  auto subscription = std::make_shared<EventLoop::Task>(std::move(handler));
  std::erase_if(source.handlers, [](const auto& other) { return other.expired(); });
  source.handlers.push_back(subscription);
  return subscription;
}

Status HostMonitor::open(Topic topic) {
  constexpr uint32_t kKernelUevents = 1;
  auto member =
      IBWSD_TRY(topic == Topic::kDevices
                    ? join_netlink_groups(NETLINK_KOBJECT_UEVENT, kKernelUevents)
                    : join_netlink_groups(NETLINK_ROUTE, RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR));
  auto watched = IBWSD_TRY(EventLoop::Watched::start(loop_, std::move(member), EPOLLIN,
                                                     [this, topic] { read_messages(topic); }));
  source_of(topic).socket.emplace(std::move(watched));
  return {};
}

// A message only prompts the subscribers to look for themselves, so a forged one does no harm.
void HostMonitor::read_messages(Topic topic) {
  constexpr int kMostAtOnce = 64;
  const Source& source = source_of(topic);
  const int fd = source.socket ? source.socket->fd.get() : -1;
  std::array<char, 2048> bytes{};
  bool changed = false;
  for (int count = 0; count < kMostAtOnce; ++count) {
    const ssize_t size = recv(fd, bytes.data(), bytes.size(), 0);
    if (size < 0) {
      const bool messages_lost = errno == ENOBUFS;
      changed = changed || messages_lost;
      break;
    }
    const std::string_view message(bytes.data(), static_cast<size_t>(size));
    changed = changed || topic == Topic::kAddresses ||
              message.find("SUBSYSTEM=infiniband") != std::string_view::npos;
  }
  if (!changed) {
    return;
  }
  // The list is copied, since a handler may subscribe.
  for (const auto& handler : std::vector(source.handlers)) {
    if (const Subscription held = handler.lock()) {
      (*held)();
    }
  }
}

}  // namespace ibwsd
