#pragma once

#include <sys/types.h>

#include "provider/support/endpoint.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {

// For a process that has changed its user since it accepted `socket`: a descriptor that shows that
// it holds the socket, and gives no use of it. Else none.
PrivateFd make_ownership_fd(int socket);

// Whether `user` accepted the TCP socket of this network namespace that has these ends, or
// `ownership_fd` is that socket's.
bool holds_socket(uid_t user, const PrivateFd& ownership_fd, const Ends& ends);

}  // namespace ibwsd
