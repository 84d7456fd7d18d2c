// An echo client that checks every byte, and measures throughput and latency.

#include <atomic>
#include <csignal>

#include "examples/client/exchange.hpp"
#include "examples/client/options.hpp"

namespace example {
namespace {

std::atomic<bool> stop_requested = false;

void stop_on(int signal_number) {
  struct sigaction action {};
  action.sa_handler = [](int) { stop_requested = true; };
  // A second signal ends a client whose tail never comes.
  action.sa_flags = SA_RESETHAND;
  sigaction(signal_number, &action, nullptr);
}

Status run(const ClientOptions& options) {
  auto socket = IBWSD_TRY(Socket::connect(options.server));
  IBWSD_TRY(socket.disable_nagle());
  stop_on(SIGINT);
  stop_on(SIGTERM);
  return Exchange(options, std::move(socket)).run(stop_requested);
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  using namespace example;
  auto options = parse_client_options(argc, argv);
  if (!options) return fail(options.error(), kExitUsage);
  auto status = run(*options);
  return status ? 0 : fail(status.error());
}
