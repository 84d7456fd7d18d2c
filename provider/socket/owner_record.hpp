#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "ibwsd/ibwsd.h"
#include "provider/socket/brief_waits.hpp"
#include "provider/socket/checkpoint_store.hpp"
#include "provider/socket/provenance.hpp"
#include "provider/socket/tcp_info.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/lease.hpp"
#include "provider/support/trigger.hpp"

namespace ibwsd {

// What the processes that hold one socket after fork or exec know of each other. The last to use
// the socket is its owner, and only the owner may intercept it. To take an intercepted socket over,
// a process asks the owner to end its link and to spill what is left of the stream into a
// checkpoint. If the owner is dead or does not answer, its last checkpoint serves instead. The
// owner changes what they share only through its Lease, so it may be stopped anywhere.
class OwnerRecord {
 public:
  enum class Found {
    kOnKernel,    // The kernel has everything.
    kSpilled,     // The last owner has left a checkpoint, and no link.
    kCheckpoint,  // The last owner was killed or stopped, and has a checkpoint.
    kBusy,        // The owner has not let go in time.
    kRelayed,     // A relay has the stream.
    kLost,        // The owner died with it.
  };

  // How a holder waits for the socket.
  enum class Wait : uint8_t {
    kNone,
    kBrief,    // See BriefWaits.
    kLasting,  // It may sleep until the kernel's socket wakes it.
  };

  // Keeps a socket that has no stream with its owner during one call to the kernel that does not
  // block. A new owner counts the socket's bytes, and must not miss any.
  enum class CallKind : uint8_t {
    kPinned,
    kFenced,  // It is made under the lease, so another holder can go on if its owner is stopped.
  };
  struct EndCall {
    void operator()(OwnerRecord* share) const {
      share->is_in_fenced_call_ = false;
      share->publish(self_);
    }
  };
  using Call = std::unique_ptr<OwnerRecord, EndCall>;

  // What the socket's other parts keep for all its holders.
  struct Common {
    std::atomic<uint64_t> strangers_mark = 0;
    std::atomic<off_t> family_ticket = 0;  // Its place.
    std::atomic<int> vacancies = 0;
    std::atomic<bool> spans_families = false;  // The holders do not all have one event_fd().
    std::atomic<bool> is_being_joined = false;
    std::atomic<bool> nonblocking = false;
    TcpInfo::Surplus surplus;
    // How many of the anchor's bytes the holders' tables have counted.
    std::atomic<uint64_t> sent_counted = 0;
    std::atomic<uint64_t> received_counted = 0;
    Trigger trigger;
    SynMark syn;
  };
  // For a program that inherits the socket.
  struct Identity {
    uint64_t inode;
    Provenance provenance;
  };

  // Records for `count` sockets, each held and owned by this process, which has `held` sockets in
  // all. Empty if memory or a descriptor is lacking. One thread at a time may call it.
  static std::vector<OwnerRecord> create(size_t count, size_t held);
  // The same for one socket, in an arena that no other will have.
  static std::vector<OwnerRecord> create_apart();
  // Does nothing for a process that has a family. False if no descriptor is left.
  static bool start_family();
  // For a new program, whose hold on the socket is counted already.
  static void join_family(PrivateFd event_fd);
  static OwnerRecord inherit(std::shared_ptr<OwnerArena> arena, size_t slot);
  OwnerRecord(std::shared_ptr<OwnerArena> arena, size_t slot)
      : arena_(std::move(arena)),
        slot_(slot),
        record_(static_cast<Record*>(arena_->record(slot))) {}
  const OwnerArena& arena() const { return *arena_; }
  size_t slot() const { return slot_; }
  Identity& identity() const { return record_->identity; }
  // Becomes readable, in every process of the family, when one of them wants a socket.
  static int event_fd();
  static void after_fork_in_child();

  void add_holder() { ++record_->holders; }
  // True if no other process holds the socket, as far as is known: a killed one never says.
  bool drop_holder() {
    lease().clear(kOwnerHolds);
    return --record_->holders <= 0;
  }
  bool drop_holder_unless_last();
  // A vacancy is a holder that is counted for a RecordOffer, until a process takes its place.
  void add_vacancy() { ++common().vacancies; }
  bool take_vacancy();
  void drop_vacancies() { record_->holders -= common().vacancies.exchange(0); }
  bool abandoned() const { return record_->holders <= 0; }
  int holders() const { return record_->holders; }

  // A holder that waits on the kernel's socket would not see the bytes of another holder's link.
  // It says so before it makes sure that it is the owner, so that every later owner knows.
  void set_wait(Wait wait) {
    if (wait != wait_) {
      change_wait(wait);
    }
  }
  void renew_wait() { record_->brief_waits.renew(self()); }
  // Counts a lasting wait, for a holder that does not know yet that it is one.
  void count_waiter(int16_t change) { record_->waiters += change; }
  void forget_wait() { wait_ = Wait::kNone; }
  // It is kNever for a lasting wait, and Deadline() for none.
  Deadline others_wait_until() const {
    return record_->waiters > (wait_ == Wait::kLasting ? 1 : 0)
               ? kNever
               : record_->brief_waits.others_until(self());
  }

