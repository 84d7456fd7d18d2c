// poll and select.
#include <climits>

#include "preload/entry.hpp"
#include "preload/poller.hpp"

extern "C" [[noreturn]] void __chk_fail();

IBWSD_NEXT(ppoll)
IBWSD_NEXT(pselect)
IBWSD_NEXT(select)

namespace ibwsd {
namespace {

Deadline deadline_after(const timespec* timeout) {
  if (timeout == nullptr) {
    return kNever;
  }
  const Duration span = to_duration(*timeout);
  return span == Duration::zero() ? Deadline() : Clock::now() + span;
}

// Runs `body`, which is empty if the kernel is to serve the call, under the call's signal mask.
template <typename Body, typename Kernel>
int wait_with_mask(const sigset_t* mask, Body body, Kernel kernel) {
  if (!TemporaryMask::is_usable(mask)) {
    return kernel();
  }
  pthread_testcancel();
  {
    const TemporaryMask temporary(mask);
    const auto result = enter(std::optional(-ENOMEM), [&]() -> std::optional<int> {
      return temporary.interrupted() ? -EINTR : body();
    });
    if (result && *result != kAskKernel) {
      return with_errno(*result);
    }
    if (temporary.interrupted()) {
      return with_errno(-EINTR);
    }
  }
  return kernel();
}

// The kernel refuses an array that is longer than RLIMIT_NOFILE. A length is checked only once,
// since that takes a system call.
bool is_within_limit(nfds_t count) {
  static constinit std::atomic<nfds_t> longest_allowed = 0;
  if (count > longest_allowed.load(std::memory_order_relaxed)) [[unlikely]] {
    if (count > static_cast<nfds_t>(getdtablesize())) {
      return false;
    }
    longest_allowed.store(count, std::memory_order_relaxed);
  }
  return true;
}

template <typename Kernel>
int poll_entries(pollfd* entries, nfds_t count, const timespec* timeout, const sigset_t* mask,
                 Kernel kernel) {
  const bool may_look = Descriptors::any() && !this_thread.inside && count <= kMaxDescriptors &&
                        is_readable(entries, count * sizeof(pollfd));
  const std::span<pollfd> all(entries, may_look ? count : 0);
  if (std::none_of(all.begin(), all.end(),
                   [](const pollfd& entry) { return Descriptors::concerns_us(entry.fd); }) ||
      (timeout != nullptr && !is_valid(*timeout))) {
    return kernel();
  }
  if (!is_writable(&entries->revents, all.size_bytes() - offsetof(pollfd, revents))) {
    return with_errno(-EFAULT);
  }
  const auto body = [&] {
    Poller poller(all);
    return poller.needed() && is_within_limit(count)
               ? std::optional(poller.wait(deadline_after(timeout)))
               : std::nullopt;
  };
  return wait_with_mask(mask, body, kernel);
}

// The three sets of a select. They may be longer than fd_set, so its macros will not do.
class Selection {
 public:
  Selection(int count, fd_set* read, fd_set* write, fd_set* except)
      : count_(std::min(count, kMaxDescriptors)),
        sets_{reinterpret_cast<Word*>(read), reinterpret_cast<Word*>(write),
              reinterpret_cast<Word*>(except)} {}

  // The kernel has the answer for a bad set.
  bool concerns_us() const {
    const size_t size = (std::max(count_, 0) + kBits - 1) / kBits * sizeof(Word);
    if (this_thread.inside || std::ranges::any_of(sets_, [&](Word* set) {
          return set != nullptr && !is_writable(set, size);
        })) {
      return false;
    }
    bool found = false;
    each([&](int fd, short /*events*/) { found = found || Descriptors::concerns_us(fd); });
    return found;
  }

  std::optional<int> wait(Deadline deadline) {
    std::array<std::byte, 1024> room;
    std::pmr::monotonic_buffer_resource memory(room.data(), room.size(),
                                               std::pmr::new_delete_resource());
    std::pmr::vector<pollfd> entries(&memory);
    each([&](int fd, short events) { entries.push_back({fd, events, 0}); });
    for (bool first = true;; first = false) {
      Poller poller(entries);
      if (first && !poller.needed()) {
        return std::nullopt;
      }
      const int ready = poller.wait(deadline);
      if (ready < 0) {
        return ready;
      }
      const int selected = count_selected(entries);
      if (selected != 0 || ready == 0) {
        return selected < 0 ? selected : (store(entries), selected);
      }
      // poll reports a hang-up that select was not asked about, and would do so for ever.
      std::erase_if(entries, [](const pollfd& entry) { return entry.revents != 0; });
    }
  }

 private:
  using Word = unsigned long;
  static constexpr int kBits = sizeof(Word) * CHAR_BIT;
  static constexpr std::array<short, 3> kAsked{POLLIN, POLLOUT, POLLPRI};
  static constexpr std::array<short, 3> kCounted{POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR,
                                                 POLLPRI};

