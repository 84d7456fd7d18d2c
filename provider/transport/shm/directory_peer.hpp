#pragma once

#include <map>

#include "provider/transport/shm/client_search.hpp"
#include "provider/transport/shm/directory_listener.hpp"
#include "provider/transport/shm/shm_peer.hpp"
#include "provider/transport/shm/syn_exchange.hpp"

namespace ibwsd {

// A step towards one link. Each step leaves the fields that it does not need zero.
struct DirectoryMessage {
  enum class Step : uint8_t {
    kQuery,    // From the server: port, timestamp_byte, found_by and share.
    kAnswer,   // From the client: share and confirmation.
    kDecline,  // From either.
    kOffer,    // From the server: confirmation, challenge and the link's memory.
    kChannel,  // From the server, before its first offer: confirmation and the channel's memory.
  };

  void fields(auto& codec) {
    codec(step, link, port, timestamp_byte, found_by, share, confirmation, challenge);
  }
  bool in_range() const {
    return step <= Step::kChannel && link != 0 && found_by <= FoundBy::kTimestamp;
  }

  Step step{};
  uint32_t link = 0;
  uint16_t port = 0;
  uint8_t timestamp_byte = 0;
  FoundBy found_by{};
  SynExchange::Share share{};
  Token confirmation{};
  Token challenge{};
};

// A peer that was found through the runtime directory. Neither its user nor its addresses say who
// it is. So before a link is made, each end shows that it knows the connection's SYN. Until
// then no descriptor of the peer's is received, since even to close one may block.
class DirectoryPeer final : public ShmPeer {
 public:
  // For a server, which has called `address`.
  DirectoryPeer(Context context, DirectoryLock::Table& locks, ClientSearch& search,
                const DirectoryAddress& address)
      : ShmPeer(std::move(context)), locks_(&locks), search_(&search), address_(address) {}
  // For a client.
  DirectoryPeer(Context context, DirectoryListener& listener)
      : ShmPeer(std::move(context)), listener_(&listener) {}

  // `port` is the one that the client has.
  Status offer(const LinkRequest& request, uint16_t port);

 private:
  // A server awaits the answer, and a client the offer.
  struct SetUp {
    std::weak_ptr<TransportUser> user;
    uint16_t port = 0;
    Ends ends;
    SynMark mark;  // This and the next are the server's.
    std::optional<SynExchange> exchange;
    Token expected{};  // The server's confirmation. This and the next are the client's.
    Claims claims;
    Deadline started = Clock::now();
  };

  FdMessage receive(std::span<std::byte> into) override;
  bool is_proven_channel(std::span<const std::byte> bytes) const;
  bool on_message(std::span<const std::byte> bytes, std::span<PrivateFd> passed) override;
  Status on_query(const DirectoryMessage& query);
  Status on_answer(const DirectoryMessage& answer, const SetUp& set_up);
  Status on_offer(const DirectoryMessage& offer, SetUp& set_up, std::span<PrivateFd> passed);
  bool send_decline(uint32_t link);
  Status send(const DirectoryMessage& message, std::initializer_list<int> descriptors = {});
  void begin(uint32_t link, SetUp set_up);
  void drop_late();

  DirectoryLock::Table* locks_ = nullptr;
  ClientSearch* search_ = nullptr;
  DirectoryAddress address_;
  DirectoryListener* listener_ = nullptr;
  // While it keeps its address, the server's later connections share this channel.
  std::shared_ptr<DirectorySocket> socket_;
  std::map<uint32_t, SetUp> set_ups_;  // By link.
  EventLoop::Timer drop_timer_{loop()};
};

}  // namespace ibwsd
