#pragma once

#include "provider/support/mutex.hpp"

namespace ibwsd {

class Socket;

// One mutex guards all the parts of a socket. The compiler cannot tell that two parts belong to the
// same socket, so in annotations this stands for that mutex.
struct CAPABILITY SocketLockTag {};
inline constexpr SocketLockTag socket_lock;
#define SOCKET_LOCKED REQUIRES(socket_lock)
#define SOCKET_GUARDED GUARDED_BY(socket_lock)

}  // namespace ibwsd
