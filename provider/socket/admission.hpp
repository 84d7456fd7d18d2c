// Whether a socket's bytes may be on a link: only if every use of the socket would see them there.
// For the service thread.
#pragma once

#include "ibwsd/ibwsd.h"
#include "provider/runtime/unhooked_waits.hpp"
#include "provider/socket/socket_lock.hpp"

namespace ibwsd {

// Why no link may be attached now, or IBWSD_REASON_NONE.
ibwsd_reason find_obstacle(Socket& socket) SOCKET_LOCKED;
// Ends a wait that would never see the bytes in the ring. True if one may yet begin.
bool end_unhooked_waits(Socket& socket, const UnhookedWaits& waits);

}  // namespace ibwsd
