// An echo server with blocking calls and a thread for each connection.

#include <thread>
#include <vector>

#include "examples/support/listener.hpp"

namespace example {
namespace {

constexpr size_t kBufferSize = 128 * 1024;

Status echo(const Socket& client) {
  IBWSD_TRY(client.disable_nagle());
  std::vector<std::byte> buffer(kBufferSize);
  while (true) {
    const ssize_t count = recv(client.fd(), buffer.data(), buffer.size(), 0);
    if (count == 0) return {};
    if (count < 0) {
      if (errno == EINTR) continue;
      return os_error("recv");
    }
    IBWSD_TRY(client.send_all(std::span(buffer).first(count)));
  }
}

Status serve(const ServerOptions& options) {
  auto listener = IBWSD_TRY(listen_and_announce(options.address));

  std::vector<std::jthread> awaited;
  for (int64_t accepted = 0; options.accepts_more_than(accepted);) {
    const int fd = accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC);
    if (fd < 0) {
      if (errno == EINTR || errno == ECONNABORTED) continue;
      return os_error("accept");
    }
    ++accepted;
    std::jthread worker([client = Socket(fd)] {
      if (auto status = echo(client); !status) print_error(status.error());
    });
    if (options.connections == 0) {
      worker.detach();
    } else {
      awaited.push_back(std::move(worker));
    }
  }
  return {};
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  using namespace example;
  auto options = parse_server_options("Echoes TCP, with a thread per connection.", argc, argv);
  if (!options) return fail(options.error(), kExitUsage);
  auto status = serve(*options);
  return status ? 0 : fail(status.error());
}
