// pidfd_spawn and pidfd_spawnp, which glibc has from 2.39.
#include "preload/entry.hpp"
#include "preload/handover.hpp"

namespace ibwsd {
namespace {

using PidfdSpawn = int(int*, const char*, const posix_spawn_file_actions_t*,
                       const posix_spawnattr_t*, char* const[], char* const[]);

constinit Next<PidfdSpawn> spawn_by_path{"pidfd_spawn"};
constinit Next<PidfdSpawn> spawn_by_search{"pidfd_spawnp"};

// A program may find these hooks where libc has no such function. It then gets the answer that libc
// gives on a kernel that is too old, which every caller must expect.
template <typename... Arguments>
int spawn_by(Next<PidfdSpawn>& spawn, char* const environment[], int* child, const char* path,
             const posix_spawn_file_actions_t* actions, Arguments... rest) {
  if (spawn.get() == nullptr) {
    return ENOSYS;
  }
  return spawn_with({path, &spawn == &spawn_by_search}, environment, actions,
                    [&](auto given) { return spawn(child, path, actions, rest..., given); });
}

}  // namespace

IBWSD_HOOK int pidfd_spawn(int* child, const char* path, const posix_spawn_file_actions_t* actions,
                           const posix_spawnattr_t* attributes, char* const words[],
                           char* const environment[]) {
  return spawn_by(spawn_by_path, environment, child, path, actions, attributes, words);
}

IBWSD_HOOK int pidfd_spawnp(int* child, const char* file, const posix_spawn_file_actions_t* actions,
                            const posix_spawnattr_t* attributes, char* const words[],
                            char* const environment[]) {
  return spawn_by(spawn_by_search, environment, child, file, actions, attributes, words);
}

}  // namespace ibwsd
