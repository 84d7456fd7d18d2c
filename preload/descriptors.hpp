#pragma once

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <vector>

#include <functional>
#include <span>
#include "preload/epoll_membership.hpp"
#include "provider/socket/socket.hpp"
#include "provider/support/own_stack.hpp"
#include "provider/support/page_size.hpp"
#include "provider/support/trigger.hpp"

namespace ibwsd {

class EpollSet;
class Listener;
class SubmissionQueue;

// What the library knows of one open file of the program's, which several descriptors may name.
// The objects are reused and never freed, so that a look-up needs no lock.
struct OpenFile {
  // One for all its descriptors together, and one for each call in progress.
  std::atomic<uint32_t> pins = 0;
  bool is_provisional = false;  // It is a ProvisionalFile. This never changes.
  std::atomic<bool> is_epoll = false;
  std::shared_ptr<Socket> socket;
  std::atomic<const Socket*> identity = nullptr;  // The same, to compare without a pin.
  // A hint that try_direct_call() may serve the socket, as of the last call that took the long way.
  std::atomic<bool> calls_directly = false;
  std::shared_ptr<Listener> listener;
  std::shared_ptr<EpollSet> epoll;
  std::atomic<bool> is_ring = false;
  std::shared_ptr<SubmissionQueue> ring;  // Null if liburing shows the ring's requests.
  std::atomic<uint64_t> inode = 0;        // A socket's, once a new program has needed it.
  // Descriptors::changes() when it last got a descriptor, or one's close-on-exec flag was written.
  std::atomic<uint64_t> last_change = 0;
  std::atomic<int> inheritable = -1;  // A descriptor that has been seen to be so since then.
  std::vector<int> descriptors;       // Under the table's lock.
  EpollMembership epoll_sets;         // Under the table's lock.
  OpenFile* next = nullptr;           // In the list of free files, or of those that a fork copies.
};

// Keeps a file open for the length of a call, as the kernel does. Only inside the library.
class Pin {
 public:
  Pin() = default;
  explicit Pin(OpenFile* file) : file_(file) {}
  Pin(Pin&& other) noexcept : file_(std::exchange(other.file_, nullptr)) {}
  [[gnu::always_inline]] inline ~Pin();

  explicit operator bool() const { return file_ != nullptr; }
  OpenFile* operator->() const { return file_; }
  OpenFile& operator*() const { return *file_; }
  // The connection, unless there is none or the kernel has it for good.
  [[gnu::always_inline]] Socket* tracked_socket() const {
    Socket* socket = file_ != nullptr ? file_->socket.get() : nullptr;
    return socket != nullptr && !socket->passthrough() ? socket : nullptr;
  }
  void update_hint() const {
    const Socket& socket = *file_->socket;
    file_->calls_directly.store(
        !file_->listener &&
            (socket.passthrough() || (socket.offload.is_earning() && socket.io.nonblocking())),
        std::memory_order_relaxed);
  }

 private:
  OpenFile* file_ = nullptr;
};

// The program's TCP sockets, epoll sets and io_urings, by descriptor. Its lock comes before a
// connection's.
class Descriptors {
 public:
  // Whether a hook has anything to do with this call. The rest need to be inside the library.
  [[gnu::always_inline]] static bool concerns_us(int fd) {
    return peek(fd) != nullptr && !this_thread.inside;
  }
  [[gnu::always_inline]] static bool may_call_directly(int fd) {
    const OpenFile* file = peek(fd);
    return file != nullptr && file->calls_directly.load(std::memory_order_relaxed);
  }
  static bool is_ring(int fd) {
    const OpenFile* file = peek(fd);
    return file != nullptr && file->is_ring.load(std::memory_order_relaxed);
  }
  static bool is_epoll(int fd) {
    const OpenFile* file = peek(fd);
    return file != nullptr && file->is_epoll.load(std::memory_order_relaxed);
  }
  static bool any() { return end_.load(std::memory_order_relaxed) > 0; }
  // False in the child of vfork, which shares the table but has descriptors of its own, and in a
  // process that the library has left.
  static bool belong_to_this_process();
  // Whether a hook has anything to do with this call, and may change the table for it.
  static bool may_change(int fd) { return concerns_us(fd) && belong_to_this_process(); }
  // Whether the table is this process's own, and fork must therefore copy it.
  static bool owned_here();
  // Whether this is the child of vfork, or of a clone that shares its parent's memory.
  static bool are_borrowed();
  // For such a child: the table is wrong about these numbers from now on.
  static void note_change_by_child(unsigned first, unsigned last);
  // The first is only for the child. The second makes a system call to tell it from its parent.
  static bool has_child_changed(int fd) {
    return (this_thread.changed_by_child >> std::min<unsigned>(fd, 63) & 1) != 0;
  }
  [[gnu::always_inline]] static bool is_changed_by_child(int fd) {
    return this_thread.changed_by_child != 0 && look_up_change_by_child(fd);
  }
  // How often a descriptor has entered the table, or had its close-on-exec flag written.
  static uint64_t changes() { return changes_; }
  // The inode of the socket that the descriptor has named ever since that count was `changes`. 0 if
  // that is not known. It takes no lock and no pin.
  static uint64_t inode_since(int fd, uint64_t changes);
  // These spare a system call for each socket that a new program inherits. An inline call may close
  // the descriptor or set its flag unseen, so the answer only serves to count a holder. A set flag
  // is never remembered, since a socket that was inherited unseen would break.
  static bool is_known_inheritable(int fd);
  static void note_inheritable(int fd, uint64_t changes);
  static void forget_flags(unsigned first, unsigned last);
  // Whether a new socket, listener or epoll set may be tracked. Only inside the library.
  static bool take_new();
  // Makes the table this process's, if it is nobody's yet.
  static void own();
  // So that a child of vfork or clone knows that the table is not its own.
  static void before_sharing_memory();

