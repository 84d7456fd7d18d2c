#include "provider/support/log.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "provider/support/cancellation.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {
namespace {

// A daemon that closed descriptor 2 may have a connection there by now.
bool stderr_is_a_connection() {
  int domain = 0;
  socklen_t size = sizeof domain;
  return getsockopt(STDERR_FILENO, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain != AF_UNIX;
}

}  // namespace

void log_always(Level level, std::string_view message) {
  const NoCancellation no_cancellation;
  constexpr std::array kNames{"", "error", "warning", "info", "debug"};
  const std::string line =
      concat("ibwsd[", getpid(), "] ", kNames[static_cast<int>(level)], ": ", message, "\n");

  // Opened for each line, so that the file may be rotated and holds no descriptor.
  const char* path = settings().log_file.data();
  const PrivateFd file(*path != '\0' ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666)
                                     : -1);
  if (file || !stderr_is_a_connection()) {
    [[maybe_unused]] const ssize_t written =
        write(file ? file.get() : STDERR_FILENO, line.data(), line.size());
  }
}

}  // namespace ibwsd
