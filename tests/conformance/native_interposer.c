/* Another preloaded library. It finds libc's functions at their first call, in each usual way. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <spawn.h>
#include <sys/uio.h>
#include <unistd.h>

#pragma GCC visibility push(default)

ssize_t __write(int fd, const void* data, size_t size);

_Atomic int interposed_calls;

ssize_t writev(int fd, const struct iovec* parts, int count) {
  __typeof__(writev)* next = dlsym(RTLD_NEXT, "writev");
  ++interposed_calls;
  return next(fd, parts, count);
}

ssize_t readv(int fd, const struct iovec* parts, int count) {
  __typeof__(readv)* next = dlsym(dlopen(LIBC_SO, RTLD_LAZY), "readv");
  ++interposed_calls;
  return next(fd, parts, count);
}

ssize_t write(int fd, const void* data, size_t size) {
  ++interposed_calls;
  return __write(fd, data, size);
}

/* Stands in for the function of glibc 2.39, which also starts the program past every hook. It gives
   a process id for a descriptor. */
int pidfd_spawn(int* child, const char* path, const posix_spawn_file_actions_t* actions,
                const posix_spawnattr_t* attributes, char* const words[],
                char* const environment[]) {
  __typeof__(posix_spawn)* next = dlsym(RTLD_NEXT, "posix_spawn");
  return next(child, path, actions, attributes, words, environment);
}