  Lease lease() const { return {record_->lease, self_}; }
  bool mine() const { return lease().held(); }
  bool wanted() const { return (word() & kWanted) != 0; }
  bool spilled() const { return (word() & kSpilled) != 0; }
  bool has_stream() const { return (word() & (kSpilled | kIntercepted)) != 0; }
  // A process that has ended had the stream.
  bool orphaned() const;
  // The owner says whether its program leaves the socket's input unread.
  void set_offered(bool offered) { record_->offered = offered; }
  // That is so, or no process owns the socket, or its owner is stopped or has ended.
  bool unattended() const;
  // These two fail if another process has taken the socket meanwhile.
  Call begin_call(CallKind kind = CallKind::kPinned);
  bool intercept();
  bool is_in_fenced_call() const { return is_in_fenced_call_; }
  void stop_intercepting();
  // No other process takes a pinned socket while its owner lives, since none could go on with it.
  // False if one has taken it already.
  bool set_pinned(bool pinned) { return set_bits(kPinned, pinned ? kPinned : 0); }
  bool pinned() const { return (word() & kPinned) != 0; }
  CheckpointStore checkpoints() const {
    return {*arena_, *static_cast<CheckpointStore::Shared*>(arena_->checkpoint(slot_)), lease()};
  }
  // Says in which counts the owner is, for the holder that finds it dead. Others have no effect.
  void note_owner(bool holds) {
    set_bits(kOwnerHolds | kOwnerWaits,
             (holds ? kOwnerHolds : 0) | (wait_ == Wait::kLasting ? kOwnerWaits : 0));
  }

  // Give up the socket: all on the kernel, or with the stream in its checkpoint.
  void release();
  void release_spilled();
  void release_to_relay() { record_->relayed = true; }
  // For a process that is no holder. False unless the stream was spilled, and is now its own.
  bool claim_spilled();
  // Blocks while the owner ends its link. `socket` is this process's descriptor of it.
  Found take_over(int socket, Deadline deadline = kNever);
  // The same for an unattended socket. Neither this nor the last owner's return counts as a turn.
  Found reclaim(int socket, Deadline deadline);

  Common& common() const { return record_->common; }
  // Why no holder may offload the socket any more.
  ibwsd_reason bar() const { return record_->bar; }
  void set_bar(ibwsd_reason reason) { record_->bar = reason; }

 private:
  // The bits of the lease's word.
  static constexpr uint32_t kOwner = Lease::kProcess;
  static constexpr uint32_t kOwnerHolds = 1U << 25;
  static constexpr uint32_t kOwnerWaits = 1U << 26;
  static constexpr uint32_t kPinned = 1U << 27;
  static constexpr uint32_t kInCall = 1U << 28;
  static constexpr uint32_t kIntercepted = 1U << 29;
  static constexpr uint32_t kWanted = 1U << 30;
  static constexpr uint32_t kSpilled = 1U << 31;

  struct Record {
    Lease::Shared lease;
    std::atomic<int> holders;
    std::atomic<int> cost_of_returns;  // To a process that has owned it before.
    std::atomic<ibwsd_reason> bar;
    std::atomic<int16_t> waiters;  // Those whose waits are lasting.
    std::atomic<bool> relayed;
    std::atomic<bool> offered;
    BriefWaits brief_waits;
    Common common;
    Identity identity;
  };
  static_assert(sizeof(Record) <= OwnerArena::kRecordSize);
  static_assert(sizeof(CheckpointStore::Shared) <= OwnerArena::kCheckpointSize);

  std::atomic<uint32_t>& word() const { return record_->lease.word; }
  bool set_bits(uint32_t mask, uint32_t bits) {
    const uint32_t now = word();
    return (now & mask) == bits ? lease().is_held_in(now) : lease().change(mask, bits).has_value();
  }
  static OwnerRecord create_in(std::shared_ptr<OwnerArena> arena, size_t slot);
  static pid_t self() { return static_cast<pid_t>(self_); }
  void change_wait(Wait wait);
  void count_return();
  Found await_lease(int socket, Deadline deadline);
  void wake_owner(int socket) const;
  std::optional<uint32_t> supersede(uint32_t seen, Duration waited) const;
  Found found_after(uint32_t former, bool owner_ended);

  void publish(uint32_t next);

  static inline constinit uint32_t self_ = 0;

  std::shared_ptr<OwnerArena> arena_;
  size_t slot_;
  Record* record_;
  uint32_t has_owned_ = 0;  // This process's id if so. A child of fork has another.
  Wait wait_ = Wait::kNone;
  bool is_in_fenced_call_ = false;
};

}  // namespace ibwsd
