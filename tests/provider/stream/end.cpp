#include "tests/provider/stream/end.hpp"

#include <sys/socket.h>

#include <functional>
#include <numeric>
#include <random>

#include "provider/stream/token.hpp"

namespace ibwsd::test {
namespace {

constexpr size_t kPeriod = End::kLargestCall;

// Its period is a prime, so a byte that is out by a ring's size shows.
std::vector<std::byte> make_pattern(const std::function<std::byte(uint64_t)>& byte_for) {
  std::vector<std::byte> made(2 * kPeriod);
  std::minstd_rand random;
  for (size_t i = 0; i < kPeriod; ++i) {
    made[i] = made[i + kPeriod] = byte_for(random() >> 8);
  }
  return made;
}

}  // namespace

std::span<const std::byte> End::pattern(bool from_client, uint64_t offset, size_t size) const {
  static const auto any_bytes = make_pattern([](uint64_t random) { return std::byte(random); });
  static const auto look_alikes = make_pattern([](uint64_t random) {
    constexpr std::array kBytes{ReplayHeader::kMarkers[0], ReplayHeader::kMarkers[1],
                                token::kPrefix[0], token::kPrefix[1], token::kUrgentByte};
    return kBytes[random % kBytes.size()];
  });
  const uint64_t start = offset + (from_client ? 0 : 777) + options_.mimics_signs.value_or(0);
  return std::span(options_.mimics_signs ? look_alikes : any_bytes).subspan(start % kPeriod, size);
}

End::End(Wire& wire, End& peer, Role role, const Options& options)
    : anchor(wire, peer.anchor, options.anchor_buffer),
      links{FakeLink(wire, peer.links[0], options.link_depth),
            FakeLink(wire, peer.links[1], options.link_depth),
            FakeLink(wire, peer.links[2], options.link_depth)},
      peer_(peer),
      role_(role),
      options_(options) {
  anchor.route_clears_marks = options.clears_marks;
  make_stream();
  stream->attach(link, role, secrets_of(role));
  if (options.shared) {
    anchor.before_effect = [this] { burn_fuse(); };
    for (FakeLink& each : links) {
      each.before_effect = anchor.before_effect;
    }
    anchor.on_commit = [this](FakeAnchor::Commit what, uint64_t offset) {
      burn_fuse();
      anchor.fenced ? close_links() : saved_.commit(*stream, what, offset);
      return !anchor.fenced;
    };
    anchor.commit();
  }
}

End::~End() {
  drop_stream();
  stream = stopped_stream_;
  drop_stream();
}

Token End::token(uint8_t first) {
  Token made{};
  for (std::byte& byte : made) {
    byte = std::byte{first++};
  }
  return made;
}

Secrets End::secrets_of(Role role, size_t link) {
  const auto own = [&](int first) { return token(static_cast<uint8_t>(first + 3 * link)); };
  return role == Role::kClient ? Secrets{own(0x10), own(0x20), own(0x30), own(0x50)}
                               : Secrets{own(0x20), {}, own(0x40), own(0x60)};
}

void End::make_stream(uint64_t sent, uint64_t read) {
  // describe() reads the padding too. The compiler would drop a plain memset before a constructor.
  explicit_bzero(storage().data(), storage().size());
  stream = new (storage().data())
      Stream(anchor, sent, read,
             options_.strict && options_.lenient != role_ ? Stream::Carriers::kLinksOnly
                                                          : Stream::Carriers::kAny);
  stream->set_cork(options_.corked);
  if (options_.shared) {
    stream->on_shared();
  }
}

// Streams stay in one place, where describe() finds them.
void End::renew_stream() {
  const uint64_t sent = stream->sender().anchor_length();
  const uint64_t read = stream->receiver().anchor_position();
  Stream between(anchor, sent, read, Stream::Carriers::kAny);
  between.renew_from(*stream);
  drop_stream();
  make_stream(sent, read);
  stream->renew_from(between);
  anchor.reset_on_close(false);
  wakes = kAnyEvent;
}

bool End::awaits_link() const {
  return stream != nullptr && !stream->was_attached() && !closed && !stream->over() &&
         !stream->shut_for_links() && fuse == 0 && current != &links.back();
}

void End::attach_next() {
  ++current;
  stream->attach(*current, role_, secrets_of(role_, current - links.data()));
}

void End::drop_stream() {
  if (stream != nullptr) {
    std::exchange(stream, nullptr)->~Stream();
  }
}

IoResult End::note(IoResult result) {
  if (result <= 0 && anchor.fenced) {
    return -EINTR;
  }
  if (result < 0 && result != -EAGAIN && error == 0) {
    error = static_cast<int>(-result);
  }
  follow(true);
  return result;
}

// These two give 0 if the call is to go on in the usual way.
IoResult End::rndv_send(size_t size) {
  if (!rndv_sending_.transfer) {
    const auto bytes = pattern(role_ == Role::kClient, written, std::min(size, kLargestCall));
    rndv_sending_.buffer.assign(bytes.begin(), bytes.end());
    if (stream == nullptr ||
        !stream->rndv().send(rndv_sending_.buffer, rndv_sending_.transfer.emplace())) {
      rndv_sending_.transfer.reset();
      return 0;
    }
    offered += bytes.size();
  }
  if (!rndv_sending_.transfer->over) {
    return -EAGAIN;
  }
  std::ranges::fill(rndv_sending_.buffer, std::byte{});
  written += rndv_sending_.transfer->count;
  return static_cast<IoResult>(std::exchange(rndv_sending_.transfer, std::nullopt)->count);
}

IoResult End::rndv_receive(size_t size) {
  if (!rndv_receiving_.transfer) {
    if (stream == nullptr) {
      return 0;
    }
    stream->rndv().send_hint(size);
    if (!stream->holds_rts() || stream->available(1) > 0) {
      return 0;
    }
    rndv_receiving_.buffer.resize(std::min(size, kLargestCall));
    if (!stream->rndv().receive(rndv_receiving_.buffer, rndv_receiving_.transfer.emplace())) {
      rndv_receiving_.transfer.reset();
      return 0;
    }
  }
  if (!rndv_receiving_.transfer->over) {
    return -EAGAIN;
  }
  const size_t count = std::exchange(rndv_receiving_.transfer, std::nullopt)->count;
  check_read(std::span(rndv_receiving_.buffer).first(count));
  received += count;
  return static_cast<IoResult>(count);
}

void End::cancel_rndv() {
  if (stream != nullptr) {
    stream->rndv().cancel_send();
    stream->rndv().stop_receive();
    wakes |= kReadable;
    follow();
  }
}

void End::check_read(std::span<const std::byte> bytes) {
  if (!bytes.empty() &&
      std::memcmp(bytes.data(), pattern(role_ != Role::kClient, received, bytes.size()).data(),
                  bytes.size()) != 0) {
    failure = "wrong bytes at " + std::to_string(received);
  }
}

IoResult End::write(size_t size, bool gather) {
  if (const IoResult taken = options_.uses_rndv ? rndv_send(size) : 0) {
    return note(taken);
  }
  IoCursor from(pattern(role_ == Role::kClient, written, std::min(size, kLargestCall)));
  const size_t wanted = from.remaining();
  const IoResult sent =
      note(stream != nullptr ? stream->write(from, 0, gather) : anchor.send(from, 0));
  const auto count = static_cast<IoResult>(wanted - from.remaining());
  written += count;
  return count > 0 ? count : sent;
}

void End::append(size_t size) {
  stream->gather(pattern(role_ == Role::kClient, written, size));
  written += size;
}

IoResult End::read(size_t size, bool peek) {
  if (const IoResult got_by_rdma = options_.uses_rndv ? rndv_receive(size) : 0) {
    return note(got_by_rdma);
  }
  thread_local std::vector<std::byte> buffer(kLargestCall);
  IoCursor into{std::span(buffer).first(std::min(size, kLargestCall))};
  const IoResult got =
      note(stream != nullptr ? stream->read(into, peek) : anchor.receive(into, size, peek));
  if (got > 0) {
    check_read(std::span(buffer).first(got));
    received += peek ? 0 : got;
  } else if (got == 0 && size > 0 && !std::exchange(saw_end, true)) {
    end_offset = received;
  } else if (got == -EAGAIN && saw_end && error == 0) {
    failure = "the end was taken back";
  }
  return got;
}

void End::shut_down() {
  if (stream != nullptr) {
    stream->shut_down(SHUT_WR);
  } else {
    anchor.shut_down(SHUT_WR);
  }
  follow();
}

void End::close(bool abortive) {
  closed = true;
  if (stream != nullptr) {
    stream->close(abortive);
    follow();
    return;
  }
  if (abortive) {
    anchor.reset();
  }
  anchor.close();
}

void End::leave(bool refill) {
  if (stream != nullptr) {
    stream->leave(IBWSD_REASON_UNSEEN_IO, refill);
    follow();
  }
}

void End::announce_exit(ExitKind kind) {
  if (stream != nullptr) {
    stream->announce_exit(kind, false);
    follow();
  }
}

void End::cancel_exit() {
  if (stream != nullptr) {
    stream->cancel_exit();
    follow();
  }
}

void End::die() {
  closed = true;
  std::ranges::for_each(own_links(), &FakeLink::hang_up);
  drop_stream();
  if (!anchor.closed) {
    anchor.close();
  }
}

void End::kill() {
  killed_early = killed_early || !closed ||
                 (stream != nullptr && !anchor.closed && !stream->outlives_process());
  die();
}

void End::spill() {
  if (stream != nullptr) {
    saved_.save(*stream);
    drop_stream();
    recover();
  }
}

void End::burn_fuse() {
  if (fuse > 0 && stream != nullptr && --fuse == 0) {
    anchor.fenced = true;
    if (fate != Fate::kStoppedAndContinued) {
      close_links();
    }
  }
}

// Those of a later set-up belong to no stream yet.
std::span<FakeLink> End::own_links() {
  return options_.sets_up_again ? std::span(links.data(), current + 1) : std::span(links);
}

void End::close_links() {
  std::ranges::for_each(own_links(), &FakeLink::close);
}

void End::take_over(Fate how) {
  fuse = 0;
  anchor.fenced = false;
  if (stream == nullptr) {
    return;
  }
  if (how == Fate::kKilled) {
    std::ranges::for_each(own_links(), &FakeLink::hang_up);
    drop_stream();
  } else if (StreamCheckpoint(*stream).may_be_superseded()) {
    stopped_stream_ = stream;
  } else {
    failure = "a stopped owner holds the others up";
    return;
  }
  recover();
}

void End::recover() {
  make_stream();
  if (!saved_.recover(*stream, anchor)) {
    stream->abort(ECONNRESET, IBWSD_REASON_SHARED);
  }
  anchor.commit();
  stream->leave(IBWSD_REASON_SHARED, true);
  stream->on_anchor_ready();
  wakes = kAnyEvent;
  follow();
}

bool End::can(Event event) const {
  const bool linked = stream != nullptr && stream->has_link();
  switch (event) {
    case Event::kLand:
      // The adapter of a stopped owner goes on.
      return (linked || stopped_stream_ != nullptr) && current->can_land();
    case Event::kPoll:
      return linked && current->can_poll() && !current->stopped();
    case Event::kAcknowledge:
      return linked && current->can_acknowledge();
    case Event::kTransmit:
      return anchor.can_transmit();
    case Event::kAnchorReady:
      return anchor.has_edge();
    case Event::kEnd:
      // The connection manager is slower than a segment that was sent before its message.
      return linked && current->can_end() && !anchor.reset_is_coming();
    case Event::kFail:
      return linked && current->can_fail();
    case Event::kSwitch:
      return linked && !current->close_asked() && next_link() != nullptr;
    case Event::kFallbackProbe:
      return linked && stream->moving() && !fallback_probe_sent_ &&
             (options_.impatient || (current->stopped() && next_link() == nullptr));
    case Event::kSetUpAgain:
      return role_ == Role::kClient && awaits_link() && peer_.awaits_link();
  }
  return false;
}

void End::run(Event event, size_t segment) {
  switch (event) {
    case Event::kLand:
      return current->land();
    case Event::kPoll:
      current->poll(*stream);
      return follow(true);
    case Event::kAcknowledge:
      current->acknowledge(*stream);
      return follow(true);
    case Event::kTransmit:
      return anchor.transmit(segment);
    case Event::kAnchorReady:
      anchor.clear_edge();
      if (stream != nullptr) {
        stream->on_anchor_ready();
      } else {
        wakes = kAnyEvent;
      }
      return follow();
    case Event::kEnd:
      return current->close_asked() || !stream->moving() ? end_link(false) : lose_link();
    case Event::kFail:
      return lose_link();
    case Event::kSwitch:
      return switch_to(*next_link());
    case Event::kFallbackProbe:
      fallback_probe_sent_ = true;
      stream->send_fallback_probe();
      return follow();
    case Event::kSetUpAgain:
      peer_.attach_next();
      peer_.follow();
      attach_next();
      start_proof();
      return follow();
  }
}

void End::stop_link() {
  current->stop();
  while (current->can_poll()) {
    current->poll(*stream);
    follow();
  }
}

void End::end_link(bool fault) {
  stop_link();
  std::ranges::for_each(own_links(), &FakeLink::hang_up);
  stream->on_link_closed(fault);
  follow();
}

void End::lose_link() {
  stop_link();
  if (options_.rails == 0 || !stream->can_move()) {
    return end_link(true);
  }
  stream->on_link_lost();
  follow();
}

FakeLink* End::next_link() const {
  const std::span later(current + 1, std::max(current, &link + options_.rails) + 1);
  const auto spoken = std::ranges::find_if(later, &FakeLink::can_poll);
  if (spoken != later.end()) {
    return &*spoken;
  }
  return current->stopped() && !later.empty() ? later.data() : nullptr;
}

void End::switch_to(FakeLink& next) {
  stop_link();
  if (!stream->can_move()) {
    return end_link(true);
  }
  current = &next;
  stream->move_to(next);
  follow();
}

void End::move_on() {
  if (stream != nullptr && stream->can_move() && current < &link + options_.rails) {
    switch_to(current[1]);
  }
}

bool End::tick() {
  if (stream == nullptr || !stream->needs_tick()) {
    return false;
  }
  peer_.anchor.finish_segment();
  stream->tick();
  follow();
  return true;
}

void End::follow(bool only_bytes_moved) {
  if (stream == nullptr || anchor.fenced) {
    return;
  }
  wakes |= stream->take_changes();
  if (!stream->moving()) {
    std::for_each(links.data(), current, std::mem_fn(&FakeLink::hang_up));
  }
  if (const char* what = stream->take_violation()) {
    violation = what;
  }
  if (closed && !anchor.closed && stream->may_release()) {
    anchor.close();
    stream->close_link();
  } else if (!closed && options_.sets_up_again && stream->was_attached() &&
             !stream->shut_for_links() && (stream->may_be_renewed() || stream->on_kernel())) {
    renew_stream();
  } else if (!closed && options_.hands_over && stream->on_kernel()) {
    stream->hand_to_kernel();
    if (!anchor.fenced) {
      drop_stream();
    }
    wakes = kAnyEvent;
  }
  if (stream != nullptr && anchor.closed && !stream->has_link()) {
    drop_stream();
  }
  if (stream != nullptr && options_.shared) {
    burn_fuse();
    if (!anchor.fenced) {
      saved_.follow(*stream, only_bytes_moved);
    }
  }
}

// The stream goes in as raw memory, so that no field can be forgotten. Addresses differ from run to
// run, and count only as set or not.
void End::describe(Digest& digest) {
  digest.add(written, received, closed, killed_early, saw_end, end_offset, error, fuse,
             fuse > 0 ? fate : Fate{}, stream != nullptr);
  for (const Call* call : {&rndv_sending_, &rndv_receiving_}) {
    const Transfer transfer = call->transfer.value_or(Transfer{});
    digest.add(call->transfer.has_value(), transfer.count, transfer.over);
  }
  anchor.describe(digest);
  const bool linked = stream != nullptr && stream->has_link();
  digest.add(linked || options_.sets_up_again ? current - links.data() : 0,
             linked && fallback_probe_sent_);
  for (const FakeLink& each :
       std::span(links).first(options_.sets_up_again ? links.size() : 1 + options_.rails)) {
    each.describe(digest);
  }
  if (stream == nullptr) {
    return;
  }
  for (size_t at = 0; at < storage().size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &storage()[at], sizeof word);
    const bool is_address = word >> 42 != 0 && word >> 48 == 0;
    digest.add(is_address ? 1 : word);
  }
  digest.add(stream->sender().backlog().size(), stream->receiver().staged().size());
  if (options_.shared) {
    saved_.describe(digest);
  }
}

}  // namespace ibwsd::test
