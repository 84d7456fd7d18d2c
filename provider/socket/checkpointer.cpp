#include "provider/socket/checkpointer.hpp"

#include "provider/socket/socket.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/own_stack.hpp"

namespace ibwsd {

void Checkpointer::start(OwnerRecord& record) {
  alone_ = false;
  if (record_ == nullptr) {
    record_ = &record;
    store_.emplace(record.checkpoints());
    socket_.anchor.set_lease(record.lease());
    socket_.stream()->on_shared();
    socket_.mutex.set_observer(this);
    socket_.anchor.set_keeper(this);
  }
  socket_.ownership.has_other_holders() ? save_changes() : void(discard());
}

void Checkpointer::stop() {
  if (store_ && store_->is_withdrawn()) {
    discard();
  }
  forget();
}

void Checkpointer::forget() {
  record_ = nullptr;
  alone_ = true;
  only_bytes_move_ = false;
  store_.reset();
  socket_.mutex.set_observer(nullptr);
  socket_.anchor.set_keeper(nullptr);
  socket_.anchor.set_lease(std::nullopt);
}

bool Checkpointer::give_up() {
  if (record_ != nullptr && !discard()) {
    let_go_if_superseded();
    return false;
  }
  stop();
  return true;
}

bool Checkpointer::discard() {
  only_bytes_move_ = false;
  if (!record_->set_pinned(true)) {
    return too_late();
  }
  on_own_stack([this]() NO_THREAD_SAFETY_ANALYSIS {
    const NoCancellation no_cancellation;
    store_->discard(CheckpointStore::Current::kLost);
  });
  return true;
}

// The peer must not learn of a step that the other holder's checkpoint lacks.
bool Checkpointer::too_late() {
  if (PeerLink* link = socket_.link.get()) {
    link->close();
  }
  return false;
}

bool Checkpointer::is_settled() const {
  return socket_.driver.steady() && StreamCheckpoint(*socket_.stream()).is_settled();
}

// Only a holder makes another, so none can come during this hold.
void Checkpointer::on_locked() noexcept NO_THREAD_SAFETY_ANALYSIS {
  alone_ = !socket_.ownership.has_other_holders() && record_->pinned() && record_->mine();
  let_go_if_superseded();
}

void Checkpointer::let_go_if_superseded() {
  if (!superseded()) [[likely]] {
    return;
  }
  on_own_stack([this]() NO_THREAD_SAFETY_ANALYSIS {
    const NoCancellation no_cancellation;
    try {
      socket_.ownership.on_superseded();
    } catch (const std::bad_alloc&) {
      return;  // The next hold of the lock tries again.
    }
  });
}

void Checkpointer::before_unlock() noexcept NO_THREAD_SAFETY_ANALYSIS {
  if (socket_.ownership.has_other_holders()) {
    record_->note_owner(socket_.ownership.holding());
    save_changes();
  } else if (store_->has_written()) [[unlikely]] {
    const bool may_serve_again = only_bytes_move_ && is_settled();
    may_serve_again ? withdraw() : discard();
  }
  let_go_if_superseded();
}

// A program that starts one child after another would otherwise save a checkpoint for each. Any
// other change discards it, and a socket that is in use has one each second, at its rest.
bool Checkpointer::withdraw() {
  return store_->is_withdrawn() || (record_->set_pinned(true) && store_->withdraw()) || too_late();
}

bool Checkpointer::restore() {
  const Stream& stream = *socket_.stream();
  return store_->is_withdrawn() && move_kept_window() &&
         store_->move_read(stream.receiver().consumed()) &&
         StreamCheckpoint(*socket_.stream()).may_be_superseded() && store_->restore() &&
         record_->set_pinned(false);
}

void Checkpointer::save_changes() {
  const bool settled = is_settled();
  if (!settled || !(record_->pinned() ? restore() : move_kept_window())) [[unlikely]] {
    only_bytes_move_ = save() && settled;
  }
}

bool Checkpointer::move_kept_window() {
  constexpr auto kKept = StreamCheckpoint::kKept;
  return only_bytes_move_ &&
         store_->move_window(kKept, StreamCheckpoint(*socket_.stream()).window(kKept));
}

// A step that could not be saved counts all the same once the socket is pinned.
bool Checkpointer::commit() NO_THREAD_SAFETY_ANALYSIS {
  if (alone_) {
    only_bytes_move_ = false;
    return true;
  }
  return socket_.ownership.has_other_holders() ? save() || !superseded() : discard();
}

bool Checkpointer::commit_sent() NO_THREAD_SAFETY_ANALYSIS {
  if (alone_ || move_kept_window()) {
    return true;
  }
  return only_bytes_move_ && !socket_.ownership.has_other_holders() ? withdraw() : commit();
}

// A step may have failed before the offset was fenced, and no later one may count.
bool Checkpointer::commit_read(uint64_t offset) NO_THREAD_SAFETY_ANALYSIS {
  return (!superseded() && (!store_->has_written() || store_->move_read(offset))) || too_late();
}

bool Checkpointer::save() {
  only_bytes_move_ = false;
  if (superseded()) {
    return too_late();
  }
  if (!on_own_stack([this]() NO_THREAD_SAFETY_ANALYSIS { return write(); })) {
    discard();
    return false;
  }
  record_->set_pinned(!StreamCheckpoint(*socket_.stream()).may_be_superseded());
  return true;
}

bool Checkpointer::write() {
  const NoCancellation no_cancellation;
  StreamCheckpoint checkpoint(*socket_.stream());
  std::array<ByteWindow, CheckpointStore::kWindows> windows;
  for (uint8_t which = 0; which < StreamCheckpoint::kWindows; ++which) {
    windows[which] = checkpoint.window(StreamCheckpoint::Window{which});
  }
  windows.back() = socket_.held.window();
  CheckpointStore::State state{};
  Encoder encoder(state);
  socket_.anchor.options().fields(encoder);
  socket_.held.fields(encoder);
  return checkpoint.save(encoder) && store_->commit(state, windows);
}

std::optional<uint64_t> Checkpointer::recover(OwnerRecord& record) {
  socket_.anchor.set_lease(record.lease());
  std::optional<CheckpointStore::Saved> saved = record.checkpoints().load();
  if (!saved) {
    return std::nullopt;
  }
  const SavedWindow& kept = saved->windows[StreamCheckpoint::kKept];
  const uint64_t sent_on_link = kept.begin + kept.bytes.size();
  KernelAnchor& anchor = socket_.anchor;
  Decoder decoder(saved->state);
  anchor.options().fields(decoder);
  anchor.resume_options();
  socket_.held.fields(decoder);
  socket_.held.recover(std::move(saved->windows.back().bytes));
  // The count of unread bytes would stop at an urgent byte.
  const bool was_inline = anchor.urgent().set_inline(true);
  const KernelAnchor::Counts counts = anchor.counts();
  if (!was_inline) {
    anchor.urgent().set_inline(false);
  }
  StreamCheckpoint(*socket_.stream())
      .recover(decoder, {saved->windows, saved->consumed, counts.sent, counts.read, counts.ended});
  return sent_on_link;
}

}  // namespace ibwsd
