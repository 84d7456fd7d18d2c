#include "preload/listeners.hpp"

#include <netinet/in.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "provider/listener.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {
namespace {

// /proc may be out of reach. Inherited and received descriptors have low numbers, so the search
// ends at the first long run of closed ones.
std::vector<int> open_descriptors() {
  constexpr int kRun = 256;
  const int limit = getdtablesize();
  std::vector<int> found;
  std::array<pollfd, kRun> run{};
  for (int first = 0; first < limit && (first == 0 || found.back() >= first - kRun);
       first += kRun) {
    const auto entries = std::span(run).first(std::min(kRun, limit - first));
    for (int fd = first; pollfd & entry : entries) {
      entry = {fd++, 0, POLLNVAL};
    }
    real::poll(entries.data(), entries.size(), 0);
    for (const pollfd& entry : entries) {
      if ((entry.revents & POLLNVAL) == 0) {
        found.push_back(entry.fd);
      }
    }
    if (found.empty()) {
      break;
    }
  }
  return found;
}

}  // namespace

std::shared_ptr<Listener> listener_at(int fd) {
  if (const Pin file = Descriptors::pin(fd)) {
    return file->listener;
  }
  KernelAnchor socket(fd);
  if (socket.option(SOL_SOCKET, SO_ACCEPTCONN) != 1 ||
      socket.option(SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP || !Descriptors::take_new()) {
    return nullptr;
  }
  load_settings();
  Descriptors::own();
  // Threads that get here together make one each. All work, and one stays.
  auto listener = Listener::create(fd, SOMAXCONN);
  Descriptors::add(fd, {.listener = listener});
  return listener;
}

std::vector<std::shared_ptr<Listener>> all_listeners() {
  std::vector<std::shared_ptr<Listener>> listeners;
  for (const int fd : open_descriptors()) {
    listener_at(fd);
  }
  for (const Pin& file : Descriptors::pin_all()) {
    if (file->listener) {
      listeners.push_back(file->listener);
    }
  }
  return listeners;
}

void attend_listener(int fd) {
  if (this_thread.inside || !Descriptors::belong_to_this_process()) {
    return;
  }
  enter([&] {
    if (const auto listener = listener_at(fd)) {
      listener->receives_requests();
    }
  });
}

}  // namespace ibwsd
