#pragma once

#include <utility>

#include "provider/stats/layout.hpp"

namespace ibwsd::stats {

// The use of one record of this process's table, which the first of them makes. Its lock is the
// last of all. The child of fork has no table, and its parent's slots are void there.
class Slot {
 public:
  Slot() = default;
  Slot(const Slot&) = delete;
  Slot& operator=(Slot&& other) noexcept {
    std::swap(record_, other.record_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Slot() { release(); }

  // The slot stays empty if there is no descriptor or no memory for the table.
  void acquire();
  void release();
  Record* record() const { return record_; }

  // For a slot that is not empty.
  void count_closed(const Outcome& outcome) const;
  void add(size_t count, uint64_t amount) const {
    if (record_ != nullptr) [[likely]] {
      record_->counts[count].add(amount);
    }
  }

 private:
  Record* record_ = nullptr;
  uint32_t generation_ = 0;
};

// Makes the table before any slot needs it, so that `ibwsd off` can reach the process.
void show_process();
// Whether `ibwsd off` is in force. A child of fork begins as its parent was.
bool is_turned_off();
// A descriptor that gives an edge whenever that may have changed, or -1.
int open_switch_events();

void before_fork();
void after_fork(bool in_child);
void forget_after_fork();

}  // namespace ibwsd::stats
