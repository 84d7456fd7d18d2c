/* A C program that links libibwsd: it connects to itself, and says what carries the connection. */
#include <arpa/inet.h>
#include <errno.h>
#include <ibwsd/ibwsd.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void require(int condition, const char* what) {
  if (!condition) {
    perror(what);
    exit(1);
  }
}

static void pass_byte(int from, int to) {
  char byte = 0;
  require(write(from, &byte, 1) == 1 && read(to, &byte, 1) == 1, "echo");
}

int main(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* generic = (struct sockaddr*)&address;
  socklen_t size = sizeof address;
  struct ibwsd_info info;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int client = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, generic, size) == 0 && listen(listener, 1) == 0, "listen");
  require(getsockname(listener, generic, &size) == 0, "getsockname");
  require(ibwsd_query(client, &info, sizeof info) == -1 && errno == ENOTCONN, "too early");
  require(ibwsd_query(listener, &info, sizeof info) == -1 && errno == ENOTCONN, "a listener");
  require(connect(client, generic, size) == 0, "connect");
  const int server = accept(listener, NULL, NULL);
  require(ibwsd_query(client, NULL, sizeof info) == -1 && errno == EINVAL, "no structure");

  do {
    pass_byte(client, server);
    pass_byte(server, client);
    require(ibwsd_query(client, &info, sizeof info) == 0, "ibwsd_query");
  } while (info.reason == IBWSD_REASON_TOO_YOUNG || info.reason == IBWSD_REASON_SETTING_UP);
  printf("%s on %s port %d, APM %s\n", ibwsd_reason_text(info.reason), info.active.device,
         info.active.port, ibwsd_apm_text(info.apm));

  /* A program built with an older, shorter structure. */
  info.apm = UINT32_MAX;
  require(ibwsd_query(client, &info, offsetof(struct ibwsd_info, apm)) == 0, "a short query");
  require(info.apm == UINT32_MAX, "it wrote past the size");
  return 0;
}
