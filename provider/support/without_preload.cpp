#include <cerrno>

#include "ibwsd/ibwsd.h"

// Without the preload no connection is ibwsd's. With it, its own definition comes first.
[[gnu::visibility("default")]] int ibwsd_query(int /*fd*/, ibwsd_info* info, size_t /*size*/) {
  errno = info == nullptr ? EINVAL : ENOTCONN;
  return -1;
}
