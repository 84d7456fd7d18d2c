// exit, exec and the ways of starting another program.
#include <alloca.h>
#include <fcntl.h>

#include <cstdarg>
#include <cstring>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "preload/handover.hpp"
#include "preload/lifecycle.hpp"
#include "preload/stdio_redirects.hpp"
#include "preload/vfork_parent.hpp"
#include "preload/withdrawal.hpp"
#include "provider/support/checked_system_call.hpp"
#include "provider/support/settings.hpp"
#include "provider/transport/rdma/verbs/rdma_api.hpp"

extern "C" int __cxa_at_quick_exit(void (*)(void*), void*) noexcept;
extern "C" int __libc_start_main(void*, int, char**, void*, void*, void*, void*);

IBWSD_NEXT(__cxa_at_quick_exit)
IBWSD_NEXT(__libc_start_main)
IBWSD_NEXT_OF_TYPE(_exit, void(int))
IBWSD_NEXT(daemon)
IBWSD_NEXT(execve)
IBWSD_NEXT(execveat)
IBWSD_NEXT(execvpe)
IBWSD_NEXT(fexecve)
IBWSD_NEXT(posix_spawn)
IBWSD_NEXT(posix_spawnp)
IBWSD_NEXT_OF_TYPE(quick_exit, void(int) noexcept)
IBWSD_NEXT(vfork)

