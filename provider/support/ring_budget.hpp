#pragma once

#include <atomic>
#include <cstddef>

namespace ibwsd {

// Counts the memory of the process's rings, which must leave room for the program. For any thread.
class RingBudget {
 public:
  // Counts a ring for as long as it lives.
  class Charge {
   public:
    explicit Charge(size_t size) : size_(static_cast<ptrdiff_t>(size)) { used_ += size_; }
    Charge(const Charge&) = delete;
    ~Charge() { used_ -= size_; }

   private:
    ptrdiff_t size_;
  };

  // The rings have half of what Linux lets all TCP sockets have before it is under pressure.
  static bool under_pressure();
  // Whether the rings would still take only a small part of a limited address space.
  static bool has_address_space_for(size_t size);
  static void forget_after_fork() { used_ = 0; }

 private:
  static inline constinit std::atomic<ptrdiff_t> used_ = 0;
};

}  // namespace ibwsd
