#pragma once

#include <cstdint>
#include <string>

#include "examples/support/errors.hpp"
#include "examples/support/socket.hpp"

namespace example {

// What both servers take on the command line.
struct ServerOptions {
  Address address;
  int connections = 0;  // 0: no limit

  bool accepts_more_than(int64_t accepted) const {
    return connections == 0 || accepted < connections;
  }
};

Result<ServerOptions> parse_server_options(const std::string& summary, int argc, char** argv);

// Listens, and prints "listening on ADDRESS:PORT" so that whoever asked for port 0 learns it.
Result<Socket> listen_and_announce(const Address& address);

}  // namespace example
