#include "tests/provider/stream/fakes.hpp"

#include <sys/socket.h>

namespace ibwsd::test {

using Hold = std::lock_guard<Wire>;

IoResult FakeAnchor::send(IoCursor& from, int flags) {
  if (!takes_effect()) {
    return -EAGAIN;
  }
  const Hold hold(wire_);
  if (dead_ || write_shut_) {
    return error_ != 0 ? -std::exchange(error_, 0) : -EPIPE;
  }
  const size_t room = std::max(buffer_, sent == whole_from_ ? whole_to_ - sent : 0);
  std::vector<std::byte> bytes(std::min(from.remaining(), room - std::min(room, outgoing_.size())));
  wants_room_ = wants_room_ || bytes.size() < from.remaining();
  from.copy_to(bytes);
  outgoing_.push(bytes);
  sent += bytes.size();
  whole_to_ = bytes.empty() ? whole_to_ : std::min(whole_to_, sent);
  if ((flags & MSG_OOB) != 0 && !bytes.empty()) {
    urgent_sent_ = sent - 1;
    ++urgent_sends;
  }
  unpushed = unpushed || !bytes.empty();
  return bytes.empty() ? -EAGAIN : static_cast<IoResult>(bytes.size());
}

IoResult FakeAnchor::receive(IoCursor& into, size_t limit, bool peek) {
  if (peek ? fenced : !takes_effect()) {
    return -EAGAIN;
  }
  const Hold hold(wire_);
  const size_t skipped = hidden();
  const size_t before_mark = mark_ && *mark_ > read ? *mark_ - read : SIZE_MAX;
  const size_t size = std::min({limit, into.remaining(), incoming_.size() - skipped, before_mark});
  const bool has_bytes = incoming_.size() > skipped;
  into.fill_from(incoming_.front().subspan(skipped, size));
  if (!peek) {
    incoming_.drop(skipped + size);
    read += skipped + size;
    mark_ = mark_ && *mark_ >= read ? mark_ : std::nullopt;
  }
  if (has_bytes) {
    owes_ack = owes_ack || !peek;
    return static_cast<IoResult>(size);
  }
  if (error_ != 0 && !got_fin_) {
    return -std::exchange(error_, 0);
  }
  return got_fin_ || dead_ || read_shut_ ? 0 : -EAGAIN;
}

bool FakeAnchor::is_announced() {
  const Hold hold(wire_);
  return fenced || (mark_ && !urgent_taken_);
}

void FakeAnchor::take_if(std::byte value) {
  if (!takes_effect()) {
    return;
  }
  const Hold hold(wire_);
  urgent_taken_ =
      urgent_taken_ || (urgent_byte_is_here() && incoming_.front()[*mark_ - read] == value);
}

bool FakeAnchor::set_inline(bool on) {
  const Hold hold(wire_);
  return std::exchange(inline_, on);
}

void FakeAnchor::set_outstanding(bool outstanding) {
  outstanding_ = fenced ? outstanding_ : outstanding;
}

// An earlier urgent byte is dropped if it is the next to be read, and otherwise turns ordinary.
void FakeAnchor::on_urgent_pointer(uint64_t offset) {
  if (mark_ != offset) {
    const size_t skipped = hidden();
    incoming_.drop(skipped);
    read += skipped;
    mark_ = offset;
    urgent_taken_ = false;
  }
}

void FakeAnchor::push() {
  const Hold hold(wire_);
  unpushed = false;
}

void FakeAnchor::acknowledge() {
  const Hold hold(wire_);
  owes_ack = false;
}

void FakeAnchor::shut_down(int how) {
  if (!takes_effect()) {
    return;
  }
  const Hold hold(wire_);
  read_shut_ = read_shut_ || how != SHUT_WR;
  if (how != SHUT_RD && !std::exchange(write_shut_, true)) {
    fin_due_ = !dead_;
  }
}

void FakeAnchor::break_off() {
  reset_due_ = reset_due_ || !dead_;
  dead_ = true;
  fin_due_ = false;
  outgoing_ = {};
}

void FakeAnchor::reset() {
  if (fenced) {
    return;
  }
  const Hold hold(wire_);
  break_off();
  incoming_ = {};
  got_fin_ = false;
  error_ = ECONNRESET;
  edge_ = true;
}

void FakeAnchor::reset_on_close(bool on) {
  const Hold hold(wire_);
  resets_on_close = fenced ? resets_on_close : on;
  ++linger_calls;
}

bool FakeAnchor::sends_whole(size_t size) {
  const Hold hold(wire_);
  if (!outgoing_.empty() || peer_.incoming_.size() >= buffer_) {
    return false;
  }
  whole_from_ = sent;
  whole_to_ = sent + size;
  return true;
}

bool FakeAnchor::longer_than(uint64_t length) {
  const Hold hold(wire_);
  return sent > length;
}

bool FakeAnchor::got_fin() {
  const Hold hold(wire_);
  error_ = fenced || got_fin_ || !incoming_.empty() ? error_ : 0;
  return got_fin_;
}

void FakeAnchor::on_reset() {
  if (!std::exchange(dead_, true)) {
    error_ = got_fin_ ? EPIPE : ECONNRESET;
    fin_due_ = false;
    outgoing_ = {};
    edge_ = true;
  }
}

void FakeAnchor::close() {
  const Hold hold(wire_);
  closed = true;
  if (incoming_.empty() && !resets_on_close) {
    shut_down(SHUT_RDWR);
  } else {
    break_off();
  }
}

uint32_t FakeAnchor::events() {
  const Hold hold(wire_);
  const bool input_shut = got_fin_ || dead_ || read_shut_;
  const bool output_shut = dead_ || write_shut_;
  const bool writable = output_shut || outgoing_.size() < buffer_;
  wants_room_ = wants_room_ || !writable;
  return (incoming_.size() > hidden() ? kReadable : 0) |
         (urgent_byte_is_here() && !urgent_taken_ ? POLLPRI : 0) |
         (input_shut ? kReadable | POLLRDHUP : 0) | (writable ? kWritable : 0) |
         (input_shut && output_shut ? POLLHUP : 0) | (error_ != 0 ? POLLERR : 0);
}

size_t FakeAnchor::unread() {
  const Hold hold(wire_);
  return urgent_byte_is_here() && !inline_ ? *mark_ - read : incoming_.size();
}

size_t FakeAnchor::unacknowledged() {
  const Hold hold(wire_);
  return outgoing_.size() + (fin_due_ ? 1 : 0);
}

bool FakeAnchor::can_transmit() const {
  const Hold hold(wire_);
  if (blocked) {
    return false;
  }
  if (outgoing_.empty()) {
    return reset_due_ || fin_due_;
  }
  return peer_.closed || peer_.dead_ || peer_.incoming_.size() < buffer_;
}

bool FakeAnchor::reset_is_coming() const {
  const Hold hold(wire_);
  return peer_.reset_due_ && !blocked;
}

void FakeAnchor::transmit(size_t most) {
  const Hold hold(wire_);
  if (std::exchange(reset_due_, false)) {
    peer_.on_reset();
  } else if (outgoing_.empty()) {
    fin_due_ = false;
    peer_.got_fin_ = peer_.edge_ = true;
  } else if (peer_.closed || peer_.dead_) {
    peer_.break_off();
    outgoing_ = {};
    edge_ = std::exchange(wants_room_, false) || edge_;
  } else {
    const size_t window = buffer_ - std::min(buffer_, peer_.incoming_.size());
    deliver(std::min({most, outgoing_.size(), window}));
  }
}

void FakeAnchor::finish_segment() {
  const Hold hold(wire_);
  const uint64_t delivered = sent - outgoing_.size();
  if (whole_from_ < delivered && delivered < whole_to_ && !outgoing_.empty()) {
    deliver(whole_to_ - delivered);
  }
}

void FakeAnchor::deliver(size_t size) {
  if (!route_clears_marks && urgent_sent_ && *urgent_sent_ >= sent - outgoing_.size()) {
    peer_.on_urgent_pointer(*urgent_sent_);
  }
  peer_.incoming_.push(outgoing_.front().first(size));
  peer_.edge_ = true;
  outgoing_.drop(size);
  edge_ = std::exchange(wants_room_, false) || edge_;
}

bool FakeAnchor::has_edge() const {
  const Hold hold(wire_);
  return edge_ && !closed;
}

void FakeAnchor::clear_edge() {
  const Hold hold(wire_);
  edge_ = false;
}

void FakeAnchor::describe(Digest& digest) const {
  digest.add(closed, sent, outgoing_.size(), incoming_.size(), write_shut_, read_shut_, fin_due_,
             got_fin_, reset_due_, dead_, wants_room_, has_edge(), error_, resets_on_close);
  digest.add(urgent_sent_.value_or(~0ULL), mark_.value_or(~0ULL), urgent_taken_, outstanding_);
  digest.add(whole_from_, whole_to_);
  for (const ByteQueue* queue : {&outgoing_, &incoming_}) {
    for (const std::byte byte : queue->front()) {
      digest.add(byte);
    }
  }
}

struct FakeLink::Memory final : Block {
  Memory(FakeLink& owner, std::span<std::byte> got_by_rdma) : link(owner) {
    bytes = got_by_rdma;
    key = static_cast<uint32_t>(link.exposed_.size());
  }
  Memory(FakeLink& owner, size_t size) : Memory(owner, std::span<std::byte>()) {
    storage.reset(new std::byte[size]);
    bytes = {storage.get(), size};
  }
  ~Memory() override {
    const Hold hold(link.wire_);
    link.exposed_[key] = {};
  }

