#pragma once

#include <map>

#include "provider/transport/shm/directory_socket.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// What has led a server to a client's claim.
enum class FoundBy : uint8_t { kPort, kTimestamp };

// Lets the servers in other containers reach this process's clients. Service thread only.
class DirectoryListener {
 public:
  // A client that a server may be asking for.
  struct Candidate {
    std::shared_ptr<TransportUser> user;
    Ends ends;
    SynMark mark;  // Without slack.
    Claims claims;
    std::shared_ptr<DirectorySocket> socket;
  };

  DirectoryListener(EventLoop& loop, DirectoryLock::Table& locks,
                    DirectorySocket::OnCaller on_caller)
      : loop_(loop), locks_(locks), on_caller_(std::move(on_caller)) {}

  // The advertisement ends by itself unless it is repeated, since the peer may be on another host.
  Status advertise(const LinkRequest& request);
  void withdraw(const Ends& ends);
  // The next advertisement opens a new socket.
  void close();
  // Each call that succeeds gives the caller one guess at the mark, and a client allows only a few.
  Result<Candidate> take_turn(uint16_t port, uint8_t timestamp_byte, FoundBy found_by);

 private:
  using Key = std::pair<uint16_t, Ends>;  // The first is the client's port.
  struct Waiting {
    explicit Waiting(EventLoop& loop) : expiry(loop) {}

    std::weak_ptr<TransportUser> user;
    SynMark mark;
    std::shared_ptr<DirectoryLock> claim;
    std::shared_ptr<DirectoryLock> timestamp_advertisement;
    std::shared_ptr<DirectorySocket> socket;
    int guesses = 0;
    EventLoop::Timer expiry;
  };

  Result<std::shared_ptr<DirectorySocket>> reachable_socket();

  EventLoop& loop_;
  DirectoryLock::Table& locks_;
  DirectorySocket::OnCaller on_caller_;
  std::weak_ptr<DirectorySocket> socket_;
  std::map<Key, Waiting> waiting_;
};

}  // namespace ibwsd
