#include "provider/transport/wire.hpp"

#include <sys/random.h>

#include <cerrno>

namespace ibwsd {

Result<Token> random_token() {
  Token token{};
  ssize_t size = 0;
  do {
    size = getrandom(token.data(), token.size(), 0);
  } while (size < 0 && errno == EINTR);
  // A seccomp filter can make the call return 0.
  if (size != std::ssize(token)) {
    return system_error("getrandom", size < 0 ? errno : EIO);
  }
  return token;
}

Result<Secrets> fresh_secrets(const Token& peer_challenge) {
  Secrets secrets{.peer_challenge = peer_challenge};
  for (Token* secret : {&secrets.own_challenge, &secrets.move_secret, &secrets.salt}) {
    const Token token = IBWSD_TRY(random_token());
    *secret = token;
  }
  return secrets;
}

}  // namespace ibwsd
