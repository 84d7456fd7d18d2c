#pragma once

#include <unordered_map>

#include "preload/descriptors.hpp"
#include "preload/epoll_entry.hpp"

namespace ibwsd {

// The sockets that the program has added to an epoll set.
class EpollInterestList {
 public:
  // The program knows an entry by the socket and by the number that it was added by.
  using Key = std::pair<int, const Socket*>;

  explicit EpollInterestList(EpollSet& set) : set_(set) {}

  // Serves epoll_ctl. Gives 0 or a negated errno value.
  int control(int operation, int fd, OpenFile& file, const epoll_event& event);
  // For a socket with no stream, which the program has put in the kernel's set already.
  void adopt(int fd, OpenFile& file, const epoll_event& event);

  // For EpollMembership. The first is told that the key's number goes, and says whether an entry
  // needs another. The second gives it one, unless the kernel's entry is out of reach.
  bool release_number(const Key& key, Number number);
  bool renumber(const Key& key, int duplicate);

  // ---- For the set's other parts.
  size_t intercepted() const EPOLL_LOCKED { return intercepted_; }
  // Takes the entry out of the kernel's set, or puts it back.
  void place(EpollEntry& entry, bool intercepted) EPOLL_LOCKED;
  void erase(EpollEntry& entry) EPOLL_LOCKED;
  std::vector<EpollEntry::Ref> all();
  void after_fork_in_child() EPOLL_LOCKED;

 private:
  struct HashKey {
    size_t operator()(const Key& key) const noexcept { return key.first; }
  };

  void add_entry(int fd, const std::shared_ptr<Socket>& socket);
  int change(int operation, EpollEntry& entry, const epoll_event& event) EPOLL_LOCKED;
  void announce_change(EpollEntry& entry, bool added);
  void list(EpollEntry& entry, bool listed) EPOLL_LOCKED;
  void count_intercepted(bool one_more) EPOLL_LOCKED;

  EpollSet& set_;
  // An entry outlives EPOLL_CTL_DEL, since some event loops add and delete it for every message.
  std::unordered_map<Key, EpollEntry::Ref, HashKey> entries_ EPOLL_GUARDED;
  size_t intercepted_ EPOLL_GUARDED = 0;
};

}  // namespace ibwsd
