#include "preload/adoption.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include "preload/entry.hpp"
#include "preload/inherited_sockets.hpp"
#include "preload/stdio_redirects.hpp"
#include "provider/engine.hpp"
#include "provider/listener.hpp"
#include "provider/support/finally.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {
namespace {

// A record tells its holders apart by their processes, so none can be a holder twice.
bool take_record_offer(int fd) {
  const uint64_t inode = inode_in_kernel(fd);
  std::optional<OwnerRecord> record = RecordOffer::find(fd, inode);
  // Another thread may have received another copy just now.
  if (!record || record->common().is_being_joined.exchange(true)) {
    return false;
  }
  const Finally joined([&] { record->common().is_being_joined = false; });
  bool is_taken = false;
  if (!is_tracked(inode)) {
    Descriptors::while_locked([&] { is_taken = RecordOffer::take(*record); });
  }
  return is_taken && Adoption().inherit(std::span(&fd, 1), *record);
}

}  // namespace

Pin Adoption::adopt(std::span<const int> descriptors, const Provenance& provenance,
                    const std::function<void(Socket&)>& tell) {
  std::shared_ptr<Listener> listener;
  if (provenance.role == Role::kServer) {
    std::weak_ptr<Listener>& known = listeners_[provenance.listener.endpoint];
    listener = known.lock();
    listener = listener ? listener : std::make_shared<Listener>(provenance.listener, SOMAXCONN);
    known = listener;
  }
  const auto socket = std::make_shared<Socket>(Engine::socket_host(), descriptors[0], false);
  tell(*socket);
  socket->offload.on_adopted(listener);
  Pin file = Descriptors::add_adopted(descriptors[0], socket);
  for (const int fd : descriptors) {
    if (file &&
        ((fd != descriptors[0] && !Descriptors::add_copy(fd, *file)) || !stdio_sees_hooks(fd))) {
      return_to_kernel(file,
                       stdio_sees_hooks(fd) ? "a descriptor number that is too high" : "stdio");
    }
  }
  return file;
}

Pin Adoption::inherit(std::span<const int> descriptors, OwnerRecord& record) {
  std::vector<int> held;
  std::ranges::copy_if(descriptors, std::back_inserter(held),
                       [&](int fd) { return inode_in_kernel(fd) == record.identity().inode; });
  if (held.empty()) {
    record.drop_holder();
    return {};
  }
  return adopt(held, record.identity().provenance,
               [&](Socket& socket) { socket.ownership.inherit(record); });
}

void before_passing(int fd) {
  if (Descriptors::may_change(fd)) {
    enter([&] {
      if (const Pin file = Descriptors::pin(fd); file && file->socket) {
        bool is_offered = false;
        Descriptors::while_locked([&] { is_offered = file->socket->strangers.before_sending(); });
        Returning one{file, is_offered ? Teardown::Use::kOffered : Teardown::Use::kMeant};
        return_to_kernel(std::span(&one, 1), "SCM_RIGHTS");
        file->socket->strangers.on_returned_for_sending();
      }
    });
  }
}

void after_receiving(int fd, bool peeked) {
  forget_stale(fd);
  if (this_thread.inside || !Descriptors::belong_to_this_process()) {
    return;
  }
  enter([&] {
    const bool is_tcp = socket_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP;
    const auto ticket = is_tcp && Descriptors::take_new() ? Ticket::claim(fd) : std::nullopt;
    // The message still holds a copy after a peek.
    if (!ticket || (peeked && !ticket->issue_another(fd))) {
      return;
    }
    load_settings();
    if (!peeked && take_record_offer(fd)) {
      ticket->give_back(fd);
    } else {
      Adoption().adopt(std::span(&fd, 1), ticket->provenance(), [&](Socket& socket) {
        socket.io.set_nonblocking(KernelAnchor(fd).nonblocking());
        socket.strangers.on_received(*ticket);
      });
    }
  });
}

}  // namespace ibwsd
