#include "provider/transport/shm/directory_peer.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/runtime_directory.hpp"

namespace ibwsd {
namespace {

using Step = DirectoryMessage::Step;

constexpr const char* kDirectoryRoute = "shared memory, found through the runtime directory";

Result<SynExchange> start_exchange(uint16_t port, const SynMark& mark) {
  struct stat directory {};
  if (fstat(runtime_directory::shared_fd(), &directory) != 0) {
    return system_error("the runtime directory", errno);
  }
  return SynExchange::start({port, mark, directory.st_dev, directory.st_ino});
}

Failure unknown_syn() {
  return make_error(EACCES, "the other process does not know the connection's SYN");
}

void log_failed_step(uint16_t port, const Error& error) {
  log(Level::kInfo, Part::kSetup, "the connection from port ", port,
      ": no shared memory: ", error.message);
}

}  // namespace

Status DirectoryPeer::offer(const LinkRequest& request, uint16_t port) {
  const bool is_begun = std::ranges::any_of(
      set_ups_, [&](const auto& entry) { return entry.second.user.lock() == request.user; });
  if (is_begun) {
    return {};
  }
  IBWSD_TRY(require_no_obstacle(*request.user));
  const SynExchange exchange = IBWSD_TRY(start_exchange(port, request.flow.syn));
  const uint32_t link = next_link_id();
  IBWSD_TRY(
      send({.step = Step::kQuery,
            .link = link,
            .port = port,
            .timestamp_byte = static_cast<uint8_t>(request.flow.syn.timestamp),
            .found_by = port == request.flow.ends.peer.port ? FoundBy::kPort : FoundBy::kTimestamp,
            .share = exchange.share()}));
  begin(link, {.user = request.user,
               .port = port,
               .ends = request.flow.ends,
               .mark = request.flow.syn,
               .exchange = exchange});
  return {};
}

FdMessage DirectoryPeer::receive(std::span<std::byte> into) {
  if (has_channel()) {
    return receive_with_fds(line(), into);
  }
  const PeekedMessage next = peek_message(line(), into);
  if (next.size <= 0) {
    return {.size = next.size};
  }
  if (next.has_descriptors && !is_proven_channel(into.first(next.size))) {
    log(Level::kInfo, Part::kSetup,
        "hung up on a process in the runtime directory: ", unknown_syn().value().message);
    return {};
  }
  return receive_with_fds(line(), into);
}

bool DirectoryPeer::is_proven_channel(std::span<const std::byte> bytes) const {
  const auto message = decode<DirectoryMessage>(bytes);
  if (is_caller() || !message || message->step != Step::kChannel) {
    return false;
  }
  const auto known = set_ups_.find(message->link);
  return known != set_ups_.end() && message->confirmation == known->second.expected;
}

bool DirectoryPeer::on_message(std::span<const std::byte> bytes, std::span<PrivateFd> passed) {
  const auto message = decode<DirectoryMessage>(bytes);
  if (!message ||
      (message->step != Step::kDecline && is_caller() != (message->step == Step::kAnswer))) {
    return false;
  }
  if (message->step == Step::kChannel) {
    return !has_channel() && is_proven_channel(bytes) && open_channel(passed[0]);
  }
  if (has_link(message->link)) {
    return false;
  }
  const auto known = set_ups_.find(message->link);
  if (message->step == Step::kQuery) {
    if (known != set_ups_.end()) {
      return false;
    }
    const Status answered = on_query(*message);
    if (!answered) {
      log_failed_step(message->port, answered.error());
    }
    return answered || send_decline(message->link);
  }
  // A set-up that is not known has run out of time.
  if (known != set_ups_.end()) {
    SetUp set_up = std::move(set_ups_.extract(known).mapped());
    const Status taken = message->step == Step::kAnswer ? on_answer(*message, set_up)
                         : message->step == Step::kOffer
                             ? on_offer(*message, set_up, passed)
                             : make_error(ECONNREFUSED, "the other process declines");
    if (taken) {
      return true;
    }
    log_failed_step(set_up.port, taken.error());
  }
  // Until it is told, the client keeps claims that are rivals to those of other connections.
  if (message->step == Step::kAnswer) {
    return send_decline(message->link);
  }
  return message->step != Step::kOffer || decline(message->link);
}

Status DirectoryPeer::on_query(const DirectoryMessage& query) {
  auto client = IBWSD_TRY(listener_->take_turn(query.port, query.timestamp_byte, query.found_by));
  socket_ = client.socket;
  const SynExchange exchange = IBWSD_TRY(start_exchange(query.port, client.mark));
  const auto confirmations = exchange.finish(query.share);
  if (!confirmations) {
    return unknown_syn();
  }
  IBWSD_TRY(send({.step = Step::kAnswer,
                  .link = query.link,
                  .share = exchange.share(),
                  .confirmation = confirmations->of_client}));
  begin(query.link, {.user = client.user,
                     .port = query.port,
                     .ends = client.ends,
                     .expected = confirmations->of_server,
                     .claims = std::move(client.claims)});
  return {};
}

// The client's claims were up before it answered. So if the answer has been relayed, they are
// rivals to these.
Status DirectoryPeer::on_answer(const DirectoryMessage& answer, const SetUp& set_up) {
  const auto confirmations = set_up.exchange->finish(answer.share);
  if (!confirmations || answer.confirmation != confirmations->of_client) {
    search_->rule_out(set_up.ends, set_up.port);
    return unknown_syn();
  }
  auto claims = IBWSD_TRY(Claims::post(*locks_, address_, set_up.port, set_up.mark));
  if (!has_channel()) {
    IBWSD_TRY(make_channel([&](const PrivateFd& file) {
      return send(
          {.step = Step::kChannel, .link = answer.link, .confirmation = confirmations->of_server},
          {file.get()});
    }));
  }
  const auto send_offer = [&](const Token& challenge, const PrivateFd& file) {
    return send({.step = Step::kOffer,
                 .link = answer.link,
                 .confirmation = confirmations->of_server,
                 .challenge = challenge},
                {file.get()});
  };
  return offer_link(answer.link, set_up.user.lock(), kDirectoryRoute, send_offer,
                    std::move(claims));
}

// False hangs up. A burst of set-ups may fill the line, and that must not end the links.
bool DirectoryPeer::send_decline(uint32_t link) {
  return send({.step = Step::kDecline, .link = link}) || has_channel();
}

Status DirectoryPeer::on_offer(const DirectoryMessage& offer, SetUp& set_up,
                               std::span<PrivateFd> passed) {
  if (offer.confirmation != set_up.expected) {
    return unknown_syn();
  }
  const std::shared_ptr<TransportUser> user = set_up.user.lock();
  IBWSD_TRY(take_link(offer.link, user, kDirectoryRoute, offer.challenge, passed[0],
                      std::move(set_up.claims)));
  // The advertisement has a claim too, which must not outlast the proof either.
  listener_->withdraw(set_up.ends);
  // A container that captures packets knows the SYN too, and must not get a token written.
  user->handle(LinkReady{Proof::Order::kServerFirst});
  return {};
}

Status DirectoryPeer::send(const DirectoryMessage& message,
                           std::initializer_list<int> descriptors) {
  return send_with_fds(line(), encode(message), descriptors)
             ? Status()
             : system_error("writing to the peer's process", errno);
}

void DirectoryPeer::begin(uint32_t link, SetUp set_up) {
  set_ups_.insert_or_assign(link, std::move(set_up));
  leave_if_idle();
  if (!drop_timer_.pending()) {
    drop_timer_.set(kRequestTimeout, [this] { drop_late(); });
  }
}

void DirectoryPeer::drop_late() {
  const Deadline now = Clock::now();
  Duration oldest = Duration::zero();
  std::erase_if(set_ups_, [&](const auto& entry) {
    const Duration age = now - entry.second.started;
    oldest = age < kRequestTimeout ? std::max(oldest, age) : oldest;
    return age >= kRequestTimeout;
  });
  if (!set_ups_.empty()) {
    drop_timer_.set(kRequestTimeout - oldest, [this] { drop_late(); });
  }
}

}  // namespace ibwsd