  static bool selected(const pollfd& entry, size_t set) {
    return (entry.events & kAsked[set]) != 0 && (entry.revents & kCounted[set]) != 0;
  }
  static int count_selected(std::span<const pollfd> entries) {
    int count = 0;
    for (const pollfd& entry : entries) {
      if ((entry.revents & POLLNVAL) != 0) {
        return -EBADF;
      }
      for (size_t set = 0; set < kAsked.size(); ++set) {
        count += selected(entry, set) ? 1 : 0;
      }
    }
    return count;
  }

  template <typename Visit>
  void each(Visit visit) const {
    for (int base = 0; base < count_; base += kBits) {
      std::array<Word, 3> words{};
      for (size_t set = 0; set < sets_.size(); ++set) {
        words[set] = sets_[set] != nullptr ? sets_[set][base / kBits] : 0;
      }
      for (Word left = words[0] | words[1] | words[2]; left != 0; left &= left - 1) {
        const int bit = std::countr_zero(left);
        int events = 0;
        for (size_t set = 0; set < sets_.size(); ++set) {
          events |= (words[set] >> bit & 1) != 0 ? kAsked[set] : 0;
        }
        if (base + bit < count_) {
          visit(base + bit, static_cast<short>(events));
        }
      }
    }
  }

  void store(std::span<const pollfd> entries) {
    for (size_t set = 0; set < sets_.size(); ++set) {
      if (sets_[set] == nullptr) {
        continue;
      }
      std::fill_n(sets_[set], (count_ + kBits - 1) / kBits, 0);
      for (const pollfd& entry : entries) {
        sets_[set][entry.fd / kBits] |= Word{selected(entry, set)} << (entry.fd % kBits);
      }
    }
  }

  int count_;
  std::array<Word*, 3> sets_;
};

// Some programs pass their descriptor limit as the count, with sets of the usual size. The kernel
// reads only as far as its table goes, but the library's own descriptors have made that longer.
int honest_count(int count) {
  const bool is_a_limit = count > FD_SETSIZE && Descriptors::any() &&
                          real::fcntl(count - 1, F_GETFD) < 0 &&
                          real::fcntl(FD_SETSIZE, F_GETFD) < 0 && count >= getdtablesize();
  return is_a_limit ? FD_SETSIZE : count;
}

}  // namespace

IBWSD_HOOK int poll(pollfd* entries, nfds_t count, int timeout_ms) {
  const timespec timeout = to_timespec(std::chrono::milliseconds(timeout_ms));
  return poll_entries(entries, count, timeout_ms >= 0 ? &timeout : nullptr, nullptr,
                      [&] { return real::poll(entries, count, timeout_ms); });
}

IBWSD_HOOK int ppoll(pollfd* entries, nfds_t count, const timespec* timeout, const sigset_t* mask) {
  // This is also how the library sleeps, and there a thread may be cancelled.
  return poll_entries(entries, count, timeout, mask, [&] {
    before_cancellable_sleep();
    return real::ppoll.get()(entries, count, timeout, mask);
  });
}

IBWSD_HOOK int __poll_chk(pollfd* entries, nfds_t count, int timeout_ms, size_t room) {
  return count <= room / sizeof(pollfd) ? poll(entries, count, timeout_ms) : (__chk_fail(), -1);
}

IBWSD_HOOK int __ppoll_chk(pollfd* entries, nfds_t count, const timespec* timeout,
                           const sigset_t* mask, size_t room) {
  return count <= room / sizeof(pollfd) ? ppoll(entries, count, timeout, mask) : (__chk_fail(), -1);
}

IBWSD_HOOK int pselect(int count, fd_set* read, fd_set* write, fd_set* except,
                       const timespec* timeout, const sigset_t* mask) {
  count = honest_count(count);
  const auto kernel = [&] { return real::pselect(count, read, write, except, timeout, mask); };
  Selection selection(count, read, write, except);
  if (!Descriptors::any() || !selection.concerns_us() ||
      (timeout != nullptr && !is_valid(*timeout))) {
    return kernel();
  }
  return wait_with_mask(
      mask, [&] { return selection.wait(deadline_after(timeout)); }, kernel);
}

IBWSD_HOOK int select(int count, fd_set* read, fd_set* write, fd_set* except, timeval* timeout) {
  count = honest_count(count);
  const auto kernel = [&] { return real::select(count, read, write, except, timeout); };
  Selection selection(count, read, write, except);
  if (!Descriptors::any() || !selection.concerns_us() ||
      (timeout != nullptr && (timeout->tv_sec < 0 || timeout->tv_usec < 0))) {
    return kernel();
  }
  const auto body = [&] {
    const timespec span =
        timeout != nullptr
            ? timespec{timeout->tv_sec, std::min<long>(timeout->tv_usec, INT_MAX) * 1000}
            : timespec{};
    const Deadline deadline = deadline_after(timeout != nullptr ? &span : nullptr);
    const std::optional<int> result = selection.wait(deadline);
    if (result && timeout != nullptr && deadline != Deadline()) {
      const timespec left = to_timespec(time_left(deadline));
      *timeout = {left.tv_sec, left.tv_nsec / 1000};
    }
    return result;
  };
  return wait_with_mask(nullptr, body, kernel);
}

}  // namespace ibwsd
