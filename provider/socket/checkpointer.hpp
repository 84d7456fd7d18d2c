#pragma once

#include <optional>

#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/support/mutex.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

// Saves a shared socket's checkpoint whenever the stream asks or the socket's lock is released, so
// that its owner may be killed or stopped. Another holder may then take the stream at any moment.
// What follows here has no effect, and the stream ends when the lock is next taken or released.
class Checkpointer final : public Mutex::Observer, public KernelAnchor::Keeper {
 public:
  explicit Checkpointer(Socket& socket) : socket_(socket) {}

  // For as long as the socket has both a stream and a record. The last checkpoint stays.
  void start(OwnerRecord& record) SOCKET_LOCKED;
  void stop() SOCKET_LOCKED;
  // The same for the child of fork, which must leave the record as it is.
  void forget() SOCKET_LOCKED;
  // For a change that is more than the moving of bytes on a link.
  void on_change() SOCKET_LOCKED { only_bytes_move_ = false; }
  // No other process can take the stream during this hold of the lock. Only then may bytes move
  // without Anchor::commit_sent() or commit_read().
  bool alone() const SOCKET_LOCKED { return alone_; }
  // Another holder has the stream, and whatever this one has made of it since may be wrong.
  bool superseded() const SOCKET_LOCKED { return record_ != nullptr && !record_->mine(); }
  // Ends the stream if so.
  void let_go_if_superseded() SOCKET_LOCKED;
  // Saves it even if no other holder is known. False if that fails.
  bool save() SOCKET_LOCKED;
  // Says that no other holder can go on, and stops. False, with the stream ended, if one has.
  bool give_up() SOCKET_LOCKED;
  // Gives the socket's new stream the state that another process had. Empty if that is lost.
  // Otherwise gives how many bytes that process had sent on its link.
  std::optional<uint64_t> recover(OwnerRecord& record) SOCKET_LOCKED;

  bool commit() override;
  bool commit_sent() override;
  bool commit_read(uint64_t offset) override;
  void on_locked() noexcept override;
  void before_unlock() noexcept override;

 private:
  bool is_settled() const SOCKET_LOCKED;
  bool withdraw() SOCKET_LOCKED;
  bool restore() SOCKET_LOCKED;
  void save_changes() SOCKET_LOCKED;
  bool move_kept_window() SOCKET_LOCKED;
  bool write() SOCKET_LOCKED;
  bool discard() SOCKET_LOCKED;
  bool too_late() SOCKET_LOCKED;

  Socket& socket_;
  OwnerRecord* record_ SOCKET_GUARDED = nullptr;
  bool alone_ SOCKET_GUARDED = true;
  bool only_bytes_move_ SOCKET_GUARDED = false;  // Since the last checkpoint.
  std::optional<CheckpointStore> store_ SOCKET_GUARDED;
};

}  // namespace ibwsd
