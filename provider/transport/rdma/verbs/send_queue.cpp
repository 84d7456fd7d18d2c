#include "provider/transport/rdma/verbs/send_queue.hpp"

#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr unsigned kUrgent = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;

ibv_sge piece_of(std::span<const std::byte> bytes, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(bytes.data()), static_cast<uint32_t>(bytes.size()), key};
}

ibv_send_wr message_request(ibv_sge& piece, unsigned flags) {
  return {.sg_list = &piece,
          .num_sge = 1,
          .opcode = IBV_WR_SEND,
          .send_flags = IBV_SEND_INLINE | flags};
}

}  // namespace

void SendQueue::start(ibv_qp* qp, ibv_qp_ex* extended, size_t inline_limit) {
  doorbell_ = std::make_shared<Doorbell>(qp, extended, [this](int failure) {
    const Guard guard(mutex_);
    fail_to_post(failure);
  });
  inline_limit_ = std::min(inline_limit, Doorbell::kMostInline);
}

void SendQueue::stop() {
  const Guard guard(mutex_);
  stopped_ = true;
  waiting_.clear();
  fences_.clear();
  blocked_.clear();
  interest_.reset();
}

void SendQueue::leave_queue_pair() {
  stop();
  if (doorbell_) {
    doorbell_->close();
  }
}

void SendQueue::release_blocks() {
  const Guard guard(mutex_);
  completed_ = posted_;
  retired_.clear();
}

void SendQueue::open() {
  const Guard guard(mutex_);
  ++accounts_;
}

void SendQueue::close(Account& account) {
  const Guard guard(mutex_);
  --accounts_;
  if (account.backed_up()) {
    std::erase_if(waiting_, [&](const Waiting& entry) { return entry.account == &account; });
  }
  if (account.blocked_) {
    std::erase(blocked_, &account);
  }
  if (account.fenced_ && account.fence() == 0) {
    if (const auto fence = std::ranges::find(fences_, &account, &Waiting::account);
        fence != fences_.end()) {
      fence->account = nullptr;
    }
  }
}

ibwsd_counters SendQueue::counters(const Account& account) {
  const Guard guard(mutex_);
  return account.counters_;
}

bool SendQueue::admits(Account& account) {
  if (has_room(kWindow) && waiting_.empty()) [[likely]] {
    return true;
  }
  block(account);
  return false;
}

// A lone stream fills the queue only by its own pace, and its socket's timer watches over that.
void SendQueue::block(Account& account) {
  if (!stopped() && !std::exchange(account.blocked_, true)) {
    blocked_.push_back(&account);
    if (accounts_ > 1) {
      ask_for_watch();
    }
  }
}

void SendQueue::ask_for_watch() {
  if (!interest_ && !std::exchange(watch_asked_, true)) {
    observer_.on_backlog();
  }
}

void SendQueue::watch_backlog() {
  const Guard guard(mutex_);
  watch_asked_ = false;
  if (has_backlog() && !interest_) {
    interest_.emplace();
  }
}

void SendQueue::enlist(ibv_send_wr& request) {
  request.wr_id = ++posted_;
  if (request.wr_id - last_signalled_ >= uint64_t(settings().signal_every)) {
    request.send_flags |= IBV_SEND_SIGNALED;
  }
  // The message that fills the window wakes the peer, whose program may not be polling.
  const bool uses_receive =
      request.opcode != IBV_WR_RDMA_READ && request.opcode != IBV_WR_RDMA_WRITE;
  if (uses_receive && ++receives_used_ - peer_reposted_ >= kWindow) [[unlikely]] {
    request.send_flags |= IBV_SEND_SOLICITED;
  }
  last_signalled_ = (request.send_flags & IBV_SEND_SIGNALED) != 0 ? posted_ : last_signalled_;
}

bool SendQueue::post(ibv_send_wr& first) {
  if (accounts_ > 1 && is_shared_by_threads() && DeferredWake::defer(doorbell_)) {
    doorbell_->hold(first);
  } else if (const int failure = doorbell_->post(first)) [[unlikely]] {
    fail_to_post(failure);
    return false;
  }
  return true;
}

