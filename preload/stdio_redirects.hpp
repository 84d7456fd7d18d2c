// stdio reads and writes by libc's internal calls, which it finds in tables of functions.
#pragma once

namespace ibwsd {

// Points those tables at the hooks, if it has not yet. False if that cannot be done. Only inside
// the library.
bool redirect_stdio();

// For a socket that has got this descriptor, on which stdio may have a stream without being asked.
inline bool stdio_sees_hooks(int fd) {
  return fd > 2 || redirect_stdio();
}

// For exit. libc would flush them after the last handler, when the peer has been told of the end.
void flush_socket_streams();

}  // namespace ibwsd
