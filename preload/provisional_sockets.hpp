#pragma once

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "provider/socket/provisional_socket.hpp"

namespace ibwsd {

// The entry in the descriptor table for a ProvisionalSocket. It has no pins, and so cannot get one.
struct ProvisionalFile : OpenFile {
  static constexpr int kNoSet = -1;

  ProvisionalFile() { calls_directly = is_provisional = true; }

  // It is held across each system call, so that none is in progress at a promotion.
  Mutex mutex{LockRank::kProvisionalSocket};
  int epoll_set = kNoSet;  // The one that the socket is in.
  epoll_event interest{};
  ProvisionalSocket provisional;
};

// The sockets that have only a ProvisionalSocket. A few common calls are served by that. Any other
// pins the descriptor, which promotes the socket: it gets its Socket, and its entry in an epoll
// set.
class ProvisionalSockets {
 public:
  // For a hook. Gives what `action` makes of the descriptor's ProvisionalFile, or else an empty
  // result, which means that the long way is needed. It stays on the caller's stack.
  template <typename Action>
  [[gnu::always_inline]] static auto serve(int fd, Action action) {
    using Outcome = std::invoke_result_t<Action, ProvisionalFile&>;
    ProvisionalFile* const file = find(fd);
    if (file == nullptr || this_thread.inside || this_thread.changed_by_child != 0) {
      return Outcome{};
    }
    const Inside inside;
    const Guard guard(file->mutex);
    return find(fd) == file ? action(*file) : Outcome{};
  }
  // The same for a system call that does not block, and that a Socket need not hear of.
  template <typename Call>
  [[gnu::always_inline]] static std::optional<int> pass_on(int fd, Call call) {
    return serve(fd, [&](ProvisionalFile& /*file*/) {
      return std::optional<int>(call() == 0 ? 0 : -errno);
    });
  }
  // The same for epoll_ctl.
  static std::optional<int> control(int set, int operation, int fd, epoll_event event);

  // ---- Only inside the library.
  // For descriptors that the kernel has just made. False if the socket is not tracked by this.
  static bool add(int fd, bool nonblocking);
  static bool add_accepted(int fd, bool nonblocking, const Endpoint& peer,
                           const std::shared_ptr<Listener>& listener);
  // False if the socket is not provisional.
  static bool remove(int fd);
  // For want of memory it forgets the socket, which then stays on the kernel.
  static void promote(int fd);
  static void promote_all();

  // From the first of these to the second, no socket is provisional.
  static void before_fork();
  static void after_fork(bool in_child);
  // These two come between them, in the order of the lock ranks.
  static void lock_spares();
  static void unlock_spares(bool in_child);

 private:
  [[gnu::always_inline]] static ProvisionalFile* find(int fd) {
    return static_cast<ProvisionalFile*>(Descriptors::provisional_file(fd));
  }
  static bool add(int fd, bool nonblocking, auto begin);
};

}  // namespace ibwsd
