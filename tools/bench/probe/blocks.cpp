// One stream of blocks, each sent by one blocking call and received by one.
#include <vector>

#include "examples/support/listener.hpp"
#include "tools/bench/probe/probe.hpp"

namespace probe {
namespace {

// Single bytes are echoed for this long first, so that a library has set its link up.
constexpr std::chrono::milliseconds kWarmUp{100};

enum class Order : char { kEcho, kReceiveBlocks };

bool exchange(const Socket& socket, Order order) {
  return send_byte(socket.fd(), static_cast<char>(order)) && receive_byte(socket.fd());
}

// Filled, since untouched pages would all be the kernel's one page of zeros.
std::vector<std::byte> make_block(const Options& options) {
  std::vector<std::byte> block(options.size, std::byte{1});
  return block;
}

}  // namespace

Status receive_blocks(const Options& options) {
  std::vector<std::byte> block = make_block(options);
  auto listener = IBWSD_TRY(example::listen_and_announce(options.address));
  const Socket socket(accept(listener.fd(), nullptr, nullptr));
  if (socket.fd() < 0) return os_error("accept");
  for (Order order = Order::kEcho; order == Order::kEcho;) {
    if (recv(socket.fd(), &order, 1, 0) != 1 || !send_byte(socket.fd())) return os_error("echo");
  }
  while (true) {
    const ssize_t count = recv(socket.fd(), block.data(), block.size(), MSG_WAITALL);
    if (count < 0) return os_error("recv");
    if (count == 0) break;
    if (static_cast<size_t>(count) != block.size())
      return make_error(ECONNRESET, "the stream ended within a block");
  }
  if (!send_byte(socket.fd())) return os_error("send");
  return {};
}

Status send_blocks(const Options& options) {
  const std::vector<std::byte> block = make_block(options);
  auto socket = IBWSD_TRY(Socket::connect(options.address));
  IBWSD_TRY(time_each(kWarmUp, "echo", [&] { return exchange(socket, Order::kEcho); }));
  if (!exchange(socket, Order::kReceiveBlocks)) return os_error("echo");

  const Clock::time_point start = Clock::now();
  auto sends = IBWSD_TRY(time_each(options.duration, "send",
                                   [&] { return static_cast<bool>(socket.send_all(block)); }));
  // What is still in a buffer has not been delivered.
  if (shutdown(socket.fd(), SHUT_WR) != 0 || !receive_byte(socket.fd())) return os_error("end");
  std::printf(R"({"name": "stream", "seconds": %.6f})"
              "\n",
              std::chrono::duration<double>(Clock::now() - start).count());
  return report(std::move(sends), "send");
}

}  // namespace probe
