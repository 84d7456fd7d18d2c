#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ibwsd/ibwsd.h"

namespace ibwsd {

// What the processes that hold one socket after fork know of each other. The last to use the socket
// is its owner, and only the owner may intercept it. To take an intercepted socket over, a process
// asks the owner to end its link and to spill what is left of the stream into this record.
class OwnerRecord {
 public:
  enum class Found {
    kOnKernel,  // The kernel has everything.
    kSpilled,   // spill() has the stream.
    kRelayed,   // A relay has the stream.
    kLost,      // The owner died with it.
  };

  // Keeps a socket that has no stream with its owner during one call to the kernel that does not
  // block. A new owner counts the socket's bytes, and must not miss any.
  struct EndCall {
    void operator()(OwnerRecord* share) const { share->end_call(); }
  };
  using Call = std::unique_ptr<OwnerRecord, EndCall>;

  // Records for `count` sockets, each held and owned by this process. Empty if there is no memory.
  static std::vector<OwnerRecord> create(size_t count);
  // Becomes readable, in every process of the family, when one of them wants a socket.
  static int event_fd();
  static void after_fork_in_child();

  void add_holder() { ++record_->holders; }
  // True if no other process holds the socket, as far as is known: a killed one never says.
  bool drop_holder() { return --record_->holders <= 0; }
  bool abandoned() const { return record_->holders <= 0; }
  bool has_other_holders() const { return record_->holders > 1; }

  // A holder that waits on the kernel's socket would not see the bytes of another holder's link.
  // It says so before it makes sure that it is the owner, so that every later owner knows.
  void set_waiting(bool waiting) {
    if (std::exchange(waiting_, waiting) != waiting) {
      record_->waiters += waiting ? 1 : -1;
    }
  }
  void forget_waiting() { waiting_ = false; }
  bool others_wait() const { return record_->waiters > (waiting_ ? 1 : 0); }

  bool mine() const { return (record_->word.load(std::memory_order_acquire) & kOwner) == self_; }
  bool wanted() const { return (record_->word & kWanted) != 0; }
  bool spilled() const { return (record_->word & kSpilled) != 0; }
  // These two fail if another process has taken the socket meanwhile.
  Call begin_call();
  bool intercept();
  void stop_intercepting();
  // Give up the socket: all on the kernel, or with the stream in spill().
  void release() { publish(0); }
  void release_spilled();
  void release_to_relay() { record_->relayed = true; }
  // Blocks while the owner ends its link.
  Found take_over();
  std::span<std::byte> spill() const { return spill_; }
  void clear_spill();

  // Why no holder may offload the socket any more.
  ibwsd_reason bar() const { return record_->bar; }
  void set_bar(ibwsd_reason reason) { record_->bar = reason; }

 private:
  static constexpr uint32_t kOwner = (1U << 28) - 1;  // A process id.
  static constexpr uint32_t kInCall = 1U << 28;
  static constexpr uint32_t kIntercepted = 1U << 29;
  static constexpr uint32_t kWanted = 1U << 30;
  static constexpr uint32_t kSpilled = 1U << 31;

  struct Record {
    std::atomic<uint32_t> word;
    std::atomic<int> holders;
    std::atomic<int> cost_of_returns;  // To a process that has owned it before.
    std::atomic<ibwsd_reason> bar;
    std::atomic<int> waiters;
    std::atomic<bool> relayed;
  };

  void end_call();
  void publish(uint32_t word);
  void wake_if_wanted(uint32_t former_word);

  static inline constinit uint32_t self_ = 0;

  std::shared_ptr<void> mapping_;
  Record* record_ = nullptr;
  uint32_t has_owned_ = 0;  // This process's id if so. A child of fork has another.
  bool waiting_ = false;
  std::span<std::byte> spill_;
};

}  // namespace ibwsd