  [[gnu::always_inline]] static Pin pin(int fd) {
    if (is_changed_by_child(fd)) [[unlikely]] {
      return {};
    }
    for (OpenFile* file = peek(fd); file != nullptr; file = peek(fd)) {
      uint32_t pins = file->pins.load(std::memory_order_relaxed);
      if (pins != 0 && file->pins.compare_exchange_weak(pins, pins + 1)) {
        Pin pin(file);
        if (slot(fd).load() == file) [[likely]] {
          return pin;
        }
      } else if (is_placeholder(file) && !replace_placeholder(fd)) [[unlikely]] {
        break;
      }
    }
    return {};
  }
  // The descriptor's connection, if the thread holds it anyway.
  static Socket* recent(int fd) {
    const OpenFile* file = peek(fd);
    Socket* held = static_cast<Socket*>(
        this_thread.waiter != nullptr ? this_thread.waiter->recent.get() : nullptr);
    return file != nullptr && this_thread.changed_by_child == 0 &&
                   file->identity.load(std::memory_order_relaxed) == held
               ? held
               : nullptr;
  }
  // The first adopts the dormant sockets and promotes the provisional ones. The second leaves both
  // out.
  static std::vector<Pin> pin_all();
  static std::vector<Pin> pin_all_but_dormant();
  static std::vector<int> descriptors_of(const OpenFile& file);
  // Those of all sockets that the kernel does not have for good.
  static std::vector<int> of_tracked_sockets();
  static bool has_tracked_socket();
  // No fork and no change to the table happens during `task`.
  static void while_locked(const std::function<void()>& task);
  // Call with the table locked. Empty if memory or a descriptor is lacking.
  static std::vector<OwnerRecord> make_records(size_t count);

  struct Roles {
    std::shared_ptr<Socket> socket;
    std::shared_ptr<Listener> listener;
    std::shared_ptr<EpollSet> epoll;
    std::shared_ptr<SubmissionQueue> ring;
    bool is_ring = false;
  };
  // For a descriptor that the kernel has just made. Empty if its number is too high to track.
  static Pin add(int fd, Roles roles);
  // The same for a socket from another program. It may take the place of a dormant one.
  static Pin add_adopted(int fd, std::shared_ptr<Socket> socket);
  // False if the number is too high to track.
  static bool add_copy(int fd, OpenFile& file);
  // Call before the kernel closes the descriptors.
  static void remove(int fd) { remove(fd, Number::kClosing); }
  static void remove_range(unsigned first, unsigned last);
  // The number is in use anew, so what it named was closed by a call that no hook saw.
  static void drop_stale(int fd);

  // For DormantSockets.
  static bool is_free(int fd) { return fd >= 0 && fd < kMaxDescriptors && peek(fd) == nullptr; }
  static bool is_dormant(int fd) { return dormant_ != nullptr && peek(fd) == dormant_; }
  static void mark_dormant(int fd);
  static void unmark_dormant(int fd);

