#pragma once

#include "provider/transport/transport.hpp"

namespace ibwsd {

// How a connection came about: what a process must know of it that the kernel does not tell.
struct Provenance {
  Role role = Role::kClient;
  ListenAddress listener;  // For a server.
};

}  // namespace ibwsd
