#pragma once

#include <map>
#include <tuple>

#include "provider/transport/rdma/verbs/cm_channel.hpp"

namespace ibwsd {

// A cache of the subnet administrator's path records. Connections that want the
// same path share one query. Service thread only.
class PathResolver {
 public:
  using Callback = std::function<void(const Result<Path>&)>;
  // The callback runs only while this is held, and never inside resolve().
  using Ticket = std::shared_ptr<Callback>;

  PathResolver(EventLoop& loop, CmChannel& channel) : loop_(loop), channel_(channel) {}

  // `ends` gives the two GIDs and the partition.
  [[nodiscard]] Ticket resolve(const Path& ends, Callback callback);
  void forget(const Path& ends) { known_.erase(key_of(ends)); }
  void forget_all() { known_.clear(); }

  // The GUID of the other port of the adapter with port `guid`: a guess until the peer corrects it.
  Guid sibling_of(const Guid& guid) const;
  void learn_sibling(const Guid& guid, const Guid& sibling) { siblings_[guid] = sibling; }

 private:
  using Key = std::tuple<Gid, Gid, uint16_t>;
  struct Query {
    std::unique_ptr<CmId> id;
    int attempts = 0;
    std::unique_ptr<EventLoop::Timer> pause;
    std::vector<std::weak_ptr<Callback>> waiting;
  };

  static Key key_of(const Path& ends) { return {ends.local, ends.remote, ends.pkey}; }
  void ask(const Key& key);
  void on_event(const Key& key, const CmEvent& event);
  void on_query_refused(const Key& key, int error);
  void finish(const Key& key, const Result<Path>& result);
  void answer(std::weak_ptr<Callback> callback, const Result<Path>& result);

  EventLoop& loop_;
  CmChannel& channel_;
  std::map<Key, Path> known_;
  std::map<Key, Query> queries_;
  std::map<Guid, Guid> siblings_;
};

}  // namespace ibwsd