  // For ProvisionalSockets. The first fails while `objections` is not 0.
  static bool add_provisional(int fd, OpenFile& file, const std::atomic<int>& objections);
  [[gnu::always_inline]] static OpenFile* provisional_file(int fd) {
    OpenFile* file = peek(fd);
    return file != nullptr && file->is_provisional ? file : nullptr;
  }
  static void each_provisional(void (*visit)(int fd));
  // A file that no descriptor names yet.
  static Pin make_file(Roles roles);
  static void replace_provisional(int fd, OpenFile& file);
  static void remove_provisional(int fd);

  // Call before the socket gets its first entry in the set.
  static void join_epoll_set(OpenFile& file, const std::shared_ptr<EpollSet>& set);
  // The file's descriptors now name another of the kernel's sockets.
  static void follow_substitute(OpenFile& file);

  // After mlockall: frees the part of the table that no descriptor has used.
  static void unlock_unused_memory();
  // Forgets every descriptor, though the program keeps them. No connection may be intercepted.
  static void clear();

  // From before fork until after it, the table is locked and `each_at_fork` visits its files.
  static void before_fork();
  static void each_at_fork(auto visit) {
    for (OpenFile* file = forking_; file != nullptr; file = file->next) {
      visit(*file);
    }
  }
  static void after_fork(bool in_child);

 private:
  friend class Pin;

  static std::atomic_ref<OpenFile*> slot(int fd) { return std::atomic_ref(slots_[fd]); }
  [[gnu::always_inline]] static OpenFile* peek(int fd) {
    return static_cast<unsigned>(fd) < kMaxDescriptors ? slot(fd).load(std::memory_order_acquire)
                                                       : nullptr;
  }
  [[gnu::cold]] static bool look_up_change_by_child(int fd);
  static bool is_placeholder(const OpenFile* file) {
    return file == dormant_ || file->is_provisional;
  }
  [[gnu::cold]] static bool replace_placeholder(int fd);
  static bool is_tracked_socket(int fd);
  static void each_file(auto visit);
  static Pin enter_file(int fd, Roles roles);
  static void note_change(OpenFile& file);
  static void enter_slot(int fd, OpenFile& file);
  static void remove(int fd, Number number);
  static void finish(OpenFile& file);

  // Any kind of fork wipes it, and after_fork() fills it again. So the child of a clone that no
  // hook saw uses the kernel's sockets, and not the rings that it shares with its parent.
  alignas(kLargestPage) static inline constinit std::array<OpenFile*, kMaxDescriptors> slots_{};
  // The slot of every dormant socket points to this file, which has no pins and so cannot get one.
  static inline constinit std::atomic<OpenFile*> dormant_ = nullptr;
  static inline constinit OpenFile* forking_ = nullptr;
  static inline constinit std::atomic<int> end_ = 0;
  static inline constinit std::atomic<uint64_t> changes_ = 0;
  static inline constinit int provisional_count_ = 0;  // Under the table's lock.
};

inline Pin::~Pin() {
  if (file_ != nullptr && file_->pins.fetch_sub(1, std::memory_order_acq_rel) == 1) [[unlikely]] {
    on_own_stack([this] { Descriptors::finish(*file_); });
  }
}

// Leaves to the kernel a socket that the library is about to lose sight of. Only inside the
// library. The trigger is shown to the operator.
void return_to_kernel(const Pin& file, const Trigger& trigger);
// The same for many at once.
struct Returning {
  const Pin& file;
  Teardown::Use use;
  std::optional<ProcessStart> until_gone;  // See Teardown::start_return().
  bool replaced = false;  // Set if its descriptors now name another of the kernel's sockets.
};
void return_to_kernel(std::span<Returning> sockets, const Trigger& trigger);
// Keeps the flags of `fd`.
void put_in_place_of(int fd, int substitute);
// Returns a socket by a search of the table.
void return_to_kernel(const Socket& socket, const Trigger& trigger);
// The same for a hook, and for any descriptor.
void lose_sight_of(int fd, const char* trigger);
// For a hook whose call will close the descriptor.
void before_closing(int fd);
// For a hook whose call has written the close-on-exec flags of these descriptors.
void after_writing_flags(unsigned first, unsigned last);

// For a hook whose call has made a descriptor that the library does not track, or has failed.
// They give their argument back.
int forget_stale(int fd);
FILE* forget_stale(FILE* stream);

}  // namespace ibwsd
