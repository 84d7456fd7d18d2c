#pragma once

#include <sys/epoll.h>

#include <unordered_map>

#include "preload/descriptors.hpp"

namespace ibwsd {

// The part of one epoll instance that the kernel cannot do.
//
// A plain connection is in the kernel's set, as the program put it there. While a connection is
// engaged it is taken out, and its events come through a ready list here. A connection's lock
// comes before the set's.
class EpollSet : public std::enable_shared_from_this<EpollSet> {
 public:
  // The program knows an entry by the socket and by the number that it was added by.
  using Key = std::pair<int, const Connection*>;

  explicit EpollSet(int fd) : fd_(fd) {}

  // These give a count or a negated errno value; the second gives kAskKernel after
  // hand_to_kernel().
  int control(int operation, int fd, OpenFile& file, const epoll_event& event);
  int wait(std::span<epoll_event> events, Deadline deadline);

  // While the set has nothing engaged, a thread may wait in the kernel, outside the library. It
  // then gives what it got to end_kernel_wait(), which returns how many events are the program's.
  bool begin_kernel_wait();
  int end_kernel_wait(std::span<epoll_event> events);

  // The epoll descriptor itself is being polled, so it must be readable whenever wait() would not
  // block. That takes the service thread's help from now on.
  void expose();

  // For EpollMembership. The first is told that the key's number goes, and says whether an entry
  // needs another. The second gives it one, unless the kernel's entry is out of reach.
  bool release_number(const Key& key, Number number);
  bool renumber(const Key& key, int duplicate);

  void use_descriptor(int fd) { fd_ = fd; }
  void outlive_descriptor();
  // Leaves the kernel's set as the program believes it to be. No connection may be engaged.
  void hand_to_kernel();
  void close();
  void before_fork() { mutex_.lock(); }
  void after_fork(bool in_child);

 private:
  struct Entry;
  struct Batch;
  struct HashKey {
    size_t operator()(const Key& key) const noexcept { return key.first; }
  };
  using Ref = std::shared_ptr<Entry>;

  void add_entry(int fd, const std::shared_ptr<Connection>& connection);

  // These need the lock.
  int change(int operation, Entry& entry, const epoll_event& event);
  int tell_kernel(int operation, Entry& entry);
  void list(Entry& entry, bool listed);
  void drop_tag(Entry& entry);
  void count_engaged(bool one_more);
  void place(Entry& entry, bool engaged);
  void erase(Entry& entry);
  void enqueue(Entry& entry);
  Ref dequeue();
  void wake_one();
  void ring();
  int translate(std::span<epoll_event> events);

  std::vector<Ref> all_entries();
  void adopt_after_fork();
  void adopt(Entry& entry);
  uint32_t look_at(Lock& lock, Entry& entry);
  bool might_repeat(const Batch& batch) const;
  void collect(Batch& batch);
  void ask_kernel(Batch& batch);

  std::atomic<int> fd_;
  PrivateFd kept_;
  std::atomic<bool> inherited_ = false;

  Mutex mutex_;
  // An entry outlives EPOLL_CTL_DEL, since some event loops add and delete it for every message.
  std::unordered_map<Key, Ref, HashKey> entries_;
  std::unordered_map<uint32_t, Entry*> by_tag_;
  uint32_t last_tag_ = 0;
  bool forked_ = false;
  bool handed_to_kernel_ = false;
  size_t engaged_ = 0;
  Entry* first_ready_ = nullptr;
  Entry* last_ready_ = nullptr;
  std::atomic<size_t> ready_ = 0;
  uint64_t last_ticket_ = 0;
  std::atomic<uint64_t> moves_ = 0;  // Of entries into and out of the kernel's set, once complete.
  std::vector<Waiter*> waiters_;
  std::atomic<bool> kernel_goes_first_ = false;

  // In the kernel's set, to bring out the threads that wait there and to show outer polls.
  PrivateFd bell_;
  bool rung_ = false;
  int kernel_waiters_ = 0;
  std::unique_ptr<Progress::Interest> exposed_;
};

}  // namespace ibwsd
