#include "provider/transport/wire.hpp"

#include <sys/random.h>

#include <cerrno>

namespace ibwsd {
namespace {

// The kernel never cuts a request of up to 256 bytes short.
template <typename Bytes>
Result<Bytes> random_bytes() {
  Bytes bytes{};
  ssize_t size = 0;
  do {
    size = getrandom(&bytes, sizeof bytes, 0);
  } while (size < 0 && errno == EINTR);
  // A seccomp filter can make the call return 0.
  if (size != sizeof bytes) {
    return system_error("getrandom", size < 0 ? errno : EIO);
  }
  return bytes;
}

}  // namespace

Result<Token> random_token() {
  return random_bytes<Token>();
}

Result<Secrets> fresh_secrets(const Token& peer_challenge) {
  Secrets secrets = IBWSD_TRY(random_bytes<Secrets>());
  secrets.peer_challenge = peer_challenge;
  return secrets;
}

}  // namespace ibwsd
