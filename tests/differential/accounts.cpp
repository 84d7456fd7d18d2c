#include "tests/differential/accounts.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "tests/differential/calls.hpp"
#include "tests/differential/report.hpp"

namespace differential {
namespace {

tcp_info info_of(const End& end) {
  tcp_info info{};
  socklen_t size = sizeof info;
  must(getsockopt(end.fd(), IPPROTO_TCP, TCP_INFO, &info, &size), "TCP_INFO");
  return info;
}

}  // namespace

int64_t tcp_state(const End& end) {
  return info_of(end).tcpi_state;
}

int64_t surplus_received(const End& end) {
  return static_cast<int64_t>(info_of(end).tcpi_bytes_received - end.received) - unread(end.fd());
}

int64_t output_queue(const End& end) {
  int count = 0;
  must(ioctl(end.fd(), SIOCOUTQ, &count), "SIOCOUTQ");
  return count;
}

void acknowledge_now(const End& end) {
  const int on = 1;
  must(setsockopt(end.fd(), IPPROTO_TCP, TCP_QUICKACK, &on, sizeof on), "TCP_QUICKACK");
}

}  // namespace differential