bool SendQueue::is_shared_by_threads() {
  constexpr uint64_t kRunOfOneThread = 64;
  if (const uint32_t thread = this_threads_number(); std::exchange(poster_, thread) != thread) {
    shared_until_ = posted_ + kRunOfOneThread;
  }
  return posted_ < shared_until_;
}

void SendQueue::charge(Account& account, const ibv_send_wr& request) {
  account.last_.store(request.wr_id, std::memory_order_relaxed);
  ++account.counters_.sends;
  account.counters_.signalled_sends += (request.send_flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
  account.counters_.inline_sends += (request.send_flags & IBV_SEND_INLINE) != 0 ? 1 : 0;
}

bool SendQueue::post_for(Account& account, ibv_send_wr& request) {
  const bool awaited = (request.send_flags & IBV_SEND_SIGNALED) != 0;
  enlist(request);
  if (!post(request)) [[unlikely]] {
    return false;
  }
  charge(account, request);
  if (awaited) [[unlikely]] {
    signalled_.emplace_back(posted_, account.stream());
  }
  return true;
}

bool SendQueue::write(Account& account, const Write& write) {
  const Guard guard(mutex_);
  if (!admits(account)) [[unlikely]] {
    return false;
  }
  ibv_sge piece = piece_of(write.bytes, write.key);
  // Set field by field: clearing all of it costs more than the rest of a send.
  ibv_send_wr request;
  request.next = nullptr;
  request.sg_list = &piece;
  request.num_sge = write.bytes.empty() ? 0 : 1;
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.send_flags = write.bytes.empty()                   ? IBV_SEND_SIGNALED
                       : write.bytes.size() <= inline_limit_ ? IBV_SEND_INLINE
                                                             : 0;
  request.send_flags |= write.solicited ? IBV_SEND_SOLICITED : 0;
  request.imm_data = htobe32(write.tag.pack());
  request.wr.rdma = {write.to.address, write.to.key};
  return post_for(account, request);
}

bool SendQueue::send_credit(Account& account, ImmData imm) {
  const Guard guard(mutex_);
  const auto credit =
      GroupMessage{GroupMessage::Type::kCredit, account.stream(), imm.pack()}.encode();
  ibv_sge piece = piece_of(credit, 0);
  ibv_send_wr request = message_request(piece, IBV_SEND_SIGNALED | (imm.solicited ? kUrgent : 0));
  return admits(account) && post_for(account, request);
}

bool SendQueue::read(Account& account, const Block& into, RemoteRing from) {
  const Guard guard(mutex_);
  ibv_sge piece = piece_of(into.bytes, into.key);
  ibv_send_wr request{.sg_list = &piece,
                      .num_sge = 1,
                      .opcode = IBV_WR_RDMA_READ,
                      .send_flags = IBV_SEND_SIGNALED,
                      .wr = {.rdma = {from.address, from.key}}};
  return admits(account) && post_for(account, request);
}

bool SendQueue::send(Account& account, std::span<const std::byte> message) {
  const Guard guard(mutex_);
  if (++account.waiting_ > kMostWaitingOfOne) {
    return false;
  }
  enqueue(waiting_, &account, message);
  return true;
}

bool SendQueue::send_at_once(Account& account, std::span<const std::byte> message) {
  const Guard guard(mutex_);
  ibv_sge piece = piece_of(message, 0);
  ibv_send_wr request = message_request(piece, kUrgent);
  return !account.backed_up() && has_room(ReceiveQueue::kDepth - kMostNews) &&
         post_for(account, request);
}

void SendQueue::send_fence(Account& account, const GroupMessage& fence) {
  const Guard guard(mutex_);
  if (account.backed_up()) {
    std::erase_if(waiting_, [&](const Waiting& entry) { return entry.account == &account; });
  }
  account.fenced_ = true;
  if (fences_.size() >= 2 * kSlots) {
    return fail("the peer ends streams, and does not take the answers");
  }
  enqueue(fences_, &account, fence.encode());
}

void SendQueue::tell(std::span<const std::byte> message, bool may_drop) {
  // An honest peer has at most one question open for each slot.
  constexpr size_t kBackedUp = 8;
  const Guard guard(mutex_);
  if (waiting_.size() >= kSlots + accounts_ * kMostWaitingOfOne) {
    fail("the peer asks for answers that it does not take");
  } else if (!may_drop || waiting_.size() < kBackedUp) {
    enqueue(waiting_, nullptr, message);
  }
}

void SendQueue::post_empty_write() {
  const Guard guard(mutex_);
  if (has_room(UINT32_MAX)) {
    ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    enlist(request);
    post(request);
  }
}

void SendQueue::enqueue(std::deque<Waiting>& queue, Account* account,
                        std::span<const std::byte> message) {
  if (stopped()) {
    return;
  }
  queue.push_back({account, LinkMessage(message)});
  post_waiting();
  if (!queue.empty()) {
    ask_for_watch();
  }
}

void SendQueue::post_waiting() {
  if (own_reposted_ - own_reposted_told_ >= kNewsStep && has_room(ReceiveQueue::kDepth)) {
    own_reposted_told_ = own_reposted_;
    const WriteTag tag{WriteTag::kReceivesSlot, false, own_reposted_ & WriteTag::kMostCredit};
    ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SIGNALED};
    request.imm_data = htobe32(tag.pack());
    enlist(request);
    post(request);
  }
  post_messages(fences_, ReceiveQueue::kDepth - kMostNews);
  post_messages(waiting_, kWindow);
}

