#pragma once

#include <map>
#include <tuple>

#include "provider/transport/shm/client_search.hpp"
#include "provider/transport/shm/directory_listener.hpp"
#include "provider/transport/shm/shm_listener.hpp"
#include "provider/transport/shm/shm_peer.hpp"

namespace ibwsd {

// The processes of this host to which this one has shared-memory links. Service thread only, but
// for the ShmListener.
class ShmPeerTable {
 public:
  explicit ShmPeerTable(EventLoop& loop) : loop_(loop) {}

  ShmListener& listener() { return listener_; }
  DirectoryListener& directory_listener() { return directory_listener_; }
  // For a server: offers a link to the client, whose advertisement it has seen.
  void offer_link(const LinkRequest& request, const ShmAddress& address);
  // The same, for one of the clients in the runtime directory that may have the connection.
  void offer_link_by_directory(const LinkRequest& request);
  // The first leaves no socket into which another process could pass a descriptor, and no link is
  // the worse for it. The second follows if exec fails.
  void before_exec();
  void after_failed_exec();

 private:
  // A client goes by its address, and a server that has called by a serial number.
  enum class Kind : uint8_t { kHostClient, kDirectoryClient, kHostServer, kDirectoryServer };
  using Key = std::tuple<Kind, uint64_t, uint64_t>;

  template <typename Peer, typename... Arguments>
  void offer_to(const Key& key, const LinkRequest& request, const std::function<Status()>& call,
                Arguments... arguments);
  template <typename Peer, typename Listener>
  void on_caller(Kind kind, PrivateFd line, Listener& listener);
  void on_host_caller(PrivateFd line);
  template <typename Peer, typename... Arguments>
  Status add(const Key& key, Status (ShmPeer::*start)(PrivateFd), PrivateFd line,
             Arguments&... arguments);
  void on_directory_caller(PrivateFd line);
  void remove(Key key);

  EventLoop& loop_;
  ShmListener listener_{loop_, [this](PrivateFd line) { on_host_caller(std::move(line)); }};
  DirectoryLock::Table locks_;
  ClientSearch search_{loop_};
  DirectoryListener directory_listener_{
      loop_, locks_, [this](PrivateFd line) { on_directory_caller(std::move(line)); }};
  std::unique_ptr<ShmHub> hub_;
  std::map<Key, std::shared_ptr<ShmPeer>> peers_;
  uint64_t callers_ = 0;
  int execs_ = 0;  // Under way.
  EventLoop::Timer leftovers_timer_{loop_};
};

}  // namespace ibwsd
