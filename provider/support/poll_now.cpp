#include "provider/support/poll_now.hpp"

#include <sys/select.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <vector>

namespace ibwsd {
namespace {

// With a limit of 0, poll takes no entry at all. select has no such limit, but tells fewer events
// apart: a hang-up or an error shows as readiness.
short select_now(const pollfd& entry) {
  using Word = unsigned long;
  constexpr int kBits = sizeof(Word) * CHAR_BIT;
  constexpr std::array<int, 3> kEvents{POLLIN | POLLRDNORM, POLLOUT | POLLWRNORM, POLLPRI};
  const size_t words = entry.fd / kBits + 1;
  std::vector<Word> sets(kEvents.size() * words);
  const auto word = [&](size_t set) -> Word& { return sets[(set + 1) * words - 1]; };
  const auto start = [&](size_t set) { return reinterpret_cast<fd_set*>(&sets[set * words]); };
  for (size_t set = 0; set < kEvents.size(); ++set) {
    word(set) = Word{(entry.events & kEvents[set]) != 0} << (entry.fd % kBits);
  }
  timeval no_wait{};
  if (select(entry.fd + 1, start(0), start(1), start(2), &no_wait) < 0) {
    return errno == EBADF ? POLLNVAL : 0;
  }
  int events = 0;
  for (size_t set = 0; set < kEvents.size(); ++set) {
    events |= word(set) != 0 ? entry.events & kEvents[set] : 0;
  }
  return static_cast<short>(events);
}

[[gnu::cold, gnu::noinline]] int poll_in_parts(std::span<pollfd> entries) {
  size_t most = entries.size();
  for (std::span<pollfd> rest = entries; !rest.empty();) {
    const std::span<pollfd> part = rest.first(std::min(most, rest.size()));
    if (poll(part.data(), part.size(), 0) < 0) {
      if (part.size() > 1) {
        most = part.size() / 2;
        continue;
      }
      part[0].revents = part[0].fd >= 0 ? select_now(part[0]) : short{0};
    }
    rest = rest.subspan(part.size());
  }
  return static_cast<int>(
      std::ranges::count_if(entries, [](const pollfd& entry) { return entry.revents != 0; }));
}

}  // namespace

int poll_now(std::span<pollfd> entries) {
  const int ready = poll(entries.data(), entries.size(), 0);
  return ready >= 0 ? ready : poll_in_parts(entries);
}

}  // namespace ibwsd
