/* A library whose calls the loader binds, for cases that load it with RTLD_DEEPBIND. */
#define _GNU_SOURCE
#include <aio.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC visibility push(default)

ssize_t __write(int fd, const void* data, size_t size);

ssize_t plugin_write(int fd, const void* data, size_t size) {
  return write(fd, data, size);
}

ssize_t plugin_write_by_alias(int fd, const void* data, size_t size) {
  return __write(fd, data, size);
}

ssize_t plugin_write_by_next(int fd, const void* data, size_t size) {
  ssize_t (*next)(int, const void*, size_t) = dlsym(RTLD_NEXT, "write");
  return next(fd, data, size);
}

ssize_t plugin_send(int fd, const void* data, size_t size) {
  return send(fd, data, size, 0);
}

ssize_t plugin_read(int fd, void* data, size_t size) {
  return read(fd, data, size);
}

int plugin_close(int fd) {
  return close(fd);
}

/* These three give 1 if there is something to read within the time. */
int plugin_poll(int fd, int seconds) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, seconds * 1000);
}

int plugin_select(int fd, int seconds) {
  fd_set set = {0};
  FD_SET(fd, &set);
  return select(fd + 1, &set, NULL, NULL, &(struct timeval){seconds, 0});
}

int plugin_epoll(int fd, int seconds) {
  struct epoll_event event = {.events = EPOLLIN};
  const int set = epoll_create1(0);
  epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
  const int ready = epoll_wait(set, &event, 1, seconds * 1000);
  close(set);
  return ready;
}

int plugin_load(const char* path) {
  return dlopen(path, RTLD_NOW) != NULL;
}

int plugin_open_by_number(const char* path) {
  return (int)syscall(SYS_openat, AT_FDCWD, path, O_WRONLY);
}

/* `form` is "read" or "write", which "64" or " by list" may follow. Waits for the result. */
ssize_t plugin_aio(const char* form, int fd, void* data, size_t size) {
  const int reads = form[0] == 'r';
  struct aiocb request = {.aio_fildes = fd,
                          .aio_lio_opcode = reads ? LIO_READ : LIO_WRITE,
                          .aio_buf = data,
                          .aio_nbytes = size};
  struct aiocb* list = &request;
  int refused = 0;
  if (strstr(form, "list") != NULL) {
    refused = lio_listio(LIO_NOWAIT, &list, 1, NULL);
  } else if (strstr(form, "64") != NULL) {
    refused = (reads ? aio_read64 : aio_write64)((struct aiocb64*)&request);
  } else {
    refused = (reads ? aio_read : aio_write)(&request);
  }
  return refused || aio_suspend((const struct aiocb* const*)&list, 1, NULL) ? -1
                                                                            : aio_return(&request);
}