  FakeLink& link;
  std::unique_ptr<std::byte[]> storage;
};

std::unique_ptr<Block> FakeLink::allocate(size_t size, Use use) {
  const Hold hold(wire_);
  if (allocations_left == 0) {
    return nullptr;
  }
  --allocations_left;
  auto memory = std::make_unique<Memory>(*this, size);
  exposed_.push_back(use == Use::kReceiving ? memory->bytes : std::span<std::byte>());
  return memory;
}

std::unique_ptr<Block> FakeLink::pin(std::span<std::byte> bytes, Use /*use*/) {
  const Hold hold(wire_);
  auto memory = std::make_unique<Memory>(*this, bytes);
  exposed_.push_back(bytes);
  return memory;
}

bool FakeLink::fetch(const Block& into, RemoteRing from) {
  const Hold hold(wire_);
  if (requests_.size() - completed_ >= depth_ || close_asked_ || stopped_) {
    return false;
  }
  requests_.push_back({.bytes = into.bytes, .target = from, .fetch_into = into.key});
  return true;
}

// A rendezvous that has been cancelled breaks the link, and does no other harm.
bool FakeLink::land_fetch(const Request& request) {
  const std::byte* const source = peer_.find(request.target, request.bytes.size());
  const std::span<std::byte> into = exposed_[*request.fetch_into];
  if (source == nullptr || into.empty()) {
    return false;
  }
  std::memcpy(into.data(), source, into.size());
  bytes_fetched += into.size();
  return true;
}

void FakeLink::retire(std::unique_ptr<Block> block) {
  const Hold hold(wire_);
  if (!acknowledged()) {
    retired_.push_back(std::move(block));
  }
}

bool FakeLink::write(std::span<const std::byte> bytes, uint32_t /*key*/, RemoteRing ring,
                     size_t position, ImmData imm) {
  before_effect();
  const Hold hold(wire_);
  if (requests_.size() - completed_ >= depth_ || close_asked_ || stopped_) {
    return false;
  }
  requests_.push_back({bytes, {ring.address + position, ring.key}, ImmData::unpack(imm.pack())});
  if (bytes.size() <= inline_limit()) {
    std::ranges::copy(bytes, requests_.back().inlined.begin());
  }
  bytes_written += bytes.size();
  return true;
}

void FakeLink::send(const RecordFrame& control) {
  before_effect();
  const Hold hold(wire_);
  requests_.push_back({.control = control});
}

bool FakeLink::acknowledged() const {
  const Hold hold(wire_);
  return completed_ == requests_.size();
}

bool FakeLink::backed_up() const {
  const Hold hold(wire_);
  return requests_.size() - completed_ > depth_;
}

void FakeLink::close() {
  const Hold hold(wire_);
  if (!std::exchange(close_asked_, true)) {
    posted_at_close_ = requests_.size();
  }
}

bool FakeLink::can_land() const {
  const Hold hold(wire_);
  return connected() &&
         landed_ < std::min({requests_.size(), completed_ + depth_, posted_at_close_});
}

std::byte* FakeLink::find(RemoteRing target, size_t size) const {
  const auto memory = target.key < exposed_.size() ? exposed_[target.key] : std::span<std::byte>();
  const uint64_t offset = target.address - reinterpret_cast<uintptr_t>(memory.data());
  return offset < memory.size() && size <= memory.size() - offset ? &memory[offset] : nullptr;
}

void FakeLink::land() {
  const Hold hold(wire_);
  if (!can_land()) {
    return;
  }
  const Request& request = requests_[landed_];
  if (request.fetch_into) {
    if (!land_fetch(request)) {
      return cut();
    }
  } else if (!request.bytes.empty()) {
    std::byte* const target = peer_.find(request.target, request.bytes.size());
    if (target == nullptr) {
      peer_.trespassed = true;
      cut();
      return;
    }
    const bool is_inline = request.bytes.size() <= inline_limit();
    std::memcpy(target, is_inline ? request.inlined.data() : request.bytes.data(),
                copies ? request.bytes.size() : 0);
  }
  ++landed_;
}

bool FakeLink::can_poll() const {
  const Hold hold(wire_);
  return polled_ < peer_.landed_;
}

void FakeLink::poll(Stream& stream) {
  std::unique_lock lock(wire_);
  const Request request = peer_.requests_[polled_++];
  lock.unlock();
  if (request.control) {
    stream.on_record(RecordFrame::decode(request.control->encode()).value_or(RecordFrame{}));
  } else if (!request.fetch_into) {
    stream.on_data(request.bytes.size(), request.imm);
  }
}

// An acknowledgement may have been on its way when the peer stopped, but not across a cut.
bool FakeLink::can_acknowledge() const {
  const Hold hold(wire_);
  return completed_ < landed_ && !cut_ && !stopped_;
}

void FakeLink::acknowledge(Stream& stream) {
  std::unique_lock lock(wire_);
  const bool fetched =
      std::any_of(requests_.begin() + completed_, requests_.begin() + landed_,
                  [](const Request& request) { return request.fetch_into.has_value(); });
  completed_ = landed_;
  if (acknowledged()) {
    retired_.clear();
  }
  lock.unlock();
  if (fetched) {
    stream.rndv().on_fetched();
  }
  stream.on_link_ready();
}

bool FakeLink::can_end() const {
  const Hold hold(wire_);
  return close_asked_ || (!stopped_ && peer_.hung_up_ && !cut_);
}

bool FakeLink::can_fail() const {
  const Hold hold(wire_);
  return !stopped_ && !close_asked_ && !connected() &&
         (cut_ ? completed_ : landed_) < requests_.size();
}

void FakeLink::stop() {
  const Hold hold(wire_);
  stopped_ = true;
}

void FakeLink::hang_up() {
  const Hold hold(wire_);
  stopped_ = hung_up_ = true;
}

void FakeLink::cut() {
  const Hold hold(wire_);
  cut_ = peer_.cut_ = true;
}

void FakeLink::describe(Digest& digest) const {
  const bool over = stopped_ && peer_.stopped_;
  digest.add(stopped_, std::min(allocations_left, 100), !over && cut_, !over && hung_up_,
             !hung_up_ && close_asked_);
  if (!stopped_) {
    digest.add(requests_.size() - completed_, landed_ - completed_,
               close_asked_ ? posted_at_close_ - landed_ : 0);
  }
  const size_t end = connected() ? requests_.size() : landed_;
  for (size_t i = peer_.polled_; i < end && !peer_.stopped_; ++i) {
    const Request& request = requests_[i];
    const RecordFrame control = request.control.value_or(RecordFrame{});
    const bool names_memory =
        control.type == RecordFrame::Type::kRing || control.type == RecordFrame::Type::kRndvRts;
    digest.add(i < landed_, request.bytes.size(), request.imm.pack(), control.type, control.flag,
               control.type == RecordFrame::Type::kRndvRts ? 0 : control.key, control.value,
               names_memory ? 0 : control.offset, request.fetch_into.has_value());
  }
}

size_t FakeLink::count_sent(RecordFrame::Type type) const {
  return std::count_if(requests_.begin(), requests_.end(), [&](const Request& request) {
    return request.control && request.control->type == type;
  });
}

}  // namespace ibwsd::test
