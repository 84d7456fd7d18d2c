#include "provider/socket/record_offer.hpp"

#include <unistd.h>

#include "provider/socket/socket.hpp"

namespace ibwsd {
namespace {

// A sender that closes its copies at once gains nothing from an offer, so it makes few.
constexpr Duration kAtOnce = std::chrono::milliseconds(100);
constexpr unsigned kNeedlessOffersPerPause = 16;
constexpr Duration kPause = std::chrono::seconds(1);
constinit std::atomic<unsigned> needless_offers = 0;
constinit std::atomic<Deadline> paused_until{};

// A receiver maps the whole arena for its one socket.
constexpr size_t kMostSlots = 256;

}  // namespace

bool RecordOffer::make(const Provenance& provenance) {
  Ownership& ownership = socket_.ownership;
  const Deadline now = Clock::now();
  std::vector<OwnerRecord> made;
  if (!ownership.shared() && now >= paused_until.load() && OwnerArena::may_open_another()) {
    made = OwnerRecord::create_apart();
  }
  if (ownership.shared() ? ownership.record().arena().slots() > kMostSlots : made.empty()) {
    return false;
  }
  OwnerRecord& record = *ownership.add_holder(made);
  if (record.identity().inode == 0) {
    record.identity() = {socket_.anchor.inode(), provenance};
  }
  record.add_vacancy();
  sent_at_ = now;
  sender_ = getpid();
  Ticket::write_address(socket_.anchor.fd(), {sender_, record.arena().fd(), record.slot()});
  return true;
}

void RecordOffer::withdraw() {
  if (socket_.ownership.shared()) {
    socket_.ownership.record().drop_vacancies();
  }
}

void RecordOffer::before_leaving() {
  if (sender_ == 0 || std::exchange(sender_, 0) != getpid()) {
    return;
  }
  withdraw();
  if (const Deadline now = Clock::now();
      now < sent_at_ + kAtOnce && ++needless_offers % kNeedlessOffersPerPause == 0) {
    paused_until = now + kPause;
  }
}

// The address may be stale or forged.
std::optional<OwnerRecord> RecordOffer::find(int fd, uint64_t inode) {
  const std::optional<Ticket::RecordAddress> address = Ticket::read_address(fd);
  const auto arena = address && OwnerArena::may_open_another()
                         ? OwnerArena::open_in(address->process, address->arena_fd)
                         : nullptr;
  if (!arena || address->slot >= arena->slots()) {
    return std::nullopt;
  }
  OwnerRecord record(arena, address->slot);
  return record.identity().inode == inode && record.common().vacancies > 0
             ? std::optional(std::move(record))
             : std::nullopt;
}

// A socket that this process has just closed may still own the record.
bool RecordOffer::take(OwnerRecord& record) {
  return OwnerRecord::start_family() && !record.mine() && record.take_vacancy();
}

}  // namespace ibwsd
