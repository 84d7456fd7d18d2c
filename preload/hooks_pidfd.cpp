// pidfd_spawn and pidfd_spawnp, which glibc has from 2.39.
#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/lifecycle.hpp"

namespace ibwsd {
namespace {

using PidfdSpawn = int(int*, const char*, const posix_spawn_file_actions_t*,
                       const posix_spawnattr_t*, char* const[], char* const[]);

constinit Next<PidfdSpawn> spawn_by_path{"pidfd_spawn"};
constinit Next<PidfdSpawn> spawn_by_search{"pidfd_spawnp"};

// A program may find these hooks where libc has no such function. It then gets the answer that libc
// gives on a kernel that is too old, which every caller must expect.
template <typename... Arguments>
int spawn_with(Next<PidfdSpawn>& spawn, Arguments... arguments) {
  if (spawn.get() == nullptr) {
    return ENOSYS;
  }
  if (Descriptors::any() && !this_thread.inside && Descriptors::belong_to_this_process()) {
    enter(return_inheritable_sockets);
  }
  return spawn(arguments...);
}

}  // namespace

IBWSD_HOOK int pidfd_spawn(int* child, const char* path, const posix_spawn_file_actions_t* actions,
                           const posix_spawnattr_t* attributes, char* const words[],
                           char* const environment[]) {
  return spawn_with(spawn_by_path, child, path, actions, attributes, words, environment);
}

IBWSD_HOOK int pidfd_spawnp(int* child, const char* file, const posix_spawn_file_actions_t* actions,
                            const posix_spawnattr_t* attributes, char* const words[],
                            char* const environment[]) {
  return spawn_with(spawn_by_search, child, file, actions, attributes, words, environment);
}

}  // namespace ibwsd
