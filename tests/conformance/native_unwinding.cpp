// A C++ program that echoes until it gets "!", has its stack unwound from within a blocked recv,
// and echoes again. In between it sends "u" if its destructor ran.
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <array>
#include <csignal>
#include <string>

namespace {

struct Alarm {};

int destructors_run = 0;
// The compiler takes libc's functions to throw nothing.
ssize_t (*volatile receive)(int, void*, size_t, int) = recv;

void* block(void* socket) {
  const struct Counted {
    ~Counted() { ++destructors_run; }
  } counted;
  char byte = 0;
  receive(*static_cast<int*>(socket), &byte, 1, 0);
  return nullptr;
}

bool throws_from_handler(int socket) {
  signal(SIGALRM, [](int) { throw Alarm(); });  // NOLINT(bugprone-signal-handler)
  try {
    const itimerval soon{.it_interval = {}, .it_value = {.tv_sec = 0, .tv_usec = 100'000}};
    setitimer(ITIMER_REAL, &soon, nullptr);
    block(&socket);
  } catch (const Alarm&) {
    return true;
  }
  return false;
}

bool is_cancelled(int socket) {
  pthread_t thread{};
  void* result = nullptr;
  return pthread_create(&thread, nullptr, block, &socket) == 0 && pthread_cancel(thread) == 0 &&
         pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED;
}

void echo_until_told(int socket) {
  std::array<char, 4096> bytes{};
  for (ssize_t size = 0;
       (size = recv(socket, bytes.data(), bytes.size(), 0)) > 0 && bytes[0] != '!';) {
    send(socket, bytes.data(), size, 0);
  }
}

}  // namespace

// usage: conformance-unwinding PORT throw|cancel
int main(int /*count*/, char** words) {
  const sockaddr_in server{.sin_family = AF_INET,
                           .sin_port = htons(static_cast<uint16_t>(std::stoi(words[1]))),
                           .sin_addr = {htonl(INADDR_LOOPBACK)},
                           .sin_zero = {}};
  const int client = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(client, reinterpret_cast<const sockaddr*>(&server), sizeof server) != 0) {
    return 1;
  }
  const auto unwind = words[2] == std::string("throw") ? throws_from_handler : is_cancelled;
  echo_until_told(client);
  send(client, unwind(client) && destructors_run == 1 ? "u" : "?", 1, 0);
  echo_until_told(client);
}