void SendQueue::post_messages(std::deque<Waiting>& queue, uint32_t window) {
  while (!queue.empty() && has_room(window)) {
    std::array<ibv_sge, kMostInBatch> pieces;
    std::array<ibv_send_wr, kMostInBatch> requests;
    size_t count = 0;
    for (; count < std::min(queue.size(), kMostInBatch) && has_room(window); ++count) {
      pieces[count] = piece_of(queue[count].message.bytes(), 0);
      requests[count] = message_request(pieces[count], kUrgent);
      enlist(requests[count]);
      if (count > 0) {
        requests[count - 1].next = &requests[count];
      }
    }
    if (!post(requests.front())) {
      return;
    }
    for (const ibv_send_wr& request : std::span(requests).first(count)) {
      if (Account* account = queue.front().account) {
        signalled_.emplace_back(request.wr_id, account->stream());
        if (&queue == &fences_) {
          account->fence_.store(request.wr_id, std::memory_order_relaxed);
        } else {
          charge(*account, request);
          account->last_record_.store(request.wr_id, std::memory_order_relaxed);
          account->waiting_.fetch_sub(1, std::memory_order_release);
        }
      }
      queue.pop_front();
    }
  }
}

void SendQueue::retire(const Account& account, std::unique_ptr<Block> block) {
  const Guard guard(mutex_);
  if (completed_ < account.last()) {
    retired_.emplace_back(posted_, std::move(block));
  }
}

void SendQueue::on_own_receives(uint32_t reposted) {
  const Guard guard(mutex_);
  own_reposted_ = reposted;
  post_waiting();
}

void SendQueue::on_peer_receives(uint32_t reposted) {
  const Guard guard(mutex_);
  const uint32_t more = (reposted - peer_reposted_) & WriteTag::kMostCredit;
  if (more > receives_used_ - peer_reposted_) {
    return fail("the peer counts messages that were never sent");
  }
  peer_reposted_ += more;
  post_waiting();
}

void SendQueue::on_completed(uint64_t number) {
  const Guard guard(mutex_);
  completed_ = number;
  while (!retired_.empty() && retired_.front().first <= completed_) {
    retired_.pop_front();
  }
  post_waiting();
}

std::optional<StreamId> SendQueue::next_ready() {
  const Guard guard(mutex_);
  if (!signalled_.empty() && signalled_.front().first <= settled()) {
    const StreamId stream = signalled_.front().second;
    signalled_.pop_front();
    return stream;
  }
  if (!blocked_.empty() && has_room(kWindow) && waiting_.empty()) {
    Account& account = *blocked_.front();
    blocked_.pop_front();
    account.blocked_ = false;
    return account.stream();
  }
  if (!has_backlog()) {
    interest_.reset();
  }
  return std::nullopt;
}

void SendQueue::fail_to_post(int failure) {
  fail(error_text("posting a send", failure));
}

void SendQueue::fail(std::string detail) {
  if (!stopped_.exchange(true)) {
    observer_.on_send_failed(std::move(detail));
  }
}

}  // namespace ibwsd