namespace ibwsd {
namespace {

// Other libraries' destructors run after this one and may still write. A handler registered now
// runs after all of them.
[[gnu::destructor]] void on_unload() {
  const auto last_step = [](int, void*) {
    flush_socket_streams();
    before_exit();
  };
  // After this, rdma-core can no longer be loaded.
  if (has_sockets() &&
      enter(false, [] { return FallbackPolicy::from(settings()).needs_link_at_exit(); })) {
    flush_socket_streams();
  }
  forbid_loading_rdma();
  if (Descriptors::any() && on_exit(last_step, nullptr) != 0) {
    last_step(0, nullptr);
  }
}

int silence_standard_streams() {
  const int null = open("/dev/null", O_RDWR);
  if (null < 0) {
    return -1;
  }
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    dup2(null, fd);
  }
  return null > STDERR_FILENO ? close(null) : 0;
}

// Handlers run in reverse, so the first one follows all of the program's, which may still write.
void follow_quick_exit() {
  static constinit std::atomic<bool> follows = false;
  if (!follows.exchange(true)) {
    real::__cxa_at_quick_exit([](void*) { before_exit(); }, nullptr);
  }
}

template <typename Exec>
int exec_with(const ProgramFile& program, char* const environment[], Exec exec) {
  Handover handover(Handover::Start::kExec, program, environment, nullptr);
  if (handover.error() != 0) {
    return with_errno(-handover.error());
  }
  std::optional<ProcessExit> leaving;
  // A search of PATH tries many files. To let go of the sockets for each would make another
  // holder's close at that moment the last.
  if (has_sockets() && !enter(false, [&] { return is_missing(program); })) {
    enter([&] { leaving.emplace(ExitKind::kExec); });
    give_back_fault_signals(true);
  }
  const int result = handover.pass_on(environment, exec);
  if (leaving) {
    enter([&] { std::exchange(leaving, std::nullopt)->cancel(); });
  }
  handover.cancel();
  return result;
}

// The list forms. They allocate on the stack, since they may be called after vfork.
template <typename Exec>
int exec_list(const ProgramFile& program, const char* first, va_list rest, bool takes_environment,
              Exec exec) {
  va_list counting;
  va_copy(counting, rest);
  size_t count = 0;
  for (const char* word = first; !is_null(word); word = va_arg(counting, const char*)) {
    ++count;
  }
  va_end(counting);
  auto** words = static_cast<char**>(alloca((count + 1) * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  for (size_t i = 1; i <= count; ++i) {
    words[i] = va_arg(rest, char*);
  }
  char** environment = takes_environment ? va_arg(rest, char**) : environ;
  return exec_with(program, environment, [&](auto given) { return exec(words, given); });
}

}  // namespace

IBWSD_HOOK int __libc_start_main(void* main, int count, char** words, void* init, void* finish,
                                 void* loader_finish, void* stack_end) {
  find_rseq_areas();
  Handover::receive(std::span(words, count));
  return real::__libc_start_main(main, count, words, init, finish, loader_finish, stack_end);
}

IBWSD_HOOK void _exit(int status) {
  before_exit();
  real::_exit(status);
  __builtin_unreachable();
}

IBWSD_HOOK void _Exit(int status) noexcept {
  _exit(status);
}

// What at_quick_exit() calls.
IBWSD_HOOK int __cxa_at_quick_exit(void (*handler)(void*), void* library) noexcept {
  follow_quick_exit();
  return real::__cxa_at_quick_exit(handler, library);
}

IBWSD_HOOK void quick_exit(int status) noexcept {
  follow_quick_exit();
  real::quick_exit(status);
  __builtin_unreachable();
}

// In libc's own, the parent would leave past the hook above, and take its streams with it.
IBWSD_HOOK int daemon(int keeps_directory, int keeps_streams) noexcept {
  if (!has_sockets()) {
    return real::daemon(keeps_directory, keeps_streams);
  }
  const pid_t child = fork();
  if (child > 0) {
    _exit(0);
  }
  if (child < 0 || setsid() < 0) {
    return -1;
  }
  if (keeps_directory == 0) {
    [[maybe_unused]] const int changed = chdir("/");
  }
  return keeps_streams == 0 ? silence_standard_streams() : 0;
}

IBWSD_HOOK int execve(const char* path, char* const words[], char* const environment[]) noexcept {
  return exec_with({path}, environment,
                   [&](auto given) { return real::execve(path, words, given); });
}

IBWSD_HOOK int execveat(int directory, const char* path, char* const words[],
                        char* const environment[], int flags) noexcept {
  return exec_with({.path = path, .directory = directory}, environment, [&](auto given) {
    return real::execveat(directory, path, words, given, flags);
  });
}

IBWSD_HOOK int fexecve(int fd, char* const words[], char* const environment[]) noexcept {
  return exec_with({.path = "", .directory = fd}, environment,
                   [&](auto given) { return real::fexecve(fd, words, given); });
}

IBWSD_HOOK int execvpe(const char* file, char* const words[], char* const environment[]) noexcept {
  return exec_with({.path = file, .searches = true}, environment,
                   [&](auto given) { return real::execvpe(file, words, given); });
}

IBWSD_HOOK int execv(const char* path, char* const words[]) noexcept {
  return execve(path, words, environ);
}

IBWSD_HOOK int execvp(const char* file, char* const words[]) noexcept {
  return execvpe(file, words, environ);
}

#define IBWSD_EXEC_LIST(name, searches, takes_environment, next)                          \
  IBWSD_HOOK int name(const char* program, const char* first, ...) noexcept {             \
    va_list rest;                                                                         \
    va_start(rest, first);                                                                \
    const int result =                                                                    \
        exec_list({program, searches}, first, rest, takes_environment,                    \
                  [&](auto words, auto env) { return real::next(program, words, env); }); \
    va_end(rest);                                                                         \
    return result;                                                                        \
  }

IBWSD_EXEC_LIST(execl, false, false, execve)
IBWSD_EXEC_LIST(execle, false, true, execve)
IBWSD_EXEC_LIST(execlp, true, false, execvpe)

IBWSD_HOOK int posix_spawn(pid_t* child, const char* path,
                           const posix_spawn_file_actions_t* actions,
                           const posix_spawnattr_t* attributes, char* const words[],
                           char* const environment[]) {
  return spawn_with({path}, environment, actions, [&](auto given) {
    return real::posix_spawn(child, path, actions, attributes, words, given);
  });
}

IBWSD_HOOK int posix_spawnp(pid_t* child, const char* file,
                            const posix_spawn_file_actions_t* actions,
                            const posix_spawnattr_t* attributes, char* const words[],
                            char* const environment[]) {
  return spawn_with({.path = file, .searches = true}, environment, actions, [&](auto given) {
    return real::posix_spawnp(child, file, actions, attributes, words, given);
  });
}

// A child that could not ask its parent to hand a socket over gets a memory of its own. So does one
// under valgrind, which would make it a fork that runs no handlers.
extern "C" [[gnu::used]] void* ibwsd_choose_vfork() {
  if (!this_thread.inside && Descriptors::belong_to_this_process()) {
    enter(Descriptors::before_sharing_memory);
  }
  // The child would change only its own mask, but this thread's account of it.
  restore_programs_mask();
  const bool shares_memory = !has_sockets() || enter(false, [] {
    const char* const preloads = getenv("LD_PRELOAD");
    forget_copies_in_child();
    return !Descriptors::has_tracked_socket() ||
           ((preloads == nullptr || std::strstr(preloads, "/vgpreload_") == nullptr) &&
            VforkParent::prepare());
  });
  return shares_memory ? reinterpret_cast<void*>(real::vfork.get())
                       : reinterpret_cast<void*>(&fork);
}

}  // namespace ibwsd

// vfork returns twice on one stack, so its hook must jump to it and leave no frame.
#if defined(__x86_64__)
#define IBWSD_JUMP_TO_CHOICE "push %rax; call ibwsd_choose_vfork; pop %rdx; jmp *%rax"
#elif defined(__aarch64__)
#define IBWSD_JUMP_TO_CHOICE \
  "stp x29, x30, [sp, -16]!; bl ibwsd_choose_vfork; ldp x29, x30, [sp], 16; mov x16, x0; br x16"
#else
#error "the vfork hook has not been written for this processor"
#endif
asm(".pushsection .text; .globl vfork; .type vfork, %function; vfork: " IBWSD_JUMP_TO_CHOICE
    "; .size vfork, . - vfork; .popsection");
