#include "preload/stdio_redirects.hpp"

#include <gnu/lib-names.h>
#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include <pty.h>
#include <stdio_ext.h>
#include <utmp.h>
#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/loaded_object.hpp"

// glibc exports its list of streams, but no longer declares it.
extern "C" FILE* _IO_list_all;
extern "C" void _IO_list_lock();
extern "C" void _IO_list_unlock();

IBWSD_NEXT(forkpty)
IBWSD_NEXT(freopen)
IBWSD_NEXT(freopen64)
IBWSD_NEXT(login_tty)
IBWSD_NEXT(perror)

namespace ibwsd {
namespace {

using Address = LoadedObject::Address;

constinit std::atomic<bool> redirected = false;
ssize_t (*libcs_read)(FILE*, void*, ssize_t) = nullptr;
ssize_t (*libcs_write)(FILE*, const void*, ssize_t) = nullptr;

ssize_t read_stream(FILE* stream, void* data, ssize_t size) {
  return Descriptors::concerns_us(stream->_fileno) ? read(stream->_fileno, data, size)
                                                   : libcs_read(stream, data, size);
}

// stdio expects all to be written, or else its error flag to be set.
ssize_t write_stream(FILE* stream, const void* data, ssize_t size) {
  if (!Descriptors::concerns_us(stream->_fileno)) {
    return libcs_write(stream, data, size);
  }
  ssize_t done = 0;
  while (done < size) {
    const ssize_t sent = write(stream->_fileno, static_cast<const char*>(data) + done, size - done);
    if (sent < 0) {
      stream->_flags |= _IO_ERR_SEEN;
      break;
    }
    done += sent;
  }
  return done;
}

// Gives false unless the table has the function.
bool replace(const LoadedObject& libc, const char* table_name, Address function, Address hook) {
  const LoadedObject::Symbol* symbol = libc.find(table_name);
  if (symbol == nullptr) {
    return false;
  }
  const std::span table(reinterpret_cast<Address*>(libc.address_of(*symbol)),
                        symbol->st_size / sizeof(Address));
  const auto slot = std::ranges::find(table, function);
  const LoadedObject::WriteAccess access(libc, std::as_writable_bytes(table));
  if (slot == table.end() || !access) {
    return false;
  }
  std::atomic_ref(*slot).store(hook);
  return true;
}

void change_tables() {
  const std::vector<LoadedObject> objects = LoadedObject::all();
  const auto libc =
      std::ranges::find_if(objects, [](const auto& one) { return one.is_named(LIBC_SO); });
  const auto address_of = [&](const char* name) {
    const LoadedObject::Symbol* symbol = libc != objects.end() ? libc->find(name) : nullptr;
    return symbol != nullptr ? libc->address_of(*symbol) : 0;
  };
  const Address reads = address_of("_IO_file_read");
  const Address writes = address_of("_IO_file_write");
  libcs_read = reinterpret_cast<decltype(libcs_read)>(reads);
  libcs_write = reinterpret_cast<decltype(libcs_write)>(writes);
  redirected =
      reads != 0 && writes != 0 &&
      std::ranges::all_of(std::array{"_IO_file_jumps", "_IO_wfile_jumps"}, [&](const char* table) {
        return replace(*libc, table, reads, reinterpret_cast<Address>(&read_stream)) &&
               replace(*libc, table, writes, reinterpret_cast<Address>(&write_stream));
      });
}

// For a call that gives 0 where it has put a terminal on them.
int forget_standard_descriptors(int result) {
  for (int fd = 0; result == 0 && fd <= STDERR_FILENO; ++fd) {
    forget_stale(fd);
  }
  return result;
}

}  // namespace

bool redirect_stdio() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, change_tables);
  return redirected;
}

void flush_socket_streams() {
  if (!redirected) {
    return;
  }
  _IO_list_lock();
  for (FILE* stream = _IO_list_all; stream != nullptr; stream = stream->_chain) {
    // Another thread may hold a stream's lock for ever.
    if (Descriptors::concerns_us(stream->_fileno) && __fpending(stream) > 0 &&
        ftrylockfile(stream) == 0) {
      fflush_unlocked(stream);
      funlockfile(stream);
    }
  }
  _IO_list_unlock();
}

// These replace a stream's descriptor past the hooks.
#define IBWSD_FREOPEN(name)                                                 \
  IBWSD_HOOK FILE* name(const char* path, const char* mode, FILE* stream) { \
    if (Descriptors::concerns_us(stream->_fileno)) {                        \
      fflush(stream);                                                       \
      before_closing(stream->_fileno);                                      \
    }                                                                       \
    return forget_stale(real::name(path, mode, stream));                    \
  }

IBWSD_FREOPEN(freopen)
IBWSD_FREOPEN(freopen64)

IBWSD_HOOK int login_tty(int terminal) noexcept {
  return forget_standard_descriptors(real::login_tty(terminal));
}

IBWSD_HOOK int forkpty(int* master, char* name, const termios* modes,
                       const winsize* size) noexcept {
  return forget_standard_descriptors(real::forkpty(master, name, modes, size));
}

// libc's own writes to a copy of the descriptor, which it makes past the hooks.
IBWSD_HOOK void perror(const char* text) {
  if (!Descriptors::concerns_us(stderr->_fileno)) {
    return real::perror(text);
  }
  const bool has_text = text != nullptr && *text != 0;
  fprintf(stderr, "%s%s%s\n", has_text ? text : "", has_text ? ": " : "", strerror(errno));
}

}  // namespace ibwsd
