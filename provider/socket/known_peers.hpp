#pragma once

#include <array>
#include <atomic>
#include <string_view>

#include "provider/support/endpoint.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// The servers, and the process's own listening addresses, with which a connection has had a link.
// A further one can join that link's group, so its set-up need not wait. A wrong answer only
// changes when set-up begins. For any thread.
class KnownPeers {
 public:
  static void add(Role role, const Endpoint& server) {
    const size_t hash = hash_of(role, server);
    hashes_[hash % kMost].store(hash, std::memory_order_relaxed);
  }
  static bool has(Role role, const Endpoint& server) {
    const size_t hash = hash_of(role, server);
    return hashes_[hash % kMost].load(std::memory_order_relaxed) == hash;
  }
  // A child has no link group.
  static void forget_after_fork() { std::construct_at(&hashes_); }

 private:
  static constexpr size_t kMost = 256;

  static size_t hash_of(Role role, const Endpoint& server) {
    const std::string_view address(reinterpret_cast<const char*>(server.address.data()),
                                   server.address.size());
    return std::hash<std::string_view>()(address) + 2 * server.port + static_cast<size_t>(role);
  }

  static inline constinit std::array<std::atomic<size_t>, kMost> hashes_{};
};

}  // namespace ibwsd
