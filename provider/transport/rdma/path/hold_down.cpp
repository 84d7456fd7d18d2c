#include "provider/transport/rdma/path/hold_down.hpp"

#include <unistd.h>

namespace ibwsd {
namespace {

// Each flap doubles the hold-down, and so does each failed trial.
constexpr int kMostDoublingsForFlaps = 5;
constexpr int kMostDoublingsForMisses = 2;
// A path that has been sound for this many hold-downs starts afresh.
constexpr int kMemory = 2 << kMostDoublingsForFlaps;
// A connection that closes during its trial gives no verdict.
constexpr Duration kLongestTrial = std::chrono::seconds(4);

}  // namespace

HoldDown::HoldDown(EventLoop& loop, Duration hold_down)
    : loop_(loop),
      hold_down_(hold_down),
      random_(static_cast<uint32_t>(Clock::now().time_since_epoch().count() ^ getpid())) {}

HoldDown::Record& HoldDown::record_of(const RailPair& path) {
  constexpr size_t kPrunedFrom = 1024;
  if (records_.size() >= kPrunedFrom && !records_.contains(path)) {
    const Deadline stale = Clock::now() - kMemory * hold_down_;
    std::erase_if(records_, [&](const auto& entry) {
      return entry.second.last_flap < stale && !entry.second.timer.pending();
    });
  }
  return records_.try_emplace(path, loop_).first->second;
}

HoldDown::Ticket HoldDown::when_clear(const RailPair& path, EventLoop::Task task) {
  auto ticket = std::make_shared<EventLoop::Task>(std::move(task));
  Record& record = record_of(path);
  record.waiting.push_back(ticket);
  if (!record.timer.pending()) {
    record.timer.set({}, [this, &record] {
      record.state == State::kClear ? let_go(record) : start_trial(record);
    });
  }
  return ticket;
}

void HoldDown::on_broken(const RailPair& path, Deadline when) {
  Record& record = record_of(path);
  if (record.state == State::kClear && when >= record.cleared_at) {
    count_flap(record);
    hold(record, when);
  }
}

void HoldDown::on_missed(const RailPair& path) {
  Record& record = record_of(path);
  if (record.state == State::kOnTrial) {
    ++record.misses;
    hold(record, Clock::now());
  } else {
    on_broken(path, Clock::now());
  }
}

void HoldDown::on_worked(const RailPair& path) {
  const auto found = records_.find(path);
  if (found != records_.end() && found->second.state == State::kOnTrial) {
    Record& record = found->second;
    record.state = State::kClear;
    record.port_down = false;
    record.cleared_at = Clock::now();
    record.timer.set({}, [this, &record] { let_go(record); });
  }
}

void HoldDown::on_port(const RailPair& path, bool up) {
  Record& record = record_of(path);
  if (std::exchange(record.port_down, !up) == !up) {
    return;
  }
  // The link that broke with the port has been counted a moment ago.
  constexpr Duration kSameFault = std::chrono::milliseconds(5);
  if (!up && Clock::now() > record.last_flap + kSameFault) {
    count_flap(record);
  }
  record.misses = 0;
  hold(record, Clock::now());
}

void HoldDown::on_new_chance(const RailPair& path) {
  Record& record = record_of(path);
  if (record.state == State::kHeld) {
    record.misses = 0;
    hold(record, Clock::now());
  }
}

void HoldDown::count_flap(Record& record) {
  const Deadline now = Clock::now();
  const bool recent =
      record.last_flap != Deadline{} && now < record.last_flap + kMemory * hold_down_;
  record.flaps = recent ? std::min(record.flaps + 1, kMostDoublingsForFlaps) : 0;
  record.last_flap = now;
  record.misses = 0;
}

// Up to half as long again, so that processes that saw the same fault do not come back together.
void HoldDown::hold(Record& record, Deadline from) {
  const int doublings = std::max(record.flaps, std::min(record.misses, kMostDoublingsForMisses));
  const Duration least = hold_down_ * (1 << doublings);
  const Duration jitter = least / 512 * (random_() % 256);
  record.state = State::kHeld;
  record.timer.set(time_left(from + least + jitter), [this, &record] { start_trial(record); });
}

void HoldDown::start_trial(Record& record) {
  record.state = State::kOnTrial;
  // Set first: the task may give its verdict at once.
  record.timer.set(kLongestTrial, [this, &record] { start_trial(record); });
  if (!run_next(record)) {
    record.timer.cancel();
  }
}

void HoldDown::let_go(Record& record) {
  constexpr int kAtOnce = 8;
  record.timer.set(std::chrono::milliseconds(1), [this, &record] { let_go(record); });
  for (int count = 0; count < kAtOnce && record.state == State::kClear; ++count) {
    if (!run_next(record)) {
      record.timer.cancel();
      return;
    }
  }
}

bool HoldDown::run_next(Record& record) {
  while (!record.waiting.empty()) {
    const Ticket ticket = record.waiting.front().lock();
    record.waiting.pop_front();
    if (ticket) {
      (*ticket)();
      return true;
    }
  }
  return false;
}

}  // namespace ibwsd
