#include "examples/support/listener.hpp"

#include "examples/support/command_line.hpp"

namespace example {

Result<ServerOptions> parse_server_options(const std::string& summary, int argc, char** argv) {
  int connections = 0;
  CommandLine command_line(summary);
  command_line.add("c,connections", "Exit after serving this many; 0: never", connections);
  auto address = IBWSD_TRY(command_line.parse(argc, argv));
  if (connections < 0) return make_error(EINVAL, "--connections cannot be negative");
  return ServerOptions{address, connections};
}

Result<Socket> listen_and_announce(const Address& address) {
  auto listener = IBWSD_TRY(Socket::listen(address));
  auto bound = IBWSD_TRY(listener.local_address());
  std::printf("listening on %s\n", bound.text().c_str());
  std::fflush(stdout);
  return listener;
}

}  // namespace example
