/* Preloaded behind the library, it makes the library's own calls to mmap fail. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#pragma GCC visibility push(default)

static atomic_long granted = LONG_MAX;
static uintptr_t code_start;
static uintptr_t code_end;

static int find_library(struct dl_phdr_info* object, size_t size, void* unused) {
  (void)size, (void)unused;
  for (int i = 0; i < object->dlpi_phnum && strstr(object->dlpi_name, "ibwsd-preload") != NULL;
       ++i) {
    const ElfW(Phdr)* segment = &object->dlpi_phdr[i];
    if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X) != 0) {
      code_start = object->dlpi_addr + segment->p_vaddr;
      code_end = code_start + segment->p_memsz;
    }
  }
  return 0;
}

void refuse_mappings_after(long count) {
  dl_iterate_phdr(find_library, NULL);
  granted = count;
}

int has_refused_a_mapping(void) {
  return granted < 0;
}

void* mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset) {
  const uintptr_t caller = (uintptr_t)__builtin_return_address(0);
  if (caller >= code_start && caller < code_end && --granted < 0) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return mmap64(address, size, protection, flags, fd, offset);
}
